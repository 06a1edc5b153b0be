# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3 with the settings that a sequence_parallel block fits to the model: the same steps, and less held."""

from unittest import mock

import pytest
import torch

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.memory import zero_defaults
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.hooks import layer_units
from deepspeed.verify.oracle import relative_errors
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, device, engine_step, model_loss, packed_batch, plain_step, random_batch,
                         sgd_engine, tiny_model, whole_weights)
from unit.util import RecordOps

from .families import FAMILIES
from .scripts import on_rank_0, through_the_block, with_lora


def config(keys=None, **zero):
    return dict(train_micro_batch_size_per_gpu=1,
                gradient_clipping=0.0,
                zero_allow_untested_optimizer=True,
                sequence_parallel=dict(size=dist.get_world_size(), **keys or {}),
                zero_optimization=dict(stage=3, **zero))


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    return model


MODELS = {
    "plain": tiny_model,
    "checkpointed": lambda: checkpointed(tiny_model()),
    "reentrant": lambda: checkpointed(tiny_model(), True),
    "lora": lambda: with_lora(checkpointed(tiny_model()), target_modules=["v_proj", "up_proj"]),
    "experts": lambda: checkpointed(tiny_model("gpt_oss", **FAMILIES["gpt_oss"])),
    "a convolution": lambda: checkpointed(tiny_model("lfm2", **FAMILIES["lfm2"])),
}


def gathered(model):
    return sum(param.numel() for param in model.parameters())


