# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A WholeTensor gives the values and gradients of the tensor that it stands for."""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.context import SliceLayout
from deepspeed.runtime.sequence_parallel.memory.tiled_call import TiledCall
from deepspeed.runtime.sequence_parallel.whole.formulas import Source
from deepspeed.runtime.sequence_parallel.whole.tensor import Rows, WholeTensor
from deepspeed.runtime.sequence_parallel.whole.tokens import Tokens
from unit.common import DistributedTest
from unit.oracle import device
from unit.util import TensorsMade, logged_warnings

B, S, D, V, TILE = 3, 9, 20, 40, 4


class Reversal(torch.autograd.Function):

    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad


class Kernel(torch.autograd.Function):

    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return torch.tensor(tensor.detach().tolist(), device=tensor.device).square().sum(-1)

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad[..., None]


def divided_in_place(x, ids, **_):
    x[:, 2:].div_(3)
    return x.logsumexp(-1)


def written_through_a_view(x, ids, **_):
    earlier = x[:, 1:]
    x[0][..., 3].fill_(5.0)
    x[1, 2] = 1.0
    return earlier.logsumexp(-1) + x[:, :-1].sum(-1)


def hooked(x, ids, **_):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * 2)
    return x.logsumexp(-1)


def without_grad(x, ids, **_):
    with torch.no_grad():
        weights = x[:, 1:].softmax(-1)
    return (weights * x[:, 1:]).sum(-1) + x.detach()[:, 1:].amax(-1)


def entropy_in_chunks(x, ids, **_):
    chunks = (F.log_softmax(chunk, -1) for chunk in x[:, :-1].reshape(-1, V).split(5))
    return torch.cat([-(chunk.exp() * chunk).sum(-1) for chunk in chunks])


def checkpointed_chunks(x, ids, **_):
    pairs = zip(x.reshape(-1, V).split(7), ids.flatten().split(7), strict=True)
    return sum(
        checkpoint(lambda x, ids: F.cross_entropy(x, ids) + x.logsumexp(-1).sum(), *pair, use_reentrant=False)
        for pair in pairs)


def with_ignored(ids):
    return ids.masked_fill(ids % 3 == 0, -100)


