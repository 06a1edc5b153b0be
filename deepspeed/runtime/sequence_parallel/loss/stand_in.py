# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps a rank in the backward all-reduce of a loss that its script has dropped."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist

from .graph import STAND_IN, Node, is_sum_of_shares, walk


def mark_stand_in(whole_loss: torch.Tensor, logits: torch.Tensor | None) -> None:
    """A script may drop a whole loss on a rank without labels, and use zero times these logits in its place."""
    if logits is None or logits.grad_fn is None or whole_loss.grad_fn is None:
        return
    _, (own, ) = walk([whole_loss.grad_fn], stop=is_sum_of_shares)
    node: Node = logits.grad_fn
    node.metadata[STAND_IN] = _StandIn(weakref.ref(own), own.group, own._input_metadata[0].shape)


class _StandIn(NamedTuple):
    """Joins the backward all-reduce of a sum that the other ranks have in their graphs and this one has not."""
    own: Callable[[], Node]
    group: ProcessGroup
    shape: list[int]

    def take_part(self, grads: tuple) -> None:
        device = next(grad for grad in grads if grad is not None).device
        dist.all_reduce(torch.zeros(self.shape, dtype=torch.float32, device=device), group=self.group)
