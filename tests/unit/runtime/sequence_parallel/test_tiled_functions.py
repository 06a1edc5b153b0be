# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""TiledMLP, TiledFusedLogitsLoss and sequence_tiled_compute, for any lengths, tile counts, masks and stages."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import (SequenceTiledCompute, TiledFusedLogitsLoss, TiledMLP,
                                                            sequence_tiled_compute)
from deepspeed.utils import safe_get_full_grad
from unit.common import DistributedTest
from unit.oracle import assert_same_update, device, engine_config, engine_step, plain_step, sgd_engine
from unit.util import TensorsMade

WORDS = 11
SEEDED = dict(derandomize=True, deadline=None, database=None)
# Which tokens of a row have a label.
ROWS = st.lists(st.booleans(), min_size=1, max_size=17)
WAYS = ("mean", "sum", "masked mean", "generic mean", "generic sum")


def summed_loss(net, x, y):
    return nn.functional.cross_entropy(net.head(x).flatten(0, -2), y.flatten(), reduction="sum")


def mean_loss(net, x, y):
    return summed_loss(net, x, y) / (y != -100).sum()


def masked_loss(net, x, y, mask):
    return (nn.functional.cross_entropy(net.head(x), y, reduction="none") * mask).sum() / mask.sum()


class Net(nn.Module):

    def __init__(self, tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, 6)
        self.mlp = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))
        self.head = nn.Linear(6, WORDS)
        self.mlp[0].bias.requires_grad_(False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labelled, shards=None, way=None, listed=False):
        x, y = self.embed(ids), ids.flip(1).masked_fill(~labelled, -100)
        count = labelled.sum().clamp(min=1)
        if shards is None:
            return summed_loss(self, self.mlp(x), y) / count
        of_mlp, of_head = (list(part.parameters()) if listed else None for part in (self.mlp, self.head))
        reduction = way.split()[-1]
        loss = mean_loss if reduction == "mean" else summed_loss
        if way.startswith("generic"):
            x = sequence_tiled_compute(self.mlp, x.shape[1], shards, dict(input=x), {}, "input", of_mlp, 1, None)
            total = sequence_tiled_compute(loss, x.shape[1], shards, dict(x=x, y=y), dict(net=self), "x", of_head, 0,
                                           reduction)
        else:
            x = TiledMLP.apply(lambda net, x: net.mlp(x), self, x, shards, of_mlp)
            loss, y, mask = (masked_loss, ids.flip(1), labelled) if way == "masked mean" else (loss, y, None)
            total = TiledFusedLogitsLoss.apply(loss, self, x, y, mask, shards, of_head, reduction)
        return total if reduction == "mean" else total / count


def batch_of(labelled, rows, seed=0):
    ids = torch.randint(WORDS, (rows, len(labelled)), generator=torch.Generator().manual_seed(seed))
    return ids.to(device()), torch.stack([torch.tensor(labelled).roll(row) for row in range(rows)]).to(device())


@settings(max_examples=150, **SEEDED)
@given(ROWS, st.integers(1, 3), st.integers(1, 20), st.sampled_from(WAYS), st.booleans())
@example([False] * 5, 1, 2, "mean", True)
@example([False] * 8 + [True] * 8, 1, 7, "masked mean", True)
def test_the_loss_and_its_scaled_gradients(labelled, rows, shards, way, listed):
    net, batch = Net().to(device()), batch_of(labelled, rows)
    params = [param for param in net.parameters() if param.requires_grad]
    got, want = ((loss, *torch.autograd.grad(loss / 16, params))
                 for loss in (net(*batch, shards, way, listed), net(*batch)))
    torch.testing.assert_close(got, want)


class TestUnderZero(DistributedTest):

    @pytest.mark.parametrize("stage", [0, 1, 2, 3])
    def test_ranks_with_other_lengths_and_accumulation(self, stage):

        @settings(max_examples=5, **SEEDED)
        @given(ROWS, ROWS, st.integers(1, 9), st.sampled_from(WAYS), st.booleans(), st.booleans())
        @example([True] * 16, [True] * 16, 7, "sum", True, False)
        @example([True] * 16, [False, True], 7, "mean", False, True)
        def check(first, second, shards, way, listed, tied):
            plain, engine = Net(tied), sgd_engine(Net(tied), engine_config(stage, gradient_accumulation_steps=2), 0.1)
            for step in range(3):
                batches = [batch_of(labelled, 2, step + seed) for seed in (0, 9) for labelled in (first, second)]
                got = engine_step(engine, batches[dist.get_rank()::2],
                                  lambda net, batch: net(*batch, shards, way, listed))
                assert_same_update(got, plain_step(plain, batches, lambda net, batch: net(*batch), lr=0.1))
            engine.destroy()

        check()

    @pytest.mark.world_size(1)
    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_bf16_mean_over_a_count_that_bf16_rounds(self, stage):

        def head_gradient(seed, tiled):
            torch.manual_seed(seed)
            x, y = torch.rand(1, 425, 64).to(device(), torch.bfloat16), torch.randint(100, (1, 425)).to(device())
            engine = sgd_engine(NarrowNet(), engine_config(stage, bf16=dict(enabled=True)))
            engine.backward(engine(x, y, tiled))
            gradient = safe_get_full_grad(engine.module.head.weight)
            engine.destroy()
            return gradient

        for seed in range(42, 50):
            torch.testing.assert_close(head_gradient(seed, True), head_gradient(seed, False), atol=1e-5, rtol=0)


