# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The main paths where host and device differ: on the simulated device, and on GPUs if there are any."""

import os
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import deepspeed
from deepspeed.runtime.sequence_parallel.hf.model import SequenceParallelModel
from deepspeed.verify.oracle import relative_errors
from unit.common import DistributedTest, gpu_count
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, device, engine_config, engine_step,
                         packed_batch, padded_batch, plain_step, random_batch, saved, sgd_engine, tiny_model,
                         whole_weights)
from unit.runtime.sequence_parallel import families, scripts, test_beyond_text, test_trainer, trainers

OFFLOAD = dict(offload_param=dict(device="cpu", pin_memory=True),
               offload_optimizer=dict(device="cpu", pin_memory=True))
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
LEAN = dict(tiled_loss=5, tiled_mlp=7, offload_checkpoints=True)


def batches():
    return [packed_batch(0, [5, 12, 8], [21, 4]), padded_batch(1, "...xxxxxxxxxx", "xxxxx.xx....."), random_batch(2)]


def from_the_host(engine, batch):
    """A DataLoader's batches are on the host."""
    return scripts.through_the_block(engine, {key: tensor.cpu() for key, tensor in batch.items()})


def load(folder, config):
    with deepspeed.zero.Init(config_dict_or_path=config):
        return AutoModelForCausalLM.from_pretrained(folder).train()


def assert_trains(engine, make, loss_of=from_the_host):
    """Three steps, since ZeRO-3 prefetches from the second on."""
    plain = make()
    for batch in batches():
        assert_same_step(engine_step(engine, [batch], loss_of), plain_step(plain, [batch], lr=0.1))


def adam_engine(zero):
    model = tiny_model()
    return deepspeed.initialize(model=model,
                                optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
                                config=engine_config(3, zero, sequence_parallel=dict(size=2),
                                                     gradient_clipping=1.0))[0]


class Paths(DistributedTest):

    @pytest.mark.parametrize("kind, sizes, zero", [
        ("qwen2", dict(tie_word_embeddings=True), {}),
        ("mistral", dict(sliding_window=5), OFFLOAD),
        ("mixtral", EXPERTS, {}),
    ],
                             ids=["tied", "offloaded", "experts"])
    def test_load_train_and_save(self, tmp_path, kind, sizes, zero):
        config = engine_config(3, zero, sequence_parallel=dict(size=2))
        model = load(saved(tiny_model(kind, **sizes), tmp_path / "before"), config)
        assert_loaded(model, tiny_model(kind, **sizes))
        place = torch.device("cpu") if zero else device()
        assert device().type != "cpu" and {param.ds_tensor.device for param in model.parameters()} == {place}
        engine = sgd_engine(model, config, lr=0.1)
        assert_trains(engine, lambda: tiny_model(kind, **sizes))
        engine.save_pretrained(tmp_path / "after")
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "after"), model)
        engine.destroy()

    @pytest.mark.parametrize("stage, zero", [(0, {}), (2, dict(overlap_comm=True)),
                                             (2, dict(offload_optimizer=OFFLOAD["offload_optimizer"]))],
                             ids=["0", "2", "2, offloaded"])
    def test_lower_stages(self, stage, zero):
        engine = scripts.block_engine(tiny_model(), stage, lr=0.1, zero=zero)
        assert_trains(engine, tiny_model)
        engine.destroy()

    def test_tiles_and_offloaded_checkpoints(self):

        def make():
            return tiny_model(num_hidden_layers=4)

        engine = scripts.block_engine(make(), keys=LEAN, lr=0.1)
        store = SequenceParallelModel.of(engine.module).memory.offload.store
        assert_trains(engine, make)
        assert store.s1 is not None and store.stats.offloaded_tensors == store.stats.restored_tensors > 0
        engine.destroy()

    def test_the_entry_points_of_the_release(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(), lr=0.1)
        assert_trains(engine, tiny_model, scripts.through_the_adapter)
        engine.destroy()

    def test_lora_and_its_merged_export(self, tmp_path):
        engine = scripts.block_engine(scripts.with_lora(tiny_model()), lr=0.1)
        plain = scripts.with_lora(tiny_model())
        assert_trains(engine, lambda: plain)
        engine.save_pretrained(tmp_path, merge_adapter=True)
        errors = relative_errors(whole_weights(AutoModelForCausalLM.from_pretrained(tmp_path)),
                                 whole_weights(plain.merge_and_unload()))
        assert max(errors.values()) < 1e-4
        engine.destroy()

    @pytest.mark.parametrize("zero", [{}, OFFLOAD], ids=["on the device", "offloaded"])
    @pytest.mark.parametrize("async_save", [False, True], ids=["", "in the background"])
    def test_resume(self, tmp_path, zero, async_save):
        first, second, _ = batches()
        whole = adam_engine(zero)
        engine_step(whole, [first], from_the_host)
        # Only large tensors would go through pinned memory.
        with mock.patch("deepspeed.runtime.saving.host_copy._HUGE_PAGE", 4096):
            whole.save_checkpoint(tmp_path, async_save=async_save)
        want = engine_step(whole, [second], from_the_host)
        whole.destroy()
        resumed = adam_engine(zero)
        resumed.load_checkpoint(tmp_path)
        assert_same_step(engine_step(resumed, [second], from_the_host), want)
        assert resumed.global_steps == 2
        resumed.destroy()

    @pytest.mark.parametrize("keys", [{}, LEAN], ids=["", "lean"])
    def test_bf16_errs_as_one_device_does(self, keys):

        def make():
            return tiny_model(hidden_size=64, initializer_range=0.1).bfloat16()

        def worst(step):
            return max(relative_errors(step.update, want.update, floor=1e-2).values())

        batch = packed_batch(0, [50, 121, 80])
        want, rounded = (plain_step(model, [batch], lr=1024) for model in (make().float(), make()))
        engine = scripts.block_engine(make(), keys=keys, lr=1024, bf16=dict(enabled=True))
        assert worst(engine_step(engine, [batch], from_the_host)) < 2 * worst(rounded) < 0.2
        engine.destroy()


