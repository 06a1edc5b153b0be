# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention with any pattern from a kernel that only knows causal, full or a dense mask, in linear memory.

The queries are cut into tiles, each with one range of keys. A document is one causal tile and needs no mask. The tiles
of a sliding window share one small mask. Any other tile builds its mask when it runs, and again in backward.
"""

import bisect
import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from .sdpa_backends import compute_dtype

# The fewest and most queries in a tile of a window, and the queries in any other tile that has a mask.
_MIN_TILE, _MAX_TILE, _MASKED_TILE = 64, 1024, 128
# CUDA's memory-efficient kernel copies a mask whose rows are not aligned to this.
_ALIGNMENT = 16

# Takes queries, keys and values as B h S D, a mask or None, and whether it is causal. Returns B S h D.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, bool], torch.Tensor]


class Kind(enum.Enum):
    EMPTY, CAUSAL, FULL, BAND, MASKED, LOWER_RIGHT = range(6)


class Tile(NamedTuple):
    kind: Kind
    queries: tuple[int, int]
    keys: tuple[int, int]


class TiledAttention:
    """Query q of sample b sees the keys k with start[b, q] <= k < stop[b, q] and valid[b, k].

    Args:
        needs_mask: the kernel knows no causal or full attention without a mask.
        has_bands: False if the calls will choose keys, so that no tiles can share a mask.
        offset: the place of the first query among the keys, if there are fewer queries than keys.
        has_lower_right: the calls will bring a kernel for the last queries of a causal document.
    """

    def __init__(self,
                 start_BS: torch.Tensor,
                 stop_BS: torch.Tensor,
                 valid_BS: torch.Tensor,
                 device: torch.device,
                 *,
                 needs_mask: bool,
                 has_bands: bool = True,
                 offset: int = 0,
                 has_lower_right: bool = False) -> None:
        samples = list(zip(start_BS, stop_BS, valid_BS, strict=True))
        if all(torch.equal(tensor, tensor[:1].expand_as(tensor)) for tensor in (start_BS, stop_BS, valid_BS)):
            samples = samples[:1]
        self._plans = [
            list(_recut_masked(_plan(*sample, needs_mask, has_bands, offset, has_lower_right), *sample[:2]))
            for sample in samples
        ]
        self._holds_scores, self._offset = needs_mask, offset
        kinds = [tile.kind for plan in self._plans for tile in plan]
        self._is_square, self.is_empty = start_BS.shape == valid_BS.shape, set(kinds) == {Kind.EMPTY}
        self.is_one_call = self._is_square and kinds in ([Kind.CAUSAL], [Kind.FULL])
        self.has_masks = Kind.BAND in kinds or Kind.MASKED in kinds
        self._bands: dict[tuple, torch.Tensor] = {}
        if Kind.MASKED in kinds:
            self._rule = [tensor.to(device, non_blocking=True) for tensor in (start_BS, stop_BS, valid_BS)]

    def __call__(self,
                 kernel: Kernel,
                 qkv_BhSD: list[torch.Tensor],
                 *,
                 additive: bool,
                 chosen_BSK: torch.Tensor | None = None,
                 lower_right: Callable[..., torch.Tensor] | None = None) -> torch.Tensor:
        """The output, as B S h D.

        Args:
            additive: give the kernel masks of 0 and -inf in place of True and False.
            chosen_BSK: of the keys in its range, a real query sees only these.
            lower_right: takes queries, keys and values.
        """
        # Under autocast each tile would otherwise cast, and keep, its own copy of the mask.
        dtype = compute_dtype(qkv_BhSD[0]) if additive else torch.bool
        if self.is_empty:
            # Backward must reach all that it does on other ranks, also the keys and any sinks.
            query, key, value = (tensor[:, :, :1] for tensor in qkv_BhSD)
            zeros = 0 * kernel(query, key, value, self._band(1, 1, dtype, key.device), False)
            return zeros.to(compute_dtype(value)).expand(-1, qkv_BhSD[0].shape[2], -1, -1)
        if len(self._plans) == 1:
            return self._run(kernel, lower_right, 0, qkv_BhSD, dtype, chosen_BSK)
        samples = zip(*(tensor.split(1) for tensor in qkv_BhSD), strict=True)
        return torch.cat([
            self._run(kernel, lower_right, sample, list(qkv), dtype,
                      None if chosen_BSK is None else chosen_BSK[sample, None]) for sample, qkv in enumerate(samples)
        ])

    def _run(self, kernel: Kernel, lower_right: Any, sample: int, qkv_BhSD: list[torch.Tensor], dtype: torch.dtype,
             chosen_BSK: torch.Tensor | None) -> torch.Tensor:
        plan = self._plans[sample]
        if self._is_square and len(plan) == 1 and plan[0].kind is Kind.CAUSAL:
            return kernel(qkv_BhSD[0], qkv_BhSD[1], qkv_BhSD[2], None, True)
        keys = [tile.keys for tile in plan]
        queries = [(tile.keys[0] - self._offset, tile.queries[1]) if tile.kind is Kind.CAUSAL else tile.queries
                   for tile in plan]
        pieces = [_pieces(tensor, spans, plan) for tensor, spans in zip(qkv_BhSD, (queries, keys, keys), strict=True)]
        outputs = []
        for tile, query, key, value in zip(plan, *pieces, strict=True):
            count = tile.queries[1] - tile.queries[0]
            if tile.kind is Kind.EMPTY:
                output = value.new_zeros((len(query), count, query.shape[1], value.shape[3]))
            elif tile.kind is Kind.LOWER_RIGHT:
                output = lower_right(query, key, value)
            elif tile.kind is Kind.MASKED:
                output = checkpoint(self._run_masked,
                                    kernel,
                                    sample,
                                    tile,
                                    dtype,
                                    query,
                                    key,
                                    value,
                                    None if chosen_BSK is None else chosen_BSK[:, slice(*tile.queries)],
                                    use_reentrant=False)
            elif self._holds_scores:
                # A window's scores for every query would be most of a layer's memory.
                mask = self._band(count, key.shape[2], dtype, key.device)
                output = checkpoint(kernel, query, key, value, mask, False, use_reentrant=False)
            else:
                band = self._band(count, key.shape[2], dtype, key.device) if tile.kind is Kind.BAND else None
                output = kernel(query, key, value, band, tile.kind is Kind.CAUSAL)[:, -count:]
            outputs.append(output.to(compute_dtype(value)))
        return torch.cat(outputs, dim=1)

    def _run_masked(self, kernel: Kernel, sample: int, tile: Tile, dtype: torch.dtype, query: torch.Tensor,
                    key: torch.Tensor, value: torch.Tensor, chosen_BQK: torch.Tensor | None) -> torch.Tensor:
        start_S, stop_S, valid_S = (tensor[sample] for tensor in self._rule)
        queries, keys = slice(*tile.queries), torch.arange(*tile.keys, device=key.device)
        seen_QK = (start_S[queries, None] <= keys) & (keys < stop_S[queries, None]) & valid_S[slice(*tile.keys)]
        if chosen_BQK is None:
            return kernel(query, key, value, _as_mask(seen_QK[None], dtype), False)
        # What lies outside the tile's keys goes to a column on either side.
        places_BQK = (chosen_BQK.long() - tile.keys[0] + 1).clamp(0, len(keys) + 1)
        is_chosen_BQK = seen_QK.new_zeros((*places_BQK.shape[:2], len(keys) + 2)).scatter_(2, places_BQK, True)
        seen_BQK = seen_QK & (is_chosen_BQK[..., 1:-1] | ~valid_S[queries, None])
        return kernel(query, key, value, _as_mask(seen_BQK, dtype), False)

    def _band(self, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        width = keys - queries + 1
        if (width, dtype) not in self._bands:
            size = _tile_size(width)
            seen_QK = torch.ones(size, size + width - 1, dtype=torch.bool, device=device).triu().tril(width - 1)
            self._bands[width, dtype] = _as_mask(seen_QK[None], dtype)
        return self._bands[width, dtype][..., :queries, :keys]


def _plan(start_S: torch.Tensor, stop_S: torch.Tensor, valid_S: torch.Tensor, needs_mask: bool, has_bands: bool,
          offset: int, has_lower_right: bool) -> Iterator[Tile]:
    length = len(start_S)
    # Narrow each range to its first and last real token.
    real = torch.cat((valid_S.nonzero()[:, 0], torch.tensor([len(valid_S)])))
    first, last = torch.searchsorted(real, start_S.contiguous()), torch.searchsorted(real, stop_S.contiguous())
    empty = first >= last
    start_S, stop_S = torch.where(empty, -2, real[first]), torch.where(empty, -2, real[last - 1] + 1)
    has_holes = ~empty & (stop_S - start_S != last - first)

    # A run is a stretch of queries over which both ends of the range move at a steady 0 or 1 per query.
    steps = torch.stack((start_S.diff(), stop_S.diff(), has_holes.int().diff()), dim=1)
    changes = ((steps[1:] != steps[:-1]).any(1).nonzero()[:, 0] + 1).tolist() + [length - 1]
    begin = 0
    while begin < length:
        step = tuple(steps[begin].tolist()) if begin < length - 1 else None
        steady = step in ((0, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 0))
        end = (changes[bisect.bisect_right(changes, begin)] if steady else begin) + 1
        start, stop = int(start_S[begin]), int(stop_S[begin])
        keys = (start, int(stop_S[end - 1]))
        plain = not (needs_mask or has_holes[begin])
        if empty[begin]:
            yield Tile(Kind.EMPTY, (begin, end), (0, 0))
        elif plain and step == (0, 1, 0) and stop == offset + begin + 1 and max(0, 2 * begin - end) <= start - offset:
            # It starts at its first key, and may repeat a few queries that an earlier tile has.
            yield Tile(Kind.CAUSAL, (begin, end), keys)
        elif plain and step == (0, 1, 0) and has_lower_right:
            yield Tile(Kind.LOWER_RIGHT, (begin, end), keys)
        elif plain and (step == (0, 0, 0) or not steady):
            yield Tile(Kind.FULL, (begin, end), keys)
        elif has_bands and step == (1, 1, 0) and not has_holes[begin]:
            for low, high in _spans(begin, end, _tile_size(stop - start)):
                yield Tile(Kind.BAND, (low, high), (int(start_S[low]), int(stop_S[high - 1])))
        else:
            yield Tile(Kind.MASKED, (begin, end), keys)
        begin = end


def _recut_masked(tiles: Iterator[Tile], start_S: torch.Tensor, stop_S: torch.Tensor) -> Iterator[Tile]:
    """One hole makes a run as long as its document, and scattered holes make many runs of a query or two."""
    for kind, neighbours in itertools.groupby(tiles, key=lambda tile: tile.kind):
        run = list(neighbours)
        if kind is not Kind.MASKED:
            yield from run
            continue
        for low, high in _spans(run[0].queries[0], run[-1].queries[1], _MASKED_TILE):
            yield Tile(kind, (low, high), (int(start_S[low:high].min()), int(stop_S[low:high].max())))


def _spans(begin: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + size, end)) for low in range(begin, end, size))


def _tile_size(width: int) -> int:
    return min(max(width, _MIN_TILE), _MAX_TILE)


def _as_mask(seen_BQK: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return seen_BQK[:, None]
    samples, queries, keys = seen_BQK.shape
    mask = seen_BQK.new_zeros((samples, 1, queries, -(-keys // _ALIGNMENT) * _ALIGNMENT), dtype=dtype)[..., :keys]
    return mask.masked_fill_(~seen_BQK[:, None], float("-inf"))


def _pieces(tensor_BhSD: torch.Tensor, spans: list[tuple[int, int]], plan: list[Tile]) -> Iterator[torch.Tensor]:
    """A view of each span.

    In backward a plain slice fills a whole tensor, which would be most of the work for a narrow tile. _Views keeps
    all gradients until the last has come, which would be most of the memory for wide ones.
    """
    narrow = [
        stop - start <= 8 * (tile.queries[1] - tile.queries[0])
        for (start, stop), tile in zip(spans, plan, strict=True)
    ]
    views = iter(_Views.apply(tensor_BhSD, list(itertools.compress(spans, narrow))) if any(narrow) else ())
    for (start, stop), is_narrow in zip(spans, narrow, strict=True):
        yield next(views) if is_narrow else tensor_BhSD[:, :, start:stop]


class _Views(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, tensor_BhSD: torch.Tensor, spans: list[tuple[int, int]]) -> tuple[torch.Tensor, ...]:
        ctx.shape, ctx.spans = tensor_BhSD.shape, spans
        return tuple(tensor_BhSD[:, :, start:stop] for start, stop in spans)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        total_BhSD = grads[0].new_zeros(ctx.shape)
        for (start, stop), grad in zip(ctx.spans, grads, strict=True):
            total_BhSD[:, :, start:stop] += grad
        return total_BhSD, None