class NarrowNet(nn.Module):

    def __init__(self):
        super().__init__()
        layers = [(nn.Linear(64, 128, bias=False), nn.ReLU(), nn.Linear(128, 64, bias=False)) for _ in range(2)]
        self.mlps, self.head = nn.Sequential(*layers[0], *layers[1]), nn.Linear(64, 100, bias=False)

    def loss(self, x, y):
        return nn.functional.cross_entropy(self.head(x).flatten(0, -2), y.flatten())

    def forward(self, x, y, tiled):
        x = self.mlps(x)
        if not tiled:
            return self.loss(x, y)
        return TiledFusedLogitsLoss.apply(NarrowNet.loss, self, x, y, None, 2, None, "mean")


@pytest.mark.parametrize("reduction", [None, "mean", "sum"])
def test_joined_outputs_with_the_default_arguments(reduction):
    torch.manual_seed(0)
    layer, x = nn.Linear(3, 5).double(), torch.randn(2, 7, 3).double().requires_grad_()
    shift = torch.randn(5).double().requires_grad_()
    options = {} if reduction == "mean" else dict(output_reduction=reduction)
    got = sequence_tiled_compute(lambda x, by: layer(x) + by, 7, 5, dict(x=x), dict(by=shift * 2), "x", **options)
    want = layer(x) + shift * 2 if reduction is None else getattr(layer(x) + shift * 2, reduction)()
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), (x, shift, layer.weight)))
                                 for out in (got, want)))


def test_the_class_takes_keys_and_values_apart():
    x = torch.arange(5.0)[None]
    got = SequenceTiledCompute.apply(lambda x, by: x.sum() * by, 5, 4, ["x"], ["by"], "x", None, 0, None, x, 2)
    assert got.tolist() == [2, 10, 8, 0]


@pytest.mark.parametrize("shards", [2, 3, 6])
@pytest.mark.parametrize("way", ["mask", "weights", "labels", "generic"])
def test_a_function_that_divides_by_all_tokens(way, shards):

    def loss(net, x, y, mask=1):
        return (nn.functional.cross_entropy(net.head(x).flatten(0, -2), y.flatten(), reduction="none") * mask).mean()

    net, x, y = Net(), torch.randn(1, 8, 6), torch.randint(WORDS, (1, 8))
    mask = {"mask": torch.arange(8)[None] > 4, "weights": torch.linspace(0.5, 3, 8)[None]}.get(way)
    y = y.masked_fill(torch.arange(8) < 5, -100) if mask is None else y
    if way == "generic":
        got = sequence_tiled_compute(loss, 8, shards, dict(x=x, y=y), dict(net=net), "x", None, 0)
    else:
        got = TiledFusedLogitsLoss.apply(loss, net, x, y, mask, shards, None, "mean")
    torch.testing.assert_close(got, loss(net, x, y, 1 if mask is None else mask))


def test_a_spare_tile_survives_squeeze():
    y = torch.arange(16)[None]
    assert sequence_tiled_compute(lambda y: sum(y.squeeze()), 16, 5, dict(y=y), {}, "y", None, 0, "sum") == 120


def test_a_head_on_a_frozen_body():
    net, (x, y) = Net(tied=False), (torch.randn(1, 8, 6), torch.randint(WORDS, (1, 8)))
    losses = TiledFusedLogitsLoss.apply(mean_loss, net, x, y, None, 3, [net.head.weight], "mean"), mean_loss(net, x, y)
    torch.testing.assert_close(*(torch.autograd.grad(loss, net.head.weight) for loss in losses))


def test_backward_drops_out_what_forward_did():
    x = torch.ones(1, 40, 3, requires_grad=True)
    output = TiledMLP.apply(lambda layer, x: layer(x), nn.Dropout(0.5), x, 4, [])
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)


def test_only_a_tile_of_logits_is_ever_kept():
    net, saved = Net().to(device()), []
    with TensorsMade() as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-1:]) or x,
                                                                         lambda x: x):
        net(*batch_of([True] * 64, 1), 4, "mean").backward()
    assert seen.most_rows(WORDS) == 16 and (6, ) in saved and not {(WORDS, ), (9, )} & set(saved)


@pytest.mark.parametrize("change, message", [(dict(shards=0), "at least 1"), (dict(output_reduction="max"), "must be"),
                                             (dict(y=torch.zeros(1, 3)), "y has shape"),
                                             (dict(mask=torch.zeros(4)), "mask has shape")])
def test_refused(change, message):
    arguments = dict(fn=mean_loss,
                     self=Net(),
                     x=torch.zeros(1, 4, 6),
                     y=torch.zeros(1, 4, dtype=torch.long),
                     mask=None,
                     shards=2,
                     compute_params=None,
                     output_reduction="mean")
    with pytest.raises(ValueError, match=message):
        TiledFusedLogitsLoss.apply(**{**arguments, **change})
