# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells each kind of attention function about the documents, padding and window of the whole sequence.

Each class is made once per forward and pattern. Each layer then calls it with transformers' attention function and
that function's arguments, the tensors as B h S D, and gets B S h D.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from deepspeed.runtime.hf_internals.attention import Pattern, is_stock_sdpa

from ..context import SequenceContext
from ..data.keys import on_the_host
from . import sdpa_backends
from .balance import Span
from .lower_right import lower_right_attention
from .patterns import key_ranges
from .ranges import KeyRanges
from .strategy import HeadSelection
from .tiles import TiledAttention
from .varlen import VarlenAttention, packings, repad, unpad_all

_FLEX_BLOCK = 128
VARLEN_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class LayerView:
    """An attention layer as its attention function should see it on this rank. The layer itself is not changed."""

    def __init__(self, module: nn.Module, heads: HeadSelection | None, queries_per_key: int) -> None:
        self._module, self._heads = module, heads
        self.name, self.num_key_value_groups = type(module).__name__, queries_per_key

    def select(self, value: object) -> object:
        return value if self._heads is None else self._heads.select(value)

    def __getattr__(self, name: str) -> Any:
        return self.select(getattr(self._module, name))


@on_the_host
def make_kernel(kind: str | None, context: SequenceContext, pattern: Pattern) -> Callable[..., torch.Tensor]:
    if kind is None:
        return _Unmasked(context)
    device, is_causal = context.position_ids.device, pattern.has("causal") and not pattern.has("block")
    ranges = KeyRanges.whole(*key_ranges(context, pattern), context.attention_mask)
    if kind == "flash":
        window, documents_only = _split_window(pattern)
        documents = ranges
        if window is not None:
            documents = KeyRanges.whole(*key_ranges(context, documents_only), context.attention_mask)
        make = functools.partial(_Flash, device=device, window=window, is_causal=is_causal)
        # It takes a document's queries to be its last tokens, which would shift a window that looks both ways.
        return MaskedKernel(make, documents, ranges if is_causal or window is None else None)
    if kind in ("sdpa", "additive"):
        return MaskedKernel(functools.partial(_Dense, device=device, is_causal=is_causal, additive=kind == "additive"),
                            ranges, ranges)
    return MaskedKernel(functools.partial(_Flex, device=device), ranges, ranges)


class MaskedKernel:
    """A kernel for all queries, which also makes those for some of them.

    Args:
        rule: what `make` is told.
        ranges: the keys that each query needs. None if the queries cannot be split.
    """

    def __init__(self, make: Callable[[KeyRanges], Callable], rule: KeyRanges, ranges: KeyRanges | None) -> None:
        self._make, self._rule, self.ranges = make, rule, ranges
        self._whole, self._parts = make(rule), dict[Span, Callable]()

    def __call__(self, function: Callable, module: LayerView, qkv: list[torch.Tensor], args: tuple,
                 kwargs: dict) -> torch.Tensor:
        return self._whole(function, module, qkv, args, kwargs)

    @on_the_host
    def for_queries(self, queries: Span) -> Callable[..., torch.Tensor]:
        assert self.ranges is not None
        if queries not in self._parts:
            self._parts[queries] = self._make(self._rule.narrow(queries, self.ranges.keys_of(queries)))
        return self._parts[queries]


def attend_to_one_document(function: Callable, kind: str | None, module: LayerView, qkv: list[torch.Tensor],
                           args: tuple, kwargs: dict) -> torch.Tensor:
    """With no context, so that torch.compile can trace it."""
    mask, length = None, qkv[0].shape[2]
    if kind == "flex" and getattr(module, "is_causal", True):
        mask = create_block_mask(lambda _, __, query, key: query >= key, None, None, length, length, qkv[0].device)
    elif kind == "sdpa" and not sdpa_backends.is_fused(qkv, kwargs.get("dropout", 0.0)):
        qkv = with_a_key_for_each_query(module, qkv)
    return function(module, *qkv, mask, *args, **kwargs)[0]


class _Unmasked:
    """A function that transformers gives no mask. It gets the whole sequence's arguments, as on one device."""

    def __init__(self, context: SequenceContext) -> None:
        self._position_ids = context.position_ids

    def __call__(self, function: Callable, module: LayerView, qkv: list[torch.Tensor], args: tuple,
                 kwargs: dict) -> torch.Tensor:
        return function(module, *qkv, None, *args, **{**kwargs, "position_ids": self._position_ids})[0]


