# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What accelerate's data loaders keep track of."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any


def epoch_of(loader: object) -> int | None:
    """It is passed on to the sampler only when the loader starts."""
    return getattr(loader, "iteration", None)


def keeps_state(loader: object) -> bool:
    """accelerate's loaders have state_dict even if the loader inside them has not."""
    return hasattr(getattr(loader, "base_dataloader", loader), "state_dict")


def is_saved_by_accelerate(loader: object) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def has_ended(state: object) -> bool:
    """A loader that is given such a state starts its next epoch."""
    return isinstance(state, dict) and bool(state.get("_iterator_finished"))


def gave_its_last(loader: object) -> bool:
    return bool(getattr(loader, "end_of_dataloader", False))


@contextmanager
def step_of(loader: Any, *, is_last: bool) -> Iterator[None]:
    """Accelerator.accumulate ends a window at the loader's last batch. That is read several steps before the last."""
    state = getattr(loader, "gradient_state", None)
    if state is None:
        yield
        return
    stand_in = _Step(end_of_dataloader=is_last, remainder=loader.remainder)
    state._add_dataloader(stand_in)
    try:
        yield
    finally:
        state._remove_dataloader(stand_in)


class _Step(SimpleNamespace):
    """accelerate holds it weakly, and finds it again by equality."""
    __eq__, __ne__ = object.__eq__, object.__ne__
