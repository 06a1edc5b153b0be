# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Replaces attributes until they are explicitly put back."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

_ABSENT = object()


class Handle(Protocol):
    """What installing something returns. torch's RemovableHandle is one."""

    def remove(self) -> None:
        """Undo it. A second call does nothing."""


class Handles:
    """Several handles, or functions that undo something, as one. They are removed in reverse order."""

    def __init__(self, *handles: Handle | Callable[[], object]) -> None:
        self._undo: list[Callable[[], object]] = []
        self.add(*handles)

    def add(self, *handles: Handle | Callable[[], object]) -> None:
        self._undo += [handle if callable(handle) else handle.remove for handle in handles]

    def remove(self) -> None:
        """If one raises, the others are still removed."""
        with ExitStack() as stack:
            while self._undo:
                stack.callback(self._undo.pop(0))

    @contextmanager
    def removed_on_error(self) -> Iterator[None]:
        """For a block that installs several things, and must leave all or none."""
        try:
            yield
        except BaseException:
            self.remove()
            raise


class Patch:
    """New values for attributes of `owner`, or for its items if it is a mapping such as `vars(x)` or os.environ.

    Nothing changes before `install()`. As a context manager it is installed for the block.
    """

    def __init__(self, owner: object, /, **values: object) -> None:
        self._owner, self._values = owner, values
        self._originals: dict[str, Any] = {}

    def install(self) -> "Patch":
        if self._originals:
            raise RuntimeError(f"The patch of {', '.join(self._values)} is installed already.")
        # Its own entries: an inherited attribute must go on being inherited, and a classmethod stay one.
        entries = self._owner if isinstance(self._owner, MutableMapping) else vars(self._owner)
        try:
            for name, value in self._values.items():
                original = entries.get(name, _ABSENT)
                self._set(name, value)
                self._originals[name] = original
        except BaseException:
            self.remove()
            raise
        return self

    def remove(self) -> None:
        """Puts back what `install` found. A second call does nothing."""
        while self._originals:
            self._set(*self._originals.popitem())

    def _set(self, name: str, value: object) -> None:
        if isinstance(self._owner, MutableMapping):
            if value is _ABSENT:
                self._owner.pop(name, None)
            else:
                self._owner[name] = value
        elif value is not _ABSENT:
            setattr(self._owner, name, value)
        elif name in vars(self._owner):
            delattr(self._owner, name)

    def __enter__(self) -> "Patch":
        return self.install()

    def __exit__(self, *_: object) -> None:
        self.remove()
