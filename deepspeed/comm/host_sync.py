# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Waits for ranks that are busy with a disk. Inside a collective, NCCL's watchdog would end the job for that.

A wait has no limit as long as the ranks that it is for are `working`. Otherwise it ends at the group's timeout.
"""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from . import comm

_barrier_counts: collections.Counter = collections.Counter()
_turns = itertools.count(1)
_is_waiting = threading.Event()


def get_store(group: Any = None) -> Any:
    """None under MPI."""
    return torch.distributed.distributed_c10d._get_process_group_store(group or comm.get_world_group())


@contextmanager
def heartbeat() -> Iterator[None]:
    """Shows the other ranks that this one is alive, except while it waits itself."""
    store, key, is_over = get_store(), _heartbeat_key(comm.get_rank()), threading.Event()

    def beat() -> None:
        # A lost store is the main thread's to report.
        with suppress(RuntimeError):
            while not is_over.wait(store.timeout.total_seconds() / 8):
                if not _is_waiting.is_set():
                    store.add(key, 1)

    if store is not None:
        threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def barrier(what: str, group: Any = None) -> None:
    """A barrier."""
    group = group or comm.get_world_group()
    store, ranks = get_store(group), torch.distributed.get_process_group_ranks(group)
    if store is None or len(ranks) == 1:
        return
    _barrier_counts[group.group_name] += 1
    prefix = f"deepspeed/meeting/{_barrier_counts[group.group_name]}"
    store.set(own := f"{prefix}/{comm.get_rank()}", "")
    if store.add(f"{prefix}/count", 1) == len(ranks):
        store.set(f"{prefix}/all", "")
    wait_while_alive(what, lambda: store.check([f"{prefix}/all"]),
                     lambda: [rank for rank in ranks if not store.check([f"{prefix}/{rank}"])])
    store.delete_key(own)


def wait_for_rank_0(what: str) -> None:
    """Every rank calls it, and rank 0 goes straight on. The store does not grow with the calls."""
    store, key, turn = get_store(), "deepspeed/turn", next(_turns)
    if store is None:
        return
    if comm.get_rank() == 0:
        store.set(key, str(turn))
    else:
        wait_while_alive(what, lambda: store.check([key]) and int(store.get(key)) >= turn, lambda: [0])


def wait_while_alive(what: str, is_over: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
    """`absent` gives the ranks that it still depends on."""
    store = get_store()
    beats: dict[int, int] = {}
    start = last_look = time.monotonic()
    _is_waiting.set()
    try:
        while not is_over():
            now = time.monotonic()
            if now - last_look >= store.timeout.total_seconds() / 2:
                before, beats, last_look = beats, {rank: store.add(_heartbeat_key(rank), 0) for rank in absent()}, now
                if (silent := [rank for rank in beats if beats[rank] == before.get(rank)]) and not is_over():
                    raise RuntimeError(f"{what} has waited {now - start:.0f} s for ranks {silent}, which have stopped "
                                       "or are in another call.")
            time.sleep(min(0.0002 + (now - start) / 50, 0.5))
    finally:
        _is_waiting.clear()


def _heartbeat_key(rank: int) -> str:
    return f"deepspeed/pulse/{rank}"
