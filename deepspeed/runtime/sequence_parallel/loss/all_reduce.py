# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The all-reduce with which DeepSpeed puts a loss together."""

from typing import Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist


class SumOfShares(torch.autograd.Function):
    """An all-reduce whose gradient stays on its rank. The engine sums the ranks' gradients, completing it."""

    # Until it is, an engine without sequence parallelism need not look for it in the graph.
    ever_used = False

    @staticmethod
    def forward(ctx: Any, share: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        SumOfShares.ever_used = True
        ctx.group, ctx.sum_gradients = group, False
        return _summed(share, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(grad, ctx.group) if ctx.sum_gradients else grad, None


def _summed(tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    total = tensor.clone()
    # The back end's thread holds its argument for a while, and would hold the graph that `total` joins.
    dist.all_reduce(total.detach(), group=group)
    return total
