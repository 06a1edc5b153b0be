# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A sequence-parallel step equals the oracle's under each of the engine's settings."""

import pytest
import torch
import transformers

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from unit.common import DistributedTest
from unit.oracle import (TOLERANCE, assert_same_step, assert_same_update, device, engine_config, engine_step,
                         plain_step, random_batch, saved, tiny_model)
from unit.util import fp16_on_any_cpu

from . import scripts

STAGES = [0, 1, 2, 3]
OFFLOAD = {"device": "cpu", "pin_memory": True}
# bf16 keeps 8 bits, and a step rounds many times. A gradient counted twice has an error of 1.
BF16_TOLERANCE = 0.1


def check_step(config, script, *, sp_size=None, dtype=torch.float32, lr=1.0, tolerance=TOLERANCE):
    sp_size = sp_size or dist.get_world_size()
    replicas, replica = dist.get_world_size() // sp_size, dist.get_rank() // sp_size
    count = replicas * config.get("gradient_accumulation_steps", 1)
    # The first prompt covers a whole shard, and no two batches have the same number of labels.
    batches = [random_batch(seed, prompt=14 - 3 * seed) for seed in range(count)]
    clip = config["gradient_clipping"]
    want = plain_step(tiny_model().to(dtype).float(), batches, clip=clip, lr=lr)
    want.losses = want.losses[replica::replicas]

    engine = scripts.ulysses_engine(tiny_model(), config, sp_size, lr)
    got = engine_step(engine, batches[replica::replicas], script)

    assert_same_step(got, want, tolerance)
    assert want.grad_norm > clip
    # Stage 0 computes a norm only to clip by it.
    if clip or engine.zero_optimization():
        assert got.grad_norm == pytest.approx(want.grad_norm, rel=tolerance)


@pytest.mark.parametrize("stage", STAGES)
class TestStages(DistributedTest):

    @pytest.mark.parametrize("world_size, script", [(2, scripts.public_function), (4, scripts.all_gather)])
    def test_one_replica(self, stage, world_size, script):
        check_step(engine_config(stage), script)

    # On gloo, the backward of torch's all_gather fails in any group that rank 0 is not in.
    @pytest.mark.parametrize("script", [scripts.public_function, scripts.all_reduce])
    @pytest.mark.world_size(4)
    def test_two_replicas_with_accumulation_and_clipping(self, stage, script):
        check_step(engine_config(stage, gradient_accumulation_steps=2, gradient_clipping=1.0), script, sp_size=2)


class TestSettings(DistributedTest):

    @pytest.mark.parametrize("stage, accumulate_in", [*((stage, "bf16") for stage in STAGES), (1, "fp32")])
    def test_bf16(self, stage, accumulate_in):
        config = engine_config(stage,
                               bf16={"enabled": True},
                               data_types={"grad_accum_dtype": accumulate_in},
                               gradient_accumulation_steps=2,
                               gradient_clipping=1.0)
        # A long step, or rounding the new weights to bf16 would drown it.
        check_step(config, scripts.all_gather, dtype=torch.bfloat16, lr=1000.0, tolerance=BF16_TOLERANCE)

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_cpu_offload(self, stage):
        offload = dict(offload_optimizer=OFFLOAD, **({"offload_param": OFFLOAD} if stage == 3 else {}))
        check_step(engine_config(stage, offload, gradient_accumulation_steps=2, gradient_clipping=1.0),
                   scripts.all_gather)

    @pytest.mark.world_size(4)
    @pytest.mark.parametrize("stage", [1, 2, 3])
    @pytest.mark.parametrize("zero", [{"reduce_scatter": False}, {"contiguous_gradients": False}], ids=str)
    def test_other_ways_to_reduce_gradients(self, stage, zero):
        check_step(engine_config(stage, zero), scripts.public_function, sp_size=2)

    @pytest.mark.parametrize("stage", [2, 3])
    @fp16_on_any_cpu()
    def test_fp16_loss_scaling(self, stage):
        config = engine_config(stage, fp16={"enabled": True, "loss_scale": 64})
        check_step(config, scripts.all_gather, dtype=torch.float16, lr=100.0, tolerance=BF16_TOLERANCE / 8)


class TestWholeJob(DistributedTest):

    def test_zero_init_offload_bf16_and_a_hand_written_config(self, tmp_path):
        folder = saved(tiny_model(), tmp_path)
        batch = random_batch(0)
        reference = tiny_model().to(device())
        adam = torch.optim.Adam(reference.parameters(), lr=3e-3)
        want = []
        for _ in range(4):
            loss = reference(**batch).loss
            loss.backward()
            adam.step()
            adam.zero_grad()
            want.append(loss.item())

        zero = dict(offload_optimizer=OFFLOAD, offload_param=OFFLOAD, stage3_max_live_parameters="auto")
        optimizer = {"type": "Adam", "params": {"lr": "3e-3", "betas": "auto", "weight_decay": "0.0"}}
        config = engine_config(3, zero, sequence_parallel_size="2", bf16={"enabled": True}, optimizer=optimizer)
        mpu = scripts.register(str(folder))
        with deepspeed.zero.Init(remote_device="cpu", pin_memory=True, mpu=mpu):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
        engine, *_ = deepspeed.initialize(model=model, config=config, mpu=mpu)
        got = []
        for shard in UlyssesSPDataLoaderAdapter([dict(batch), dict(batch)], dist.get_rank(),
                                                mpu.get_sequence_parallel_group(), 2, device()):
            shard = {key: tensor.to(device()) for key, tensor in shard.items()}
            loss = engine(**shard, labels=shard["shift_labels"]).loss
            loss = deepspeed.sequence_parallel_loss(loss, shard["shift_labels"])
            engine.backward(loss)
            engine.step()
            got.append(loss.item())

        assert {param.ds_tensor.dtype for param in model.parameters()} == {torch.bfloat16}
        assert got == pytest.approx(want, rel=0.03)

    def test_later_steps_stay_exact(self):
        """From the second step on, ZeRO-3 prefetches along the trace of the first."""
        batches = [random_batch(seed) for seed in range(3)]
        reference = tiny_model()
        want = [plain_step(reference, [batch], lr=0.1) for batch in batches]
        model = tiny_model()
        model.gradient_checkpointing_enable()
        engine = scripts.ulysses_engine(model, engine_config(3), lr=0.1)
        for batch, wanted in zip(batches, want, strict=True):
            assert_same_update(engine_step(engine, [batch], scripts.hand_sliced), wanted)
