# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Waits for ranks that are busy with a disk. Inside a collective, NCCL's watchdog would end the job for that.

A wait has no limit as long as the ranks that it is for send a heartbeat. Otherwise it ends at the group's timeout.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch.distributed import ProcessGroup

from . import comm
from .store import Arrivals, Channel, get_channel, get_state, get_store, get_timeout, poll


@contextmanager
def heartbeat() -> Iterator[None]:
    """A context or decorator that shows the other ranks that this one is alive, except while it waits itself."""
    stop = (channel := get_channel()) and start_heartbeat(channel)
    try:
        yield
    finally:
        if stop is not None:
            stop()


def start_heartbeat(channel: Channel) -> Callable[[], None]:
    """As heartbeat(), for any thread's work. Returns what stops it."""
    is_over = threading.Event()

    def beat() -> None:
        # A lost store is for the thread that works to report.
        with suppress(RuntimeError):
            while not is_over.wait(get_timeout(channel.store) / 8):
                if not channel.is_waiting.is_set():
                    channel.store.add(_heartbeat_key(channel.rank), 1)

    threading.Thread(target=beat, daemon=True).start()
    return is_over.set


def barrier(operation: str, group: ProcessGroup | None = None) -> None:
    """A barrier on the host. Every rank of `group` calls it. It raises as wait_while_alive does."""
    group = group or comm.get_world_group()
    store, ranks = get_store(group), torch.distributed.get_process_group_ranks(group)
    if store is None or len(ranks) == 1:
        return
    arrivals = Arrivals(store, f"deepspeed/barrier/{get_state(group).count('barrier')}", ranks)
    arrivals.arrive()
    wait_while_alive(operation, arrivals.is_complete, arrivals.absent)
    arrivals.delete_own_key()


def wait_for_rank_0(operation: str) -> None:
    """Every rank calls it, and rank 0 goes straight on. The store does not grow with the calls."""
    store, key = get_store(), "deepspeed/rank_0_turn"
    if store is None:
        return
    turn = get_state().count(key)
    if comm.get_rank() == 0:
        store.set(key, str(turn))
    else:
        wait_while_alive(operation, lambda: store.check([key]) and int(store.get(key)) >= turn, lambda: [0])


def wait_while_alive(operation: str,
                     is_done: Callable[[], bool],
                     absent: Callable[[], list[int]],
                     channel: Channel | None = None) -> None:
    """Return once `is_done()`. It needs a store, and is no collective.

    Args:
        operation: the call that the ranks are in, as the user knows it.
        absent: gives the global ranks that the wait still depends on.
        channel: None stands for the main thread's.

    Raises:
        RuntimeError: one of those has sent no heartbeat for half the store's timeout.
    """
    channel = channel or get_channel()
    assert channel is not None
    store, _, is_waiting = channel
    beats: dict[int, int] = {}
    last_check = 0.0
    is_waiting.set()
    try:
        for waited in poll(is_done):
            if waited - last_check < get_timeout(store) / 2:
                continue
            before, beats, last_check = beats, {rank: store.add(_heartbeat_key(rank), 0) for rank in absent()}, waited
            if (silent := [rank for rank in beats if beats[rank] == before.get(rank)]) and not is_done():
                raise RuntimeError(f"{operation} has waited {waited:.0f} s for ranks {silent}, which have stopped "
                                   "or are in another call.")
    finally:
        is_waiting.clear()


def _heartbeat_key(rank: int) -> str:
    return f"deepspeed/heartbeat/{rank}"
