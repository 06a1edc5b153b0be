# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Parameters that are built without values."""

import accelerate
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from deepspeed import comm as dist
from deepspeed import zero
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_weights, device, engine_config, engine_step, plain_step,
                         random_batch, saved, sgd_engine, tiny_config, tiny_model)


class Net(nn.Module):

    def __init__(self, device=None):
        super().__init__()
        self.first, self.second = nn.Linear(5, 3, device=device), nn.Linear(3, 3, device=device)
        # A parent's constructor sees its children whole.
        nn.init.xavier_uniform_(self.first.weight)
        self.scale = nn.Parameter(torch.full((), 1.5, device=device))
        self.register_buffer("shift", torch.arange(3.0, device=device))

    def forward(self, x):
        return (self.second(self.first(x).tanh()) * self.scale + self.shift).square().mean()


def filled_net():
    torch.manual_seed(0)
    return Net()


def init():
    return zero.Init(config_dict_or_path=engine_config())


def under_a_meta_device():
    with init(), torch.device("meta"):
        return Net()


def in_an_outer_meta_device():
    with torch.device("meta"), init():
        return Net()


def under_init_empty_weights():
    with init(), accelerate.init_empty_weights():
        return Net()


def in_an_outer_init_empty_weights():
    with accelerate.init_empty_weights(), init():
        return Net()


def with_skip_init():
    with init():
        return nn.utils.skip_init(Net)


def handed_to_zero_init():
    net = Net("meta")
    zero.Init(module=net, config_dict_or_path=engine_config())
    return net


def load_gathered(net, values):
    with zero.GatheredParameters(net.parameters(), modifier_rank=0):
        net.load_state_dict(values)


def write_on_rank_0(net, values, leave_out=None):
    for name, param in net.named_parameters():
        with zero.GatheredParameters(param, modifier_rank=0):
            if dist.get_rank() == 0 and name != leave_out:
                param.data.copy_(values[name])
    net.shift.copy_(values["shift"])


def forward(model, x):
    return model(x)


def inputs():
    return [torch.randn(4, 5, generator=torch.Generator().manual_seed(1)).to(device())]


def assert_trains(engine):
    reference = filled_net()
    for _ in range(2):
        assert_same_step(engine_step(engine, inputs(), forward), plain_step(reference, inputs(), forward))


BUILDS = [
    under_a_meta_device, in_an_outer_meta_device, under_init_empty_weights, in_an_outer_init_empty_weights,
    with_skip_init, handed_to_zero_init
]


class TestFilled(DistributedTest):

    @pytest.mark.parametrize("build", BUILDS)
    def test_before_initialize(self, build):
        net = build()
        write_on_rank_0(net, filled_net().state_dict())
        assert [param.ds_tensor.numel() for param in net.parameters()] == [1, 8, 2, 5, 2]
        assert_trains(sgd_engine(net, engine_config()))

    def test_inside_the_block(self):
        values = filled_net().state_dict()
        with init():
            net = Net("meta")
            write_on_rank_0(net, values)
        assert_trains(sgd_engine(net, engine_config()))

    def test_from_a_checkpoint(self, tmp_path):
        sgd_engine(filled_net(), engine_config()).save_checkpoint(tmp_path)
        resumed = sgd_engine(under_a_meta_device(), engine_config())
        resumed.load_checkpoint(tmp_path)
        assert_trains(resumed)

    def test_a_tied_transformers_model(self):
        reference = tiny_model(tie_word_embeddings=True)
        with init():
            with accelerate.init_empty_weights():
                model = AutoModelForCausalLM.from_config(tiny_config(tie_word_embeddings=True))
            model.tie_weights()
        load_gathered(model, reference.state_dict())
        assert_same_weights(model, reference)
        batches = [random_batch(0)]
        assert_same_step(engine_step(sgd_engine(model, engine_config()), batches), plain_step(reference, batches))

    def test_from_pretrained(self, tmp_path):
        folder, batches = saved(tiny_model(), tmp_path), [random_batch(0)]
        with init():
            model = AutoModelForCausalLM.from_pretrained(folder)
        assert_same_step(engine_step(sgd_engine(model, engine_config()), batches), plain_step(tiny_model(), batches))

    def test_the_block_sets_the_dtype(self):
        with zero.Init(dtype=torch.bfloat16), accelerate.init_empty_weights():
            net = Net()
            net.first.bias = nn.Parameter(torch.ones(3, dtype=torch.float32))
        assert {param.ds_tensor.dtype for param in net.parameters()} == {torch.bfloat16}


class TestUnfilled(DistributedTest):

    @pytest.mark.parametrize("build", BUILDS)
    def test_names_the_parameter(self, build):
        net = build().to_empty(device=device())
        write_on_rank_0(net, filled_net().state_dict(), leave_out="second.weight")
        engine = sgd_engine(net, engine_config())
        with pytest.raises(RuntimeError, match="^second.weight: built on the meta device and never given values"):
            engine(*inputs())

    def test_a_buffer_that_no_state_dict_holds(self):
        with init(), torch.device("meta"):
            model = AutoModelForCausalLM.from_config(tiny_config())
        load_gathered(model.to_empty(device=device()), tiny_model().state_dict())
        with pytest.raises(RuntimeError, match="^model.rotary_emb.inv_freq"):
            sgd_engine(model, engine_config())(**random_batch(0))

    def test_to_empty_on_an_ordinary_parent(self):
        parent = nn.Sequential(under_a_meta_device()).to_empty(device=device())
        with pytest.raises(RuntimeError, match="0.shift, 0.first.weight"):
            sgd_engine(parent, engine_config())(*inputs())

    def test_a_part_that_is_called_on_its_own(self):
        with pytest.raises(RuntimeError, match="first.weight"):
            sgd_engine(under_a_meta_device(), engine_config()).module.first(*inputs())

    @pytest.mark.parametrize("save", ["save_checkpoint", "save_16bit_model"])
    def test_saving(self, tmp_path, save):
        config = engine_config(zero=dict(stage3_gather_16bit_weights_on_model_save=True))
        with pytest.raises(RuntimeError, match="first.weight"):
            getattr(sgd_engine(under_a_meta_device(), config), save)(tmp_path)
        assert not list(tmp_path.iterdir())
