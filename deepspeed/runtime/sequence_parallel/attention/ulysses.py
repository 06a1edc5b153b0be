# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Ulysses: an all-to-all from all heads of a slice to some heads of the whole sequence, and one back.

R is the number of ranks, and F the features of a rank's heads, flattened.
"""

import math
from typing import Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.sequence.layer import _dim_zero_all_to_all

from ..context import SequenceContext
from .strategy import AttentionKernel


class UlyssesAttention:
    """The default AttentionStrategy. A layer makes two all-to-alls in forward, and two in backward."""

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: SequenceContext,
               kernel: AttentionKernel) -> torch.Tensor:
        heads = HeadExchange(context.group, query.shape[1], key.shape[1])
        query_BhSD, key_BhSD, value_BhSD = heads.scatter_heads(query, key, value)
        return heads.gather_heads(kernel(query_BhSD, key_BhSD, value_BhSD, heads))


class HeadExchange:
    """Scatters any number of heads over the ranks, as many to each.

    The last query head is repeated to fill the last ranks, and its extra results are dropped. A key head goes to each
    rank whose queries use it.
    """

    def __init__(self, group: ProcessGroup, query_heads: int, key_heads: int) -> None:
        self._group, self._size, self._rank = group, dist.get_world_size(group), dist.get_rank(group)
        self.query_heads, self._queries_per_key = query_heads, query_heads // key_heads
        self._heads_per_rank = -(-query_heads // self._size)
        # The longest run of queries on a rank that always shares one key head.
        self.queries_per_key = math.gcd(self._heads_per_rank, self._queries_per_key if key_heads > 1 else 0)

    def scatter_heads(self, *tensors: torch.Tensor) -> list:
        """From B H s D, with as many heads as the queries or the keys have, to B h S D, in one all-to-all."""
        ordered = [
            self._in_rank_order(tensor, 1, 1) if tensor.shape[1] == self.query_heads else self._in_rank_order(
                tensor, self.queries_per_key, self._queries_per_key) for tensor in tensors
        ]
        parts_RsBhD = [part.unflatten(1, (self._size, -1)).permute(1, 3, 0, 2, 4) for part in ordered]
        # Heads of one size are joined as they lie, in the only copy. Flattening them first may take another.
        alike = len({tensor.shape[3] for tensor in tensors}) == 1
        joined_RsBF = torch.cat([part if alike else part.flatten(3) for part in parts_RsBhD], dim=3).flatten(3)
        whole_SBF = _dim_zero_all_to_all(self._group, joined_RsBF).flatten(0, 1)
        parts_SBF = whole_SBF.split([part.shape[3] * part.shape[4] for part in parts_RsBhD], dim=2)
        return [
            part.unflatten(2, (-1, tensor.shape[3])).permute(1, 2, 0, 3).to(tensor.dtype)
            for part, tensor in zip(parts_SBF, tensors, strict=True)
        ]

    def gather_heads(self, output_BShD: torch.Tensor) -> torch.Tensor:
        """As B s H D, in one all-to-all."""
        parts_RBshD = output_BShD.unflatten(1, (self._size, -1)).transpose(0, 1).contiguous()
        output_BsHD = _dim_zero_all_to_all(self._group, parts_RBshD).permute(1, 2, 0, 3, 4).flatten(2, 3)
        return output_BsHD[:, :, :self.query_heads].contiguous()

    def select(self, value: Any) -> Any:
        """This rank's part of a value that is given per head. Anything else is returned as it is."""
        return value if (dim := head_dim_of(value, self.query_heads)) is None else self.own_heads(value, dim)

    def own_heads(self, value: torch.Tensor, dim: int) -> torch.Tensor:
        heads = torch.arange(self._rank * self._heads_per_rank, (self._rank + 1) * self._heads_per_rank,
                             device=value.device)
        return value.index_select(dim, heads.clamp(max=self.query_heads - 1))

    def _in_rank_order(self, tensor_BHsD: torch.Tensor, stride: int, queries_per_head: int) -> torch.Tensor:
        if self._heads_per_rank * self._size == self.query_heads and stride == queries_per_head:
            return tensor_BHsD
        queries = torch.arange(0, self._heads_per_rank * self._size, stride, device=tensor_BHsD.device)
        return tensor_BHsD.index_select(1, queries.clamp(max=self.query_heads - 1) // queries_per_head)


def head_dim_of(value: object, query_heads: int) -> int | None:
    """The dimension in which `value` has one number for each query head, as sinks and ALiBi slopes have."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim):
        return None
    dim = min(value.ndim - 1, 1)
    return dim if value.shape[dim] == query_heads and math.prod(value.shape[dim + 1:]) == 1 else None