class TestUnits(DistributedTest):

    @pytest.mark.parametrize("name", MODELS)
    @pytest.mark.parametrize("keys", [{}, dict(tiled_mlp=5)], ids=["whole", "tiled"])
    def test_three_steps_are_exact(self, name, keys):
        plain, engine = MODELS[name](), sgd_engine(MODELS[name](), config(keys), lr=0.1)
        assert name == "experts" or sum(map(layer_units.is_unit, engine.module.modules())) == 2
        for seed in range(3):
            batches = [random_batch(seed)]
            assert_same_step(engine_step(engine, batches, through_the_block), plain_step(plain, batches, lr=0.1))

    @pytest.mark.parametrize("by_name", [False, True], ids=["by place", "by name"])
    def test_a_rank_holds_only_a_few_layers(self, by_name):
        model, most = tiny_model(num_hidden_layers=12), []
        layer_size = gathered(model.model.layers[0])
        for layer in model.model.layers:
            if by_name:
                layer.register_forward_pre_hook(lambda _, args, kwargs: ((), dict(kwargs, hidden_states=args[0])),
                                                with_kwargs=True)
            layer.mlp.register_forward_hook(lambda _, __, output: most.append(gathered(model)) or output.register_hook(
                lambda _: most.append(gathered(model))) and None)
        engine = sgd_engine(model, config(), lr=0.01)
        engine_step(engine, [random_batch(seed) for seed in range(4)], through_the_block)
        assert len(most) == 4 * 24 and max(most) < 5 * layer_size

    @pytest.mark.parametrize("zero", [{}, dict(stage3_prefetch_bucket_size=100)], ids=["units", "modules"])
    @pytest.mark.parametrize("checkpoints", [False, True])
    def test_two_forwards_before_one_backward_release_both_times(self, zero, checkpoints):

        def make():
            model = tiny_model(num_hidden_layers=12, initializer_range=0.1)
            return checkpointed(model) if checkpoints else model

        def both(loss_of):
            return lambda model, seed: sum(loss_of(model, random_batch(seed + other)) for other in (0, 9))

        def note(_, __, output):
            output.register_hook(lambda _: most.append(gathered(model)))

        plain, model, most = make(), make(), []
        model.model.embed_tokens.register_forward_hook(note)
        engine = sgd_engine(model, config(**zero), lr=0.1)
        for seed in range(3):
            want = plain_step(plain, [seed], both(model_loss), lr=0.1)
            assert_same_step(engine_step(engine, [seed], both(through_the_block)), want)
        assert max(most) < gathered(plain) / 4

    def test_weights_can_be_gathered_after_a_forward_without_a_backward(self):
        engine = sgd_engine(tiny_model(num_hidden_layers=6),
                            config(stage3_max_live_parameters=10**9, stage3_max_reuse_distance=0),
                            lr=0.01)
        for seed in range(4):
            engine.backward(through_the_block(engine, random_batch(seed)))
            engine.step()
        before = whole_weights(engine.module)
        with torch.no_grad():
            through_the_block(engine, random_batch(0))
        assert any(param.ds_status.name == "INFLIGHT" for param in engine.module.parameters())
        torch.testing.assert_close(whole_weights(engine.module), before, rtol=0, atol=0)
        assert engine_step(engine, [random_batch(0)], through_the_block).update["lm_head.weight"].any()

    def test_parameters_on_nvme_get_no_units(self):
        settings = DeepSpeedZeroConfig(stage=3, offload_param=dict(device="nvme"))
        zero_defaults.fit_to_layers(settings, model := tiny_model())
        assert not any(map(layer_units.is_unit, model.modules()))

    @pytest.mark.parametrize("name", ["plain", "checkpointed"])
    def test_a_loss_from_inside_a_layer(self, name):

        def inner(model, call):
            outputs = []
            with model.model.layers[1].self_attn.register_forward_hook(
                    lambda _, __, output: outputs.append(output[0])):
                call()
            return outputs[0].square().mean()

        def script(engine, batch):
            (mine, ) = engine.shard_loader(on_rank_0(batch))
            return deepspeed.sequence_parallel_loss(inner(engine.module, lambda: engine(**mine)), mine["input_ids"])

        batches = [random_batch(0)]
        want = plain_step(MODELS[name](), batches, lambda model, batch: inner(model, lambda: model(**batch)))
        assert_same_step(engine_step(sgd_engine(MODELS[name](), config()), batches, script), want)

    @pytest.mark.parametrize("keys", [{}, dict(tiled_mlp=5)], ids=["whole", "tiled"])
    def test_a_hook_on_one_rank_alone(self, keys):
        model, batches = checkpointed(tiny_model()), [packed_batch(0, [5, 12, 7])]
        want = plain_step(tiny_model(), batches)
        if dist.get_rank() == 0:
            model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
        assert_same_step(engine_step(sgd_engine(model, config(keys)), batches, through_the_block), want)

    def test_the_configs_own_values_stay(self):
        engine = sgd_engine(tiny_model(), config(stage3_prefetch_bucket_size=100, reduce_bucket_size=10**6))
        assert (engine.zero_prefetch_bucket_size(), engine.zero_reduce_bucket_size()) == (100, 10**6)
        assert engine.zero_max_reuse_distance() < 10**5 and not any(map(layer_units.is_unit, engine.module.modules()))

    @pytest.mark.skipif(not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"), reason="an older torch")
    def test_a_checkpoint_skips_its_last_product(self):
        engine = sgd_engine(checkpointed(tiny_model()), config())
        loss = through_the_block(engine, random_batch(0))
        with engine.module.model.layers[0].mlp.down_proj.register_forward_hook(mock.Mock(side_effect=AssertionError)):
            with RecordOps() as recorded:
                engine.backward(loss)
        # Each layer's 7 products have two gradients, and all but one run again.
        assert sum(name in ("aten::mm", "aten::addmm") for name in recorded.names) == 2 * (14 + 6)


class TestFusedAdam(DistributedTest):

    @pytest.mark.parametrize("options", [{}, dict(foreach=False)], ids=["free", "chosen"])
    def test_the_steps_and_the_groups_are_the_optimizers_own(self, tmp_path, options):

        def adam(model):
            return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options)

        def make():
            return deepspeed.initialize(model=(model := tiny_model()), optimizer=adam(model), config=config())[0]

        optimizer, engine = adam(plain := tiny_model().to(device())), make()
        for seed in range(3):
            plain(**random_batch(seed)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with RecordOps() as recorded:
                engine_step(engine, [random_batch(seed)], through_the_block)
            assert ("aten::_fused_adamw_" in recorded.names) == (not options and device().type in ("cpu", "cuda"))
            assert engine.optimizer.param_groups[0]["fused"] is None
            if seed == 0:
                engine.save_checkpoint(tmp_path)
                (engine := make()).load_checkpoint(tmp_path)
        assert max(relative_errors(whole_weights(engine.module), whole_weights(plain)).values()) < 1e-4
