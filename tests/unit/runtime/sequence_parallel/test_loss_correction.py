# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A loss that every rank holds whole is counted once. The models need no attention from DeepSpeed."""

import pytest
import torch
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
from deepspeed.runtime.sequence_parallel.compat.loss_correction import count_loss_once
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_update, device, engine_config, engine_step, plain_step,
                         sgd_engine)
from unit.util import RecordOps, ensure_mpu, logged_warnings

TOKENS = 6


def per_token_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def sequence():
    return torch.randn(TOKENS, 4, generator=torch.Generator().manual_seed(1)).to(device())


def share(model, tokens):
    return model(tokens).square().sum() / TOKENS


def all_gather(engine, tokens):
    return torch.stack(differentiable.all_gather(share(engine, tokens))).sum()


def all_reduce(engine, tokens):
    return differentiable.all_reduce(share(engine, tokens))


def functional_all_reduce(engine, tokens):
    return functional.all_reduce(share(engine, tokens), "sum", mpu.get_sequence_parallel_group())


def sliced_engine(stage=2, **config):
    """With this rank's slice."""
    ensure_mpu()
    return sgd_engine(per_token_model(), engine_config(stage, **config), mpu=mpu), sequence().chunk(2)[dist.get_rank()]


class GatheringAttention(nn.Module):
    """Sequence parallelism by gathering the keys: the collective is the model's, and the loss is a share."""

    def __init__(self, gather):
        super().__init__()
        torch.manual_seed(0)
        self.gather, self.query, self.key = gather, nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        hidden = self.query(x)
        keys = self.gather(self.key(hidden))
        return (hidden + (hidden @ keys.T).softmax(-1) @ keys).square().sum() / 50


class TestLossCorrection(DistributedTest):

    @pytest.mark.parametrize("script, stage", [(all_gather, 0), (all_reduce, 2), (functional_all_reduce, 3)])
    def test_a_whole_loss_gives_the_plain_update(self, script, stage):
        want = plain_step(per_token_model(), [sequence()], share)
        engine, tokens = sliced_engine(stage)
        assert_same_step(engine_step(engine, [tokens], script), want)

    def test_a_share_is_left_alone(self):
        want = plain_step(per_token_model(), [sequence()], share)
        engine, tokens = sliced_engine()
        assert_same_update(engine_step(engine, [tokens], share), want)

    def test_scale_then_backward(self):
        want = plain_step(per_token_model(), [sequence()], share)
        engine, tokens = sliced_engine()
        assert_same_step(engine_step(engine, [tokens], all_gather, lambda loss: engine.scale(loss).backward()), want)

    def test_says_so_once_and_returns_the_loss_unchanged(self):
        engine, tokens = sliced_engine(3)
        with logged_warnings() as warnings:
            for _ in range(2):
                loss = all_gather(engine, tokens)
                assert engine.backward(loss) == loss
                engine.step()
        assert sum("sequence_parallel_loss_correction" in text for text in warnings) == (dist.get_rank() == 0)

    def test_the_config_key_turns_it_off(self):
        want = plain_step(per_token_model(), [sequence()], share, lr=2.0)
        engine, tokens = sliced_engine(3, sequence_parallel_loss_correction=False)
        assert_same_step(engine_step(engine, [tokens], all_gather), want)

    @pytest.mark.parametrize("pooled", [False, True])
    def test_a_collective_inside_the_model_is_left_alone(self, pooled):
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(1)).to(device())
        plain = GatheringAttention(lambda keys: keys.sum(0, keepdim=True) if pooled else keys)
        want = plain_step(plain, [x], lambda model, x: model(x))
        ensure_mpu()
        model = GatheringAttention(lambda keys: differentiable.all_reduce(keys.sum(0, keepdim=True))
                                   if pooled else torch.cat(differentiable.all_gather(keys)))
        engine = sgd_engine(model, engine_config(2), mpu=mpu)
        assert_same_update(engine_step(engine, [x.chunk(2)[dist.get_rank()]], lambda engine, x: engine(x)), want)

    def test_no_communication_and_no_compounding_on_a_retained_graph(self):
        weight = torch.ones((), device=device(), requires_grad=True)
        local = weight * 3
        loss = differentiable.all_reduce(local) + local
        for _ in range(2):
            with RecordOps() as ops:
                corrected = count_loss_once(loss, dist.get_world_group())
            assert not [name for name in ops.names if "c10d" in name or "scalar_dense" in name]
            assert torch.autograd.grad(corrected, weight, retain_graph=True)[0] == 6
