# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The buffers in /dev/shm through which CPU ranks on one machine all-reduce. Their op never removes them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch


def unlink_when_mapped() -> None:
    """After the op's `initialize`, on every rank. The memory then goes with the last process, however that ends."""
    if os.environ.get("LOCAL_SIZE") == str(torch.distributed.get_world_size()):
        torch.distributed.barrier()
        unlink(os.environ, [torch.distributed.get_rank()])


def unlink(environment: Mapping[str, str], ranks: Iterable[int]) -> None:
    """Those of a job's `ranks`, if they are there."""
    address, port = (environment.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    for rank in ranks if os.path.isdir("/dev/shm") else ():
        with suppress(OSError):
            os.unlink(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{address}_{port}_{rank}")
