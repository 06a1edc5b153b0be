# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ranks find out whether all of them make a call that 0.20.3 let some make alone. It needs no collective."""

import inspect
import json
import re
import zlib

import torch
from torch.distributed import ProcessGroup

from deepspeed.utils import logger

from . import comm
from .store import get_state, get_store, poll
from .store_barrier import LONE_RANK_TIMEOUT_ENV, lone_rank_timeout

_CALLERS = 3
_LIBRARY = re.compile(r"(site|dist)-packages|lib/python3")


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
    """One call that the ranks of `group` may or may not all make. Making it announces this rank, and does not wait.

    Args:
        name: tells the call from others. Calls of one name are matched in their order.
        group: None stands for the world.
        report: a value for gather(), which JSON can hold.
    """

    def __init__(self, name: str, group: ProcessGroup | None, report: object = None) -> None:
        group = group or comm.get_world_group()
        self._ranks = torch.distributed.get_process_group_ranks(group)
        self._store, self._state = get_store(group), get_state(group)
        self._name = f"deepspeed/rendezvous/{name}"
        self._prefix = f"{self._name}/{self._state.count(self._name)}"
        if self._store is not None:
            self._store.set(f"{self._prefix}/{comm.get_rank()}", json.dumps(report))

    def gather(self, ranks: list[int] | None = None) -> list | None:
        """The reports of these ranks in the group, or of all. None if one does not come in lone_rank_timeout()."""
        if (store := self._store) is None:
            return None
        keys = [f"{self._prefix}/{rank}" for index, rank in enumerate(self._ranks) if ranks is None or index in ranks]
        for waited in poll(lambda: not keys or store.check(keys)):
            # The outcome may also be that all have come.
            if (waited > lone_rank_timeout() or store.check([f"{self._prefix}/outcome"])) and not store.check(keys):
                return None
        return [json.loads(store.get(key)) for key in keys]

    def decide(self, together: bool) -> bool:
        """Whether the ranks go on together. The first to call this decides, also for those that come later."""
        return self._store is not None and self._store.compare_set(f"{self._prefix}/outcome", "",
                                                                   str(together)) == b"True"

    def all_arrived(self, otherwise: str) -> bool:
        """The same answer on every rank. `otherwise` is the warning for ranks that go on by themselves."""
        if self._store is None:
            return True
        timed_out_before = self._name in self._state.timed_out
        if self.decide(not timed_out_before and self.gather() is not None):
            return True
        if not timed_out_before:
            logger.warning(f"{otherwise} If the other ranks are only slow, raise {LONE_RANK_TIMEOUT_ENV} (seconds).")
        self._state.timed_out.add(self._name)
        return False
