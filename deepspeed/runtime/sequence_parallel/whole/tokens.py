# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Computes a formula for some tokens of a batch: each rank for those that it holds, in tiles.

Every rank then has the result, and goes on to the same loss. Backward sums the ranks' gradients, so it is that of
the sum of their losses, and the engine divides by their number.

Shapes are as in `formulas`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.backward_passes import first_order_only, in_backward

from ..context import SliceLayout
from ..memory.tiled_call import TiledCall, recomputed, summed
from .formulas import Formula, heads_of

_TILE_TOKENS = 1024
_ON_ALL_RANKS = ("Each rank holds a slice of them, so every rank must use them alike. Compute the value on all ranks, "
                 "and only print or log it on one.")


@dataclass(eq=False)
class Tokens:
    """Those of one forward. They are numbered through the batch, padding included, and the numbers are on the host.

    One more number, `blank`, stands for padding that is added to a result.

    Attributes:
        is_filler: the batch only keeps this replica in step, and gets no gradient.
        in_forward: the model's own code is running, which is the same on all ranks.
    """
    group: ProcessGroup
    layout: SliceLayout
    batch_size: int
    is_filler: bool = False
    in_forward: bool = False

    @property
    def blank(self) -> int:
        return self.batch_size * self.layout.seq_length

    @property
    def count(self) -> int:
        return self.blank + 1

    def numbers(self, length: int) -> torch.Tensor:
        """(B, length), of the first tokens of each sample."""
        return torch.arange(self.blank, device="cpu").view(self.batch_size, -1)[:, :length]

    def own(self, tokens_N: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Where this rank's tokens are among `tokens_N`, and where in its slice."""
        length = self.layout.slice_length
        tokens_N = tokens_N % self.blank
        offsets_N = tokens_N % self.layout.seq_length - self.layout.start
        places_n = ((offsets_N >= 0) & (offsets_N < length)).nonzero()[:, 0]
        return places_n, (tokens_N // self.layout.seq_length * length + offsets_N)[places_n]

    def sum_over_ranks(self, share: torch.Tensor) -> torch.Tensor:
        """A collective, in forward and in backward. It may overwrite `share`."""
        if not self.in_forward and not in_backward():
            StoreBarrier("Reading a sequence-parallel model's logits or hidden states",
                         self.group).wait(_ON_ALL_RANKS, fail_if_alone=True)
        if share.dtype == torch.bool:
            return _Sum.apply(share.to(torch.uint8), self).bool()
        return _Sum.apply(share, self)

    def sum_of_gradients(self, grad: torch.Tensor) -> torch.Tensor:
        """A collective."""
        # A filler has no labels, so its loss may have been divided by zero.
        if self.is_filler:
            return torch.zeros_like(grad)
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def join(self, own_nK: torch.Tensor, places_n: torch.Tensor, count: int) -> torch.Tensor:
        """(N, K), from each rank's rows and their places. A collective."""
        whole_NK = own_nK.new_zeros((count, *own_nK.shape[1:]))
        return self.sum_over_ranks(whole_NK.index_copy_(0, places_n.to(own_nK.device), own_nK))

    def values(self,
               formula: Formula,
               tokens_N: torch.Tensor,
               last: Callable = lambda tile: tile,
               *per_token_N: torch.Tensor) -> torch.Tensor:
        """`last(values of formula, *per_token_N)`, with a row for each of `tokens_N`. A collective."""
        places_n, own_nK = self.own_values(formula, tokens_N, last, *per_token_N)
        return self.join(own_nK, places_n, len(tokens_N))

    def own_values(self,
                   formula: Formula,
                   tokens_N: torch.Tensor,
                   last: Callable = lambda tile: tile,
                   *per_token_N: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's part of `values`, after the places of its rows. No collective."""
        places_n, call, tensors = self._tiled(formula, tokens_N, last, per_token_N)
        return places_n, recomputed(call, tensors)[0]

    def total(self, formula: Formula, tokens_N: torch.Tensor, last: Callable, *per_token_N:
              torch.Tensor) -> torch.Tensor:
        """The sum of `values`, for which no tile is computed twice. A collective."""
        _, call, tensors = self._tiled(formula, tokens_N, last, per_token_N)
        return self.sum_over_ranks(summed(call, tensors).float().clone())

    def _tiled(self, formula: Formula, tokens_N: torch.Tensor, last: Callable,
               per_token_N: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, TiledCall, list[torch.Tensor]]:
        places_n, local_n = self.own(tokens_N)
        device, tokens_n = formula.sample.device, tokens_N[places_n]
        leaves, trained = list(dict.fromkeys(formula.leaves())), set(formula.leaves(with_grad=True))
        # The call works out this head's gradients. Any other head, such as a teacher's, needs none.
        first = next(iter(heads_of(formula, with_grad=True) + heads_of(formula)), None)
        others = [source for source in heads_of(formula) if source is not first]
        autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

        def on_tile(*inputs_1TK: torch.Tensor) -> torch.Tensor:
            tiles: dict[Any, torch.Tensor] = {leaf: tile[0] for leaf, tile in zip(leaves, inputs_1TK, strict=False)}
            if first is not None and first.head is not None:
                tiles[first] = first.head.function(tiles[first][None])[0]
            for source in others:
                assert source.head is not None
                tiles[source] = source.head.values([tiles[source][None], *source.weights])[0]
            # A formula holds the casts that autocast made.
            with torch.autocast(device.type, enabled=False):
                tile = formula.on(tiles)
            tiles.clear()
            with torch.autocast(device.type, *autocast):
                return last(tile, *(extra[0] for extra in inputs_1TK[len(leaves):]))[None]

        def held(leaf: Formula, tensor: torch.Tensor) -> torch.Tensor:
            return tensor if leaf in trained else tensor.detach()

        tensors = [held(leaf, leaf.rows(tokens_n, local_n))[None] for leaf in leaves]
        tensors += [extra[places_n.to(extra.device)].to(device)[None] for extra in per_token_N]
        if first is None or first.head is None:
            return places_n, TiledCall(nn.Module(), on_tile, tensors[0], dim=1, size=_TILE_TOKENS), tensors
        return places_n, first.head.of(on_tile, tensors[0]), tensors + [held(first, w) for w in first.weights]


class _Sum(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, share: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        ctx.tokens = tokens
        # The back end's thread holds its argument for a while, and would hold the graph that the result joins.
        dist.all_reduce(share.detach(), group=tokens.group)
        return share.detach()

    @staticmethod
    @first_order_only("a sum over split tokens", "Use a sequence-parallel size of 1.")
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.tokens.sum_of_gradients(grad), None
