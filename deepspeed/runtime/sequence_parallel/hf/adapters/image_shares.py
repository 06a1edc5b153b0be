# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shares a batch's images or videos out among a group's ranks, and sends each feature to the rank with its token.

N is the items, and T the tokens that they become.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import media

from ...context import SequenceContext, current_context, use_context
from ...data.keys import on_the_host


class ImageShares:
    """One kind of media in one batch. Everything here is the same on all ranks, and on the host.

    Args:
        grid_N3: each item's patches in time, height and width.
        places_BS: where their tokens are.
    """

    @on_the_host
    def __init__(self, model: nn.Module, context: SequenceContext, grid_N3: torch.Tensor,
                 places_BS: torch.Tensor) -> None:
        self._model, self._group, self._layout = model, context.group, context.layout
        self._patches_N = grid_N3.cpu().prod(1)
        tokens_N = self._patches_N // media.merged_side(model)**2
        self._holders_T = places_BS.cpu().nonzero()[:, 1] // context.layout.slice_length
        # Not so for a model that marks video with the token of images.
        self.is_consistent = int(tokens_N.sum()) == len(self._holders_T)
        self._makers_N = _balanced(self._patches_N.tolist(), context.layout.size)
        self._makers_T = self._makers_N.repeat_interleave(tokens_N)

    @torch.compiler.disable(recursive=False)
    def features(self, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """In the place of the model's `method`, with the features of the slice's tokens. A collective."""
        if current_context() is None:
            return method(*args, **kwargs)
        patches_PF, grid_N3 = args[:2] if len(args) > 1 else (args[0],
                                                              next(kwargs[key] for key in kwargs
                                                                   if key.endswith("grid_thw")))
        own = (self._makers_N == self._layout.rank).nonzero()[:, 0].tolist()
        if own:
            items = patches_PF.split(self._patches_N.tolist())
            share = torch.cat([items[index] for index in own]), grid_N3[own]
        else:
            # ZeRO needs every rank to run the tower.
            share = media.smallest_item(self._model, patches_PF, grid_N3)
        with use_context(None):
            output = method(*share, **media.without_tensors(kwargs))
        return media.set_used_features(output, self._to_holders(media.used_features(output)))

    @torch.compiler.disable
    def _to_holders(self, features: Any) -> Any:
        rank, size = self._layout.rank, self._layout.size
        found: list[torch.Tensor] = []
        sent_t, received_t = self._holders_T[self._makers_T == rank], self._makers_T[self._holders_T == rank]
        rows = max(len(sent_t), 1)
        _map_features(found.append, features, rows)
        device = found[0].device
        joined_tF = torch.cat(found, dim=1)[sent_t.argsort(stable=True).to(device)]
        joined_tF = _AllToAll.apply(joined_tF, self._group,
                                    *(ranks.bincount(minlength=size).tolist() for ranks in (sent_t, received_t)))
        joined_tF = joined_tF[received_t.argsort(stable=True).argsort().to(device)]
        parts = iter(joined_tF.split([tensor.shape[1] for tensor in found], dim=1))
        return _map_features(lambda tensor: next(parts).to(tensor.dtype), features, rows)


def _map_features(function: Callable, value: Any, rows: int) -> Any:
    """Applies it to each tensor with a row for every token. Such a tensor may be split by item, and then stays so."""
    if not isinstance(value, (list, tuple)):
        return function(value) if torch.is_tensor(value) else value
    if all(map(torch.is_tensor, value)) and sum(map(len, value)) == rows and (len(value) > 1
                                                                              or isinstance(value, tuple)):
        return (function(torch.cat(list(value))), )
    return type(value)(_map_features(function, part, rows) for part in value)


def _balanced(costs: list[int], size: int) -> torch.Tensor:
    """A rank for each item: the largest first, to the rank that has least."""
    loads, ranks = [0] * size, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        ranks[index] = loads.index(min(loads))
        loads[ranks[index]] += costs[index]
    return torch.tensor(ranks, dtype=torch.long)


class _AllToAll(torch.autograd.Function):
    """With a number of rows for each rank."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: ProcessGroup, sent: list[int],
                received: list[int]) -> torch.Tensor:
        ctx.reverse = group, received, sent
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
