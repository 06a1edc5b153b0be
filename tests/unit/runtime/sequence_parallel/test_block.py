# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The "sequence_parallel" block and engine.shard_loader."""

import itertools

import pytest
import torch
import transformers
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from unit.common import DistributedTest
from unit.oracle import (Step, assert_same_step, assert_same_update, engine_config, engine_step, plain_step,
                         random_batch, saved, sgd_engine, tiny_model, token_mean, whole_weights)
from unit.util import logged_warnings

from . import scripts

LR = 0.1
OFFLOAD = dict(offload_optimizer=dict(device="cpu"))


def sample(number):
    batch = random_batch(number, rows=1 + number % 2, length=13 + 3 * (number % 5), prompt=7 * number % 12)
    del batch["position_ids"]
    return batch


def train(engine, loader, loss_of=lambda engine, batch: engine(**batch).loss):
    """Each optimizer step of the loop that the manual shows."""
    steps, losses, before = [], [], whole_weights(engine.module)
    for batch in loader:
        loss = loss_of(engine, batch)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if engine.was_step_applied():
            after = whole_weights(engine.module)
            steps.append(Step(losses, {name: before[name] - after[name] for name in before}, None))
            losses, before = [], after
    assert not losses
    return steps


def slices_mean(engine, batch):
    logits = engine(**{**batch, "labels": None}).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["shift_labels"].flatten())


def own_loss(engine, batch):
    return deepspeed.sequence_parallel_loss(slices_mean(engine, batch), batch["shift_labels"].flatten())


def aggregated_again(engine, batch):
    return deepspeed.sequence_parallel_loss(engine(**batch).loss * 1, batch["shift_labels"])


def assert_trains_on(windows, steps):
    plain = tiny_model()
    for window, step in zip(windows, steps, strict=True):
        assert_same_update(step, plain_step(plain, [window], token_mean, lr=LR))


def make_engine(size, accumulation, stage=3, zero=None, model=None, **arguments):
    config = engine_config(stage, zero, sequence_parallel={"size": size}, gradient_accumulation_steps=accumulation)
    return sgd_engine(model or tiny_model(), config, LR, **arguments)


