# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Writes one rank's part of a ZeRO-3 parameter, with no communication and no whole tensor."""

from collections.abc import Callable
from typing import TypeGuard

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


def is_gathered_by_user(param: torch.Tensor) -> bool:
    """Whether the script has gathered this ZeRO-3 parameter. An engine keeps some gathered for its own ends."""
    if getattr(param, deepspeed.zero.partition_parameters.DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, 0):
        return True
    return not (is_placeholder(param) or hasattr(param, "ds_engine"))


def is_in_memory(param: ZeroParameter) -> bool:
    """Whether ds_tensor holds this rank's values as they are."""
    shard = param.ds_tensor
    return shard is not None and shard.final_location is None and not is_quantized_partition(shard)


def is_on_nvme(param: torch.Tensor) -> bool:
    """Whether it is a ZeRO-3 parameter whose shard is offloaded to NVMe."""
    return has_shard(param) and param.ds_tensor.final_location is not None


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
    optimizer, part = getattr(param, "_z3_optimizer", None), param.ds_tensor
    if optimizer is None or optimizer.get_param_id(param) not in optimizer.grad_position:
        return fill(param, part, start, reader)
    changed = None
    if reader is None:
        # Many callers name a modifier_rank only to read. What they leave alone keeps its fp32 precision.
        values = param.detach().reshape(-1)[start:start + len(part)].to(part)
        if torch.equal(values, part[:len(values)]):
            return
        changed = values != part[:len(values)]
    fill(param, part, start, reader)
    master, group = optimizer._get_fp32_opt_state_partition(param, release_swap_buffers=False)
    if changed is None:
        master.copy_(part)
    else:
        master = master[:len(changed)]
        torch.where(changed.to(master.device), values.to(master), master, out=master.data)
    if optimizer._swappable_optimizer_subgroup(group):
        optimizer._optimizer_states_and_gradient_swap_out(group)
