# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shards on NVMe, from loading to resuming."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from deepspeed import zero
from deepspeed.ops.op_builder import AsyncIOBuilder
from unit.common import BUILD_TIMEOUT, DistributedTest
from unit.oracle import (assert_same_weights, engine_config, engine_step, random_batch, saved, sgd_engine, tiny_model,
                         whole_weights)


def wide_model(**options):
    """Only shards of a megabyte or more go to NVMe."""
    return tiny_model(hidden_size=512, intermediate_size=1100, num_hidden_layers=1, **options)


@pytest.mark.slow
@pytest.mark.skipif(not AsyncIOBuilder().is_compatible(), reason="needs libaio")
class TestNvme(DistributedTest):
    exec_timeout = BUILD_TIMEOUT

    def test_load_edit_copy_export_and_resume(self, tmp_path):
        nvme = dict(device="nvme", nvme_path=str(tmp_path / "swap"), buffer_size=2_000_000)
        config = engine_config(zero=dict(offload_param=nvme, offload_optimizer=dict(device="cpu")))
        reference = wide_model()
        folder = saved(reference, tmp_path / "base")
        with zero.Init(config_dict_or_path=config):
            model = AutoModelForCausalLM.from_pretrained(folder)
            for each in (model, reference):
                each.model.layers[0].mlp.up_proj.requires_grad_(False).weight.data.mul_(2)
        assert model.model.layers[0].mlp.up_proj.weight.ds_tensor.final_location == "nvme"
        assert_same_weights(copy.deepcopy(model), reference)

        engine = sgd_engine(model, config)
        engine_step(engine, [random_batch(0)])
        want = whole_weights(model)
        engine.save_pretrained(tmp_path / "export")
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "export"), model)
        engine.save_checkpoint(tmp_path / "checkpoint")
        model.load_state_dict(wide_model(initializer_range=0.1).state_dict())
        engine.load_checkpoint(tmp_path / "checkpoint")
        torch.testing.assert_close(whole_weights(model), want, rtol=0, atol=0)
