# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An all-to-all that runs beside other work, in forward and in backward."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist

from ..timing import ExchangeTimer

# The rows that this rank sends to each rank, and those that it receives from each.
Counts = tuple[list[int], list[int]]


class AllToAll:
    """Starts when it is made. Backward mirrors it: it starts where `wait` was called, and waits where this began.

    Args:
        counts: None sends an equal part of the first dimension to each rank.
    """

    def __init__(self,
                 tensor: torch.Tensor,
                 group: ProcessGroup,
                 counts: Counts | None = None,
                 *,
                 timer: ExchangeTimer | None = None) -> None:
        self._transfer = _Transfer(group, counts, timer)
        self._token = _Start.apply(tensor, self._transfer)

    def wait(self) -> torch.Tensor:
        """What has been received. Call it once."""
        return _Wait.apply(self._token, self._transfer)


class _Transfer:
    """What the two nodes of the graph share. It holds tensors only while they are on their way."""

    def __init__(self, group: ProcessGroup, counts: Counts | None, timer: ExchangeTimer | None) -> None:
        self.group, self.counts, self.timer = group, counts, timer
        self.pending: list = []


class _Start(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, transfer: _Transfer) -> torch.Tensor:
        ctx.transfer = transfer
        # The back end's thread holds its arguments for a while, and must not hold their graph.
        sent, (to_each, from_each) = tensor.detach().contiguous(), transfer.counts or (None, None)
        received = sent.new_empty((len(sent) if from_each is None else sum(from_each), *sent.shape[1:]))
        work = dist.all_to_all_single(received.detach(), sent, from_each, to_each, group=transfer.group, async_op=True)
        transfer.pending.append((work, received, sent))
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.transfer.pending.pop().wait(), None


class _Wait(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, transfer: _Transfer) -> torch.Tensor:
        ctx.transfer = transfer
        work, received, _sent = transfer.pending.pop()
        with transfer.timer.waiting() if transfer.timer else nullcontext():
            work.wait()
        return received

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        transfer = ctx.transfer
        transfer.pending.append(
            AllToAll(grad, transfer.group, transfer.counts and transfer.counts[::-1], timer=transfer.timer))
        return grad.new_empty(0), None
