# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A zero.Init or from_pretrained that fails leaves torch and transformers as they were, and the next one works."""

import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

from deepspeed import zero
from unit.common import DistributedTest
from unit.oracle import assert_loaded, assert_same_weights, engine_config, saved, tiny_model
from unit.versions import since

from .test_quantized_loading import GPT_OSS, MXFP4, dequantizing, quantized
from .test_shard_loading import each_route, load
from .test_working_set import Parent, build, init, init_functions


def snapshot():
    owners = [torch, torch.Tensor, torch.distributed, nn.Module, nn.Linear, nn.Embedding, nn.Parameter, nn.functional]
    owners += [nn.init, zero, transformers.PreTrainedModel, transformers.modeling_utils]
    owners += filter(None, [sys.modules.get("transformers.core_model_loading")])
    return dict(
        {
            f"{owner.__name__}.{name}": value
            for owner in owners
            for name, value in vars(owner).items()
        },
        parameter_hooks=list(nn.modules.module._global_parameter_registration_hooks),
        module_hooks=list(nn.modules.module._global_module_registration_hooks),
        modes=torch._C._len_torch_function_stack(),
        dtype=torch.get_default_dtype(),
        depth=zero.partition_parameters.zero_init_context,
        open_init=zero.partition_parameters.top_level_context,
    )


def changed_since(before):
    after = snapshot()
    # In a list, torch.nan equals itself.
    return sorted(name for name in before.keys() | after.keys() if [before.get(name, ...)] != [after.get(name, ...)])


def assert_unchanged(before):
    assert not (changed := changed_since(before)), changed


def failing(owner, name):
    return mock.patch.object(owner, name, side_effect=KeyError("on purpose"))


def fails():
    return pytest.raises(KeyError, match="on purpose")


def edit_and_fail(net):
    net.a.weight.data.zero_()
    raise KeyError("on purpose")


class TestInit(DistributedTest):

    @pytest.mark.parametrize("where", ["entering", "constructor", "leaving"])
    def test_a_plain_module(self, where):
        # The first block of a process imports torch._dynamo, which changes torch for good.
        with init():
            pass
        before, context = snapshot(), init()
        if where == "entering":
            with fails(), failing(context, "_enable_mem_efficient_linear"), context:
                pytest.fail("The block was entered.")
        elif where == "constructor":
            with fails(), context:
                Parent(edit_and_fail)
        else:
            with fails(), failing(context, "_convert_to_zero_parameters"), context:
                nn.Linear(2, 2, device="meta")
        assert_unchanged(before)
        with init():
            net = build(init_functions)
        assert_same_weights(net, build(init_functions))

    def test_a_block_that_quantizes_weights(self):
        options = dict(quantized_initialization=dict(num_bits=4, group_size=4, group_dim=1, symmetric=False))
        before = snapshot()
        with fails(), zero.Init(config_dict_or_path=engine_config(weight_quantization=options)):
            assert "torch.nn.functional.embedding" in changed_since(before)
            raise KeyError("on purpose")
        assert_unchanged(before)


@each_route
class TestFromPretrained(DistributedTest):

    def test_in_the_constructor(self, tmp_path, route):

        class Failing(transformers.Qwen2ForCausalLM):

            def __init__(self, config):
                super().__init__(config)
                Parent(edit_and_fail)

        folder = saved(tiny_model(), tmp_path)
        load(route, folder)
        before = snapshot()
        with fails():
            load(route, folder, Failing)
        assert_unchanged(before)
        assert_loaded(load(route, folder), tiny_model())

    def test_while_the_weights_are_read(self, tmp_path, route):
        folder = saved(tiny_model(), tmp_path)
        load(route, folder)
        before = snapshot()
        with pytest.raises(RuntimeError, match="size mismatch"):
            load(route, folder, intermediate_size=40)
        assert_unchanged(before)
        assert_loaded(load(route, folder), tiny_model())

    @MXFP4
    @pytest.mark.parametrize("where", ["constructor", "quantizer"])
    def test_a_quantized_model(self, tmp_path, route, where):
        from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
        folder = quantized(tmp_path, "mxfp4", "gpt_oss", **GPT_OSS)
        reference = AutoModelForCausalLM.from_pretrained(folder, **dequantizing("mxfp4"))
        load(route, folder, **dequantizing("mxfp4"))
        before = snapshot()
        faults = dict(constructor=failing(type(reference), "post_init"),
                      quantizer=failing(Mxfp4HfQuantizer, "_process_model_before_weight_loading"))
        with fails(), faults[where]:
            load(route, folder, **dequantizing("mxfp4"))
        assert_unchanged(before)
        assert_loaded(load(route, folder, **dequantizing("mxfp4")), reference)


class TestBetweenConstructorAndWeights(DistributedTest):

    def test_the_next_load_is_ordinary_and_removes_the_loader(self, tmp_path):
        """With an HfDeepSpeedConfig no code of DeepSpeed's runs there, so nothing sees the error."""
        folder, leave = saved(tiny_model(), tmp_path), zero.Init.__exit__

        def leave_and_fail(*args):
            leave(*args)
            raise KeyError("on purpose")

        load("hf_config", folder)
        before = snapshot()
        with fails(), mock.patch.object(zero.Init, "__exit__", leave_and_fail):
            load("hf_config", folder)
        assert "PreTrainedModel._load_pretrained_model" in changed_since(before)
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert_unchanged(before)
        assert not any(hasattr(param, "ds_id") for param in model.parameters())
        assert_same_weights(model, tiny_model())


class TestQuantizedAndLeftWhole(DistributedTest):

    @since("4.57", "bitsandbytes that is known to run on any CPU")
    def test_no_zero_init_is_made(self, tmp_path):
        """Making one builds process groups and NVMe buffers."""
        folder = saved(tiny_model(), tmp_path)
        options = dict(quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
        with failing(zero.Init, "__init__"):
            model = load("hf_config", folder, **options)
        assert model.is_quantized and not any(hasattr(param, "ds_id") for param in model.parameters())
