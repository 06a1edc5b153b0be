# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""deepspeed.sequence_parallel_loss."""

from unittest import mock

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed import sequence_parallel_loss
from deepspeed.sequence.layer import DistributedAttention
from unit.common import DistributedTest
from unit.oracle import (VOCABULARY, assert_same_step, device, engine_config, engine_step, plain_step, random_batch,
                         sgd_engine, tiny_model)
from unit.util import RecordOps

from . import scripts


def test_without_sequence_parallelism_the_shard_is_the_whole():
    labels = torch.tensor([[3, -100, 5, 1]])
    assert sequence_parallel_loss(torch.tensor(2.0), labels) == 2.0
    assert sequence_parallel_loss(torch.tensor(6.0), labels, reduction="sum") == 2.0
    assert sequence_parallel_loss(torch.tensor(6.0), labels.clamp(min=1), reduction="sum", ignore_index=1) == 3.0


@pytest.mark.parametrize("loss, reduction, message", [(torch.ones(4), "mean", "one number"),
                                                      (torch.ones(()), "none", '"mean" or "sum"')])
def test_bad_arguments_are_refused(loss, reduction, message):
    with pytest.raises(ValueError, match=message):
        sequence_parallel_loss(loss, torch.ones(1, 4), reduction=reduction)


class TestFunction(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("reduction", ["mean", "sum"])
    @pytest.mark.parametrize("seed", range(4))
    def test_value_and_gradient(self, seed, reduction):
        torch.manual_seed(seed)
        logits = torch.randn(3, 5, 7).to(device()).requires_grad_()
        labels = torch.randint(7, (3, 5)).masked_fill(torch.rand(3, 5) < 0.4, -100).to(device())
        labels[seed % 3] = -100
        want = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        rank = dist.get_rank()

        local = nn.functional.cross_entropy(logits[rank], labels[rank], reduction=reduction)
        got = sequence_parallel_loss(local, labels[rank], dist.get_world_group(), reduction=reduction)

        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0][rank] for loss in (got, want)))
        values = [None] * 3
        dist.all_gather_object(values, got.item())
        assert len(set(values)) == 1

    def test_a_sequence_without_labels_gives_zero(self):
        logits, labels = torch.ones(4, 7, device=device(), requires_grad=True), torch.full((4, ), -100).to(device())
        loss = sequence_parallel_loss(nn.functional.cross_entropy(logits, labels), labels, dist.get_world_group())
        loss.backward()
        assert loss == 0 and not logits.grad.any()

    def test_a_real_nan_reaches_every_rank(self):
        local = torch.tensor(float("nan") if dist.get_rank() == 1 else 1.0, device=device())
        assert sequence_parallel_loss(local, torch.ones(4, device=device()), dist.get_world_group()).isnan()

    def test_bf16_losses_are_weighted_in_float32(self):
        labels = torch.ones(1001 + dist.get_rank(), device=device())
        local = torch.tensor(float(dist.get_rank()), dtype=torch.bfloat16, device=device())
        loss = sequence_parallel_loss(local, labels, dist.get_world_group())
        assert loss.item() == pytest.approx((1002 + 2 * 1003) / 3006, rel=1e-6)

    def test_one_small_collective_and_no_host_sync(self):
        local, labels = torch.ones((), device=device(), requires_grad=True), torch.ones(50, device=device())
        with RecordOps() as ops, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            sequence_parallel_loss(local, labels, dist.get_world_group()).backward()
        assert [name for name in ops.names if "c10d" in name] == ["c10d::allreduce_"]
        assert all_reduce.call_args.args[0].numel() == 2
        assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::is_nonzero"} & set(ops.names)


class TestModelLossFunction(DistributedTest):

    def test_a_shard_without_labels_gives_zero_until_the_engine_is_destroyed(self):
        model = tiny_model()
        original = model.loss_function
        engine = scripts.ulysses_engine(model, engine_config(0))
        logits, labels = torch.ones(1, 4, VOCABULARY, device=device()), torch.full((1, 4), -100, device=device())

        assert model.loss_function(logits=logits, labels=None, shift_labels=labels, vocab_size=VOCABULARY) == 0
        assert model.loss_function(logits, labels, VOCABULARY) == 0
        assert tiny_model().loss_function is original
        engine.destroy()
        assert model.loss_function is original

    def test_given_shift_labels_the_loss_stays_the_mean_of_the_shard(self):
        batch = random_batch(0, prompt=5)
        logits = tiny_model().to(device())(**batch).logits
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3))
        loss, labels = scripts.local_loss(engine, batch)
        torch.testing.assert_close(loss, nn.functional.cross_entropy(scripts.my_slice(logits)[0], labels[0]))


def causal_attention(*qkv_BSHD):
    output_BHSD = nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in qkv_BSHD), is_causal=True)
    return output_BHSD.transpose(1, 2)


class OwnModel(nn.Module):

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.qkv, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 48, False), nn.Linear(16, 96)
        self.distributed = None

    def forward(self, ids):
        hidden = self.embed(ids)
        qkv = [part.unflatten(-1, (4, 4)).contiguous() for part in self.qkv(hidden).chunk(3, -1)]
        mixed = causal_attention(*qkv) if self.distributed is None else self.distributed(*qkv, 0)
        return self.head(hidden + mixed.flatten(2))


class TestDistributedAttention(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("stage", [0, 3])
    @pytest.mark.parametrize("engine_knows_the_group", [True, False])
    def test_two_replicas(self, stage, engine_knows_the_group):

        def loss_of(model, ids, labels):
            return nn.functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten())

        batches = [random_batch(seed, rows=2, prompt=13 - seed) for seed in range(2)]
        want = plain_step(OwnModel(), batches, lambda model, b: loss_of(model, b["input_ids"], b["labels"]))
        replica, sp_rank = divmod(dist.get_rank(), 2)
        want.losses = [want.losses[replica]]

        model = OwnModel()
        if engine_knows_the_group:
            engine = sgd_engine(model, engine_config(stage, sequence_parallel_size=2, data_parallel_size=2))
            group, group_argument = engine.get_sequence_parallel_group(), None
        else:
            engine = sgd_engine(model, engine_config(stage))
            group = group_argument = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][replica]
        vars(model)["distributed"] = DistributedAttention(causal_attention, group, scatter_idx=2, gather_idx=1)

        def script(engine, batch):
            ids, labels = (batch[key].chunk(2, 1)[sp_rank] for key in ("input_ids", "labels"))
            return deepspeed.sequence_parallel_loss(loss_of(engine, ids, labels), labels, group_argument)

        assert_same_step(engine_step(engine, [batches[replica]], script), want)
