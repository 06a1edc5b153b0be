# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Steps an elementwise optimizer on parts of a flat buffer, when its parameters have not all had the same steps.

State with a value for each element stays flat. The rest, such as the count of steps, is then kept for each cohort of
parameters with one history. The usual loop has one cohort, and never comes here.
"""

import copy
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import nn

from deepspeed.checkpoint.universal_states import PARAMETER_STATES, per_element, per_group
from deepspeed.comm.store_barrier import wait_for_all
from deepspeed.runtime.zero.access.parameter_classes import values_of
from deepspeed.runtime.zero.access.sharded_tensor import ShardedTensor
from deepspeed.runtime.zero.access.source import Source, joined
from deepspeed.runtime.zero.per_parameter.groups import stepping
from deepspeed.runtime.zero.per_parameter.layouts import Layout, length, shape_of
from deepspeed.runtime.zero.per_parameter.optimizer_kinds import KEY
from deepspeed.runtime.zero.per_parameter.steps import CarriedState, ParameterState, Steps

# For each parameter, the dict that its cohort shares, or None while it has no state.
Cohorts = dict[nn.Parameter, dict | None]


class FlatSteps(Steps):

    def __init__(self, layout: Layout, names: dict[nn.Parameter, str], is_quantized: bool) -> None:
        super().__init__(layout, names)
        self._is_quantized = is_quantized
        # Only for buffers with more than one.
        self._cohorts: dict[int, Cohorts] = {}
        self._to_merge: set[int] = set()
        self._was_split = False

    def flat_state(self, flat: int) -> dict:
        return self.layout.optimizer(flat).state[self.layout.masters[flat]]

    def cohorts(self, flat: int) -> Cohorts:
        self.check_can_split()
        state, self._was_split = self.flat_state(flat), True
        if flat not in self._cohorts or not state:
            self._cohorts[flat] = dict.fromkeys(self.layout.params[flat], per_group(state) if state else None)
        return self._cohorts[flat]

    def own_entries(self, param: nn.Parameter) -> dict | None:
        """Those without a value for each element, in a dict that the caller may change."""
        cohorts = self.cohorts(flat := self.layout.places[param].flat)
        cohorts[param] = copy.deepcopy(cohorts[param])
        self._to_merge.add(flat)
        return cohorts[param]

    def check_can_split(self) -> None:
        if self._is_quantized:
            raise RuntimeError(f"{type(self.layout.zero.optimizer).__name__} quantizes its state over ZeRO's flat "
                               f'buffers, so no parameter has one of its own. Set "{KEY}" to false for that.')

    def is_usual(self, flat: int, used: set[nn.Parameter]) -> bool:
        if flat in self._to_merge:
            self._merge(flat)
        if flat in self._cohorts:
            return False
        return len(used) == len(self.layout.places) or used.issuperset(self.layout.params[flat])

    def step(self, flat: int, used: set[nn.Parameter]) -> None:
        grad, group = self._unscale(flat), self._group(flat)
        if not (params := [param for param in self.layout.params[flat] if param in used]):
            return
        if self._is_quantized:
            return self._step_and_undo(flat, used, group)
        cohorts, members = self.cohorts(flat), dict[int, list[nn.Parameter]]()
        for param in params:
            members.setdefault(id(cohorts[param]), []).append(param)
        settings = dict(group)
        # One call for each, since fused kernels take one count of steps. Some optimizers count in the group.
        for cohort in members.values():
            group.update(settings)
            entries = self._step_cohort(flat, cohort, cohorts[cohort[0]], grad, group)
            cohorts.update(dict.fromkeys(cohort, entries))
            self.flat_state(flat).update(copy.deepcopy(entries))
        if not any(cohorts.values()):
            self._merge(flat)
        self.layout.state_changed()

    def _step_cohort(self, flat: int, params: list[nn.Parameter], entries: dict | None, grad: torch.Tensor,
                     group: dict) -> dict:
        optimizer, master, state = self.layout.optimizer(flat), self.layout.masters[flat], self.flat_state(flat)
        runs: list[slice] = []
        for at in filter(length, (self.layout.places[param].at for param in params)):
            runs += [slice(runs.pop().start, at.stop) if runs and runs[-1].stop == at.start else at]

        def part(tensor: torch.Tensor, at: slice | None) -> torch.Tensor:
            return tensor.detach()[:1].clone() if at is None else tensor.detach()[at]

        # A rank with no piece of the cohort steps a spare element, to keep its count like the others.
        pieces = [(at, nn.Parameter(part(master, at))) for at in runs or [None]]  # type: ignore[list-item]
        for at, piece in pieces:
            piece.grad = part(grad, at)
            if entries is not None:
                optimizer.state[piece] = {key: part(value, at) for key, value in per_element(state).items()}
                optimizer.state[piece].update(copy.deepcopy(entries))
        try:
            with stepping(optimizer, [(group, [piece for _, piece in pieces])]):
                optimizer.step()
        finally:
            results = [optimizer.state.pop(piece, {}) for _, piece in pieces]
        for (at, piece), result in zip(pieces, results, strict=True):
            for key, value in per_element(result).items():
                if key not in state:
                    state[key] = value.new_zeros(master.shape)
                _copy_unless_same(part(state[key], at), value)
            _copy_unless_same(part(master, at), piece.detach())
        return per_group(results[0])

    def _step_and_undo(self, flat: int, used: set[nn.Parameter], group: dict) -> None:
        """The weights without a gradient stay, though their moments decay."""
        optimizer, master = self.layout.optimizer(flat), self.layout.masters[flat]
        idle = [
            master.detach()[self.layout.places[param].at] for param in self.layout.params[flat] if param not in used
        ]
        before = [piece.clone() for piece in idle]
        with stepping(optimizer, [(group, [master])]):
            optimizer.step()
        torch._foreach_copy_(idle, before)

    def _merge(self, flat: int) -> None:
        """Join cohorts that are equal. It waits for the device."""
        self._to_merge.discard(flat)
        if flat not in self._cohorts:
            return
        cohorts, state, distinct = self.cohorts(flat), self.flat_state(flat), dict[str, dict | None]()
        for param, entries in cohorts.items():
            values = entries and sorted(
                (key, value.item() if torch.is_tensor(value) else value) for key, value in entries.items())
            cohorts[param] = distinct.setdefault(repr(values), entries)
        if len(distinct) == 1:
            entries, = distinct.values()
            state.clear() if entries is None else state.update(entries)
            del self._cohorts[flat]

    def state_of(self, param: nn.Parameter) -> MutableMapping:
        return _State(self, param)

    def reset(self) -> None:
        self._cohorts.clear()
        if (backup := getattr(self.layout.zero, "backup_optimizer", None)) is not None:
            backup.state.clear()

    def export(self) -> dict[nn.Parameter, CarriedState]:
        carried = {}
        for flat in range(len(self.layout.masters)):
            if state := self.flat_state(flat):
                for param, entries in self.cohorts(flat).items():
                    if entries is not None:
                        _, at, span = self.layout.places[param]
                        pieces = {key: value[at] for key, value in per_element(state).items()}
                        carried[param] = CarriedState(entries | pieces, span, self.layout.key(param))
        return carried

    def put_in(self, carried: dict[nn.Parameter, CarriedState]) -> None:
        for param in [param for param in self.layout.places if param in carried]:
            entries, span, layout, _ = carried.pop(param)
            state, shape, group = _State(self, param), shape_of(param), self.layout.process_group(param)
            for key, value in entries.items():
                if span is None or key not in per_element(entries):
                    state[key] = value
                elif layout == self.layout.key(param):
                    state.write(key, value)
                else:
                    state[key] = joined(value, span, shape, group)
        for flat in list(self._to_merge):
            self._merge(flat)

    def save(self, state_dict: Any) -> dict:
        flats = range(len(self.layout.masters))
        if not self._was_split or (template := next(filter(None, map(self.flat_state, flats)), None)) is None:
            return state_dict()
        own = {self.names[param]: entries for flat in flats for param, entries in self.cohorts(flat).items()}
        self._to_merge.update(flats)
        # Readers take it that all buffers have state if one has.
        for flat, master in enumerate(self.layout.masters):
            if not self.flat_state(flat) and not getattr(self.layout.zero, "swap_optimizer", False):
                zeros = {
                    key: master.new_zeros(master.shape, dtype=like.dtype)
                    for key, like in per_element(template).items()
                }
                self.flat_state(flat).update(zeros | per_group(template))
        return state_dict() | {PARAMETER_STATES: own}

    def load(self, saved: dict[str, Any]) -> None:
        self._cohorts.clear()
        for param, (flat, _, _) in self.layout.places.items():
            if self.names.get(param) in saved:
                self.cohorts(flat)[param] = saved[self.names[param]]
                self._place_count(flat, saved[self.names[param]])
                self._to_merge.add(flat)

    def _place_count(self, flat: int, entries: dict | None) -> None:
        """Each where the flat one is, since a file's are all on the host."""
        for key, value in (entries or {}).items():
            if torch.is_tensor(like := self.flat_state(flat).get(key)) and entries is not None:
                entries[key] = torch.as_tensor(value).to(like)