class TrainerPaths(DistributedTest):

    @pytest.mark.parametrize("lora", [False, True])
    def test_train_evaluate_and_resume(self, tmp_path, lora):
        make = test_trainer.maker(trainers.model_folder(tmp_path),
                                  change=trainers.with_lora if lora else lambda model: model,
                                  preprocess_logits_for_metrics=lambda logits, _: logits.amax(-1),
                                  compute_metrics=lambda prediction: dict(mean=prediction.predictions.mean()))
        options = dict(gradient_checkpointing=True, dataloader_pin_memory=True, label_names=["labels"])
        whole = trainers.check(tmp_path, make, **options, eval_strategy="epoch", save_strategy="steps", save_steps=2)
        want = whole_weights(whole.model)
        trainers.forget_accelerate()
        resumed = make(trainers.arguments(tmp_path, "block", **options))
        resumed.train(resume_from_checkpoint=os.fspath(tmp_path / "run" / "checkpoint-2"))
        torch.testing.assert_close(whole_weights(resumed.model), want)

    def test_grpo(self, tmp_path):
        # A machine for the GPU check may lack it.
        pytest.importorskip("trl")
        from unit.runtime.sequence_parallel import test_trl

        settings = dict(test_trl.ONLINE, beta=0.1)
        trainers.check(
            tmp_path,
            test_trl.maker("GRPO", trainers.model_folder(tmp_path), 4, settings=settings,
                           reward_funcs=test_trl.length))


class PathsWithoutSetDevice(DistributedTest):
    """Scripts that leave it to DeepSpeed to choose the rank's device."""
    # The first test would choose it for the second.
    reuse_dist_env = False
    set_device = False

    @pytest.fixture
    def folder(self, tmp_path):
        tiny_model().save_pretrained(tmp_path)
        return tmp_path

    def test_load_first(self, folder):
        config = engine_config(sequence_parallel=dict(size=2))
        assert_trains(sgd_engine(load(folder, config), config, lr=0.1), tiny_model)

    def test_initialize_first(self):
        assert_trains(scripts.block_engine(tiny_model(), lr=0.1), tiny_model)


class Simulated:
    backend = "simulated"


@pytest.mark.skipif(gpu_count() < 2, reason="it needs two GPUs, or one and --share-gpu")
class OnGpus:
    pass


class TestSimulated(Simulated, Paths):
    pass


class TestSimulatedTrainer(Simulated, TrainerPaths):
    pass


class TestSimulatedWithoutSetDevice(Simulated, PathsWithoutSetDevice):
    pass


class TestGpus(OnGpus, Paths):
    pass


class TestGpusTrainer(OnGpus, TrainerPaths):
    pass


class TestGpusWithoutSetDevice(OnGpus, PathsWithoutSetDevice):
    pass


class TestTodaysModels(DistributedTest):
    backend = "simulated"

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "gpt_oss", "deepseek_v32", "minimax", "bloom"])
    def test_token_mixers(self, kind):
        families.assert_each_alone(lambda: families.checkpointed(families.family(kind)))

    @pytest.mark.parametrize("media", [["images and video"], ["text", "a video alone"]], ids=["sliced", "replicas"])
    def test_images_and_video(self, media):
        test_beyond_text.assert_replicas_are_exact(
            test_beyond_text.qwen, [test_beyond_text.media_batch(*test_beyond_text.MEDIA[name]) for name in media])
