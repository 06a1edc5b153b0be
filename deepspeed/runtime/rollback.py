# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Undoes what a deepspeed.initialize has changed, if it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from deepspeed.utils.patching import Handle, Handles

_rollback: ContextVar[Handles | None] = ContextVar("rollback", default=None)


@contextmanager
def transaction() -> Iterator[None]:
    """If the block raises, all that was passed to `undo_on_failure` in it is undone, the latest first."""
    token = _rollback.set(handles := Handles())
    try:
        with handles.removed_on_error():
            yield
    finally:
        _rollback.reset(token)


def undo_on_failure(*handles: Handle | Callable[[], object]) -> None:
    """It does nothing outside a transaction."""
    if (rollback := _rollback.get()) is not None:
        rollback.add(*handles)