class _Dense:
    """sdpa, and any function that takes a dense mask."""

    def __init__(self, ranges: KeyRanges, *, device: torch.device, is_causal: bool, additive: bool) -> None:
        self._additive, self._is_causal = additive, is_causal
        start_BQ, stop_BQ, valid_BK = ranges.of_queries()
        self._plan = functools.partial(TiledAttention, start_BQ, stop_BQ, valid_BK, device, offset=ranges.queries[0])
        self._tiles = self._plan(needs_mask=additive)
        self._small_tiles = self._tiles if additive else None
        has_lower_right = device.type == "cpu" and not (additive or ranges.is_square)
        self._plain_tiles = self._plan(needs_mask=False, has_lower_right=True) if has_lower_right else self._tiles
        self._backends = sdpa_backends.Backends(device, valid_BK.shape if self._tiles.is_one_call else None)
        self._varlen = self._padding = None
        if sdpa_backends.may_have_flash(device) and not (additive or self._tiles.is_one_call):
            self._varlen = VarlenAttention.of(ranges, device)
        if self._varlen is not None and not valid_BK.all():
            # Under sdpa, padding attends to the real tokens before it.
            padding = TiledAttention(start_BQ,
                                     torch.where(valid_BK[:, slice(*ranges.queries)], start_BQ, stop_BQ),
                                     valid_BK,
                                     device,
                                     needs_mask=False,
                                     offset=ranges.queries[0])
            self._padding = None if padding.is_empty else padding

    def __call__(self, function: Callable, module: LayerView, qkv: list[torch.Tensor], args: tuple,
                 kwargs: dict) -> torch.Tensor:
        stock = is_stock_sdpa(function)
        if stock and kwargs.get("s_aux") is not None:
            raise ValueError(f"{module.name} has attention sinks, which sdpa would leave out. Load the model with a "
                             "flash attention that has them, or with flex_attention.")
        if stock and self._is_causal and not getattr(module, "is_causal", True) and not kwargs.get("is_causal"):
            raise ValueError(
                f"{module.name} is bidirectional but has a causal mask, which sdpa follows only in a padded "
                'batch. Pass the token_type_ids that its processor makes, or load it with "eager".')
        kwargs = _without(kwargs, "is_causal", "sliding_window", *VARLEN_ARGUMENTS)
        dropout = kwargs.get("dropout", 0.0)
        is_plain = stock and not args and all(kwargs.get(key) is None for key in ("softcap", "position_bias"))
        with self._backends.chosen():
            if self._varlen is None or not (is_plain and sdpa_backends.has_flash(qkv, dropout)):
                tiles = self._plain_tiles if is_plain else self._tiles
                return self._in_tiles(tiles, function, module, qkv, args, kwargs)
            output_BShD = self._varlen(qkv, dropout, kwargs.get("scaling"))
            if self._padding is None:
                return output_BShD
            return output_BShD + self._in_tiles(self._padding, function, module, qkv, args, kwargs)

    def _in_tiles(self, tiles: TiledAttention, function: Callable, module: LayerView, qkv: list[torch.Tensor],
                  args: tuple, kwargs: dict) -> torch.Tensor:
        dropout = kwargs.get("dropout", 0.0)
        # With a mask, transformers repeats the key heads for each call, and each tile would keep its own copy.
        if tiles.has_masks or not sdpa_backends.is_fused(qkv, dropout):
            qkv = with_a_key_for_each_query(module, qkv)
        # The plan cannot be made while torch.compile traces.
        if tiles is not self._padding and not (torch.compiler.is_compiling() or sdpa_backends.is_fused(qkv, dropout)):
            tiles = self._in_small_tiles()

        def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None,
                   causal: bool) -> torch.Tensor:
            module.is_causal = causal  # type: ignore[attr-defined]
            # A masked tile runs again in backward.
            with self._backends.chosen():
                return function(module, query, key, value, mask, *args, is_causal=causal, **kwargs)[0]

        return tiles(kernel,
                     qkv,
                     additive=is_stock_sdpa(function) or self._additive,
                     lower_right=functools.partial(lower_right_attention, scale=kwargs.get("scaling")))

    @on_the_host
    def _in_small_tiles(self) -> TiledAttention:
        """For a kernel that holds the scores of all its queries and keys."""
        if self._small_tiles is None:
            self._small_tiles = self._plan(needs_mask=True)
        return self._small_tiles


def with_a_key_for_each_query(module: LayerView, qkv_BhSD: list) -> list:
    if (repeats := module.num_key_value_groups) == 1:
        return qkv_BhSD
    module.num_key_value_groups = 1
    return [qkv_BhSD[0], *(tensor.repeat_interleave(repeats, dim=1) for tensor in qkv_BhSD[1:])]


