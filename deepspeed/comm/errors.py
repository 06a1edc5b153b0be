# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes an error on one rank an error on all, so that none waits for it in a collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType

from torch.distributed import ProcessGroup

from . import comm, host_sync
from .store_barrier import describe_rank

_is_local_only = ContextVar("is_local_only", default=False)


def all_gather_or_raise(operation: str,
                        report: object = None,
                        *,
                        error: BaseException | None = None,
                        group: ProcessGroup | None = None) -> list:
    """Every rank's `report`, in rank order. A collective, outside which ranks that are early wait.

    Args:
        operation: the call that the ranks are in, as the user knows it.
        report: any value that can be pickled.
        error: what has gone wrong on this rank.

    Raises:
        RuntimeError: another rank has passed an `error`. A rank that has passed one raises its own.
    """
    if _is_local_only.get():
        if error is not None:
            raise error
        return [report]
    gathered: list = [None] * comm.get_world_size(group)
    failure = error and f"{operation} failed on {describe_rank()}: {type(error).__name__}: {error}"
    host_sync.barrier(operation, group)
    comm.all_gather_object(gathered, (failure, report), group=group)
    if failure := next((failure for failure, _ in gathered if failure), None):
        error = error or RuntimeError(failure)
        vars(error)["ds_is_on_every_rank"] = True
        raise error
    return [report for _, report in gathered]


@contextmanager
def propagate_errors(operation: str, group: ProcessGroup | None = None) -> Iterator[None]:
    """A context whose end is a collective. An error inside it on any rank is raised on all.

    Call all_gather_or_raise() before any collective inside: a rank that has failed meets the others there.
    """
    try:
        yield
    except Exception as error:
        if "ds_is_on_every_rank" not in vars(error):
            all_gather_or_raise(operation, error=error, group=group)
        raise
    all_gather_or_raise(operation, group=group)


@contextmanager
def local_only() -> Iterator[None]:
    """For a call that the other ranks do not make now. Inside it, this rank agrees with itself."""
    token = _is_local_only.set(True)
    try:
        yield
    finally:
        _is_local_only.reset(token)


def is_local_only() -> bool:
    """Whether the caller is inside local_only()."""
    return _is_local_only.get()


class DeferredError:
    """A context that can be entered many times. It keeps an error for later, while the rank's collectives go on."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: type[BaseException] | None, error: BaseException | None,
                 _traceback: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
        return isinstance(error, Exception)

    def reraise(self) -> None:
        """Raise the first error that was kept, if any. No collective."""
        if self.error is not None:
            raise self.error
