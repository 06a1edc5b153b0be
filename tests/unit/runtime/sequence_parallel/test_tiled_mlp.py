# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The block's tiled MLPs and offloaded activation checkpoints."""

import weakref

import pytest
import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.sequence_parallel.hf.model import SequenceParallelModel
from deepspeed.runtime.sequence_parallel.memory.tiled_call import TiledCall, recomputed
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_update, assert_sharded, device, engine_step, packed_batch,
                         plain_step, random_batch, tiny_model, token_mean)
from unit.util import TensorsMade

from . import scripts

WIDE = 40
TILES = dict(tiled_mlp=6)
MODELS = {
    "gated": lambda: tiny_model(intermediate_size=WIDE),
    "a norm after it": lambda: tiny_model("gemma3_text", head_dim=8, intermediate_size=WIDE),
    "Conv1D": lambda: tiny_model("gpt2", n_inner=WIDE, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "experts": lambda: tiny_model("mixtral", num_local_experts=4, output_router_logits=True, intermediate_size=WIDE),
    "LoRA": lambda: scripts.with_lora(tiny_model(intermediate_size=WIDE), target_modules=["up_proj", "down_proj"]),
    "frozen": lambda: scripts.with_lora(tiny_model("gemma3_text", head_dim=8, intermediate_size=WIDE)),
}


def checkpointed(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    return model


class TestTiledMLP(DistributedTest):

    @pytest.mark.parametrize("reentrant", [None, False, True])
    @pytest.mark.parametrize("model", MODELS)
    def test_exact_with_no_activation_wider_than_a_tile(self, model, reentrant):
        batch = packed_batch(0, [11, 15], [3, 23])
        engine = scripts.block_engine(checkpointed(MODELS[model](), reentrant), keys=TILES)
        with TensorsMade() as seen:
            got = engine_step(engine, [batch], scripts.through_the_block)
        assert_same_step(got, plain_step(checkpointed(MODELS[model](), reentrant), [batch]))
        # Each token goes to two experts.
        assert seen.most_rows(WIDE) == (12 if model == "experts" else 6)

    @pytest.mark.parametrize("stage", [0, 1, 2, 3])
    def test_ranks_with_other_numbers_of_tiles_over_several_steps(self, stage):
        plain, engine = tiny_model(), scripts.block_engine(checkpointed(tiny_model(), False), stage, 1, TILES, 0.1)
        for step in range(4):
            samples = [random_batch(step, length=4), random_batch(step + 1, length=9 + 7 * step)]
            got = engine_step(engine, engine.shard_loader(samples[dist.get_rank()::2]))
            assert_same_update(got, plain_step(plain, [samples], token_mean, lr=0.1))

    def test_weights_are_gathered_once_and_not_kept_for_backward(self):

        def gathers(keys):
            engine = scripts.block_engine(tiny_model(), keys=keys)
            with TensorsMade() as seen:
                loss = scripts.through_the_block(engine, random_batch(0))
                assert_sharded(engine.module)
                engine.backward(loss)
            return sum("allgather" in name for name, _ in seen.made)

        assert 0 < gathers(dict(tiled_mlp=1)) <= gathers({})

    def test_a_checkpointed_layer_runs_it_twice_not_three_times(self):
        model, tokens = checkpointed(tiny_model(), False), []
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
        engine_step(scripts.block_engine(model, keys=TILES), [random_batch(0)], scripts.through_the_block)
        # One token shows first what the MLP depends on.
        assert [count for count in tokens if count > 1] == [6, 6] * 2

    def test_lora_on_fused_experts(self):

        def make():
            return scripts.with_lora(MODELS["experts"](),
                                     target_modules=["q_proj"],
                                     target_parameters=["experts.down_proj"])

        batches, engine = [random_batch(0)], scripts.block_engine(make(), 2, keys=TILES)
        assert_same_step(engine_step(engine, batches, scripts.through_the_block), plain_step(make(), batches))

    def test_generate_and_destroy(self):
        ids, model = random_batch(0, length=9)["input_ids"], tiny_model()
        engine = scripts.block_engine(model, keys=dict(TILES, offload_checkpoints=True))
        engine.eval()
        want = tiny_model().to(device()).generate(ids, max_new_tokens=3)
        assert torch.equal(model.generate(ids, max_new_tokens=3), want)
        engine.destroy()
        assert not model.is_gradient_checkpointing and not any("forward" in vars(part) for part in model.modules())

    def test_a_model_without_one(self):
        with pytest.raises(DeepSpeedConfigError, match="has no MLP that is a module of its own"):
            scripts.block_engine(tiny_model("opt", ffn_dim=8, word_embed_proj_dim=32), keys=TILES)


def test_backward_drops_out_what_forward_did():
    mlp, x = nn.Sequential(nn.Dropout(0.5)), torch.ones(1, 50, 4, device=device(), requires_grad=True)
    output = recomputed(TiledCall(mlp, mlp, x, dim=1, size=7), [x])
    torch.rand(3, device=device())
    state = get_accelerator().get_rng_state()
    output.sum().backward()
    assert torch.equal(x.grad, output) and torch.equal(get_accelerator().get_rng_state(), state)


class TestOffloadedCheckpoints(DistributedTest):

    @staticmethod
    def make(model):
        engine = scripts.block_engine(model, keys=dict(TILES, offload_checkpoints=True))
        store = SequenceParallelModel.of(model).memory.offload.store
        # A CPU has no other memory, and these tensors are small, so it would leave them where they are.
        store._should_skip = lambda _: False
        store.use_pin_memory = store.use_streams
        return engine, store

    @pytest.mark.parametrize("reentrant", [None, False, True])
    def test_exact_with_two_forwards_before_backward(self, reentrant):
        batches = [packed_batch(0, [5, 19]), random_batch(1, length=14)]
        want = plain_step(tiny_model(num_hidden_layers=3), [batches],
                          lambda model, both: sum(model(**b).loss for b in both))
        engine, store = self.make(tiny_model(num_hidden_layers=3))
        # As Trainer does, after the engine is built.
        checkpointed(engine.module, reentrant)
        got = engine_step(engine, [batches],
                          lambda engine, both: sum(scripts.through_the_block(engine, b) for b in both))
        assert_same_step(got, want)
        assert store.stats.offloaded_tensors == store.stats.restored_tensors == 5

    @pytest.mark.parametrize("backward", [False, True])
    def test_the_inputs_leave_the_device_and_the_host_keeps_none(self, backward):
        (engine, store), inputs = self.make(tiny_model(num_hidden_layers=6)), []
        for layer in engine.module.model.layers:
            layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        loss = scripts.through_the_block(engine, random_batch(0))
        assert [storage() for storage in inputs[:3]] == [None] * 3
        if backward:
            engine.backward(loss)
        else:
            del loss
        assert not store._tracker and not any(storage() for storage in inputs)

    def test_buffers_of_earlier_lengths_are_freed(self):
        engine, store = self.make(tiny_model())
        for length in (8, 12, 16):
            engine_step(engine, [random_batch(0, length=length)], scripts.through_the_block)
        assert len(store._cpu_buffer_pool) <= 1