class _Flash:
    """The real tokens of all samples go in as one, with cu_seq_lens at the boundaries."""

    def __init__(self, documents: KeyRanges, *, device: torch.device, window: int | None, is_causal: bool) -> None:
        self._window, self._is_causal, self._is_square = window, is_causal, documents.is_square
        batch_size, length = documents.valid_BK.shape
        valid_BK = documents.valid_BK
        if not valid_BK[:, slice(*documents.queries)].any():
            # Padding alone still has to run the kernel, for backward to reach the exchange.
            valid_BK = torch.zeros_like(valid_BK)
            valid_BK[0, documents.queries[0]] = True
        real = valid_BK.flatten().nonzero()[:, 0]
        lengths = (documents.start_BK + length * torch.arange(batch_size)[:, None]).flatten()[real].unique_consecutive(
            return_counts=True)[1]
        self._packings = None
        if len(real) < batch_size * length or len(lengths) > batch_size or not documents.is_square:
            self._packings = packings(documents, real, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), device)

    def __call__(self, function: Callable, module: LayerView, qkv: list[torch.Tensor], args: tuple,
                 kwargs: dict) -> torch.Tensor:
        kwargs = _without(kwargs, *VARLEN_ARGUMENTS)
        if kwargs.get("sliding_window") is None and self._window is not None:
            kwargs["sliding_window"] = self._window
        if self._packings is None:
            return function(module, *qkv, None, *args, **kwargs)[0]
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if not self._is_square and (causal != self._is_causal or kwargs.get("sliding_window") and not causal):
            raise ValueError(f"{module.name} tells flash attention another pattern than its mask has, so its queries "
                             'cannot be split. Set sequence_parallel.attention_strategy to "ulysses".')
        queries, keys = self._packings
        kwargs.update(
            zip(VARLEN_ARGUMENTS, (queries.cu_seqlens, keys.cu_seqlens, queries.max_seqlen, keys.max_seqlen),
                strict=True))
        qkv_1hTD = [tensor[None].transpose(1, 2) for tensor in unpad_all(qkv, queries, keys)]
        return repad(function(module, *qkv_1hTD, None, *args, **kwargs)[0][0], queries.real_T, qkv[0])


def _split_window(pattern: Pattern) -> tuple[int | None, Pattern]:
    """The pattern's sliding window as flash attention counts it, and the pattern without it."""
    if pattern.kind in ("behind", "around"):
        return pattern.value + (pattern.kind == "around"), Pattern("all")
    if pattern.kind in ("or", "block"):
        raise ValueError("Flash attention cannot show a token later ones. Load the model with sdpa or flex_attention.")
    if pattern.kind != "and":
        return None, pattern
    windows, parts = zip(*map(_split_window, pattern.value), strict=True)
    return min(filter(None, windows), default=None), Pattern("and", parts)


class _Flex:
    """The block mask is worked out from the ranges. create_block_mask would try every pair of tokens."""

    def __init__(self, ranges: KeyRanges, *, device: torch.device) -> None:
        queries, length = ranges.queries[1] - ranges.queries[0], ranges.valid_BK.shape[1]
        start_BS, stop_BS, valid_BS = (torch.nn.functional.pad(tensor, (0, -tensor.shape[1] % _FLEX_BLOCK)).to(device)
                                       for tensor in ranges.of_queries())
        start_BNT, stop_BNT, valid_BNT = (t.unflatten(1, (-1, _FLEX_BLOCK)) for t in (start_BS, stop_BS, valid_BS))
        low_N = torch.arange(0, length, _FLEX_BLOCK, device=device)
        # The zeros that fill the last block must not count as the start of a range.
        lowest_BN1 = torch.where(stop_BNT > 0, start_BNT, length).amin(2, keepdim=True)
        some_BNN = (lowest_BN1 < low_N + _FLEX_BLOCK) & (low_N < stop_BNT.amax(2, keepdim=True))
        every_BNN = ((start_BNT.amax(2, keepdim=True) <= low_N) &
                     (low_N + _FLEX_BLOCK <= stop_BNT.amin(2, keepdim=True)) & valid_BNT.all(2)[:, None])

        def sees(sample: torch.Tensor, _: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (start_BS[sample, query] <= key) & (key < stop_BS[sample, query]) & valid_BS[sample, key]

        self._mask = BlockMask.from_kv_blocks(*_listed(some_BNN & ~every_BNN),
                                              *_listed(every_BNN),
                                              BLOCK_SIZE=_FLEX_BLOCK,
                                              mask_mod=sees,
                                              seq_lengths=(queries, length))

    def __call__(self, function: Callable, module: LayerView, qkv: list[torch.Tensor], args: tuple,
                 kwargs: dict) -> torch.Tensor:
        return function(module, *(tensor.contiguous() for tensor in qkv), self._mask, *args, **kwargs)[0]


def _listed(blocks_BNN: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each block of queries, how many blocks of keys are set, and their numbers first."""
    blocks_B1NN = blocks_BNN[:, None].to(torch.uint8)
    return blocks_B1NN.sum(3, dtype=torch.int32), blocks_B1NN.argsort(dim=3, descending=True, stable=True).int()


def _without(kwargs: dict, *keys: str) -> dict:
    return {key: value for key, value in kwargs.items() if key not in keys}
