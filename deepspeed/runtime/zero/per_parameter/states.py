# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An optimizer's `state`, which also answers for the model's parameters. It lists only ZeRO's own tensors."""

from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.zero.per_parameter.steps import Steps


class States(defaultdict):
    """Attributes:
        waiting: the entries of the model's parameters that ZeRO does not hold, such as frozen ones.
    """

    def __init__(self, steps: Steps, entries: Mapping, waiting: dict[nn.Parameter, dict]) -> None:
        super().__init__(dict, entries)
        self.steps, self.waiting = steps, waiting

    def _view(self, key: Any) -> MutableMapping | None:
        if key in self.steps.layout.places:
            return self.steps.state_of(key)
        return self.waiting.setdefault(key, {}) if key in self.steps.names else None

    def __missing__(self, key: Any) -> Any:
        return super().__missing__(key) if (view := self._view(key)) is None else view

    def __setitem__(self, key: Any, entries: Any) -> None:
        if (view := self._view(key)) is None:
            return super().__setitem__(key, entries)
        entries = _copied(entries)
        view.clear()
        view.update(entries)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key) if (view := self._view(key)) is None else view.clear()

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or bool(self._view(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def pop(self, key: Any, *default: Any) -> Any:
        if not (view := self._view(key)):
            return super().pop(key, *default)
        entries = _copied(view)
        view.clear()
        return entries

    def clear(self) -> None:
        super().clear()
        self.waiting.clear()
        self.steps.reset()

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


def _copied(entries: Mapping) -> dict:
    """Sharded tensors become whole ones, which outlast the state."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in entries.items()}
