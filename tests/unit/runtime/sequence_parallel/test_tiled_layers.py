# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A checkpointed decoder layer in tiles gives plain PyTorch's step, or falls back to a tiled MLP and says so."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.attention import register_attention_strategy
from deepspeed.runtime.sequence_parallel.memory import tiled_layers
from deepspeed.runtime.sequence_parallel.memory.layer_passes import LayerPasses
from deepspeed.verify.oracle import relative_errors
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, each_document_alone, engine_step, packed_batch, plain_step, random_batch,
                         tiny_model)
from unit.util import TensorsMade

from .families import FAMILIES
from .scripts import block_engine, on_rank_0, through_the_block, with_lora
from .test_attention import BATCHES, MODELS
from .test_strategies import GatherEverything

KEYS = dict(tiled_mlp=10, offload_checkpoints=True)
TILED = {
    **{name: MODELS[name] for name in ("full", "window on some layers", "9 and 3 heads", "narrow values")},
    "positions that are added": MODELS["no key head count"],
    "sinks and experts": ("gpt_oss", FAMILIES["gpt_oss"]),
    "a gate beside the queries": ("qwen3_5_text", dict(head_dim=8, layer_types=["full_attention"] * 2)),
    "an MLP beside attention": ("cohere", {}),
}  # yapf: disable


def tiled_step(model, batches, script=through_the_block, keys=None, **options):
    """The step, how many layer calls ran in tiles, and what was said of the others."""
    engine = block_engine(model, keys=KEYS | (keys or {}), **options)
    with (mock.patch.object(LayerPasses, "values", autospec=True, side_effect=LayerPasses.values) as
          values, mock.patch.object(tiled_layers, "log_dist_once") as said):
        step = engine_step(engine, batches, script)
    return step, values.call_count, " ".join(call.args[0] for call in said.mock_calls)


def assert_exact(make, batches, *, calls=2, says="", **options):
    want = plain_step(make(), batches)
    got, count, said = tiled_step(make(), batches, **options)
    assert_same_step(got, want)
    assert count == calls and says in said and bool(says) == bool(said), said


def with_change(change):
    """A model whose first layer `change` is given."""

    def make():
        model = tiny_model()
        change(model.model.layers[0])
        return model

    return make


class TestTiledLayers(DistributedTest):

    @pytest.mark.parametrize("name", TILED)
    def test_it_is_exact(self, name):
        kind, sizes = TILED[name]
        batches = [BATCHES["packed"]()]
        want = plain_step(tiny_model(kind, **sizes), batches, each_document_alone)
        got, count, said = tiled_step(tiny_model(kind, **sizes), batches)
        assert_same_step(got, want)
        assert (count, said) == (2, "")

    @pytest.mark.parametrize("data", ["plain", "padded", "odd"])
    def test_any_batch(self, data):
        assert_exact(tiny_model, [BATCHES[data]()])

    @pytest.mark.parametrize("stage", [0, 2, 3])
    def test_accumulation_with_lora(self, stage):

        def make():
            return with_lora(tiny_model(), target_modules=["q_proj", "down_proj"])

        batches = [random_batch(seed) for seed in range(3)]
        want = plain_step(make(), batches)
        engine = block_engine(make(), stage, keys=KEYS, gradient_accumulation_steps=3)
        got = engine_step(engine, engine.shard_loader(on_rank_0(*batches)), lambda _, mine: engine(**mine).loss)
        assert_same_step(got, want)

    def test_reentrant_checkpoints(self):

        def make():
            (model := tiny_model()).gradient_checkpointing_enable(dict(use_reentrant=True))
            return model

        assert_exact(make, [random_batch(0)], calls=4)

    def test_a_strategy_of_the_users(self):
        register_attention_strategy("gather", GatherEverything())
        assert_exact(tiny_model, [random_batch(0)], keys=dict(attention_strategy="gather"))

    def test_replicas_of_one_rank_with_unlike_batches(self):
        batches = [random_batch(0, length=7), packed_batch(1, [5, 12, 14])]
        want = plain_step(
            tiny_model(), [batches], lambda model, both: each_document_alone(
                model, {key: torch.cat([batch[key] for batch in both], 1)
                        for key in both[0]}))

        def script(engine, both):
            (mine, ) = engine.shard_loader([both[dist.get_rank()]])
            return engine(**mine).loss

        got, count, _ = tiled_step(tiny_model(), [batches], script, size=1)
        assert count == 2 and max(relative_errors(got.update, want.update).values()) < 1e-4

    @pytest.mark.parametrize(
        "precision", [dict(bf16=dict(enabled=True)),
                      dict(torch_autocast=dict(enabled=True, dtype="bfloat16"))],
        ids=["bf16", "autocast"])
    def test_16_bits_are_as_close_as_without_tiles(self, precision):
        batches, make = [random_batch(0, length=64)], lambda: tiny_model(initializer_range=0.1)
        want, errors = plain_step(make(), batches), []
        for tiled in (False, True):
            got, count, _ = tiled_step(make(), batches, keys=dict(tiled_layers=tiled), **precision)
            assert count == 2 * tiled
            errors.append(sum(relative_errors(got.update, want.update).values()))
        assert errors[1] < 1.3 * errors[0]

    def test_the_gradient_is_that_of_the_dropout_that_was_drawn(self):
        model = tiny_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.0, attention="eager")
        model = with_lora(model, target_modules=["c_attn"], lora_dropout=0.3, fan_in_fan_out=True).train()
        engine = block_engine(model, stage=0, keys=KEYS)
        (mine, ) = engine.shard_loader(on_rank_0(random_batch(0)))

        def loss():
            torch.manual_seed(3)
            return engine(**mine).loss

        engine.backward(first := loss())
        assert engine(**mine).loss != first
        grads = {param: param.grad.clone() for param in model.parameters() if param.requires_grad}
        norm, ends = torch.cat([grad.flatten() for grad in grads.values()]).norm(), []
        for step in (0.01, -0.02):
            for param, grad in grads.items():
                param.data += step * grad / norm
            ends.append(loss().item())
        assert (ends[0] - ends[1]) / 0.02 == pytest.approx(norm.item(), rel=0.01)

    def test_projections_run_once_in_forward_and_nothing_wide_is_whole(self):
        sizes = dict(num_attention_heads=8, num_key_value_heads=8, head_dim=14)
        engine = block_engine(tiny_model(**sizes, num_hidden_layers=1), stage=0, keys=KEYS)
        (mine, ) = engine.shard_loader(on_rank_0(random_batch(0, length=200)))
        engine.backward(engine(**mine).loss)
        with TensorsMade() as forward:
            loss = engine(**mine).loss
        with TensorsMade() as backward:
            engine.backward(loss)
        assert sum(name.endswith("mm") and shape == (10, 112) for name, shape in forward.made) == 3 * 10
        assert backward.most_rows(48) == 10 and not any(shape[-2:] == (100, 112) for _, shape in backward.made)


