# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A loop of accelerate's prepare and backward, with the config block and nothing else."""

import os
from unittest import mock

import accelerate
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from deepspeed import comm as dist
from deepspeed import sequence_parallel_loss
from unit.common import DistributedTest
from unit.oracle import assert_same_update, device, engine_config, plain_step, tiny_model, token_mean, whole_weights
from unit.util import TensorsMade, let_accelerate_see_the_ranks

from .test_trainer import collate, samples
from .trainers import LR, alone, forget_accelerate, moved


def accelerator_with(stage=3, block=True, **options):
    let_accelerate_see_the_ranks()
    config = engine_config(stage,
                           train_micro_batch_size_per_gpu="auto",
                           gradient_accumulation_steps="auto",
                           train_batch_size="auto")
    config.update(dict(sequence_parallel=dict(size=2, tiled_loss=3)) if block else {})
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config), **options)


def prepared(accelerator, batch_size, count, shuffle=False):
    # Not in shards, which would draw other random numbers.
    with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
        model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    loader = DataLoader(samples(count),
                        batch_size,
                        shuffle,
                        collate_fn=collate,
                        generator=torch.Generator().manual_seed(0))
    # As in transformers' examples.
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 5 * accelerator.num_processes)
    return accelerator.prepare(model, optimizer, loader, scheduler)


def sample_mean(model, batch):
    labels = batch.pop("labels")[:, 1:]
    losses = torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, labels, reduction="none")
    return losses.sum(1) / (labels != -100).sum(1)


def script(accelerator, batch_size, count):
    model, optimizer, loader, scheduler = prepared(accelerator, batch_size, count, shuffle=True)
    start, rates = whole_weights(accelerator.unwrap_model(model)), []
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(sample_mean(model, batch).mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            rates.append(scheduler.get_last_lr()[0])
    model.eval()
    with torch.no_grad():
        losses = [accelerator.gather_for_metrics(sample_mean(model, batch)).cpu() for batch in loader]
    return moved(start, accelerator.unwrap_model(model)), (len(loader), rates, torch.cat(losses).sort().values)


def script_that_counts_tokens(accelerator, batch_size, count):
    model, optimizer, loader, _ = prepared(accelerator, batch_size, count)
    start, batches = whole_weights(accelerator.unwrap_model(model)), list(loader)
    for window in (batches[:2], batches[2:]):
        labels = accelerator.gather(sum((batch["labels"][:, 1:] != -100).sum() for batch in window)).sum()
        for batch in window:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch, num_items_in_batch=labels).loss * 2 * accelerator.num_processes)
                optimizer.step()
                optimizer.zero_grad()
    return moved(start, accelerator.unwrap_model(model)), len(batches)


def compare(run, count, **options):
    replicas = dist.get_world_size() // 2
    with alone():
        want, want_figures = run(Accelerator(cpu=device().type == "cpu", gradient_accumulation_steps=2), 2 * replicas,
                                 count)
    got, figures = run(accelerator_with(gradient_accumulation_steps=2, **options), 2, count)
    assert_same_update(got, want)
    torch.testing.assert_close(figures, want_figures, rtol=1e-4, atol=1e-6)


