# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ranks agree on flags that each one sets by itself."""

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator


def all_reduce_any(flags: list[bool], group: ProcessGroup) -> list[bool]:
    """Each flag, true if it is on any rank. A collective, which waits for the device. All pass as many."""
    votes = torch.tensor(flags, dtype=torch.int32, device=get_accelerator().current_device_name())
    dist.all_reduce(votes, op=dist.ReduceOp.MAX, group=group)
    return votes.bool().tolist()
