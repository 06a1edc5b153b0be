# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Steps an optimizer that needs a tensor's shape, such as Muon or Adafactor.

Each parameter has an owner, which gets its fp32 weights and gradient whole for the step, and alone keeps its state.
"""

import itertools
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint.universal_states import PARAMETER_STATES, per_element, per_group
from deepspeed.comm.flags import all_reduce_any
from deepspeed.comm.store_barrier import wait_for_all
from deepspeed.runtime.zero.access.parameter_classes import values_of
from deepspeed.runtime.zero.access.sharded_tensor import ShardedTensor
from deepspeed.runtime.zero.access.source import Source, joined
from deepspeed.runtime.zero.per_parameter.groups import Groups, stepping
from deepspeed.runtime.zero.per_parameter.layouts import Layout, length, shape_of
from deepspeed.runtime.zero.per_parameter.optimizer_kinds import parts_of
from deepspeed.runtime.zero.per_parameter.steps import CarriedState, ParameterState, Steps
from deepspeed.utils.patching import Patch

# The elements of the parameters that one exchange serves. It bounds the buffers on the device.
_EXCHANGE = 2**27


class WholeSteps(Steps):
    """Attributes:
        owners: each parameter's, as a rank of its process group.
        stand_ins: what the optimizer is given for this rank's. They are empty between steps.
    """

    def __init__(self, layout: Layout, names: dict[nn.Parameter, str], groups: Groups) -> None:
        super().__init__(layout, names)
        self._groups, self._ids = groups, set(map(id, layout.places))
        self.owners: dict[nn.Parameter, int] = {}
        self.stand_ins: dict[nn.Parameter, nn.Parameter] = {}
        loads = {group: [0] * dist.get_world_size(group) for group in layout.process_groups}
        for param in sorted(layout.places, key=lambda param: -shape_of(param).numel()):
            load = loads[group := layout.process_group(param)]
            owner = self.owners[param] = load.index(min(load))
            load[owner] += shape_of(param).numel()
            if owner == dist.get_rank(group):
                stand_in = self.stand_ins[param] = nn.Parameter(layout.masters[layout.places[param].flat].new_empty(0))
                # Such as a flag by which the optimizer tells matrices from embeddings.
                vars(stand_in).update((key, value) for key, value in vars(param).items()
                                      if isinstance(value, (int, float, str)) and not key.startswith("ds_"))

    def states(self) -> list[dict]:
        """Of the optimizer, and of those inside it."""
        found = [vars(part).get("state") for part in parts_of(self.layout.zero.optimizer)]
        return list({id(state): state for state in found if state is not None}.values())

    def step(self, flat: int, used: set[nn.Parameter]) -> None:
        master, grad = self.layout.masters[flat].detach(), self._unscale(flat)
        for params in self._batches(flat, used):
            for (param, weights), (_, gradient) in zip(self._to_owners(params, master),
                                                       self._to_owners(params, grad),
                                                       strict=True):
                self.stand_ins[param].data, self.stand_ins[param].grad = weights, gradient
        # One call for all groups, as in plain PyTorch, since an optimizer may count its calls.
        if flat == len(self.layout.masters) - 1:
            try:
                self._step_all(used)
            finally:
                for stand_in in self.stand_ins.values():
                    stand_in.grad, stand_in.data = None, stand_in.new_empty(0)

    def _step_all(self, used: set[nn.Parameter]) -> None:
        layout, optimizer = self.layout, self.layout.zero.optimizer
        stand_ins = {param: self.stand_ins[param] for param in self.stand_ins if param in used}
        error = None
        try:
            with ExitStack() as stack:
                given = [(group, self._own_part(group, params, stand_ins, stack))
                         for group, params in self._groups.outer()]
                for part in parts_of(optimizer):
                    stack.enter_context(Patch(vars(part), **self._tables(vars(part), stand_ins)))
                stack.enter_context(stepping(optimizer, given))
                optimizer.step()
        except Exception as raised:
            error = raised
        if all_reduce_any([error is not None], layout.zero.dp_process_group)[0]:
            raise error or RuntimeError(f"{type(optimizer).__name__}.step has failed on another rank. See its error.")
        for flat, master in enumerate(layout.masters):
            for params in self._batches(flat, used):
                self._from_owners(params, master.detach())
            layout.copy_back(flat)

    def _own_part(self, group: dict, params: list, stand_ins: dict, stack: ExitStack) -> list[nn.Parameter]:
        """This rank's tensors of a group. Its other lists of parameters follow until `stack` is closed."""
        names = zip(group.get("param_names", ()), params, strict=False)
        own = {"param_names": [name for name, param in names if param in stand_ins]} if "param_names" in group else {}
        stack.enter_context(Patch(group, **own, **self._tables(group, stand_ins)))
        return [stand_ins[param] for param in params if param in stand_ins]

    def _tables(self, entries: dict, stand_ins: dict) -> dict[str, Any]:
        """With stand-ins, the collections by which an optimizer tells some parameters, or their ids, from the rest."""
        by_id = {id(param): stand_in for param, stand_in in stand_ins.items()}
        tables = {}

        def stand_in_for(item: object) -> object:
            return id(by_id[item]) if type(item) is int and item in by_id else by_id.get(id(item))

        for key, table in entries.items():
            if key in ("params", "state") or not isinstance(table, (dict, list, tuple, set, frozenset)):
                continue
            if not any((item if type(item) is int else id(item)) in self._ids for item in table):
                continue
            if isinstance(table, dict):
                # It may be written to, so it gains entries for good.
                for item in [item for item in table if stand_in_for(item) is not None]:
                    table.setdefault(stand_in_for(item), table[item])
            else:
                tables[key] = type(table)(new for new in map(stand_in_for, table) if new is not None)
        return tables

    def full_entry(self, param: nn.Parameter, key: str) -> torch.Tensor:
        """A collective, as are the next three: the safe_get and safe_set functions for optimizer state."""
        return self.state_of(param)[key].clone()

    def set_full_entry(self, param: nn.Parameter, key: str, values: torch.Tensor) -> None:
        (entry := self.state_of(param)[key]).copy_(values.view(entry.shape))

    def local_entry(self, param: Any, key: str) -> torch.Tensor:
        piece = self.full_entry(param, key).view(shape_of(param)).flatten()[self.layout.places[param].span]
        return nn.functional.pad(piece, (0, param.partition_numel() - len(piece)))

    def set_local_entry(self, param: nn.Parameter, key: str, piece: torch.Tensor) -> None:
        span = self.layout.places[param].span
        whole = joined(piece.flatten()[:length(span)], span, shape_of(param), self.layout.process_group(param))
        self.set_full_entry(param, key, whole)

    def _batches(self, flat: int, used: set[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
        """Each in the order of its owners."""
        params, size = list[nn.Parameter](), 0
        for param in filter(used.__contains__, self.layout.params[flat]):
            params.append(param)
            if (size := size + shape_of(param).numel()) >= _EXCHANGE:
                yield sorted(params, key=self.owners.__getitem__)
                params, size = [], 0
        if params:
            yield sorted(params, key=self.owners.__getitem__)

    def _plan(self, params: list[nn.Parameter]) -> tuple[ProcessGroup, list[int], list[list[tuple]]]:
        """How many elements of this rank each owner has, and which pieces of this rank's tensors each rank has."""
        group = self.layout.process_group(params[0])
        ranks = range(dist.get_world_size(group))
        counts = [0 for _ in ranks]
        for param in params:
            counts[self.owners[param]] += length(self.layout.places[param].span)
        own = [param for param in params if param in self.stand_ins]
        return group, counts, [[(param, self.layout.span(param, rank)) for param in own] for rank in ranks]

    def _to_owners(self, params: list[nn.Parameter], flat: torch.Tensor) -> list[tuple[nn.Parameter, torch.Tensor]]:
        group, counts, pieces = self._plan(params)
        sent = torch.cat([flat[self.layout.places[param].at] for param in params])
        received = _exchange(sent, counts, [sum(length(span) for _, span in row) for row in pieces], group)
        wholes = {param: flat.new_empty(shape_of(param)) for param, _ in pieces[0]}
        every = [piece for row in pieces for piece in row]
        for (param, span), values in zip(every, _split(received, every), strict=True):
            wholes[param].view(-1)[span] = values
        return list(wholes.items())

    def _from_owners(self, params: list[nn.Parameter], flat: torch.Tensor) -> None:
        group, counts, pieces = self._plan(params)
        parts = [self.stand_ins[param].detach().reshape(-1)[span] for row in pieces for param, span in row]
        sent = torch.cat([flat[:0], *parts]).to(flat.dtype)
        received = _exchange(sent, [sum(length(span) for _, span in row) for row in pieces], counts, group)
        places = [(param, self.layout.places[param].at) for param in params]
        for (_, at), values in zip(places, _split(received, places), strict=True):
            flat[at] = values

    def state_of(self, param: nn.Parameter) -> MutableMapping:
        return _State(self, param)

    def export(self) -> dict[nn.Parameter, CarriedState]:
        return {param: CarriedState(self._entries(param), owner=owner) for param, owner in self.owners.items()}

    def _entries(self, param: nn.Parameter) -> dict[int, dict]:
        stand_in = self.stand_ins.get(param)
        return {at: state[stand_in] for at, state in enumerate(self.states()) if stand_in in state}

    def _remove_state(self) -> None:
        for state, stand_in in itertools.product(self.states(), self.stand_ins.values()):
            state.pop(stand_in, None)

    def put_in(self, carried: dict[nn.Parameter, CarriedState]) -> None:
        for param in [param for param in self.owners if param in carried]:
            entries, _, _, owner = carried.pop(param)
            if owner is None:
                entries = {0: entries}
            elif owner != self.owners[param]:
                entries = _from_rank(_on("cpu", entries), owner, self.layout.process_group(param))
            self._give(param, entries)

    def _give(self, param: nn.Parameter, entries: dict[int, dict]) -> None:
        if (stand_in := self.stand_ins.get(param)) is None:
            return
        group = self.layout.zero.optimizer.param_groups[0]
        for at, state in entries.items():
            # As torch's load_state_dict does.
            stays = () if group.get("fused") or group.get("capturable") else ("step", )
            self.states()[at][stand_in] = {
                key: value if key in stays else _on(stand_in.device, value)
                for key, value in state.items()
            }

    def save(self, state_dict: Any) -> dict:
        # state_dict() knows only the tensors in the groups.
        own = {param: self._entries(param) for param in self.stand_ins}
        self._remove_state()
        try:
            return state_dict() | {PARAMETER_STATES: {self.names[param]: [entries] for param, entries in own.items()}}
        finally:
            for param, entries in own.items():
                for at, state in entries.items():
                    self.states()[at][self.stand_ins[param]] = state

    def load(self, saved: dict[str, Any]) -> None:
        self._remove_state()
        for param in self.stand_ins:
            if self.names[param] in saved:
                self._give(param, tree_map_only(torch.Tensor, torch.clone, saved[self.names[param]][0]))


def _on(device: torch.device | str, tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def _split(values: torch.Tensor, pieces: list[tuple]) -> list[torch.Tensor]:
    return list(values.split([length(span) for _, span in pieces])) if pieces else []


def _exchange(sent: torch.Tensor, counts: list[int], wanted: list[int], group: ProcessGroup) -> torch.Tensor:
    sent = sent.to(get_accelerator().current_device_name())
    dist.all_to_all_single(received := sent.new_empty(sum(wanted)), sent, wanted, counts, group=group)
    return received


def _from_rank(value: Any, rank: int, group: ProcessGroup) -> Any:
    torch.distributed.broadcast_object_list(box := [value], dist.get_global_rank(group, rank), group)
    return box[0]


class _State(ParameterState):
    """One parameter's entries, which only its owner has. So every use is a collective."""

    def __init__(self, steps: WholeSteps, param: nn.Parameter) -> None:
        self._steps, self._param, self.group = steps, param, steps.layout.process_group(param)
        self.name = f"the optimizer's state for {steps.names.get(param)}"

    def held(self) -> list[dict]:
        """This rank's dicts."""
        return list(self._steps._entries(self._param).values())

    def _meet(self) -> None:
        wait_for_all(self.name, self.group, f"A use of {self.name}", Source.hint)

    def _entries(self) -> dict:
        self._meet()
        own = {key: value for state in self.held() for key, value in state.items()}
        outline = _on("cpu", per_group(own)) | _on("meta", per_element(own))
        outline = _from_rank(outline, self._steps.owners[self._param], self.group)
        return outline | own | {
            key: ShardedTensor(_Entry(self, key, like))
            for key, like in per_element(outline).items()
        }

    def __setitem__(self, key: str, value: Any) -> None:
        value = values_of(value).detach().clone() if torch.is_tensor(value) else value
        self._meet()
        if (stand_in := self._steps.stand_ins.get(self._param)) is not None:
            state = next((state for state in self.held() if key in state), self._steps.states()[0][stand_in])
            state[key] = value.to(stand_in.device, stand_in.dtype) if key in per_element({key: value}) else value

    def __delitem__(self, key: str) -> None:
        self._entries()[key]
        for state in self.held():
            state.pop(key, None)

    def clear(self) -> None:
        self._meet()
        for state in self.held():
            state.clear()


class _Entry(Source):

    def __init__(self, state: _State, key: str, like: torch.Tensor) -> None:
        self._state, self._key, self.group = state, key, state.group
        self.name = self.key = f"{key} in {state.name}"
        self.shape, self.dtype, self.device = like.shape, like.dtype, state._param.device
        self.span = slice(0, like.numel() if state.held() else 0)
        self.layout = self.group, state._steps.owners[state._param]

    def _tensor(self) -> torch.Tensor:
        found = (state[self._key] for state in self._state.held() if self._key in state)
        return next(found, torch.empty(0, dtype=self.dtype))

    def read(self) -> torch.Tensor:
        return self._tensor().reshape(-1)

    def write(self, piece: torch.Tensor) -> None:
        self._tensor().copy_(piece.view(self._tensor().shape))
