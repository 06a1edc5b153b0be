# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Builds the state that this rank would have saved, from a checkpoint of another world size or order of parameters.

The engine then loads that as it loads any. Nothing here changes the engine, or communicates.
"""

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.checkpoint.constants import (BASE_OPTIMIZER_STATE_STEP, GROUP_PADDINGS, PARAM_ALIGNMENT_PADDINGS,
                                            PARAM_SLICE_MAPPINGS, PARTITION_COUNT)
from deepspeed.checkpoint.universal_states import PARAMETER_STATES, per_element
from deepspeed.runtime.engine_backward import per_parameter
from deepspeed.runtime.saving import by_name
from deepspeed.runtime.saving.shards_on_disk import ShardsOnDisk
from deepspeed.runtime.saving.swap_files import NewSwapFiles, is_swapped
from deepspeed.runtime.zero.per_parameter import layouts, saved_state
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.utils import ZeRORuntimeException

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_LAYOUT_KEYS = (GROUP_PADDINGS, PARAM_ALIGNMENT_PADDINGS, PARAM_SLICE_MAPPINGS, PARTITION_COUNT)


def unoptimized_shards(engine: "DeepSpeedEngine", disk: ShardsOnDisk) -> dict[str, tuple[torch.Size, torch.Tensor]]:
    """Under ZeRO-3, by name, the shape and the shard of each saved parameter that the engine's optimizer lacks."""
    found, fragments = {}, disk.unoptimized(disk.own)[1]
    for name, param in by_name.unoptimized(engine):
        dtype = fragments[name][1].dtype if name in fragments else param.dtype
        shard = torch.empty(param.partition_numel(), dtype=dtype, device="cpu")
        span = shards.span(param, dist.get_rank(param.ds_process_group))
        shard[layouts.length(span):] = 0
        if disk.read_weights(shard, name, span):
            found[name] = param.ds_shape, shard
    return found


