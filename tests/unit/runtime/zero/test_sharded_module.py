# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a program does to a sharded model after zero.Init: copy, load, resize, edit and run it."""

import copy

import peft
import pytest
import torch
import transformers
from transformers.integrations import HfDeepSpeedConfig

import deepspeed
from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.utils import safe_get_full_fp32_param
from unit.common import DistributedTest
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, assert_sharded, device, engine_config,
                         engine_step, plain_step, random_batch, sgd_engine, tiny_model, whole_weights)

SETTINGS = {
    "plain": {},
    "persistent": dict(stage3_param_persistence_threshold=100),
    "offload": dict(offload_optimizer=dict(device="cpu"), offload_param=dict(device="cpu")),
    "hpz": dict(zero_hpz_partition_size=2),
}
each_setting = pytest.mark.parametrize("setting", SETTINGS)


def config_of(setting, **extra):
    return engine_config(zero=SETTINGS[setting], **extra)


def sharded(config=None, **sizes):
    """tiny_model, built under zero.Init."""
    weights = tiny_model(**sizes).state_dict()
    with zero.Init(config_dict_or_path=config or engine_config()):
        model = tiny_model(**sizes)
    model.load_state_dict(weights)
    return model


def assert_steps_alike(engine, reference):
    batches = [random_batch(0)]
    assert_same_step(engine_step(engine, batches), plain_step(reference, batches))


def trained(setting):
    """An engine and its reference, after one step."""
    engine, reference = sgd_engine(sharded(config_of(setting)), config_of(setting), lr=1.0), tiny_model()
    assert_steps_alike(engine, reference)
    return engine, reference


class TestDeepcopy(DistributedTest):

    @each_setting
    def test_is_sharded_and_independent(self, setting):
        model = sharded(config_of(setting), tie_word_embeddings=True)
        twin = copy.deepcopy(model)
        assert_loaded(twin, tiny_model(tie_word_embeddings=True))
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        assert_steps_alike(sgd_engine(twin, config_of(setting)), tiny_model(tie_word_embeddings=True))
        assert_loaded(model, tiny_model(tie_word_embeddings=True))

    @each_setting
    def test_of_a_model_in_training(self, setting):
        engine, reference = trained(setting)
        twin, twin_reference = copy.deepcopy(engine.module), copy.deepcopy(reference)
        assert_sharded(twin)
        assert_steps_alike(engine, reference)
        assert_steps_alike(sgd_engine(twin, config_of(setting)), twin_reference)
        assert_steps_alike(engine, reference)

    def test_of_a_peft_model(self):
        model = peft.get_peft_model(sharded(), peft.LoraConfig(target_modules=["q_proj"]))
        for _ in range(2):
            twin = copy.deepcopy(model)
            assert type(twin) is type(model)
            assert_same_weights(twin, model)
            sgd_engine(model, engine_config())

    def test_of_a_gathered_model_is_an_ordinary_one(self):
        engine, reference = trained("plain")
        with zero.GatheredParameters(engine.parameters()):
            twin = copy.deepcopy(engine.module)
        if dist.get_rank() == 0:
            assert_same_step(plain_step(twin, [random_batch(1)]), plain_step(reference, [random_batch(1)]))


class TestLoadStateDict(DistributedTest):

    @each_setting
    @pytest.mark.parametrize("assign", [False, True])
    def test_into_a_model_in_training(self, setting, assign):
        engine, _ = trained(setting)
        engine.module.load_state_dict(tiny_model().state_dict(), assign=assign)
        assert_steps_alike(engine, tiny_model())

    def test_ranks_may_load_in_turns(self):
        model, reference = sharded(), tiny_model(initializer_range=0.1)
        for rank in range(2):
            if rank == dist.get_rank():
                model.load_state_dict(reference.state_dict())
            dist.barrier()
        assert_steps_alike(sgd_engine(model, engine_config()), reference)

    @pytest.mark.parametrize("strict", [False, True])
    def test_placeholders_are_refused(self, strict):
        model = sharded()
        with pytest.raises(RuntimeError, match="lm_head.weight is an empty ZeRO-3 placeholder"):
            model.load_state_dict(model.state_dict(), strict=strict)
        assert_loaded(model, tiny_model())

    def test_a_wrong_shape_is_refused(self):
        with pytest.raises(RuntimeError, match=r"size mismatch for lm_head.weight.*\(32, 96\).*\(96, 32\)"):
            sharded().load_state_dict({"lm_head.weight": torch.ones(32, 96)}, strict=False)

    def test_on_rank_0_alone_is_refused(self):
        model, weights = sharded(), tiny_model().state_dict()
        if dist.get_rank() == 0:
            model.load_state_dict(weights)
        with pytest.raises(RuntimeError, match="loaded on only some ranks.*modifier_rank=0"):
            sgd_engine(model, engine_config())

    def test_on_rank_0_alone_is_refused_in_training(self):
        engine, reference = trained("plain")
        if dist.get_rank() == 0:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"\[1\].*on every rank"):
                patch.setenv("DS_LONE_RANK_TIMEOUT", "0.2")
                engine.module.load_state_dict(tiny_model().state_dict())
        assert_steps_alike(engine, reference)
        engine.module.load_state_dict(tiny_model().state_dict())
        assert_same_weights(engine.module, tiny_model())


