# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes an error on one rank an error on all, so that none waits for it in a collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from . import comm, host_sync
from .store_barrier import describe_rank

_is_local_only = ContextVar("is_local_only", default=False)


def all_gather_or_raise(what: str,
                        report: Any = None,
                        *,
                        error: BaseException | None = None,
                        group: Any = None) -> list:
    """A collective. Returns every rank's report, unless one has an error, which is then raised on all.

    Ranks that are early wait outside the collective.
    """
    if _is_local_only.get():
        if error is not None:
            raise error
        return [report]
    gathered: list = [None] * comm.get_world_size(group)
    failure = error and f"{what} failed on {describe_rank()}: {type(error).__name__}: {error}"
    host_sync.barrier(what, group)
    comm.all_gather_object(gathered, (failure, report), group=group)
    if failure := next((failure for failure, _ in gathered if failure), None):
        error = error or RuntimeError(failure)
        vars(error)["ds_is_on_every_rank"] = True
        raise error
    return [report for _, report in gathered]


@contextmanager
def propagate_errors(what: str, group: Any = None) -> Iterator[None]:
    """Call all_gather_or_raise() before any collective inside: a rank that has failed meets the others there."""
    try:
        yield
    except Exception as error:
        if "ds_is_on_every_rank" not in vars(error):
            all_gather_or_raise(what, error=error, group=group)
        raise
    all_gather_or_raise(what, group=group)


@contextmanager
def local_only() -> Iterator[None]:
    """For a call that the other ranks do not make now. Inside it, this rank agrees with itself."""
    token = _is_local_only.set(True)
    try:
        yield
    finally:
        _is_local_only.reset(token)


def is_local_only() -> bool:
    return _is_local_only.get()


class DeferredError:
    """A context that can be entered many times. It keeps an error for later, while the rank's collectives go on."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
        return isinstance(error, Exception)

    def reraise(self) -> None:
        if self.error is not None:
            raise self.error
