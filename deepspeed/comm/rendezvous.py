# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ranks find out whether all of them make a call that 0.20.3 let some make alone. It needs no collective."""

import collections
import inspect
import json
import re
import time
import zlib
from typing import Any

import torch

from deepspeed.utils import logger

from . import comm, host_sync
from .store_barrier import LONE_RANK_TIMEOUT_ENV, lone_rank_timeout

_CALLERS = 3
_LIBRARY = re.compile(r"(site|dist)-packages|lib/python3")
_counts: collections.Counter = collections.Counter()
# Where a rank has waited in vain, so that it does not again.
_timed_out: set[tuple[str, str]] = set()


def call_site() -> str:
    """The innermost lines of the program that have led here. Ranks at other lines are doing something else."""
    lines: list[tuple[str, int]] = []
    frame = inspect.currentframe()
    while frame is not None and len(lines) < _CALLERS:
        # A library's lines may differ by rank, as with a progress bar that only one rank shows.
        is_ours = frame.f_globals.get("__name__", "").startswith("deepspeed.")
        if not (is_ours or _LIBRARY.search(frame.f_code.co_filename)):
            lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return f"{zlib.crc32(repr(lines).encode()):08x}"


class Rendezvous:
    """One occasion at `place`. Making it announces this rank, with a `report` that JSON can hold."""

    def __init__(self, place: str, group: Any, report: Any = None) -> None:
        self._ranks = torch.distributed.get_process_group_ranks(group)
        self._store = host_sync.get_store(group)
        self._place = (place, group.group_name)
        self._prefix = f"deepspeed/meeting/{place}/{_counts[self._place]}"
        _counts[self._place] += 1
        if self._store is not None:
            self._store.set(f"{self._prefix}/{comm.get_rank()}", json.dumps(report))

    def gather(self, ranks: list[int] | None = None) -> list | None:
        """Of these ranks in the group, or of all. None if one does not come in time."""
        if self._store is None:
            return None
        keys = [f"{self._prefix}/{rank}" for index, rank in enumerate(self._ranks) if ranks is None or index in ranks]
        start = time.monotonic()
        while keys and not self._store.check(keys):
            waited = time.monotonic() - start
            if waited > lone_rank_timeout() or self._store.check([f"{self._prefix}/outcome"]):
                # The outcome may also be that all have come.
                if self._store.check(keys):
                    break
                return None
            time.sleep(min(0.0005 + waited / 50, 0.5))
        return [json.loads(self._store.get(key)) for key in keys]

    def decide(self, together: bool) -> bool:
        """The first rank to call this decides for all, also for those that come later."""
        return self._store is not None and self._store.compare_set(f"{self._prefix}/outcome", "",
                                                                   str(together)) == b"True"

    def all_arrived(self, otherwise: str) -> bool:
        """The same answer on every rank. `otherwise` is the warning for ranks that go on by themselves."""
        if self._store is None:
            return True
        timed_out_before = self._place in _timed_out
        if self.decide(not timed_out_before and self.gather() is not None):
            return True
        if not timed_out_before:
            logger.warning(f"{otherwise} If the other ranks are only slow, raise {LONE_RANK_TIMEOUT_ENV} (seconds).")
        _timed_out.add(self._place)
        return False
