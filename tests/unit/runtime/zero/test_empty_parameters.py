# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Parameters with no elements under ZeRO-3."""

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_weights, device, engine_config, engine_step, plain_step,
                         sgd_engine, whole_weights)

CPU = {"device": "cpu"}
SETTINGS = {
    "plain": {},
    "persistent": dict(stage3_param_persistence_threshold=100),
    "offload": dict(offload_param=CPU, offload_optimizer=CPU),
    "sequential": dict(stage3_allgather_sequential=True),
    "all_reduce": dict(stage3_use_all_reduce_for_fetch_params=True, reduce_scatter=False),
    "small_groups": dict(sub_group_size=1, stage3_prefetch_bucket_size=1, reduce_bucket_size=1),
}


class Net(nn.Module):
    """Empty parameters alone in a module, beside full ones, frozen, and last."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.beside = nn.Parameter(torch.ones(0))
        self.scale = nn.Parameter(torch.ones(3))
        self.body, self.down, self.up = nn.Linear(3, 3), nn.Linear(3, 0), nn.Linear(0, 3)
        self.frozen = nn.Linear(3, 0).requires_grad_(False)
        self.last = nn.Linear(3, 0, bias=False)

    def forward(self, x):
        x = self.body(x) * self.scale + self.beside.sum()
        return (x + self.up(self.down(x))).square().mean() + self.frozen(x).sum() + self.last(x).sum()


def step(take_step, model):
    return take_step(model, [torch.arange(6.0, device=device()).view(2, 3) / 6], lambda model, x: model(x))


class TestEmptyParameters(DistributedTest):

    @pytest.mark.parametrize("use_init", [False, True])
    @pytest.mark.parametrize("setting", SETTINGS)
    def test_train_save_and_load(self, tmp_path, setting, use_init):
        config = engine_config(3, {**SETTINGS[setting], "stage3_gather_16bit_weights_on_model_save": True})

        def build(seed):
            with zero.Init(config_dict_or_path=config, enabled=use_init):
                net = Net(seed)
            return sgd_engine(net, config)

        engine, reference = build(0), Net()
        reference.load_state_dict(whole_weights(engine.module))
        for _ in range(3):
            assert_same_step(step(engine_step, engine), step(plain_step, reference))

        engine.save_checkpoint(tmp_path)
        engine.save_16bit_model(tmp_path)
        dist.barrier()
        weights = whole_weights(engine.module)
        torch.testing.assert_close(dict(get_fp32_state_dict_from_zero_checkpoint(tmp_path)), weights)
        torch.testing.assert_close(dict(torch.load(tmp_path / "pytorch_model.bin")), weights)

        resumed = build(1)
        resumed.load_checkpoint(tmp_path)
        assert_same_weights(resumed.module, engine.module)
        assert_same_step(step(engine_step, resumed), step(plain_step, reference))

    def test_an_optimizer_group_of_empty_parameters(self):
        net, reference = Net(), Net()
        trainable = [param for param in net.parameters() if param.requires_grad]
        groups = [{"params": [p for p in trainable if (p.numel() == 0) == empty]} for empty in (True, False)]
        engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.SGD(groups, lr=1), config=engine_config())
        for _ in range(2):
            assert_same_step(step(engine_step, engine), step(plain_step, reference))
