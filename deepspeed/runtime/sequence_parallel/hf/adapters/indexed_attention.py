# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sparse attention over the tokens that an indexer chooses, as in DeepSeek V3.2.

The indexer's queries stay on their rank, and go in tiles against its small keys, which are gathered. The attention
itself goes through the strategy, and gets the choice in the place of a mask of all queries and keys.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import nn

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import mixers
from deepspeed.runtime.hf_internals.code import globals_used
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Handle, Handles, Patch

from ...attention.selected import SelectedAttention
from ...context import SequenceContext
from ...data.segments import Segment, in_slice, join_own_parts, own_segments
from ..mask import SelectionMask
from .layer_call import LayerCall, counts_of, part_of
from .wrapping import wrap_forward

# A tile has about this many pairs of a query and a key, for each of the indexer's heads, and at least so many queries.
_TILE_PAIRS, _MIN_TILE = 2**18, 32


class IndexedAttention:

    def matches(self, module: nn.Module) -> bool:
        return mixers.has_token_indexer(module)

    def install(self, module: nn.Module) -> Handle:
        return wrap_forward(module, functools.partial(_attend, module))


def _attend(layer: Any, context: SequenceContext, forward: Callable, /, *args: object, **kwargs: object) -> Any:
    if context.is_plain:
        return forward(*args, **kwargs)

    def as_mask(config: Any, topk_indices: torch.Tensor, *_: object, **__: object) -> SelectionMask:
        kind = hf_attention.mask_kind(hf_attention.implementation(config) or "")
        return SelectionMask(context, SelectedAttention(kind, context, topk_indices), type(layer).__name__)

    holder = globals_used(layer, mixers.SELECTION_MASK)[mixers.SELECTION_MASK]
    patches = Handles(Patch(holder, **{mixers.SELECTION_MASK: as_mask}).install())
    if layer.indexer is not None:
        patches.add(MethodPatch(layer.indexer, "forward", functools.partial(_choose, layer.indexer, context)))
    try:
        return forward(*args, **kwargs)
    finally:
        patches.remove()


class _HasKeys(Exception):
    pass


@torch.no_grad()
def _choose(indexer: nn.Module, context: SequenceContext, forward: Callable, /, *args: object,
            **kwargs: object) -> torch.Tensor:
    """(B, s, K): each query's keys, by their places in the whole sequence, or -1."""
    ((name, holder), ) = globals_used(indexer, *mixers.INDEXER_KEYS).items()
    call, make_keys, found = LayerCall(context, forward, args, kwargs), holder[name], []

    def stop_at_keys(states_BsD: torch.Tensor, *_: object, **__: object) -> NoReturn:
        found.append(states_BsD)
        raise _HasKeys

    with Patch(holder, **{name: stop_at_keys}), suppress(_HasKeys):
        call(call.values)
    states_BSD, parts = context.gather(found.pop()), []
    for segment in own_segments(context):
        counts_1S = counts_of(segment.of(context.attention_mask)).to(states_BSD.device)
        with Patch(holder, **{name: _once(make_keys, segment.of(states_BSD), counts_1S)}):
            parts += _in_tiles(context, call, segment, counts_1S)
    return join_own_parts(context, parts)


def _once(make_keys: Callable, states_1SD: torch.Tensor, counts_1S: torch.Tensor) -> Callable:
    """Gives every tile the keys of its whole document, so that ties fall as they do for the document alone."""
    keys: list = []

    def of_the_document(_states: torch.Tensor, _counts: torch.Tensor, *args: object, **kwargs: object) -> Any:
        keys[:] = keys or [make_keys(states_1SD, counts_1S, *args, **kwargs)]
        return keys[0]

    return of_the_document


def _in_tiles(context: SequenceContext, call: LayerCall, segment: Segment,
              counts_1S: torch.Tensor) -> list[torch.Tensor]:
    own, offset = in_slice(context, segment), segment.start - context.layout.start
    size, tiles = max(_MIN_TILE, _TILE_PAIRS // counts_1S.shape[1]), []
    for start in range(own.start, own.stop, size):
        stop = min(start + size, own.stop)
        # The indexer takes its queries for the last tokens that are counted.
        chosen_1TK = call([
            counts_1S[:, :stop + 1] if name == "attention_mask" else
            value if dim is None else part_of(value, dim, segment.samples, slice(start + offset, stop + offset))
            for name, value, dim in call.arguments()
        ])
        tiles.append(torch.where(chosen_1TK < 0, -1, chosen_1TK + segment.start))
    return tiles
