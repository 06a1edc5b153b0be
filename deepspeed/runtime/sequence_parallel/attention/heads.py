# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which heads each rank computes. R is the number of ranks that share the heads, and F a rank's features."""

import math
from typing import Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.sequence.layer import _dim_zero_all_to_all

from ..timing import ExchangeTimer
from .all_to_all import AllToAll


class HeadSplit:
    """Deals any number of heads to `size` ranks, as many to each.

    The last query head is repeated to fill the last ranks, and its extra results are dropped. A key head goes to each
    rank whose queries use it.
    """

    def __init__(self, rank: int, size: int, query_heads: int, key_heads: int) -> None:
        self.rank, self.size = rank, size
        self.query_heads, self._queries_per_key = query_heads, query_heads // key_heads
        self.heads_per_rank = -(-query_heads // size)
        # The longest run of queries on a rank that always shares one key head.
        self.queries_per_key = math.gcd(self.heads_per_rank, self._queries_per_key if key_heads > 1 else 0)

    def by_rank(self, tensor_BHsD: torch.Tensor) -> torch.Tensor:
        """As R s B h D. It has as many heads as the queries or the keys have."""
        stride, queries_per_head = (1, 1) if tensor_BHsD.shape[1] == self.query_heads else (self.queries_per_key,
                                                                                            self._queries_per_key)
        if self.heads_per_rank * self.size != self.query_heads or stride != queries_per_head:
            queries = torch.arange(0, self.heads_per_rank * self.size, stride, device=tensor_BHsD.device)
            tensor_BHsD = tensor_BHsD.index_select(1, queries.clamp(max=self.query_heads - 1) // queries_per_head)
        return tensor_BHsD.unflatten(1, (self.size, -1)).permute(1, 3, 0, 2, 4)

    def select(self, value: Any) -> Any:
        """This rank's part of a value that is given per head. Anything else is returned as it is."""
        return value if (dim := head_dim_of(value, self.query_heads)) is None else self.own_heads(value, dim)

    def own_heads(self, value: torch.Tensor, dim: int) -> torch.Tensor:
        heads = torch.arange(self.rank * self.heads_per_rank, (self.rank + 1) * self.heads_per_rank,
                             device=value.device)
        return value.index_select(dim, heads.clamp(max=self.query_heads - 1))


class HeadExchange(HeadSplit):
    """Moves all heads at once between the ranks of `group`, in a way that torch.compile can trace."""

    def __init__(self,
                 group: ProcessGroup,
                 query_heads: int,
                 key_heads: int,
                 timer: ExchangeTimer | None = None) -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group), query_heads, key_heads)
        self._group, self._timer = group, timer

    def scatter_heads(self, *tensors: torch.Tensor) -> list:
        """From B H s D, with as many heads as the queries or the keys have, to B h S D, in one all-to-all."""
        parts_RsBhD = [self.by_rank(tensor) for tensor in tensors]
        whole_SBF = self._all_to_all(join_heads(parts_RsBhD)).flatten(0, 1)
        parts_SBF = whole_SBF.split([part.shape[3] * part.shape[4] for part in parts_RsBhD], dim=2)
        return [as_heads(part, tensor.shape[3], tensor.dtype) for part, tensor in zip(parts_SBF, tensors, strict=True)]

    def gather_heads(self, output_BShD: torch.Tensor) -> torch.Tensor:
        """As B s H D, in one all-to-all."""
        parts_RBshD = output_BShD.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()
        output_BsHD = self._all_to_all(parts_RBshD).permute(1, 2, 0, 3, 4).flatten(2, 3)
        return output_BsHD[:, :, :self.query_heads].contiguous()

    def _all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _dim_zero_all_to_all(self._group, tensor)
        return AllToAll(tensor, self._group, timer=self._timer).wait()


def join_heads(parts_RsBhD: list[torch.Tensor]) -> torch.Tensor:
    """As R s B F, which is what an all-to-all sends."""
    # Heads of one size are joined as they lie, in the only copy. Flattening them first may take another.
    alike = len({part.shape[4] for part in parts_RsBhD}) == 1
    return torch.cat([part if alike else part.flatten(3) for part in parts_RsBhD], dim=3).flatten(3)


def as_heads(tensor_SBF: torch.Tensor, head_size: int, dtype: torch.dtype) -> torch.Tensor:
    """As B h S D."""
    return tensor_SBF.unflatten(2, (-1, head_size)).permute(1, 2, 0, 3).to(dtype)


def head_dim_of(value: object, query_heads: int) -> int | None:
    """The dimension in which `value` has one number for each query head, as sinks and ALiBi slopes have."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim):
        return None
    dim = min(value.ndim - 1, 1)
    return dim if value.shape[dim] == query_heads and math.prod(value.shape[dim + 1:]) == 1 else None
