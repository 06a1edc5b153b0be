# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a benchmark on the test harness's ranks, which can share a GPU. With no script, it tries the collectives.

    python -m gpu_check.on_ranks BACKEND RANKS DEADLINE [SCRIPT ARGUMENT...]

DEADLINE is a time.time().
"""

import os
import runpy
import sys
import time

import pytest
import torch

from unit.ranks import Ranks


def try_collectives() -> None:
    """Raise unless each collective that training uses gives the right values on the device. Collective."""
    from deepspeed import comm as dist
    from deepspeed.accelerator import get_accelerator

    rank, count = dist.get_rank(), dist.get_world_size()
    everyone = torch.arange(count, dtype=torch.float32, device=get_accelerator().current_device_name())
    if everyone.is_cpu:
        raise RuntimeError("DeepSpeed has chosen the CPU.")
    mine = everyone[rank:rank + 1].clone()
    summed, gathered, exchanged, scattered = everyone.clone(), -everyone, -everyone, -mine
    objects = [None] * count
    dist.all_reduce(summed)
    dist.all_gather_into_tensor(gathered, mine)
    dist.all_to_all_single(exchanged, everyone, group=dist.new_group(list(range(count))))
    dist.reduce_scatter_tensor(scattered, everyone)
    dist.all_gather_object(objects, rank)
    torch.testing.assert_close(
        [summed, gathered, exchanged, scattered, everyone.new_tensor(objects)],
        [everyone * count, everyone, mine.expand(count), mine * count, everyone])


def run_script(command: list[str]) -> None:
    """Run a script and its arguments in this process, as `python` would."""
    sys.argv = command
    sys.path.insert(0, os.path.dirname(command[0]))
    runpy.run_path(command[0], run_name="__main__")


def main() -> None:
    """Start the ranks, and exit with the text of their failure, if any."""
    backend, count, deadline, *command = sys.argv[1:]
    function, arguments = (run_script, dict(command=command)) if command else (try_collectives, {})
    ranks = Ranks(int(count), backend)
    try:
        ranks.run(function, arguments, round(float(deadline) - time.time()))
    except pytest.fail.Exception as failure:
        sys.exit(str(failure))
    ranks.close()


if __name__ == "__main__":
    main()
