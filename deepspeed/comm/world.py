# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The job's rank and size, for code that runs before deepspeed.comm is set up."""

import os
from typing import NamedTuple

import torch

from . import comm

_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


class World(NamedTuple):
    """This rank and the count of ranks, with where they were read for error messages."""
    rank: int
    size: int
    source: str


def find_world() -> World | None:
    """The process group's world, whoever made it, or else the launcher's. None if there is neither."""
    if comm.is_initialized():
        return World(comm.get_rank(), comm.get_world_size(), "the process group")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return World(torch.distributed.get_rank(), torch.distributed.get_world_size(), "torch's process group")
    for rank_variable, size_variable in _LAUNCHER_VARIABLES:
        rank, size = (os.environ.get(name, "").strip() for name in (rank_variable, size_variable))
        if size.isdigit() and int(size) > 0:
            return World(int(rank) if rank.isdigit() else 0, int(size), f"the launcher's {size_variable}")
    return None