class TestFallingBack(DistributedTest):

    def test_a_hook_inside_sees_the_slice_once(self):
        lengths = []

        def script(engine, batch):
            projection = engine.module.model.layers[0].self_attn.q_proj
            with projection.register_forward_hook(lambda _, __, output: lengths.append(output.shape[1])):
                return through_the_block(engine, batch)

        assert_exact(tiny_model, [random_batch(0)], calls=1, says="hooks", script=script)
        assert lengths == [12]

    def test_a_forward_on_one_replica_alone_waits_for_nobody(self):
        engine = block_engine(tiny_model(), stage=2, size=1, keys=KEYS)
        with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
            assert dist.get_rank() or engine.module(**random_batch(0)).loss.requires_grad

    def test_hidden_states_are_no_obstacle(self):

        def script(engine, batch):
            (mine, ) = engine.shard_loader(on_rank_0(batch))
            output = engine(**mine, output_hidden_states=True)
            assert [state.shape[1] for state in output.hidden_states] == [12] * 3
            return output.loss

        assert_exact(tiny_model, [random_batch(0)], script=script)

    def test_a_router_loss(self):

        def make():
            return tiny_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)

        assert_exact(make, [random_batch(0)], calls=0, says="outputs read")

    def test_an_adapter_inside(self):
        kind, sizes = MODELS["chunks and temperature"]
        assert_exact(lambda: tiny_model(kind, **sizes), [random_batch(0)], calls=1, says="LayerAdapter")

    def test_a_layer_that_keeps_a_result(self):

        def change(layer):
            norm, own = layer.input_layernorm, layer.input_layernorm.forward
            norm.forward = lambda hidden: (setattr(norm, "latest", hidden.detach()), own(hidden))[1]

        assert_exact(with_change(change), [random_batch(0)], calls=1, says="changes its own state")

    def test_a_weight_from_outside(self):

        def make():
            model = tiny_model()
            own = (norm := model.model.layers[0].input_layernorm).forward
            norm.forward = lambda hidden: own(hidden) * model.model.norm.weight
            return model

        assert_exact(make, [random_batch(0)], calls=1, says="not its own parameter", stage=0)

    def test_a_checkpoint_inside(self):

        def change(layer):
            own = layer.self_attn.forward
            layer.self_attn.forward = lambda **kwargs: checkpoint(own, use_reentrant=False, **kwargs)

        assert_exact(with_change(change), [random_batch(0)], calls=1, says="checkpoint inside")


class TestPastTheHeadCount(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("name", ["window on some layers", "sinks and experts"])
    def test_with_gathered_keys(self, name):
        kind, sizes = TILED[name]
        assert_exact(lambda: tiny_model(kind, **sizes), [BATCHES["plain"]()], keys=dict(ulysses_size=2, tiled_mlp=4))