class TestEveryTokenWeighsTheSame(DistributedTest):

    @pytest.mark.parametrize("stage, zero", [(0, None), (1, None), (2, None), (3, None), (1, OFFLOAD), (2, OFFLOAD),
                                             (3, OFFLOAD)],
                             ids=str)
    def test_short_last_windows_in_two_epochs(self, stage, zero):
        samples = [sample(number) for number in range(7)]
        engine = make_engine(2, 3, stage, zero)
        loader = engine.shard_loader(samples[dist.get_rank()::2])
        assert_trains_on([samples[:3], samples[3:6], samples[6:]] * 2, train(engine, loader) + train(engine, loader))
        assert engine.global_steps == 6

    @pytest.mark.world_size(4)
    def test_two_replicas_of_which_one_runs_out(self, tmp_path):
        samples = [sample(number) for number in range(10)]
        config = engine_config(sequence_parallel={"size": "2"}, gradient_accumulation_steps=4, train_batch_size=8)
        folder = saved(tiny_model(), tmp_path)
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        engine = sgd_engine(model, config, LR)
        assert_trains_on([samples[:8], samples[8:]], train(engine, engine.shard_loader(samples[dist.get_rank()::4])))

    def test_a_size_of_1(self):
        samples = [sample(number) for number in range(5)]
        engine = make_engine(1, 2)
        assert_trains_on([samples[:4], samples[4:]], train(engine, engine.shard_loader(samples[dist.get_rank()::2])))

    def test_batches_that_were_listed_and_copied_first(self):
        samples = [sample(number) for number in range(4)]
        engine = make_engine(2, 3)
        batches = [{
            key: value.clone()
            for key, value in batch.items()
        } for batch in engine.shard_loader(samples[dist.get_rank()::2])]
        steps = train(engine, batches)
        assert_trains_on([samples[:3], samples[3:]], steps)
        plain = tiny_model().to(engine.device)
        assert steps[0].losses == pytest.approx([plain(**batch).loss.item() for batch in samples[:3]], rel=1e-5)

    @pytest.mark.parametrize("size", [1, 2])
    @pytest.mark.parametrize("loss_of", [own_loss, aggregated_again])
    def test_a_loss_of_the_scripts_own(self, size, loss_of):
        samples = [sample(number) for number in range(4)]
        engine = make_engine(size, 5)
        assert_trains_on([samples], train(engine, engine.shard_loader(samples[dist.get_rank()::2]), loss_of))

    def test_a_guard_for_slices_without_labels(self):

        def guarded(engine, batch):
            output = engine(**batch)
            return output.loss if (batch["shift_labels"] != -100).any() else output.logits.sum() * 0

        samples, engine = [random_batch(0, prompt=15)], make_engine(2, 1)
        assert_trains_on([samples], train(engine, engine.shard_loader(scripts.on_rank_0(*samples)), guarded))

    @pytest.mark.parametrize("copied", [False, True])
    def test_a_loss_that_has_lost_its_weight_gets_a_warning(self, copied):

        def loss_of(engine, batch):
            labels = batch["shift_labels"].clone() if copied else batch["shift_labels"]
            return deepspeed.sequence_parallel_loss(slices_mean(engine, batch), labels)

        engine = make_engine(2, 2)
        with logged_warnings() as warnings:
            train(engine, engine.shard_loader([random_batch(dist.get_rank())]), loss_of)
        assert sum("its batch's weight" in text for text in warnings) == (copied and dist.get_rank() == 0)

    def test_all_forwards_of_a_short_window_first(self):
        samples = [sample(number) for number in range(2)]
        engine = make_engine(2, 3, stage=2)
        losses = [engine(**batch).loss for batch in engine.shard_loader(samples[dist.get_rank()::2])]
        assert_trains_on([samples], train(engine, losses, lambda _, loss: loss))

    @pytest.mark.parametrize("leaves_early", [False, True])
    def test_a_window_that_was_left_gets_a_warning(self, leaves_early):
        engine = make_engine(2, 3)
        loader = engine.shard_loader([sample(number) for number in range(dist.get_rank(), 4, 2)])
        with logged_warnings() as warnings:
            for batch in [*itertools.islice(loader, 1 if leaves_early else 4), *loader]:
                engine.backward(engine(**batch).loss)
                engine.step()
        assert sum("out of step" in text for text in warnings) == (leaves_early and dist.get_rank() == 0)

    def test_a_batch_without_labels_in_the_window(self):
        samples = [sample(0), dict(sample(1), labels=torch.full_like(sample(1)["labels"], -100))]
        engine = make_engine(2, 2)
        assert_trains_on([samples], train(engine, engine.shard_loader(samples[dist.get_rank()::2])))

    def test_with_register_with_transformers(self):
        samples, model = [sample(number) for number in range(3)], tiny_model()
        engine = scripts.ulysses_engine(model, engine_config(gradient_accumulation_steps=2), lr=LR)
        assert_trains_on([samples[:2], samples[2:]], train(engine, engine.shard_loader(samples[dist.get_rank()::2])))

    def test_a_second_engine_without_the_block_takes_the_model_over(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        first = scripts.block_engine(tiny_model(), stage=0)
        second = sgd_engine(first.module, engine_config(0), mpu=first.mpu)
        first.destroy()
        assert_same_step(engine_step(second, batches, scripts.through_the_block), want)

    def test_training_data(self):
        samples = [random_batch(number, length=11, prompt=2 * number) for number in range(4)]
        dataset = [{key: rows[0].cpu() for key, rows in batch.items()} for batch in samples]
        engine = make_engine(2, 4, training_data=torch.utils.data.Subset(dataset, range(4)))
        assert_trains_on([samples], train(engine, engine.training_dataloader))
        assert len(list(engine.shard_loader(engine.training_dataloader))) == len(engine.training_dataloader) == 4
        assert isinstance(engine.training_dataloader.data_sampler, torch.utils.data.DistributedSampler)

    def test_a_resume_in_the_middle_of_an_epoch(self, tmp_path):
        samples = [sample(number) for number in range(8)]
        engine = make_engine(2, 3)
        loader = engine.shard_loader(samples[dist.get_rank()::2])
        steps = train(engine, itertools.islice(loader, 3))
        engine.save_checkpoint(tmp_path, client_state=dict(loader=loader.state_dict()))
        engine = make_engine(2, 3)
        loader = engine.shard_loader(samples[dist.get_rank()::2])
        loader.load_state_dict(engine.load_checkpoint(tmp_path)[1]["loader"])
        assert_trains_on([samples[:3], samples[3:6], samples[6:]], steps + train(engine, loader))


class TestRefused(DistributedTest):

    @pytest.mark.parametrize("script", [scripts.hand_sliced, scripts.local_loss])
    def test_slices_that_bypass_the_loader(self, script):
        with pytest.raises(ValueError, match="must come from engine.shard_loader"):
            script(make_engine(2, 1), random_batch(0))

    @pytest.mark.parametrize("training", [False, True])
    def test_whole_sequences_that_bypass_the_loader(self, training):
        engine = make_engine(2, 1, stage=0)
        engine.train(training)
        with pytest.raises(ValueError, match="must come from engine.shard_loader"):
            engine.backward(engine(**sample(dist.get_rank())).loss)

    def test_the_mean_of_a_slice(self):
        engine = make_engine(2, 1, stage=0)
        with pytest.raises(ValueError, match="covers only this rank's slice.*sequence_parallel_loss"):
            train(engine, engine.shard_loader([sample(dist.get_rank())]), slices_mean)

    @pytest.mark.parametrize("aggregated, message", [(False, "or a term of it"), (True, "Pass only your own term")])
    def test_the_mean_of_a_slice_added_to_the_models_loss(self, aggregated, message):

        def loss_of(engine, batch):
            output = engine(**batch)
            loss = output.loss + output.logits.square().mean()
            return deepspeed.sequence_parallel_loss(loss, batch["shift_labels"]) if aggregated else loss

        engine = make_engine(2, 1, stage=0)
        with pytest.raises(ValueError, match=message):
            train(engine, engine.shard_loader([random_batch(dist.get_rank())]), loss_of)

    def test_labels_that_the_loader_has_not_seen(self):
        engine = make_engine(2, 1, stage=0)
        batch = next(engine.shard_loader([dict(input_ids=sample(dist.get_rank())["input_ids"])]))
        with pytest.raises(ValueError, match="had no labels when shard_loader"):
            engine(**batch, labels=batch["input_ids"])

    def test_batches_that_are_sliced_already(self):
        engine = make_engine(2, 1, stage=0)
        with pytest.raises(ValueError, match="sliced already"):
            list(engine.shard_loader(list(engine.shard_loader([sample(dist.get_rank())]))))

    def test_a_model_that_is_not_from_transformers(self):
        with pytest.raises(DeepSpeedConfigError, match="needs a transformers language model, and Linear holds none"):
            make_engine(2, 1, model=nn.Linear(2, 2))

    def test_shard_loader_without_the_block(self):
        with pytest.raises(DeepSpeedConfigError, match='shard_loader needs "sequence_parallel"'):
            sgd_engine(tiny_model(), engine_config()).shard_loader([])

    @pytest.mark.parametrize("extra, message", [
        (dict(sequence_parallel=2), 'Write it as {"size": 2}'),
        (dict(sequence_parallel={"sise": 2}), 'Write it as {"size": 2}'),
        (dict(sequence_parallel={"size": 0}), "whole number of at least 1"),
        (dict(sequence_parallel={"size": "auto"}), '"auto" for sequence_parallel.size'),
        (dict(sequence_parallel={"size": 3}), "from sequence_parallel.size in the config, does not divide"),
        (dict(sequence_parallel={"size": 2}, sequence_parallel_size=1), "given twice"),
        (dict(sequence_parallel={"size": 2}, tensor_parallel=dict(autotp_size=2)), "cannot be combined"),
    ])
    def test_a_bad_block(self, extra, message):
        with pytest.raises(DeepSpeedConfigError, match=message):
            sgd_engine(tiny_model(), engine_config(0, **extra))


class TestOldKey(DistributedTest):

    @pytest.mark.parametrize("alone", [False, True])
    def test_alone_it_names_the_fix(self, alone):
        config = engine_config(sequence_parallel_size=2)
        with logged_warnings() as warnings:
            sgd_engine(tiny_model(), config) if alone else scripts.ulysses_engine(tiny_model(), config)
        assert sum('"sequence_parallel": {"size": N}' in text for text in warnings) == (alone and dist.get_rank() == 0)
        assert DeepSpeedConfig(config).train_batch_size == 1
