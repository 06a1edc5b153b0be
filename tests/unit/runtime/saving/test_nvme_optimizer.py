# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An optimizer on NVMe resumes whole, on any ranks."""

import pytest
import torch

import deepspeed
from deepspeed.ops.op_builder import AsyncIOBuilder
from unit.common import BUILD_TIMEOUT, DistributedTest, saved_by
from unit.oracle import (engine_config, random_batch, whole_weights)
from unit.runtime.saving.scripts import on_rank_0
from unit.runtime.saving.test_nvme import wide_model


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