class OptimizerResharder:
    """`swapped` takes the buffers of an optimizer on NVMe."""

    def __init__(self, engine: "DeepSpeedEngine", disk: ShardsOnDisk, swapped: NewSwapFiles | None) -> None:
        self._keep = swapped.take if swapped else lambda _flat, _key, values: values
        self._shard_of = engine._get_param_fragment_func
        self._disk, self._zero, self._names = disk, engine.optimizer, engine.param_names
        self._support = per_parameter(engine)
        kind = layouts.PartitionedParameters if disk.is_stage_3 else layouts.PartitionedGroups
        self._layout: layouts.Layout = self._support.layout if self._support else kind(self._zero)
        self._groups = self._support.groups.inner if self._support else self._zero.optimizer.param_groups

    def state_dict(self, with_states: bool) -> dict:
        """That of this rank's ZeRO optimizer, or only its weights.

        Raises:
            ZeRORuntimeException: the groups differ, or the state is of a kind that cannot be split anew.
        """
        disk, state = self._disk, dict[str, Any]()
        if disk.splits:
            bulk = (disk.inner_key, disk.masters_key, PARAMETER_STATES, *_LAYOUT_KEYS)
            rest = {key: value for key, value in disk.optimizer(disk.own).items() if key not in bulk}
            state = disk.optimizer_file(disk.own).copy_of(rest)
        if hasattr(self._zero, "round_robin_bit16_padding"):
            state[PARAM_ALIGNMENT_PADDINGS] = self._zero.round_robin_bit16_padding
        state[disk.inner_key] = {}
        flats = range(len(self._layout.masters))
        if with_states:
            groups = self._param_groups()
            state[disk.inner_key] = dict(param_groups=groups, state=self._flat_states())
            state.update(self._parameter_states())
        state[disk.masters_key] = [self._weights(flat) for flat in flats]
        return state

    def _places(self, flat: int) -> list[tuple[str, slice, slice]]:
        return [(self._names[param], *self._layout.places[param][1:]) for param in self._layout.params[flat]]

    def _new_buffer(self, flat: int, dtype: torch.dtype) -> torch.Tensor:
        """Only its padding is filled, with zeros."""
        size = len(self._layout.masters[flat]) or self._zero.fp16_partitioned_groups_flat_numel[flat]
        buffer, end = torch.empty(size, dtype=dtype, device="cpu"), 0
        for _, at, _ in self._places(flat):
            buffer[end:at.start], end = 0, at.stop
        buffer[end:] = 0
        return buffer

    def _weights(self, flat: int) -> torch.Tensor:
        master = self._layout.masters[flat].detach()
        weights = self._new_buffer(flat, master.dtype)
        for param, (name, at, span) in zip(self._layout.params[flat], self._places(flat), strict=True):
            if not self._disk.read_weights(weights[at], name, span):
                weights[at] = master[at] if len(master) else self._shard_of(param)[:layouts.length(at)]
        return self._keep(flat, None, weights)

    def _param_groups(self) -> list[dict]:
        disk, layout = self._disk, self._layout
        saved = disk.optimizer(disk.own)
        if isinstance(saved[disk.inner_key], list):
            # An elastic checkpoint has no settings but the step.
            step = {"step": saved[BASE_OPTIMIZER_STATE_STEP]} if BASE_OPTIMIZER_STATE_STEP in saved else {}
            groups = [dict(group, params=[number], **step) for number, group in enumerate(self._groups)]
        else:
            groups = disk.optimizer_file(disk.own).copy_of(saved[disk.inner_key]["param_groups"])
        group_of = {flat: number for number, group in enumerate(groups) for flat in group["params"]}
        for param, (flat, _, _) in layout.places.items():
            if (was := group_of.get(disk.splits[self._names[param]].flat)) != layout.group_index(flat):
                raise ZeRORuntimeException(
                    f"In the checkpoint, {self._names[param]} was in parameter group {was}. {by_name.OTHER_OPTIMIZER}")
        for number, group in enumerate(groups):
            group["params"] = [flat for flat in range(len(layout.masters)) if layout.group_index(flat) == number]
        return groups

    def _flat_states(self) -> dict[int, dict]:
        disk, states = self._disk, dict[int, dict]()
        for flat in range(len(self._layout.masters)):
            sources = {disk.splits[name].flat: None for name, _, _ in self._places(flat)}
            for source in sources:
                saved = disk.flat_state(disk.own, source)
                for key, value in saved.items():
                    if key not in states.setdefault(flat, {}):
                        states[flat][key] = self._entry(flat, source, key, value)
        return states

    def _entry(self, flat: int, source: int, key: str, value: Any) -> Any:
        disk = self._disk
        if key == "momentum_buffer" and self._has_whole_momenta(flat):
            return self._whole_momenta(flat, key, value.dtype)
        if key == "step" or not any(torch.is_tensor(leaf) and leaf.dim() for leaf in tree_leaves(value)):
            return disk.optimizer_file(disk.own).copy_of(value)
        sizes = (disk.buffer_size(disk.own, source), len(disk.optimizer(disk.own)[disk.masters_key][source]))
        is_plain = type(value) is torch.Tensor and value.is_floating_point() and value.dim() == 1
        if not is_plain or not (len(value) in sizes or is_swapped(value)):
            raise self._cannot_split(key)
        entry = self._new_buffer(flat, value.dtype)
        for name, at, span in self._places(flat):
            if key in per_element(disk.flat_state(disk.own, disk.splits[name].flat)):
                disk.read_state(entry[at], key, name, span)
            else:
                entry[at] = 0
        return self._keep(flat, key, entry)

    def _cannot_split(self, key: str) -> ZeRORuntimeException:
        return ZeRORuntimeException(
            f"The optimizer's {key!r} does not have one number for each weight, as when it is quantized in blocks, so "
            f"it loads only as it was saved: on {self._disk.ranks} ranks, with the same groups and offload. Pass "
            "load_optimizer_states=False to go on with a fresh optimizer.")

    def _has_whole_momenta(self, flat: int) -> bool:
        """At stages 1 and 2 the config's Muon keeps the whole momentum of each parameter that a rank has a part of."""
        is_on_device = hasattr(self._zero, "params_in_partition") and not self._zero.cpu_offload
        return is_on_device and any(getattr(param, "use_muon", False) for param in self._layout.params[flat])

    def _whole_momenta(self, flat: int, key: str, dtype: torch.dtype) -> torch.Tensor:
        disk, params = self._disk, self._zero.params_in_partition[flat]
        entry = torch.zeros(sum(param.numel() for param in params), dtype=dtype, device="cpu")
        for param, out in zip(params, entry.split([param.numel() for param in params]), strict=False):
            own = disk.splits[self._names[param]]
            rank, every = own.first // own.size, map(disk.splits.__getitem__, disk.shapes[own.flat])
            held = [split for split in every if -split.numel < split.first - rank * split.size < split.size]
            starts = list(itertools.accumulate([0, *(split.numel for split in held)]))
            if len(saved := disk.flat_state(rank, own.flat)[key]) != starts[-1]:
                raise self._cannot_split(key)
            disk.optimizer_file(rank).read_into(out, saved[starts[held.index(own)]:][:own.numel])
        return entry

    def _parameter_states(self) -> dict:
        disk = self._disk
        if (saved := disk.optimizer(disk.own).get(PARAMETER_STATES)) is None:
            return {}
        if not saved_state.is_for_whole_tensors(disk.optimizer(disk.own)):
            return {PARAMETER_STATES: disk.optimizer_file(disk.own).copy_of(saved)}
        # Whole tensors, each of which only its owner has saved.
        owned: list[nn.Parameter] = getattr(self._support and self._support.steps, "stand_ins", [])
        wanted, found = {self._names[param] for param in owned}, dict[str, list]()
        for rank in range(disk.ranks):
            if wanted - found.keys():
                theirs = disk.optimizer(rank)[PARAMETER_STATES]
                found |= disk.optimizer_file(rank).copy_of({name: theirs[name] for name in wanted & theirs.keys()})
        return {PARAMETER_STATES: found}