SLICED = {
    "cross_entropy":
    lambda x, ids, **_: F.cross_entropy(x[:, :-1].contiguous().view(-1, V),
                                        with_ignored(ids)[:, 1:].flatten()),
    "classes_second":
    lambda x, ids, **_: F.cross_entropy(x.transpose(1, 2), with_ignored(ids), reduction="none"),
    "weighted_and_smoothed":
    lambda x, ids, **_: nn.CrossEntropyLoss(torch.arange(1.0, V + 1, device=x.device), label_smoothing=0.1)
    (x.flatten(0, 1), with_ignored(ids).flatten()),
    "no_labels":
    lambda x, ids, **_: F.cross_entropy(x.mT, torch.full_like(ids, -100)),
    "nll_loss":
    lambda x, ids, **_: F.nll_loss(x.log_softmax(2).flatten(0, 1), ids.flatten(), reduction="sum"),
    "gather":
    lambda x, ids, **_: (x[:, -4:] / 0.7).float().log_softmax(-1).gather(-1, ids[:, -4:, None]),
    "take_along_dim":
    lambda x, ids, **_: torch.take_along_dim(x, ids[..., None], dim=2),
    "elements":
    lambda x, ids, **_: x.view(-1, V)[torch.arange(B * S, device=x.device), -ids.flatten()],
    "for_each_sample":
    lambda x, ids, **_: torch.stack([torch.logsumexp(sample, dim=-1) for sample in x]),
    "entropy_in_chunks":
    entropy_in_chunks,
    "masked":
    lambda x, ids, **_: x[ids > 9].mean(-1),
    "repeated_rows":
    lambda x, ids, **_: x.index_select(0, ids[0, :5] % B).amin(-1, keepdim=True),
    "argmax":
    lambda x, ids, **_: x.argmax(-1) + x.argmin(dim=2),
    "max":
    lambda x, ids, **_: x.max(-1).values * x.max(-1).indices + x.min(2)[0],
    "topk":
    lambda x, ids, **_: x.topk(3).values * x.topk(3).indices,
    "total":
    lambda x, ids, **_: x.square().mean() + (x > 0).sum(),
    "operands":
    lambda x, ids, scale, **_: (
        (x - x.logsumexp(-1, keepdim=True)) / scale * ids[..., None] + torch.arange(V, device=x.device)).mean(-1),
    "teacher":
    lambda x, ids, teacher, **_: F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="batchmean"),
    "last_token":
    lambda x, ids, **_: x[:, -1].cumsum(-1),
    "divided_in_place":
    divided_in_place,
    "a_number_with_a_gradient":
    lambda x, scale, **_: torch.where(x > 0, x, scale).sum(-1) + ((x > 0) * scale).sum(-1),
    "padded":
    lambda x, **_: F.pad(x, (0, 0, 1, 2), value=-100.0).amax(-1),
    "checkpointed_chunks":
    checkpointed_chunks,
    "without_grad":
    without_grad,
    "a_head_on_hidden_states":
    lambda x, ids, hidden, weight, **_: F.linear(F.layer_norm(hidden, (D, )).tanh(), weight[:2]),
}
GATHERED = {
    "across_tokens": lambda x, ids, **_: x.cumsum(1).softmax(1),
    "part_of_the_vocabulary": lambda x, ids, **_: x[..., 3:30].logsumexp(-1),
    "neighbours": lambda x, ids, **_: (x[:, 1:] * x[:, :-1]).sum(-1),
    "soft_labels": lambda x, ids, teacher, **_: F.cross_entropy(x.flatten(0, 1),
                                                                teacher.flatten(0, 1).softmax(1)),
    "a_backward_of_its_own": lambda x, ids, **_: (Reversal.apply(x)[:, 1:] * 2).logsumexp(-1),
    "a_kernel": lambda x, ids, **_: Kernel.apply(x[:, 1:] * 2),
    "written_through_a_view": written_through_a_view,
    "padded_twice": lambda x, **_: F.pad(F.pad(x, (0, 0, 1, 0), value=1.0), (0, 0, 0, 1), value=-9.0).sum(-1),
    "hooked": hooked,
    "another_spelling": lambda x, **_: x.max(axis=-1).values,
    "joined": lambda x, ids, **_: torch.cat((x, x * 2)).sum(-1),
}
# Each keeps the vocabulary last.
STEPS = [
    lambda x: x[:, 1:],
    lambda x: x.flip(0),
    lambda x: x.transpose(0, 1),
    lambda x: x.contiguous(),
    lambda x: x / 2,
    lambda x: x.tanh() + x,
    lambda x: x.log_softmax(-1),
    lambda x: x.reshape(x.shape[1], x.shape[0], V),
    lambda x: x[:, ::2],
    lambda x: x.clone().mul_(1.5),
    lambda x: x.chunk(2)[-1],
    lambda x: x * x.detach(),
    lambda x: x[:1].expand(2, -1, -1),
    lambda x: x.double().float(),
    lambda x: x[[0, 0]],
]


def inputs(whole):
    """The same values in both forms, and the leaves whose gradients are compared."""
    torch.manual_seed(0)
    head, other = nn.Linear(D, V).to(device()), nn.Linear(D, V).to(device()).requires_grad_(False)
    hidden, ids = torch.randn(B, S, D).to(device()).requires_grad_(), torch.randint(V, (B, S)).to(device())
    scale = torch.tensor(1.5, device=device(), requires_grad=True)
    values = dict(ids=ids, scale=scale, weight=head.weight)
    if not whole:
        return dict(values, x=head(hidden) * 1, teacher=other(hidden.detach()),
                    hidden=hidden), [hidden, scale, *head.parameters()]
    tokens = Tokens(dist.get_world_group(), SliceLayout(dist.get_rank(), 2, S + 1), B)
    own = F.pad(hidden, (0, 0, 0, 1)).chunk(2, 1)[dist.get_rank()].flatten(0, 1)

    def through(layer, vectors):
        source = Source(vectors, vectors.new_zeros(1, D)) if layer is None else Source(
            vectors, vectors.new_zeros(1, V), TiledCall(layer, layer, vectors, dim=1, size=TILE),
            tuple(param for param in layer.parameters() if param.requires_grad))
        return WholeTensor.of(Rows(tokens, source, tokens.numbers(S), 2))

    return dict(values, x=through(head, own), teacher=through(other, own.detach()),
                hidden=through(None, own)), [hidden, scale, *head.parameters()]


