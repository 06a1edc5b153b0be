# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An optimizer's two lists of groups: the script's, and ZeRO's, with flat buffers and without the empty groups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Groups:
    """Both lists hold the same dicts, so hyperparameters need no copying. The script's is the one that is shown.

    Attributes:
        inner: the groups that ZeRO has, as checkpoints do.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.inner: list[dict] = []
        self._flats: list[list] = []
        # While ZeRO's are in place: the script's list, and its groups with their parameters.
        self._hidden: tuple[list, list[tuple[dict, list]]] | None = None

    def is_hidden(self) -> bool:
        return self._hidden is not None

    def outer(self) -> list[tuple[dict, list]]:
        """The script's groups, each with its parameters, whichever list is in place."""
        if self._hidden is not None:
            return self._hidden[1]
        return [(group, group["params"]) for group in self.optimizer.param_groups]

    def others(self) -> dict[int, dict]:
        """By position, those that ZeRO lacks. A scheduler moves their rates too."""
        inner = set(map(id, self.inner))
        return {at: group for at, (group, _) in enumerate(self.outer()) if id(group) not in inner}

    def offer(self, is_wanted: Callable[[list[nn.Parameter]], bool]) -> None:
        """Leave only the wanted groups, for a ZeRO optimizer's constructor to take."""
        self.inner = [group for group in self.optimizer.param_groups if is_wanted(group["params"])]
        self._flats = [list(group["params"]) for group in self.inner]
        self.hide()

    def hide(self) -> None:
        if self._hidden is not None:
            return
        groups = self.optimizer.param_groups
        self._hidden = groups, self.outer()
        for group, flats in zip(self.inner, self._flats, strict=True):
            group["params"] = flats
        # An optimizer that wraps another shares the list with it.
        groups[:] = self.inner

    def show(self) -> None:
        if self._hidden is None:
            return
        (groups, members), self._hidden = self._hidden, None
        # load_state_dict makes new dicts. A step that failed may have left one group alone.
        if len(current := self.optimizer.param_groups) == len(self.inner):
            for group, loaded in zip(self.inner, current, strict=True):
                if loaded is not group:
                    group.clear()
                    group.update(loaded)
            self._flats = [group["params"] for group in self.inner]
        for group, params in members:
            group["params"] = params
        groups[:] = current[:] = [group for group, _ in members]

    @contextmanager
    def hidden(self) -> Iterator[None]:
        if self._hidden is not None:
            yield
            return
        self.hide()
        try:
            yield
        finally:
            self.show()

    def members(self) -> list[tuple[int, ...]]:
        """It changes if the script adds, removes, moves or replaces a group or a parameter."""
        return [(id(group), *map(id, group["params"])) for group in self.optimizer.param_groups]


@contextmanager
def stepping(optimizer: Any, tensors_by_group: list[tuple[dict, list]]) -> Iterator[None]:
    """A context in which `optimizer` has only these groups, with these tensors."""
    groups, before = optimizer.param_groups, [(group, group["params"]) for group, _ in tensors_by_group]
    every = groups[:]
    groups[:] = [group for group, _ in tensors_by_group]
    for group, tensors in tensors_by_group:
        group["params"] = tensors
    try:
        yield
    finally:
        groups[:] = every
        for group, params in before:
            group["params"] = params


def fill_in_scheduler_state(saved: dict, current: dict, groups: Groups) -> dict:
    """0.20.3 dropped empty groups before it built a scheduler, whose saved lists then lack their entries."""
    every = groups.optimizer.param_groups
    kept = [at for at, group in enumerate(every) if group["params"]]
    filled = dict(saved)
    for key, values in saved.items():
        if isinstance(values, list) and isinstance(now := current.get(key), list):
            if key == "_schedulers":
                filled[key] = [fill_in_scheduler_state(*pair, groups) for pair in zip(values, now, strict=True)]
            elif len(values) == len(kept) < len(every) == len(now):
                filled[key] = [values[kept.index(at)] if at in kept else value for at, value in enumerate(now)]
    return filled
