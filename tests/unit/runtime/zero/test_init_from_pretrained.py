# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""from_pretrained inside a zero.Init, with no HfDeepSpeedConfig."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled

from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from unit.common import DistributedTest
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, engine_config, engine_step, plain_step,
                         random_batch, saved, sgd_engine, tiny_model, whole_weights)
from unit.util import ensure_mpu
from unit.versions import before, in_dtype


class TestLoad(DistributedTest):

    @pytest.mark.parametrize("tied", [False, True])
    @pytest.mark.parametrize("setting", ["bare", "config", "mpu", "cpu", "pinned"])
    def test_loads_sharded_and_trains(self, tmp_path, setting, tied):
        reference = tiny_model(tie_word_embeddings=tied)
        folder = saved(reference, tmp_path)
        ensure_mpu()
        arguments = {
            "bare": {},
            "config": dict(config_dict_or_path=engine_config()),
            "mpu": dict(config_dict_or_path=engine_config(), mpu=parallel_state_sp),
            "cpu": dict(remote_device="cpu"),
            "pinned": dict(remote_device="cpu", pin_memory=True),
        }[setting]
        with zero.Init(**arguments):
            model = AutoModelForCausalLM.from_pretrained(folder)

        assert_loaded(model, reference)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        if "remote_device" in arguments:
            assert {param.ds_tensor.device.type for param in model.parameters()} == {"cpu"}
        batches = [random_batch(0)]
        assert_same_step(engine_step(sgd_engine(model, engine_config()), batches), plain_step(reference, batches))

    @pytest.mark.world_size(3)
    @pytest.mark.parametrize("kind, sizes", [
        ("gemma3_text", dict(head_dim=8)),
        ("mixtral", dict(num_local_experts=2)),
        ("llama", {
            "rope_scaling" if before("5") else "rope_parameters": dict(rope_type="yarn", factor=4.0, rope_theta=1e4)
        }),
    ])
    def test_bf16_checkpoints_in_several_files(self, tmp_path, kind, sizes):
        folder = saved(tiny_model(kind, **sizes).bfloat16(), tmp_path, max_shard_size="10KB")
        with zero.Init():
            model = AutoModelForCausalLM.from_pretrained(folder, **in_dtype("auto"))
        assert_loaded(model, AutoModelForCausalLM.from_pretrained(folder, **in_dtype("auto")))

    @pytest.mark.parametrize("arguments, dtype", [
        (dict(dtype=torch.float32), torch.float32),
        (dict(config_dict_or_path=engine_config(bf16={"enabled": True})), torch.bfloat16),
    ])
    def test_a_dtype_given_to_zero_init_wins(self, tmp_path, arguments, dtype):
        folder = saved(tiny_model("gemma3_text", head_dim=8).half(), tmp_path)
        with zero.Init(**arguments):
            model = AutoModelForCausalLM.from_pretrained(folder)
        assert_loaded(model, AutoModelForCausalLM.from_pretrained(folder, **in_dtype(dtype)))

    @pytest.mark.parametrize("arguments", [{}, dict(config_dict_or_path=engine_config(bf16={"enabled": "auto"}))])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_an_open_dtype_is_settled_at_initialize(self, tmp_path, arguments, dtype):
        folder = saved(tiny_model(), tmp_path)
        with zero.Init(**arguments):
            model = nn.Sequential(AutoModelForCausalLM.from_pretrained(folder), nn.Linear(4, 4))
        sgd_engine(model, engine_config(bf16={"enabled": dtype == torch.bfloat16}))
        assert {param.ds_tensor.dtype for param in model.parameters()} == {dtype}
        assert_same_weights(model[0], tiny_model().to(dtype))

    def test_a_new_head_is_initialised(self, tmp_path):
        folder = saved(tiny_model(), tmp_path)
        torch.manual_seed(dist.get_rank())
        with zero.Init():
            model, info = transformers.AutoModelForSequenceClassification.from_pretrained(folder,
                                                                                          num_labels=16,
                                                                                          output_loading_info=True)
        assert set(info["missing_keys"]) == {"score.weight"}
        assert whole_weights(model)["score.weight"].std().item() == pytest.approx(0.2, rel=0.2)
        assert_same_weights(model.model, tiny_model().model)

    def test_a_tied_pair_that_differs_in_the_checkpoint(self, tmp_path):
        """transformers 5 leaves the two apart, and 4 keeps the embeddings."""
        reference = tiny_model()
        folder = saved(reference, tmp_path)
        with zero.Init():
            model = AutoModelForCausalLM.from_pretrained(folder, tie_word_embeddings=True)
        if before("5"):
            reference = AutoModelForCausalLM.from_pretrained(folder, tie_word_embeddings=True)
        assert_loaded(model, reference)

    def test_inside_a_constructor_and_nested_blocks(self, tmp_path):
        folder = saved(tiny_model(), tmp_path)

        class Pair(nn.Module):

            def __init__(self):
                super().__init__()
                self.first = AutoModelForCausalLM.from_pretrained(folder)
                with zero.Init():
                    self.second = transformers.Qwen2ForCausalLM.from_pretrained(folder)
                self.head = nn.Linear(4, 4)

        with zero.Init(dtype=torch.float32):
            pair = Pair()
        assert_loaded(pair.first, tiny_model())
        assert_loaded(pair.second, tiny_model())
        assert pair.head.weight.ds_tensor.numel() == 8

    @pytest.mark.parametrize("inside_a_block", [False, True])
    def test_with_an_hf_deepspeed_config(self, tmp_path, inside_a_block):
        reference = tiny_model()
        folder = saved(reference, tmp_path)
        config = HfDeepSpeedConfig(engine_config())
        with zero.Init(config_dict_or_path=config.config, enabled=inside_a_block):
            model = AutoModelForCausalLM.from_pretrained(folder)
        assert_loaded(model, reference)
        assert is_deepspeed_zero3_enabled()