def run(function, whole):
    values, leaves = inputs(whole)
    result = function(**values)
    result = result.new_empty(result.shape).copy_(result)
    if result.requires_grad:
        result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result))
    grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    for grad in grads if whole else ():
        dist.all_reduce(grad)
        grad /= 2
    return result.detach(), grads


def compare(function):
    want = run(function, False)
    with TensorsMade() as seen, logged_warnings() as warnings:
        got = run(function, True)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
    return seen, warnings


class TestWholeTensor(DistributedTest):

    @pytest.mark.parametrize("name", SLICED)
    def test_in_tiles(self, name):
        seen, warnings = compare(SLICED[name])
        rows = [torch.Size(shape[:-1]).numel() for _, shape in seen.made if shape[-1:] == (V, ) and shape != (D, V)]
        assert not warnings and max(rows) <= TILE, (warnings, rows)

    @pytest.mark.parametrize("name", GATHERED)
    def test_gathered_with_one_warning(self, name):
        assert len(compare(GATHERED[name])[1]) == (dist.get_rank() == 0)

    def test_random_chains(self):
        for seed in range(60):
            steps = random.Random(seed).choices(STEPS, k=4)

            def chain(x, steps=steps, **_):
                for step in steps:
                    x = step(x)
                return x.logsumexp(-1)

            compare(chain)

    def test_inference_mode(self):
        with torch.inference_mode():
            for function in (SLICED["gather"], SLICED["entropy_in_chunks"], GATHERED["across_tokens"]):
                torch.testing.assert_close(function(**inputs(True)[0]), function(**inputs(False)[0]))

    def test_a_loop_over_many_pieces_computes_each_token_once(self):
        x = inputs(True)[0]["x"].detach()
        with TensorsMade() as seen:
            entropy_in_chunks(x, None)
        own = B * (5 if dist.get_rank() == 0 else 3)
        assert sum(op == "aten::addmm" for op, _ in seen.made) == -(-own // TILE)

    def test_a_bad_label_raises_on_every_rank(self):
        values = inputs(True)[0]
        values["ids"][0, 0] = V
        for name in ("classes_second", "take_along_dim"):
            with pytest.raises(IndexError, match=f"0 to {V - 1}"):
                SLICED[name](**values)

    def test_a_gradient_that_is_asked_for_too_late(self):
        x = inputs(True)[0]["x"]
        loss = (x * 2).logsumexp(-1).sum()
        for ask in (x.retain_grad, lambda: torch.autograd.grad(loss, x)):
            with pytest.raises(RuntimeError, match="retain_grad"):
                ask()

    def test_dropout_keeps_the_ranks_random_states_alike(self):
        F.dropout(inputs(True)[0]["hidden"][:, -3:], 0.1)
        draws = [None, None]
        dist.all_gather_object(draws, torch.rand((), device=device()).item())
        assert draws[0] == draws[1]

    def test_an_operand_that_changes_is_noticed(self):
        teacher = torch.ones(B, S, V, device=device())
        product = inputs(True)[0]["x"] * teacher
        teacher.zero_()
        with pytest.raises(RuntimeError, match="changed in place"):
            product.sum(-1)

    def test_one_rank_may_print_it_but_not_read_it(self):
        os.environ["DS_LONE_RANK_TIMEOUT"] = "0.2"
        x = inputs(True)[0]["x"]
        if dist.get_rank() == 0:
            assert f"{x}".startswith(f"WholeTensor(shape=({B}, {S}, {V})")
            with pytest.raises(RuntimeError, match="every rank must use them alike"):
                x.argmax(-1)
        dist.barrier()
