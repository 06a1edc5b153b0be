# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""deepspeed.initialize shards a model that was built without zero.Init."""

from unittest import mock

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.construction.placement import move_all_but_parameters
from unit.common import DistributedTest
from unit.oracle import assert_same_step, engine_config, engine_step, plain_step, random_batch, sgd_engine, tiny_model


def test_buffers_move_and_parameters_stay():
    module = nn.BatchNorm1d(3)
    move_all_but_parameters(module, torch.device("meta"))
    assert all(buffer.is_meta for buffer in module.buffers())
    assert not any(param.is_meta for param in module.parameters())


class TestInitialize(DistributedTest):

    @pytest.mark.parametrize("offload", [False, True])
    def test_one_parameter_at_a_time(self, offload):
        model = tiny_model()
        originals = {param.data_ptr(): param for param in model.parameters()}
        moved, whole_on_device = [], []
        move = torch.Tensor.to

        def record_move(tensor, *args, **kwargs):
            if tensor.numel() and (param := originals.pop(tensor.data_ptr(), None)) is not None:
                moved.append(param)
                whole_on_device.append(sum(param.numel() > 0 for param in moved))
            return move(tensor, *args, **kwargs)

        zero = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}} if offload else {}
        with mock.patch.object(torch.Tensor, "to", record_move):
            sgd_engine(model, engine_config(3, zero))
        assert not originals and max(whole_on_device) == 1

    def test_every_rank_starts_from_the_weights_of_rank_0(self):
        model = tiny_model()
        with torch.no_grad():
            for param in model.parameters():
                param.add_(dist.get_rank())
        batches = [random_batch(0)]
        assert_same_step(engine_step(sgd_engine(model, engine_config()), batches), plain_step(tiny_model(), batches))


class TestPeak(DistributedTest):
    # The peak is that of the whole process.
    reuse_dist_env = False

    def test_peak_gpu_memory_with_offload(self):
        if get_accelerator().device_name() == "cpu":
            pytest.skip("needs device memory that is apart from the host's")
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
        size = sum(param.nbytes for param in model.parameters())
        deepspeed.initialize(model=model, config=engine_config(3, {"offload_param": {"device": "cpu"}}))
        assert get_accelerator().max_memory_allocated() < size / 4
