# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Waits for ranks without a collective, so that the ones that never come can be named."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.distributed import ProcessGroup, Store

from deepspeed.utils import logger

from . import comm, host_sync
from .store import Arrivals, get_state, get_store, get_timeout, poll

LONE_RANK_TIMEOUT_ENV = "DS_LONE_RANK_TIMEOUT"


def describe_rank() -> str:
    """This rank and its host, for error messages."""
    return f"rank {comm.get_rank()} ({socket.gethostname()})"


def lone_rank_timeout() -> float:
    """The seconds after which a rank takes it that the others are not making its call."""
    return float(os.environ.get(LONE_RANK_TIMEOUT_ENV, 45))


class StoreBarrier:
    """One barrier of `group`, or of the world. Each rank makes the same ones, in the same order.

    Args:
        operation: the call that the ranks are in, as the user knows it.
    """

    def __init__(self, operation: str, group: ProcessGroup | None = None) -> None:
        self._operation, self._group = operation, group or comm.get_world_group()
        self._ranks = torch.distributed.get_process_group_ranks(self._group)
        self._name = f"deepspeed/{operation}"
        self._prefix = f"{self._name}/{get_state(self._group).count(self._name)}"
        self._waits = 0

    @property
    def _store(self) -> Store | None:
        return get_store(self._group)

    def report_failure(self, error: BaseException) -> None:
        """Say that this rank will not come. Whoever waits for it raises."""
        try:
            if self._store is not None:
                self._store.set(f"{self._prefix}/failure", f"{describe_rank()}: {type(error).__name__}: {error}")
        except (RuntimeError, KeyError):
            logger.debug("The other ranks cannot be told of this error.", exc_info=True)

    def set_flag(self, name: str | int) -> None:
        """Make has_flag(name) true on all ranks. It does not wait."""
        if self._store is not None:
            self._store.set(f"{self._prefix}/flag/{name}", "")

    def has_flag(self, name: str | int) -> bool:
        """Whether any rank has set it."""
        return self._store is not None and self._store.check([f"{self._prefix}/flag/{name}"])

    def wait(self, hint: str, *, fail_if_alone: bool, on_poll: Callable[[], None] = lambda: None) -> None:
        """Return once all ranks are here. It warns of absent ranks after lone_rank_timeout().

        Args:
            hint: ends the warning and the errors.
            fail_if_alone: the first rank gives up then if it is alone, which `if rank == 0` would explain.
            on_poll: is called again and again while this rank waits.

        Raises:
            RuntimeError: a rank has reported a failure, or the process group's timeout has passed.
        """
        store = self._store
        if len(self._ranks) == 1 or store is None:
            return
        self._waits += 1
        arrivals = Arrivals(store, f"{self._prefix}/{self._waits}", self._ranks)
        arrivals.arrive()
        timeout, warned = get_timeout(store), False
        short_timeout = min(lone_rank_timeout(), timeout)
        for waited in poll(arrivals.is_complete):
            self._raise_if_failed(store, f"\n{hint}")
            on_poll()
            if waited < (timeout if warned else short_timeout) or not (absent := arrivals.absent()):
                continue
            message = f"{self._operation} has waited {waited:.0f} s for ranks {absent}. {hint}"
            gives_up = fail_if_alone and comm.get_rank() == self._ranks[0] and len(absent) == len(self._ranks) - 1
            if gives_up or waited >= timeout:
                arrivals.withdraw()
                get_state(self._group).calls[self._name] -= 1
                if gives_up:
                    message += f" If they are only slow, raise {LONE_RANK_TIMEOUT_ENV} (seconds)."
                raise RuntimeError(message)
            logger.warning(message)
            warned = True

    @contextmanager
    def first_rank_writes(self) -> Iterator[None]:
        """A context for work that the first rank does, and may come for alone.

        Other ranks that come wait at its end for the first, and raise RuntimeError if that has failed.
        """
        store, is_first = self._store, comm.get_rank() == self._ranks[0]
        if is_first:
            self.set_flag("begun")
        try:
            yield
        except Exception as error:
            if is_first:
                self.report_failure(error)
            raise
        finally:
            if is_first:
                self.set_flag("done")
        if is_first or store is None:
            return
        for waited in poll(lambda: self.has_flag("begun")):
            if waited > lone_rank_timeout():
                return logger.warning(f"Rank {self._ranks[0]} has not called {self._operation}, and only it writes.")
        host_sync.wait_while_alive(self._operation, lambda: self.has_flag("done"), lambda: self._ranks[:1])
        self._raise_if_failed(store)

    def _raise_if_failed(self, store: Store, ending: str = "") -> None:
        if store.check([key := f"{self._prefix}/failure"]):
            raise RuntimeError(f"{self._operation} failed on {store.get(key).decode()}{ending}")


def wait_for_all(key: str, group: ProcessGroup, operation: str, hint: str) -> None:
    """A barrier for calls that come at every step: it keeps one key in the store, and so cannot name absent ranks.

    It gives up as StoreBarrier.wait does with fail_if_alone.
    """
    store, size, state = get_store(group), comm.get_world_size(group), get_state(group)
    if size == 1 or store is None:
        return
    key = f"deepspeed/arrivals/{key}"
    wanted = state.count(key) * size
    if store.add(key, 1) >= wanted:
        return
    timeout, warned = get_timeout(store), False
    for waited in poll(lambda: store.add(key, 0) >= wanted):
        if waited < (timeout if warned else min(lone_rank_timeout(), timeout)):
            continue
        if (absent := wanted - store.add(key, 0)) <= 0:
            return
        message = f"{operation} has waited {waited:.0f} s for {absent} of {size} ranks. {hint}"
        if waited >= timeout or (comm.get_rank(group) == 0 and absent == size - 1):
            store.add(key, -1)
            state.calls[key] -= 1
            raise RuntimeError(f"{message} If they are only slow, raise {LONE_RANK_TIMEOUT_ENV} (seconds).")
        logger.warning(message)
        warned = True
