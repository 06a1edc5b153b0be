# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The Ulysses exchange: from all heads of a slice to some heads of the whole sequence, and back.

Shapes: B rows, S tokens in the whole sequence, s in a slice, H heads in all, h on this rank, D features, R ranks.
"""

import math
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.sequence.layer import _dim_zero_all_to_all


class HeadExchange:
    """Deals any number of heads to the ranks in equal hands.

    The last query head is repeated to fill the last hands, and its extra results are dropped. A key head goes to each
    rank whose queries use it.
    """

    def __init__(self, group: Any, query_heads: int, key_heads: int) -> None:
        self._group, self._size, self._rank = group, dist.get_world_size(group), dist.get_rank(group)
        self.query_heads, self._queries_per_key = query_heads, query_heads // key_heads
        self._hand = -(-query_heads // self._size)
        # The longest run of queries on a rank that always shares one key head.
        self.queries_per_key = math.gcd(self._hand, self._queries_per_key)

    def to_heads(self, query_BHsD: torch.Tensor, key_BHsD: torch.Tensor, value_BHsD: torch.Tensor) -> list:
        """Each as B h S D, in one all-to-all."""
        tensors = (query_BHsD, key_BHsD, value_BHsD)
        dealt = [self._deal(query_BHsD, 1, 1)]
        dealt += [self._deal(tensor, self.queries_per_key, self._queries_per_key) for tensor in tensors[1:]]
        parts_RsBhD = [part.unflatten(1, (self._size, -1)).permute(1, 3, 0, 2, 4) for part in dealt]
        # Heads of one width are joined as they lie, in the only copy. Flattening them first may take another.
        alike = len({tensor.shape[3] for tensor in tensors}) == 1
        joined_RsBF = torch.cat([part if alike else part.flatten(3) for part in parts_RsBhD], dim=3).flatten(3)
        whole_SBF = _dim_zero_all_to_all(self._group, joined_RsBF).flatten(0, 1)
        parts_SBF = whole_SBF.split([part.shape[3] * part.shape[4] for part in parts_RsBhD], dim=2)
        return [
            part.unflatten(2, (-1, tensor.shape[3])).permute(1, 2, 0, 3).to(tensor.dtype)
            for part, tensor in zip(parts_SBF, tensors, strict=True)
        ]

    def to_slices(self, output_BShD: torch.Tensor) -> torch.Tensor:
        """As B s H D."""
        parts_RBshD = output_BShD.unflatten(1, (self._size, -1)).transpose(0, 1).contiguous()
        output_BsHD = _dim_zero_all_to_all(self._group, parts_RBshD).permute(1, 2, 0, 3, 4).flatten(2, 3)
        return output_BsHD[:, :, :self.query_heads].contiguous()

    def head_dim_of(self, value: Any) -> int | None:
        """The dimension in which `value` has one number for each query head, as sinks and ALiBi slopes have."""
        if not (torch.is_tensor(value) and value.is_floating_point() and value.ndim):
            return None
        dim = min(value.ndim - 1, 1)
        return dim if value.shape[dim] == self.query_heads and math.prod(value.shape[dim + 1:]) == 1 else None

    def own_heads(self, value: Any) -> Any:
        """This rank's part of a value that is given per head. Anything else is returned as it is."""
        if (dim := self.head_dim_of(value)) is None:
            return value
        heads = torch.arange(self._rank * self._hand, (self._rank + 1) * self._hand, device=value.device)
        return value.index_select(dim, heads.clamp(max=self.query_heads - 1))

    def _deal(self, tensor_BHsD: torch.Tensor, stride: int, queries_per_head: int) -> torch.Tensor:
        if self._hand * self._size == self.query_heads and stride == queries_per_head:
            return tensor_BHsD
        queries = torch.arange(0, self._hand * self._size, stride, device=tensor_BHsD.device)
        return tensor_BHsD.index_select(1, queries.clamp(max=self.query_heads - 1) // queries_per_head)
