# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the two ways to step share: flat buffers or whole tensors."""

from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from deepspeed.runtime.zero.per_parameter.groups import stepping
from deepspeed.runtime.zero.per_parameter.layouts import Layout


class CarriedState(NamedTuple):
    """One parameter's optimizer state, on its way into another layout.

    Attributes:
        entries: this rank's. A tensor with a value for each element has those of `span`.
        span, layout: as in a Source. None for entries that every rank has whole.
        owner: the one rank that has it, with whole tensors: then `entries` has an item for each part of the optimizer.
    """
    entries: dict
    span: slice | None = None
    layout: Hashable = None
    owner: int | None = None


class ParameterState(MutableMapping):
    """What optimizer.state[param] is. It holds nothing, and finds its entries anew at each use."""

    def _entries(self) -> dict:
        raise NotImplementedError

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())


class Steps:
    """Steps an optimizer for ZeRO, and keeps each parameter's state apart from the others'."""

    def __init__(self, layout: Layout, names: dict[nn.Parameter, str]) -> None:
        self.layout, self.names = layout, names

    def is_usual(self, flat: int, used: set[nn.Parameter]) -> bool:
        """Whether ZeRO's own step of the whole buffer is right."""
        return False

    def step(self, flat: int, used: set[nn.Parameter]) -> None:
        """Update those of a buffer's parameters that are in `used`, from the buffer's gradient. A collective."""
        raise NotImplementedError

    def state_of(self, param: nn.Parameter) -> MutableMapping:
        """What optimizer.state[param] is."""
        raise NotImplementedError

    def reset(self) -> None:
        """The script has emptied the optimizer's state."""

    def export(self) -> dict[nn.Parameter, CarriedState]:
        """All state, without a copy. No collective."""
        raise NotImplementedError

    def put_in(self, carried: dict[nn.Parameter, CarriedState]) -> None:
        """A collective, on an optimizer that is new."""
        raise NotImplementedError

    def save(self, state_dict: Any) -> dict:
        """The result of `state_dict()`, with the state that flat buffers do not hold."""
        raise NotImplementedError

    def load(self, saved: dict[str, Any]) -> None:
        """After the flat state has been loaded: `saved` is what `save` added, by name. No collective."""
        raise NotImplementedError

    def _group(self, flat: int) -> dict:
        zero, index = self.layout.zero, self.layout.group_index(flat)
        if (optimizer := self.layout.optimizer(flat)) is not zero.optimizer:
            zero._sync_backup_optimizer_group(index)
        return optimizer.param_groups[index]

    def _unscale(self, flat: int) -> torch.Tensor:
        """The buffer's gradient. Under fp16 autocast, ZeRO leaves the loss scale to the step."""
        master, optimizer = self.layout.masters[flat], self.layout.optimizer(flat)
        if scaler := self.layout.zero.torch_autocast_gradscaler:
            with stepping(optimizer, [(self._group(flat), [master])]):
                scaler.unscale_(optimizer)
            scaler.update()
        assert master.grad is not None
        return master.grad
