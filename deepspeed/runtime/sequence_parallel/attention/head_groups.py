# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention for a few heads at a time. One group travels while another is computed, and buffers stay small.

R is the number of ranks that share the heads, T the tokens that a rank computes, and F a group's features.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .heads import HeadSplit, as_heads, head_dim_of, join_heads
from .strategy import AttentionKernel

# Below this, a transfer is too short to be worth hiding.
_GROUP_BYTES = 8 * 2**20
_MOST_GROUPS = 4


class Route(Protocol):
    """How the tokens of some heads get to the rank that computes them, and back. Each send returns its wait."""

    def send(self, part_RsBF: torch.Tensor, features: list[int]) -> Callable[[], Sequence[torch.Tensor]]:
        """`features` are those of the queries, and of any keys and values. Each arrives as T B F."""

    def send_back(self, output_TBhD: torch.Tensor) -> Callable[[], torch.Tensor]:
        """It arrives as R s B h D, in memory of its own."""


@dataclass(frozen=True)
class _Group:
    """A HeadSelection among a rank's heads. With no `new_keys`, it uses the key head of the group before."""
    heads: HeadSplit
    first: int
    queries: int
    new_keys: int

    @property
    def queries_per_key(self) -> int:
        return self.queries // max(self.new_keys, 1)

    def select(self, value: Any) -> Any:
        dim = head_dim_of(value, self.heads.query_heads)
        return value if dim is None else self.heads.own_heads(value, dim).narrow(dim, self.first, self.queries)


class HeadGroups:
    """An AttentionPlan with at most `count` groups. No key head is sent more often than with one group.

    Args:
        qkv_BHsD: of any tokens.
    """

    def __init__(self, heads: HeadSplit, route: Route, kernel: AttentionKernel, qkv_BHsD: Sequence[torch.Tensor],
                 count: int) -> None:
        self._heads, self._route, self._kernel = heads, route, kernel
        self._formats = [(tensor.shape[3], tensor.dtype) for tensor in qkv_BHsD]
        self._groups = list(_groups(heads, count))

    def pack(self, *qkv_BHsD: torch.Tensor) -> Iterator[torch.Tensor]:
        query, key, value = map(self._heads.by_rank, qkv_BHsD)
        new_keys = [group.new_keys for group in self._groups if group.new_keys]
        pairs = zip(_split(key, new_keys), _split(value, new_keys), strict=True)
        for group, queries in zip(self._groups, _split(query, [one.queries for one in self._groups]), strict=True):
            yield join_heads([queries, *(next(pairs) if group.new_keys else ())])

    def attend(self, parts_RsBF: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        arriving = map(self._send, parts_RsBF, self._groups)
        coming, leaving = deque([next(arriving)]), deque[Callable[[], torch.Tensor]]()
        outputs, qkv_BhTD = [], list[torch.Tensor]()
        for group in self._groups:
            coming.extend(itertools.islice(arriving, 1))
            arrived = [as_heads(part, *form) for part, form in zip(coming.popleft()(), self._formats, strict=False)]
            query, key, value = qkv_BhTD = arrived + qkv_BhTD[len(arrived):]
            leaving.append(self._route.send_back(self._kernel(query, key, value, group).transpose(0, 1)))
            if len(leaving) > 1:
                outputs.append(leaving.popleft()())
        return [*outputs, leaving.pop()()]

    def unpack(self, outputs_RsBhD: Sequence[torch.Tensor]) -> torch.Tensor:
        output_BsHD = torch.cat([output.permute(2, 1, 0, 3, 4) for output in outputs_RsBhD], dim=3).flatten(2, 3)
        if output_BsHD.shape[2] > self._heads.query_heads:
            output_BsHD = output_BsHD[:, :, :self._heads.query_heads]
        return output_BsHD.contiguous()

    def _send(self, part_RsBF: torch.Tensor, group: _Group) -> Callable[[], Sequence[torch.Tensor]]:
        counts = (group.queries, group.new_keys, group.new_keys)
        return self._route.send(
            part_RsBF, [count * size for count, (size, _) in zip(counts, self._formats, strict=True) if count])


def groups_worth_overlapping(qkv_BHsD: Sequence[torch.Tensor]) -> int:
    return min(max(sum(tensor.nbytes for tensor in qkv_BHsD) // _GROUP_BYTES, 1), _MOST_GROUPS)


def _groups(heads: HeadSplit, count: int) -> Iterator[_Group]:
    keys, first = heads.heads_per_rank // heads.queries_per_key, 0
    for new_keys in _shares(keys, count):
        for queries in _shares(new_keys * heads.queries_per_key, max(count // keys, 1)):
            yield _Group(heads, first, queries, new_keys)
            first, new_keys = first + queries, 0


def _shares(total: int, most: int) -> list[int]:
    count = min(total, most)
    return [total // count + (index < total % count) for index in range(count)]


def _split(tensor_RsBhD: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
    # Even a split into one would copy its gradient.
    return [tensor_RsBhD] if len(sizes) == 1 else tensor_RsBhD.split(sizes, dim=3)