class TestResize(DistributedTest):

    @pytest.mark.parametrize("hf_config", [False, True])
    @pytest.mark.parametrize("tied, arguments, rows", [
        (False, dict(new_num_tokens=101), 101),
        (True, dict(new_num_tokens=101, mean_resizing=False), 101),
        (True, dict(pad_to_multiple_of=64), 128),
    ])
    def test_keeps_the_old_rows_and_trains(self, hf_config, tied, arguments, rows):
        model, reference = sharded(tie_word_embeddings=tied), tiny_model(tie_word_embeddings=tied)
        alive = hf_config and HfDeepSpeedConfig(engine_config())
        torch.manual_seed(dist.get_rank())
        model.resize_token_embeddings(**arguments)
        del alive
        weights = whole_weights(model)
        for name, old in whole_weights(reference).items():
            assert torch.equal(weights[name][:len(old)], old)
        assert model.config.vocab_size == len(weights["model.embed_tokens.weight"]) == rows
        reference.resize_token_embeddings(rows)
        reference.load_state_dict(weights, strict=not tied)
        assert_steps_alike(sgd_engine(model, engine_config()), reference)

    def test_inside_the_block_with_a_bias(self):
        models = []
        for enabled in (True, False):
            torch.manual_seed(0)
            with zero.Init(config_dict_or_path=engine_config(), enabled=enabled), device():
                config = transformers.BertConfig(vocab_size=20, hidden_size=12, num_hidden_layers=1)
                models.append(transformers.BertForMaskedLM(config))
                models[-1].resize_token_embeddings(23, mean_resizing=False)
        assert_sharded(models[0])
        assert_same_weights(*models)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_after_initialize(self, stage):
        engine = sgd_engine(tiny_model(), engine_config(stage))
        assert engine.module.resize_token_embeddings(96) is engine.module.model.embed_tokens
        with pytest.raises(RuntimeError, match="before deepspeed.initialize"):
            engine.module.resize_token_embeddings(101)
        assert_steps_alike(engine, tiny_model())
        engine.destroy()
        assert engine.module.resize_token_embeddings(101).num_embeddings == 101


class TestEdits(DistributedTest):

    @each_setting
    def test_survive_a_step_and_a_checkpoint(self, tmp_path, setting):
        engine, reference = trained(setting)
        for model in (engine.module, reference):
            params = [model.lm_head.weight, model.model.norm.weight]
            with zero.GatheredParameters(params, modifier_rank=0):
                for param in params if dist.get_rank() == 0 or model is reference else ():
                    param.data[::3] = 0.25
        engine.save_checkpoint(tmp_path)
        assert_steps_alike(engine, copy.deepcopy(reference))
        engine.load_checkpoint(tmp_path)
        assert_steps_alike(engine, reference)

    def test_leave_the_precision_of_other_elements(self):
        config = engine_config(bf16=dict(enabled=True))
        engine = sgd_engine(sharded(config), config, lr=1e-3)
        engine_step(engine, [random_batch(0)])
        weight = engine.module.lm_head.weight
        want = safe_get_full_fp32_param(weight).clone()
        assert not torch.equal(want, want.bfloat16().float())
        with zero.GatheredParameters(weight, modifier_rank=0):
            weight.data[5] = want[5] = 2.0
        assert torch.equal(safe_get_full_fp32_param(weight), want)

    @pytest.mark.parametrize("write", ["data", "init", "assign"])
    def test_that_would_be_discarded_are_named(self, write):
        engine = sgd_engine(sharded(), engine_config(zero=dict(enable_sanity_checks=True)))
        weight = engine.module.lm_head.weight
        whole_weights(engine.module)
        with pytest.raises(RuntimeError, match="of lm_head.weight inside.*modifier_rank=0"):
            with zero.GatheredParameters(engine.parameters()):
                if dist.get_rank() == 0 and write == "data":
                    weight.data[-1, -1] += 1
                elif write == "init":
                    torch.nn.init.zeros_(weight)
                elif write == "assign":
                    weight.data = weight.data + 1
        assert_loaded(engine.module, tiny_model())


class TestForward(DistributedTest):

    def test_without_an_engine_a_kernel_that_reads_memory_is_explained(self):
        model = sharded()
        model.lm_head.forward = lambda hidden: hidden / model.lm_head.weight.untyped_storage().nbytes()**-1
        with pytest.raises(ZeroDivisionError, match="^This model's parameters are sharded.*deepspeed.initialize"):
            model(**random_batch(0))

    def test_without_an_engine_each_operation_gathers(self):
        model, batch = sharded(), random_batch(0)
        want = tiny_model().to(device())(**batch).loss
        for _ in range(2):
            for part in (model, copy.deepcopy(model)):
                torch.testing.assert_close(part(**batch).loss, want)
                assert not any(param.numel() for param in part.parameters())
            with zero.GatheredParameters(model.parameters()), torch.no_grad():
                torch.testing.assert_close(model(**batch).loss, want)
            engine = deepspeed.initialize(model=model, config=engine_config())[0]
            with torch.no_grad():
                torch.testing.assert_close(engine(**batch).loss, want)
            engine.destroy()
