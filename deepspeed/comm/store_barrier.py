# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Waits for ranks without a collective, so that the ones that never come can be named."""

import collections
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from deepspeed.utils import logger

from . import comm, host_sync

LONE_RANK_TIMEOUT_ENV = "DS_LONE_RANK_TIMEOUT"

_calls: collections.Counter = collections.Counter()


def describe_rank() -> str:
    return f"rank {comm.get_rank()} ({socket.gethostname()})"


def lone_rank_timeout() -> float:
    return float(os.environ.get(LONE_RANK_TIMEOUT_ENV, 45))


class StoreBarrier:
    """One occasion on which the ranks of `group` meet. Each rank makes the same ones, in the same order.

    Args:
        what: the call that the ranks are in, as the user knows it.
    """

    def __init__(self, what: str, group: Any = None) -> None:
        self._what, self._group = what, group or comm.get_world_group()
        self._ranks = torch.distributed.get_process_group_ranks(self._group)
        self._name = (what, self._group.group_name)
        self._prefix = f"deepspeed/{what}/{_calls[self._name]}"
        self._round = 0
        _calls[self._name] += 1

    @property
    def _store(self) -> Any:
        return host_sync.get_store(self._group)

    def report_failure(self, error: BaseException) -> None:
        """This rank will not come. Whoever waits for it raises."""
        try:
            if self._store is not None:
                self._store.set(f"{self._prefix}/failure", f"{describe_rank()}: {type(error).__name__}: {error}")
        except (RuntimeError, KeyError):
            logger.debug("The other ranks cannot be told of this error.", exc_info=True)

    def set_flag(self, name: Any) -> None:
        if self._store is not None:
            self._store.set(f"{self._prefix}/flag/{name}", "")

    def has_flag(self, name: Any) -> bool:
        return self._store is not None and self._store.check([f"{self._prefix}/flag/{name}"])

    def wait(self, advice: str, *, fail_if_alone: bool, on_poll: Callable[[], None] = lambda: None) -> None:
        """Return once all ranks are here. Raises at the process group's timeout.

        Args:
            advice: ends the warning and the error about absent ranks.
            fail_if_alone: the first rank gives up early if it is alone, which `if rank == 0` would explain.
        """
        store = self._store
        if len(self._ranks) == 1 or store is None:
            return
        self._round += 1
        prefix, failure = f"{self._prefix}/{self._round}", f"{self._prefix}/failure"
        store.set(f"{prefix}/{comm.get_rank()}", "")
        if store.add(f"{prefix}/count", 1) == len(self._ranks):
            store.set(f"{prefix}/all", "")
        timeout = store.timeout.total_seconds()
        short_timeout = min(lone_rank_timeout(), timeout)
        start, warned = time.monotonic(), False
        while not store.check([f"{prefix}/all"]):
            if store.check([failure]):
                raise RuntimeError(f"{self._what} failed on {store.get(failure).decode()}\n{advice}")
            on_poll()
            waited = time.monotonic() - start
            if waited >= (timeout if warned else short_timeout) and (absent := self._absent(prefix)):
                message = f"{self._what} has waited {waited:.0f} s for ranks {absent}. {advice}"
                alone = comm.get_rank() == self._ranks[0] and len(absent) == len(self._ranks) - 1
                if alone and fail_if_alone:
                    self._withdraw(prefix)
                    raise RuntimeError(f"{message} If they are only slow, raise {LONE_RANK_TIMEOUT_ENV} (seconds).")
                if waited >= timeout:
                    self._withdraw(prefix)
                    raise RuntimeError(message)
                logger.warning(message)
                warned = True
            time.sleep(min(0.0005 + waited / 50, 0.5))

    @contextmanager
    def first_rank_writes(self) -> Iterator[None]:
        """For work that the first rank does, and may come for alone. Others that come wait for its outcome."""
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
            if is_first and store is not None:
                store.set(f"{self._prefix}/done", "")
        if not is_first and store is not None:
            deadline = time.monotonic() + lone_rank_timeout()
            while not self.has_flag("begun"):
                if time.monotonic() > deadline:
                    return logger.warning(f"Rank {self._ranks[0]} has not called {self._what}, and only it writes.")
                time.sleep(0.01)
            host_sync.wait_while_alive(self._what, lambda: store.check([f"{self._prefix}/done"]),
                                       lambda: self._ranks[:1])
            if store.check([f"{self._prefix}/failure"]):
                raise RuntimeError(f"{self._what} failed on {store.get(f'{self._prefix}/failure').decode()}")

    def _absent(self, prefix: str) -> list[int]:
        return [rank for rank in self._ranks if not self._store.check([f"{prefix}/{rank}"])]

    def _withdraw(self, prefix: str) -> None:
        """As if this rank had not come, so that a later call by all ranks works."""
        self._store.add(f"{prefix}/count", -1)
        self._store.delete_key(f"{prefix}/{comm.get_rank()}")
        _calls[self._name] -= 1
