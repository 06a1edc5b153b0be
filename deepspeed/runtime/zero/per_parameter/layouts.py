# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where each parameter lies in the flat fp32 buffers of one of ZeRO's optimizers. Nothing here communicates."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.runtime.zero.sharding import shards


class Place(NamedTuple):
    """This rank's piece of a parameter, which may be empty: the elements `span` of it are `at` in buffer `flat`."""
    flat: int
    at: slice
    span: slice


def length(span: slice) -> int:
    return span.stop - span.start


def shape_of(param: torch.Tensor) -> torch.Size:
    return param.ds_shape if hasattr(param, "ds_shape") else param.shape


class Layout:
    """Attributes:
        params, masters, process_groups: for each buffer, what it holds, itself, and the ranks that share it out.
    """
    params: list[list[nn.Parameter]]
    masters: list[torch.Tensor]
    process_groups: list[ProcessGroup]
    places: dict[nn.Parameter, Place]

    def __init__(self, zero: Any) -> None:
        self.zero = zero

    def span(self, param: Any, rank: int) -> slice:
        """The elements that a rank of the parameter's process group holds."""
        raise NotImplementedError

    def key(self, param: nn.Parameter) -> Hashable:
        """Tensors of one shape are split alike if theirs are equal."""
        raise NotImplementedError

    def copy_back(self, flat: int) -> None:
        """Give this rank's part of the model's weights the buffer's values."""
        raise NotImplementedError

    def process_group(self, param: nn.Parameter) -> ProcessGroup:
        return self.process_groups[self.places[param].flat]

    def optimizer(self, flat: int) -> torch.optim.Optimizer:
        """The one that steps the buffer, and has its state."""
        return self.zero.optimizer

    def group_index(self, flat: int) -> int:
        return flat

    def state_changed(self) -> None:
        """Call it when the state has new tensors."""


class PartitionedParameters(Layout):
    """Stage 3: each parameter is split evenly."""

    def __init__(self, zero: Any) -> None:
        super().__init__(zero)
        self.params, self.masters = zero.fp16_groups, zero.fp32_partitioned_groups_flat
        self.process_groups, self.places = zero.sub_group_process_groups, {}
        for param in itertools.chain.from_iterable(self.params):
            flat, start, _ = zero.grad_position[zero.get_param_id(param)]
            span = self.span(param, dist.get_rank(self.process_groups[flat]))
            self.places[param] = Place(flat, slice(start, start + length(span)), span)

    def span(self, param: Any, rank: int) -> slice:
        return shards.span(param, rank)

    def key(self, param: nn.Parameter) -> Hashable:
        return self.process_group(param)

    def copy_back(self, flat: int) -> None:
        self.zero._reassign_or_swap_out_partitioned_parameters(flat)

    def optimizer(self, flat: int) -> torch.optim.Optimizer:
        return self.zero._sub_group_optimizer(flat)

    def group_index(self, flat: int) -> int:
        return self.zero.sub_group_to_group_id[flat]


class PartitionedGroups(Layout):
    """Stages 1 and 2: a group's parameters are joined, and that is split evenly."""

    def __init__(self, zero: Any) -> None:
        super().__init__(zero)
        if hasattr(zero, "bf16_groups"):
            self.params, self.masters = zero.bf16_groups, zero.fp32_groups_flat_partition
            self._partitions, self._wholes = zero.bf16_partitioned_groups, zero.bf16_groups_flat
            offsets = [[0, *itertools.accumulate(param.numel() for param in group[:-1])] for group in self.params]
        else:
            self.params, self.masters = zero.round_robin_bit16_groups, zero.single_partition_of_fp32_groups
            self._partitions, offsets = zero.parallel_partitioned_bit16_groups, zero.round_robin_bit16_offsets
            self._wholes = zero.bit16_groups_flat
        self.process_groups, self.places = zero.real_dp_process_group, {}
        self._sizes = [master.numel() for master in self.masters]
        self._shapes = {param: param.shape for params in self.params for param in params}
        self._offsets: dict[nn.Parameter, tuple[int, int]] = {}
        for flat, (params, starts) in enumerate(zip(self.params, offsets, strict=True)):
            rank, size = dist.get_rank(self.process_groups[flat]), self._sizes[flat]
            for param, offset in zip(params, starts, strict=True):
                self._offsets[param] = flat, offset
                span, start = self.span(param, rank), min(max(offset - rank * size, 0), size)
                self.places[param] = Place(flat, slice(start, start + length(span)), span)

    def span(self, param: Any, rank: int) -> slice:
        flat, offset = self._offsets[param]
        low, high = (min(max(edge * self._sizes[flat] - offset, 0), param.numel()) for edge in (rank, rank + 1))
        return slice(low, high)

    def key(self, param: nn.Parameter) -> Hashable:
        flat, offset = self._offsets[param]
        return self.process_groups[flat], self._sizes[flat], offset

    def weights(self, flat: int) -> torch.Tensor:
        """The part of the model's own weights that the buffer is a copy of."""
        return self._partitions[flat][dist.get_rank(self.process_groups[flat])].data

    def replaced(self) -> list[tuple[nn.Parameter, torch.Tensor]]:
        """The parameters whose `.data` the script has replaced, with the 1-D views that they should be."""
        starts = [(whole.data_ptr(), whole.element_size()) for whole in self._wholes]
        return [
            (param, self._wholes[flat].data[offset:offset + param.numel()])
            for param, (flat, offset) in self._offsets.items()
            if param.data_ptr() != starts[flat][0] + offset * starts[flat][1] and param.shape == self._shapes[param]
        ]

    def copy_back(self, flat: int) -> None:
        self.weights(flat).copy_(self.masters[flat].data)

    def state_changed(self) -> None:
        self.zero._relink_hp_params_optimizer_state()
