# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shards on NVMe, from loading to resuming."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import deepspeed
from deepspeed import zero
from deepspeed.ops.op_builder import AsyncIOBuilder
from unit.common import BUILD_TIMEOUT, DistributedTest
from unit.oracle import (assert_same_weights, engine_config, engine_step, random_batch, saved, sgd_engine, tiny_model,
                         whole_weights)
from unit.runtime.saving.scripts import on_rank_0, saved_by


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


def adam_engine(folder, device, scale):
    """Its vectors are too small for NVMe, and stay in memory."""
    model = wide_model(initializer_range=scale)
    groups = [dict(params=[param for param in model.parameters() if param.ndim == dims]) for dims in (2, 1)]
    config = engine_config(zero=dict(offload_optimizer=dict(device=device, nvme_path=str(folder))),
                           optimizer=dict(type="AdamW", params=dict(lr=0.01, eps=0.01)))
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def after(engine, steps):
    for _ in range(steps):
        engine.backward(engine(**random_batch(0)).loss)
        engine.step()
    return whole_weights(engine.module)


def save_all(folder):
    for device in ("nvme", "cpu"):
        weights = after(engine := adam_engine(folder / "swap", device, 0.02), 2)
        engine.save_checkpoint(folder / device, async_save=True)
        on_rank_0(torch.save, (weights, after(engine, 2)), folder / f"want_{device}")
        engine.wait_for_checkpoint()


@pytest.fixture(scope="module")
def saved_on_2_ranks(tmp_path_factory):
    return saved_by(tmp_path_factory, 2, save_all, BUILD_TIMEOUT)


@pytest.mark.slow
@pytest.mark.skipif(not AsyncIOBuilder().is_compatible(), reason="needs libaio")
@pytest.mark.parametrize("world_size", [2, 3])
class TestOptimizerOnNvme(DistributedTest):
    exec_timeout = BUILD_TIMEOUT

    @pytest.mark.parametrize("was, now, steps", [("nvme", "nvme", 0), ("nvme", "nvme", 1), ("nvme", "cpu", 0),
                                                 ("cpu", "nvme", 0)])
    def test_resume(self, saved_on_2_ranks, tmp_path, world_size, was, now, steps):
        saved, later = torch.load(saved_on_2_ranks / f"want_{was}")
        after(engine := adam_engine(tmp_path, now, 0.1), steps)
        engine.load_checkpoint(saved_on_2_ranks / was, load_module_only=True)
        torch.testing.assert_close(after(engine, 0), saved, rtol=0, atol=0)
        after(engine, steps)
        engine.load_checkpoint(saved_on_2_ranks / was)
        torch.testing.assert_close(after(engine, 2), later, rtol=0, atol=0 if (world_size, was) == (2, now) else 1e-5)
