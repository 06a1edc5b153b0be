# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A process group's key-value store, through which ranks can wait for each other without a collective."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import torch
from torch.distributed import PrefixStore, ProcessGroup, Store, TCPStore

from . import comm


@dataclass
class GroupState:
    """What this rank remembers of its use of one group's store.

    Attributes:
        calls: how often each call has been made. Ranks count alike, so the count makes a key that is new and shared.
        timed_out: the calls in which this rank has waited in vain, so that it does not again.
        is_waiting: set while this rank waits for others, and so sends no heartbeat.
    """
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    timed_out: set[str] = field(default_factory=set)
    is_waiting: threading.Event = field(default_factory=threading.Event)

    def count(self, call: str) -> int:
        """Note one more `call`, and return its number, from 1."""
        self.calls[call] += 1
        return self.calls[call]


def get_state(group: ProcessGroup | None = None) -> GroupState:
    """This rank's state for `group`, or for the world. No collective."""
    return _state_by_name((group or comm.get_world_group()).group_name)


@functools.cache
def _state_by_name(_group_name: str) -> GroupState:
    """A group that is made anew under the same name may find the old one's keys, so it counts on from there."""
    return GroupState()


def get_store(group: ProcessGroup | None = None) -> Store | None:
    """The store of `group`, or of the world. None under MPI. No collective."""
    return torch.distributed.distributed_c10d._get_process_group_store(group or comm.get_world_group())


class Channel(NamedTuple):
    """One thread's way to the other ranks. `is_waiting` is as in GroupState."""
    store: Store
    rank: int
    is_waiting: threading.Event


def get_channel() -> Channel | None:
    """The main thread's. None under MPI. No collective."""
    store = get_store()
    return None if store is None else Channel(store, comm.get_rank(), get_state().is_waiting)


def own_connection(store: Store) -> Store:
    """For another thread, without any prefix. A TCPStore's client serves nobody else while one thread waits in it."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore):
        return store
    return TCPStore(store.host, store.port, timeout=timedelta(seconds=get_timeout(store)), wait_for_workers=False)


def get_timeout(store: Store) -> float:
    """The store's timeout in seconds, which is its process group's."""
    return store.timeout.total_seconds()  # type: ignore[attr-defined]  # torch's stubs lack it


def poll(is_done: Callable[[], bool]) -> Iterator[float]:
    """Yields the seconds waited so far, with growing pauses, until `is_done()`. The caller decides when to give up."""
    start = time.monotonic()
    while not is_done():
        yield time.monotonic() - start
        time.sleep(min(0.0002 + (time.monotonic() - start) / 50, 0.5))


@dataclass
class Arrivals:
    """Which of the global `ranks` have reached one barrier, whose keys start with `prefix`."""
    store: Store
    prefix: str
    ranks: list[int]

    def arrive(self, rank: int | None = None) -> None:
        """Add this rank. With `rank` it needs no process group."""
        self.store.set(f"{self.prefix}/{comm.get_rank() if rank is None else rank}", "")
        if self.store.add(f"{self.prefix}/count", 1) == len(self.ranks):
            self.store.set(f"{self.prefix}/all", "")

    def withdraw(self) -> None:
        """Undo arrive(), so that a later call by all ranks works."""
        self.store.add(f"{self.prefix}/count", -1)
        self.delete_own_key()

    def delete_own_key(self, rank: int | None = None) -> None:
        """Keep the store from growing by a key for each rank. Call it once all have arrived."""
        self.store.delete_key(f"{self.prefix}/{comm.get_rank() if rank is None else rank}")

    def is_complete(self) -> bool:
        """Whether all ranks have arrived."""
        return self.store.check([f"{self.prefix}/all"])

    def absent(self) -> list[int]:
        """The ranks that have not."""
        return [rank for rank in self.ranks if not self.store.check([f"{self.prefix}/{rank}"])]
