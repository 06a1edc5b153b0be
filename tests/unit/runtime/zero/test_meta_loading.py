# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Models on the meta device that load_state_dict fills in their shards, or that deepspeed.initialize is given."""

import pytest
import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed import zero
from unit.common import DistributedTest
from unit.oracle import device, engine_config, sgd_engine
from unit.runtime.zero.test_meta_parameters import (BUILDS, Net, assert_trains, filled_net, init, inputs,
                                                    under_a_meta_device, write_on_rank_0)


def load(net, values):
    net.load_state_dict(values)


def assign(net, values):
    net.load_state_dict({key: value.to(device()) for key, value in values.items()}, assign=True)


def to_empty_then_load(net, values):
    load(net.to_empty(device=device()), values)


FILLS = [load, assign, to_empty_then_load]


class TestFilled(DistributedTest):

    @pytest.mark.parametrize("fill", FILLS)
    @pytest.mark.parametrize("build", BUILDS)
    def test_before_initialize(self, build, fill):
        net = build()
        fill(net, filled_net().state_dict())
        assert [param.ds_tensor.numel() for param in net.parameters()] == [1, 8, 2, 5, 2]
        assert_trains(sgd_engine(net, engine_config()))

    @pytest.mark.parametrize("fill", FILLS)
    def test_inside_the_block(self, fill):
        values = filled_net().state_dict()
        with init():
            net = Net("meta")
            fill(net, values)
        assert_trains(sgd_engine(net, engine_config()))

    def test_after_a_refused_forward(self):
        engine = sgd_engine(under_a_meta_device(), engine_config())
        with pytest.raises(RuntimeError, match="never given values"):
            engine(*inputs())
        load(engine.module, filled_net().state_dict())
        assert_trains(engine)

    def test_a_checkpoint_saved_right_after_filling(self, tmp_path):
        engine = sgd_engine(Net("meta"), engine_config())
        load(engine.module, filled_net().state_dict())
        engine.save_checkpoint(tmp_path)
        resumed = sgd_engine(under_a_meta_device(), engine_config())
        resumed.load_checkpoint(tmp_path)
        assert_trains(resumed)

    @pytest.mark.parametrize("fill", [load, write_on_rank_0])
    @pytest.mark.parametrize("zero_options", [{}, {
        "offload_optimizer": {
            "device": "cpu"
        },
        "offload_param": {
            "device": "cpu"
        }
    }],
                             ids=["plain", "offload"])
    def test_after_initialize(self, fill, zero_options):
        engine = sgd_engine(Net("meta"), engine_config(3, zero_options))
        fill(engine.module, filled_net().state_dict())
        assert_trains(engine)

    def test_only_rank_0_has_the_weights(self):
        net = filled_net() if dist.get_rank() == 0 else Net("meta")
        net.shift = filled_net().shift
        assert_trains(sgd_engine(net, engine_config()))

    def test_the_first_forward_runs_with_gathered_parameters(self):
        engine = sgd_engine(Net("meta"), engine_config())
        load(engine.module, filled_net().state_dict())
        with zero.GatheredParameters(list(engine.parameters())), torch.no_grad():
            torch.testing.assert_close(engine(*inputs()), filled_net().to(device())(*inputs()))

    def test_an_integer_buffer_of_minus_ones(self):
        net = Net("meta")
        net.register_buffer("index", torch.empty(2, dtype=torch.long, device="meta"))
        engine = sgd_engine(net, engine_config())
        net.load_state_dict({**filled_net().state_dict(), "index": torch.full((2, ), -1)})
        assert_trains(engine)


class TestUnfilled(DistributedTest):

    def test_a_partial_write(self):
        net = under_a_meta_device()
        if dist.get_rank() == 0:
            load(net, filled_net().state_dict())
        with pytest.raises(RuntimeError, match="^shift, first.weight, first.bias, second.weight, second.bias: "):
            sgd_engine(net, engine_config())(*inputs())

    def test_an_integer_parameter(self):
        net = filled_net()
        net.codes = nn.Parameter(torch.empty(4, dtype=torch.int8, device="meta"), requires_grad=False)
        with pytest.raises(RuntimeError, match="^codes: "):
            sgd_engine(net, engine_config())(*inputs())

    @pytest.mark.parametrize("stage", [0, 2])
    def test_below_stage_3(self, stage):
        with pytest.raises(RuntimeError, match="first.weight.*fill the model before deepspeed.initialize"):
            sgd_engine(Net("meta"), engine_config(stage))
