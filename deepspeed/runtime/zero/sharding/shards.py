# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Writes one rank's part of a ZeRO-3 parameter, with no communication and no whole tensor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch

import deepspeed
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter, has_shard
from deepspeed.runtime.zero.utils import is_quantized_partition

# Fills its 1-D first argument with the flattened parameter's elements, from the index that is its second.
RangeReader = Callable[[torch.Tensor, int], object]


def reader_of(whole: torch.Tensor) -> RangeReader:
    """A reader of a tensor that has the parameter's full shape."""
    flat = whole.detach().reshape(-1)
    return lambda out, start: out.copy_(flat[start:start + len(out)])


def is_placeholder(tensor: object) -> TypeGuard[ZeroParameter]:
    """Whether it is a ZeRO-3 parameter that is not gathered, and so has the shape [0]."""
    return getattr(tensor, "ds_status", None) is deepspeed.zero.ZeroParamStatus.NOT_AVAILABLE


def is_available(param: ZeroParameter) -> bool:
    """Whether it is whole now: neither released nor on its way."""
    return param.ds_status is deepspeed.zero.ZeroParamStatus.AVAILABLE


def span(param: ZeroParameter, rank: int) -> slice:
    """The elements of the flattened parameter that `rank` of its group holds, without padding."""
    size = param.partition_numel()
    return slice(min(rank * size, param.ds_numel), min((rank + 1) * size, param.ds_numel))


def is_gathered_by_user(param: torch.Tensor) -> bool:
    """Whether the script has gathered this ZeRO-3 parameter. An engine keeps some gathered for its own ends."""
    if getattr(param, deepspeed.zero.partition_parameters.DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, 0):
        return True
    return not (is_placeholder(param) or hasattr(param, "ds_engine"))


def is_in_memory(param: ZeroParameter) -> bool:
    """Whether ds_tensor holds this rank's values as they are."""
    shard = param.ds_tensor
    return shard is not None and shard.final_location != "nvme" and not is_quantized_partition(shard)


def is_on_nvme(param: torch.Tensor) -> bool:
    """Whether it is a ZeRO-3 parameter whose shard is offloaded to NVMe."""
    return has_shard(param) and param.ds_tensor.final_location == "nvme"


def read_from_nvme(param: ZeroParameter) -> torch.Tensor:
    """A copy of this rank's shard. ds_tensor holds it only while it is swapped in."""
    param.ds_init._ensure_availability_of_partitioned_params([param])
    values = param.ds_tensor.detach().clone()
    param.nvme_swapper.remove_partition_and_release_buffers([param])
    return values


def shard_reader(shard: torch.Tensor) -> RangeReader:
    """A reader of values that are this rank's part already, of shape [ceil(ds_numel / ranks)]."""
    return lambda out, _: out.copy_(shard[:len(out)])


def overwrite(param: ZeroParameter, reader: RangeReader) -> None:
    """Replace this rank's shard, and every copy of it, and leave the parameter sharded. No collective of its own."""
    vars(param).pop("ds_initial", None)
    if param.ds_tensor is not None:
        param.ds_init._ensure_availability_of_partitioned_params([param])
    param.ds_status = deepspeed.zero.ZeroParamStatus.AVAILABLE
    param.ds_init._partition([param], has_been_updated=True, reader=reader)


@torch.no_grad()
def fill(param: ZeroParameter, part: torch.Tensor, start: int, reader: RangeReader | None) -> None:
    """Fill `part`, which begins at element `start`, from `reader` or else from the gathered parameter."""
    count = max(0, min(len(part), param.ds_numel - start))
    if count:
        (reader or reader_of(param))(part[:count], start)
    part[count:].zero_()


@torch.no_grad()
def fill_with_master_copy(param: ZeroParameter, start: int, reader: RangeReader | None) -> None:
    """Fill ds_tensor, and the optimizer's fp32 copy of it, which the next step and a checkpoint start from."""
    part = param.ds_tensor
    if not _has_master_copy(param):
        return fill(param, part, start, reader)
    if reader is None:
        return update(param, param.detach().reshape(-1)[start:start + len(part)])
    fill(param, part, start, reader)
    with _master_copy(param) as master:
        master.copy_(part)


@torch.no_grad()
def update(param: ZeroParameter, values: torch.Tensor) -> None:
    """Give the first elements of ds_tensor these values. Those that do not change keep their fp32 precision."""
    part = param.ds_tensor[:len(values)]
    values = values.to(part)
    # Many callers name a modifier_rank only to read.
    if torch.equal(values, part):
        return
    changed = values != part
    part.copy_(values)
    if _has_master_copy(param):
        with _master_copy(param) as master:
            master = master[:len(values)]
            torch.where(changed.to(master.device), values.to(master), master, out=master.data)


def _has_master_copy(param: ZeroParameter) -> bool:
    optimizer = getattr(param, "_z3_optimizer", None)
    return optimizer is not None and optimizer.get_param_id(param) in optimizer.grad_position


@contextmanager
def _master_copy(param: Any) -> Iterator[torch.Tensor]:
    optimizer = param._z3_optimizer
    master, group = optimizer._get_fp32_opt_state_partition(param, release_swap_buffers=False)
    yield master
    if optimizer._swappable_optimizer_subgroup(group):
        optimizer._optimizer_states_and_gradient_swap_out(group)
