# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Splits the queries of the sequence as well as the heads, so that there can be more ranks than heads.

Each U neighbouring ranks form a part, and share the heads as in Ulysses. A part computes the queries of its own
slices, less or plus those that even out the work, and is sent only the keys and values that they see.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ..context import SequenceContext
from ..data.keys import on_the_host
from .all_to_all import AllToAll, Counts
from .balance import Span, share_queries
from .head_groups import HeadGroups
from .heads import HeadSplit
from .ranges import KeyRanges
from .strategy import AttentionKernel, AttentionPlan, HeadSelection, SplittableKernel
from .ulysses import UlyssesAttention


class GatheredKeysAttention(UlyssesAttention):
    """An AttentionStrategy. It is Ulysses for a kernel that needs all queries, and under torch.compile."""

    def ulysses_size(self, query_heads: int, key_heads: int, context: SequenceContext) -> int:
        """U, unless the config gives it."""
        return 1

    def plan(self, qkv_BHsD: Sequence[torch.Tensor], context: SequenceContext, kernel: AttentionKernel,
             groups: int) -> AttentionPlan:
        counts = qkv_BHsD[0].shape[1], qkv_BHsD[1].shape[1]
        size = context.split.ulysses_size or self.ulysses_size(*counts, context)
        if size == context.layout.size or not isinstance(kernel, SplittableKernel) or kernel.ranges is None:
            return super().plan(qkv_BHsD, context, kernel, groups)
        if (key := (kernel.ranges, size)) not in context.cache:
            context.cache[key] = on_the_host(_OwnQueries)(context, kernel.ranges, size, qkv_BHsD[0].device)
        route = context.cache[key]
        return HeadGroups(HeadSplit(context.layout.rank % size, size, *counts), route, route.around(kernel), qkv_BHsD,
                          groups)


class AutoAttention(GatheredKeysAttention):
    """The default AttentionStrategy, which chooses for each layer."""

    def ulysses_size(self, query_heads: int, key_heads: int, context: SequenceContext) -> int:
        return choose_ulysses_size(query_heads, key_heads, context.layout.size, context.split.node_size)


def choose_ulysses_size(query_heads: int, key_heads: int, size: int, node_size: int | None) -> int:
    """All ranks if they lie in one node and none would repeat a query head. Else as many as share the key heads."""
    in_a_node = math.gcd(size, node_size or size)
    return size if in_a_node == size and query_heads % size == 0 else math.gcd(in_a_node, key_heads)


class _OwnQueries:
    """The Route for one pattern of one forward."""

    def __init__(self, context: SequenceContext, ranges: KeyRanges, size: int, device: torch.device) -> None:
        self._size, self._layout = size, context.layout
        self._start = functools.partial(AllToAll, group=context.group, timer=context.timer)
        queries = share_queries(ranges.cost(), context.layout.size // size)
        keys = [[ranges.keys_of(span) for span in spans] for spans in queries]
        own = context.layout.rank // size
        (query_rows, self._query_counts), (key_rows, self._key_counts) = self._rows(queries), self._rows(keys)
        self._query_rows, self._key_rows, self._output_rows = (rows.to(device, non_blocking=True)
                                                               for rows in (query_rows, key_rows,
                                                                            query_rows.argsort()))
        # Where the keys of each span lie among those that arrive.
        before_S = self._marks(keys[own]).cumsum(0) - 1
        self._spans = queries[own]
        self._keys = [slice(int(before_S[low]), int(before_S[low]) + high - low) for low, high in keys[own]]

    def _marks(self, spans: list[Span]) -> torch.Tensor:
        marks_S = torch.zeros(self._layout.seq_length, dtype=torch.bool)
        for low, high in spans:
            marks_S[low:high] = True
        return marks_S

    def _rows(self, spans_of_parts: list[list[Span]]) -> tuple[torch.Tensor, Counts]:
        """Which of this rank's U * s rows bring each part its tokens, in the order of the ranks that get them."""
        layout, rows, from_each = self._layout, [], []
        for part, spans in enumerate(spans_of_parts):
            marks_Ns = self._marks(spans).view(layout.size, -1)
            tokens = marks_Ns[layout.rank].nonzero()[:, 0]
            rows += [tokens + share * layout.slice_length for share in range(self._size)]
            if part == layout.rank // self._size:
                from_each = marks_Ns.sum(1).tolist()
        return torch.cat(rows), ([len(one) for one in rows], from_each)

    def send(self, part_UsBF: torch.Tensor, features: list[int]) -> Callable[[], Sequence[torch.Tensor]]:
        query, pair = part_UsBF.flatten(0, 1).split([features[0], sum(features[1:])], dim=2)
        queries = self._start(query.index_select(0, self._query_rows), counts=self._query_counts)
        if len(features) == 1:
            return lambda: [queries.wait()]
        pairs = self._start(pair.index_select(0, self._key_rows), counts=self._key_counts)
        return lambda: [queries.wait(), *pairs.wait().split(features[1:], dim=2)]

    def send_back(self, output_TBhD: torch.Tensor) -> Callable[[], torch.Tensor]:
        outputs = self._start(output_TBhD, counts=self._query_counts[::-1])
        return lambda: outputs.wait().index_select(0, self._output_rows).unflatten(0, (self._size, -1))

    def around(self, kernel: SplittableKernel) -> AttentionKernel:
        """A kernel for the queries and keys as they arrive."""

        def attend(query: torch.Tensor,
                   key: torch.Tensor,
                   value: torch.Tensor,
                   heads: HeadSelection | None = None) -> torch.Tensor:
            queries = query.split([high - low for low, high in self._spans], dim=2)
            return torch.cat([
                kernel.for_queries(span)(own, key[:, :, keys], value[:, :, keys], heads)
                for span, own, keys in zip(self._spans, queries, self._keys, strict=True)
            ], 1)

        return attend