def _copy_unless_same(target: torch.Tensor, values: torch.Tensor) -> None:
    if target.data_ptr() != values.data_ptr():
        target.copy_(values)


class _State(ParameterState):
    """One parameter's entries. Its tensors are sharded, so what the script does with them is a collective."""

    def __init__(self, steps: FlatSteps, param: nn.Parameter) -> None:
        self._steps, self._param, self._place = steps, param, steps.layout.places[param]

    def _entries(self) -> dict:
        if (own := self._steps.own_entries(self._param)) is None:
            return {}
        return own | {key: ShardedTensor(_Entry(self, key)) for key in per_element(self.flat_state())}

    def flat_state(self) -> dict:
        if getattr(self._steps.layout.zero, "swap_optimizer", False):
            raise RuntimeError("With the optimizer offloaded to NVMe, optimizer.state[param] can only be cleared. Use "
                               "deepspeed.utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state.")
        return self._steps.flat_state(self._place.flat)

    def _own(self) -> dict:
        if (own := self._steps.own_entries(self._param)) is None:
            own = self._steps.cohorts(self._place.flat)[self._param] = {}
        return own

    def __setitem__(self, key: str, value: Any) -> None:
        if torch.is_tensor(value) and key != "step" and (value.dim() or key in per_element(self.flat_state())):
            whole = values_of(value).detach().expand(shape_of(self._param))
            return self.write(key, whole.reshape(-1)[self._place.span].clone())
        self._own()[key] = value
        self.flat_state().setdefault(key, copy.deepcopy(value))

    def write(self, key: str, piece: torch.Tensor) -> None:
        self._own()
        state, master = self.flat_state(), self._steps.layout.masters[self._place.flat]
        if key not in state:
            state[key] = torch.zeros_like(master, requires_grad=False)
            self._steps.layout.state_changed()
        state[key][self._place.at] = piece

    def __delitem__(self, key: str) -> None:
        if list(self) == [key]:
            return self.clear()
        if key in per_element(self.flat_state()):
            raise RuntimeError(f"ZeRO keeps {key} for many parameters in one tensor. Set it to zero, or drop all of "
                               "this parameter's state with optimizer.state[param].clear().")
        del self._own()[key]

    def clear(self) -> None:
        steps, name = self._steps, f"the optimizer's state for {self._steps.names.get(self._param)}"
        wait_for_all(name, steps.layout.process_group(self._param), f"Clearing {name}", Source.hint)
        steps.own_entries(self._param)
        steps.cohorts(self._place.flat)[self._param] = None


class _Entry(Source):

    def __init__(self, state: _State, key: str) -> None:
        layout, param = state._steps.layout, state._param
        self._state, self._key, self.span, self.layout = state, key, state._place.span, layout.key(param)
        self.name = self.key = f"{key} of {state._steps.names.get(param)}"
        self.shape, self.dtype, self.device = shape_of(param), state.flat_state()[key].dtype, param.device
        self.group = layout.process_group(param)

    def read(self) -> torch.Tensor:
        return self._state.flat_state()[self._key][self._state._place.at]

    def write(self, piece: torch.Tensor) -> None:
        self._state.write(self._key, piece)