class TestAfterwards(DistributedTest):

    @pytest.mark.parametrize("fails", [False, True])
    def test_later_models_are_ordinary(self, tmp_path, fails):
        reference = tiny_model()
        folder = saved(reference, tmp_path)
        from_pretrained, init = vars(transformers.PreTrainedModel)["from_pretrained"], zero.Init
        try:
            with zero.Init():
                transformers.Qwen2ForCausalLM.from_pretrained(folder, **({"no_such_argument": 1} if fails else {}))
        except TypeError:
            assert fails

        model = AutoModelForCausalLM.from_pretrained(folder)
        assert not any(hasattr(param, "ds_id") for param in model.parameters())
        assert_same_weights(model, reference)
        assert vars(transformers.PreTrainedModel)["from_pretrained"] is from_pretrained and zero.Init is init
        assert not is_deepspeed_zero3_enabled() and torch.get_default_dtype() == torch.float32

    def test_a_class_that_is_decorated_inside_the_block_keeps_its_decoration(self):
        """Auto classes import a model's code when it is first used, so inside the block."""

        def decorate(cls):
            plain_init = cls.__init__

            def init(self):
                plain_init(self)
                self.decorated = True

            cls.__init__ = init
            return cls

        with zero.Init():

            @decorate
            class Layer(nn.Linear):

                def __init__(self):
                    super().__init__(2, 2)

        ordinary = Layer()
        with zero.Init():
            sharded = Layer()
        assert ordinary.decorated and sharded.decorated
        assert (ordinary.weight.numel(), sharded.weight.numel()) == (4, 0)


FRESH_PROCESS = """
import sys, torch, deepspeed
assert "transformers" not in sys.modules
with deepspeed.zero.Init():
    assert "transformers" not in sys.modules
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    from transformers import AutoModelForCausalLM
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert model.lm_head.weight.ds_tensor.numel() == model.lm_head.weight.ds_numel // 2
with torch.device("meta"):
    assert torch.ones(1).is_meta
"""


@pytest.mark.slow
class TestFreshProcess(DistributedTest):
    init_distributed = False

    def test_transformers_is_first_imported_inside_the_block(self, tmp_path):
        folder = tmp_path / os.environ["RANK"]
        tiny_model().save_pretrained(folder)
        subprocess.run([sys.executable, "-c", FRESH_PROCESS, folder], check=True)