class TestLoop(DistributedTest):

    @pytest.mark.parametrize("stage", [3, 0])
    def test_two_epochs_and_an_evaluation(self, stage):
        compare(script, 9, stage=stage)

    def test_both_training_and_evaluation_are_sliced(self):
        accelerator = accelerator_with()
        model, _, loader, _ = prepared(accelerator, 1, 1)
        for batch in loader:
            with TensorsMade() as seen:
                accelerator.backward(model(**batch).loss)
                with torch.no_grad():
                    model.module.eval()(**batch).logits.argmax(-1)
        assert (seen.most_logits(), seen.most_rows(48)) == (3, -(-batch["input_ids"].shape[1] // 2))

    def test_a_saved_state_resumes_the_loader(self, tmp_path):
        accelerator = accelerator_with(1)
        accelerator.dataloader_config.use_stateful_dataloader = True
        _, _, loader, _ = prepared(accelerator, 2, 8, shuffle=True)
        batches = iter(loader)
        next(batches)
        accelerator.save_state(tmp_path)
        want = list(batches)
        dist.barrier()
        accelerator.load_state(tmp_path)
        torch.testing.assert_close(list(loader), want)
        assert len(want) == 3

    def test_a_backward_past_the_engine_is_refused(self):
        model, _, loader, _ = prepared(accelerator_with(1), 2, 2)
        with pytest.raises(RuntimeError, match="call accelerator.backward"):
            model(**next(iter(loader))).loss.backward()

    def test_a_cache_of_a_slice_is_refused(self):
        model, _, loader, _ = prepared(accelerator_with(0), 2, 2)
        batch = next(iter(loader))
        output = model(**batch, use_cache=True)
        name = next(key for key in output if key in ("cache", "past_key_values"))
        with pytest.raises(ValueError, match="holds one rank's slice"):
            model(batch["input_ids"][:, :1], **{name: output[name]})

    def test_a_mask_in_four_dimensions(self):
        model, _, loader, _ = prepared(accelerator_with(0), 2, 2)
        batch = next(iter(loader))
        square = batch["attention_mask"].bool()[:, None, None].expand(-1, 1, batch["input_ids"].shape[1], -1)
        torch.testing.assert_close(model(**dict(batch, attention_mask=square.tril())).loss, model(**batch).loss)
        with pytest.raises(ValueError, match="attention_mask must have one value"):
            model(**dict(batch, attention_mask=square.triu()))

    def test_every_way_to_split_and_gather_counts_replicas(self):
        accelerator = accelerator_with(0)
        _, _, loader, _ = prepared(accelerator, 2, 4)
        assert len(gather_object([ids for batch in loader for ids in batch["input_ids"].tolist()])) == 4
        with accelerator.split_between_processes(list(range(6))) as part:
            assert accelerator.gather_for_metrics(part) == list(range(6))
        with accelerate.PartialState().split_between_processes(list(range(6))) as part:
            assert gather_object(part) == list(range(6))
        assert gather_object([dist.get_rank()]) == [0, 1]
        assert accelerator.reduce(torch.tensor(3, device=device())) == 3
        if dist.get_rank() == 1:
            accelerator.set_trigger()
        assert accelerator.check_trigger()

    def test_one_rank_alone_gets_an_error(self):
        model, _, loader, _ = prepared(accelerator_with(0), 2, 2)
        (batch, ), os.environ["DS_LONE_RANK_TIMEOUT"] = loader, "0.2"
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="iterate over it together"):
                next(iter(loader))
            with torch.no_grad():
                assert model(batch["input_ids"].clone()).logits.isfinite().all()
                with pytest.raises(RuntimeError, match="give it copies"):
                    model(**batch)
        dist.barrier()

    def test_a_head_on_chunks_of_hidden_states_computes_each_token_once(self):
        model, _, _, _ = prepared(accelerator_with(0), 2, 2)
        ids = torch.arange(64, device=device())[None]
        chunks = model.module.model(input_ids=ids).last_hidden_state.split(4, 1)
        with TensorsMade() as seen:
            for chunk in chunks:
                model.module.lm_head(chunk).logsumexp(-1)
        assert seen.most_logits() == 4

    def test_ranks_that_accelerate_does_not_see_are_refused(self):
        accelerator = accelerator_with(0)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="job of its own.*use_cpu"):
            patch.setattr(accelerator.state, "num_processes", 1)
            prepared(accelerator, 2, 2)


class TestSeveralReplicas(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("count", [9, 11])
    def test_no_sample_is_lost_or_repeated(self, count):
        compare(script, count, stage=1)

    def test_a_script_that_counts_tokens(self):
        compare(script_that_counts_tokens, 13, stage=1)

    def test_a_count_that_the_model_is_not_given_is_refused_in_an_uneven_round(self):
        accelerator = accelerator_with(1)
        model, _, loader, _ = prepared(accelerator, 2, 5)
        with pytest.raises(ValueError, match=r"\(1, 0\) samples.*num_items_in_batch"):
            for batch in loader:
                count = accelerator.reduce((batch["labels"] != -100).float().sum())
                accelerator.backward(model(**batch).logits.logsumexp(-1).sum() / count)
        assert model.global_steps == 1


def pairs(dataset):
    return [dataset[start:start + 2] for start in range(0, len(dataset), 2)]


def through_the_engine(engine, loader):
    return engine.shard_loader(loader)


class TestLoopsOverSlices(DistributedTest):

    @pytest.mark.parametrize("route", ["parallelism_config", "engine"])
    def test_accumulate_ends_its_windows_where_the_loader_does(self, route):
        self.run(route, lambda engine, loader: engine.shard_loader(loader) if route == "engine" else loader)

    def test_a_call_that_was_not_foreseen(self):
        self.run("hidden", globals()["through_the_engine"])

    def run(self, route, wrap):
        forget_accelerate()
        block, dataset, model, plain = route != "parallelism_config", samples(12), tiny_model(), tiny_model()
        start = whole_weights(model)
        for window in (pairs(dataset[:8]), pairs(dataset[8:])):
            batches = [{key: value.to(device()) for key, value in collate(rows).items()} for rows in window]
            # accelerate takes a short window for a full one.
            plain_step(plain, [batches], token_mean, lr=LR) if block else plain_step(
                plain, batches, lr=LR * len(batches) / 4)
        handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True,
                                                                   sp_attn_implementation="sdpa")
        parallelism = accelerate.ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
        accelerator = accelerator_with(block=block,
                                       gradient_accumulation_steps=4,
                                       parallelism_config=None if block else parallelism)
        if route == "engine":
            accelerator.state.deepspeed_plugin.deepspeed_config["train_batch_size"] = 8
        engine, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=LR),
                                                DataLoader(dataset, batch_size=2, collate_fn=collate))
        assert route != "engine" or len(loader) == 3
        for batch in wrap(engine, loader):
            with accelerator.accumulate(engine):
                loss = engine(**{"labels": batch["shift_labels"], **batch}).loss
                accelerator.backward(loss if block else sequence_parallel_loss(loss, batch["shift_labels"]))
        assert engine.global_steps == 2
        assert_same_update(moved(start, model), moved(start, plain))
