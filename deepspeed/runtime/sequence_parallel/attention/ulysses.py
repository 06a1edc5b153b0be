# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Ulysses: an all-to-all from all heads of a slice to some heads of the whole sequence, and one back."""

from collections.abc import Callable, Sequence

import torch

from ..context import SequenceContext
from .all_to_all import AllToAll
from .head_groups import HeadGroups, groups_worth_overlapping
from .heads import HeadExchange, HeadSplit, head_dim_of
from .strategy import AttentionKernel, AttentionPlan

__all__ = ["HeadExchange", "UlyssesAttention", "head_dim_of"]


class UlyssesAttention:
    """An AttentionStrategy. For each group of heads, a layer makes two all-to-alls in forward and two in backward."""

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: SequenceContext,
               kernel: AttentionKernel) -> torch.Tensor:
        if torch.compiler.is_compiling():
            heads = HeadExchange(context.group, query.shape[1], key.shape[1])
            query_BhSD, key_BhSD, value_BhSD = heads.scatter_heads(query, key, value)
            return heads.gather_heads(kernel(query_BhSD, key_BhSD, value_BhSD, heads))
        qkv = query, key, value
        plan = self.plan(qkv, context, kernel, context.split.head_groups or groups_worth_overlapping(qkv))
        return plan.unpack(plan.attend(plan.pack(*qkv)))

    def plan(self, qkv_BHsD: Sequence[torch.Tensor], context: SequenceContext, kernel: AttentionKernel,
             groups: int) -> AttentionPlan:
        heads = HeadSplit(context.layout.rank, context.layout.size, qkv_BHsD[0].shape[1], qkv_BHsD[1].shape[1])
        return HeadGroups(heads, _AllTokens(context), kernel, qkv_BHsD, groups)


class _AllTokens:
    """The Route on which each rank gets the whole sequence."""

    def __init__(self, context: SequenceContext) -> None:
        self._group, self._size, self._timer = context.group, context.layout.size, context.timer

    def send(self, part_RsBF: torch.Tensor, features: list[int]) -> Callable[[], Sequence[torch.Tensor]]:
        wait = self._start(part_RsBF)
        return lambda: wait().flatten(0, 1).split(features, dim=2)

    def send_back(self, output_SBhD: torch.Tensor) -> Callable[[], torch.Tensor]:
        return self._start(output_SBhD.unflatten(0, (self._size, -1)))

    def _start(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        return AllToAll(tensor, self._group, timer=self._timer).wait if self._size > 1 else tensor.clone
