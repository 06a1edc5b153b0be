# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A rank's peak memory: resident memory on CPUs, which needs Linux, and allocated memory on GPUs."""

import ctypes
import gc
from pathlib import Path

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator


def give_back_freed_memory() -> None:
    """Sets M_MMAP_THRESHOLD, so that a freed tensor goes back to the system at once."""
    ctypes.CDLL("libc.so.6").mallopt(-3, 16384)


class PeakMemory:
    """Above what is held when it is made."""

    def __init__(self) -> None:
        self._on_cpu = get_accelerator().device_name() == "cpu"
        self.forget_peak()
        self._before = _resident("VmRSS") if self._on_cpu else get_accelerator().memory_allocated()

    def forget_peak(self) -> None:
        """What is held now still counts."""
        gc.collect()
        if self._on_cpu:
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        else:
            get_accelerator().reset_peak_memory_stats()

    def worst(self) -> int:
        """The most bytes on any rank so far. A collective."""
        own = (_resident("VmHWM") if self._on_cpu else get_accelerator().max_memory_allocated()) - self._before
        peaks = [0] * dist.get_world_size()
        dist.all_gather_object(peaks, own)
        return max(peaks)

    def write_worst(self, path: Path) -> None:
        """A collective, in which the first rank writes."""
        worst = self.worst()
        if dist.get_rank() == 0:
            path.write_text(str(worst))


def _resident(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if key in line).split()[1])
