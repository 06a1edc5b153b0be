# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Writes one rank's part of a ZeRO-3 parameter, with no communication and no whole tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import deepspeed
from deepspeed.runtime.zero.utils import is_quantized_partition

# Fills its 1-D first argument with the flattened parameter's elements, from the index that is its second.
Source = Callable[[torch.Tensor, int], Any]


def source_of(whole: torch.Tensor) -> Source:
    flat = whole.detach().reshape(-1)
    return lambda out, start: out.copy_(flat[start:start + len(out)])


def is_placeholder(tensor: Any) -> bool:
    return getattr(tensor, "ds_status", None) is deepspeed.zero.ZeroParamStatus.NOT_AVAILABLE


def is_gathered_by_user(param: Any) -> bool:
    """An engine keeps some parameters gathered for its own ends."""
    if getattr(param, deepspeed.zero.partition_parameters.DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, 0):
        return True
    return not (is_placeholder(param) or hasattr(param, "ds_engine"))


def is_in_memory(param: Any) -> bool:
    """Whether ds_tensor holds this rank's values as they are."""
    return param.ds_tensor.final_location is None and not is_quantized_partition(param.ds_tensor)


def shard(init: Any, param: Any, source: Source) -> None:
    """Make `param`, which may be a meta tensor, a ZeRO-3 parameter with the values of `source`."""
    init._convert_to_deepspeed_param(param)
    placeholder = nn.Parameter(torch.empty(0, dtype=param.dtype, device=init.local_device), param.requires_grad)
    if param.is_meta:
        # Unlike torch.utils.swap_tensors, this allows the weak references that DeepSpeed itself holds.
        torch._C._swap_tensor_impl(param, placeholder)
    init._partition([param], has_been_updated=True, source=source)


def overwrite(param: Any, source: Source) -> None:
    param.ds_init._ensure_availability_of_partitioned_params([param])
    param.ds_status = deepspeed.zero.ZeroParamStatus.AVAILABLE
    param.ds_init._partition([param], has_been_updated=True, source=source)


@torch.no_grad()
def fill(param: Any, part: torch.Tensor, start: int, source: Source | None) -> None:
    """Fill `part`, which begins at element `start`, from `source` or else from the gathered parameter."""
    count = max(0, min(len(part), param.ds_numel - start))
    if count:
        (source or source_of(param))(part[:count], start)
    part[count:].zero_()


@torch.no_grad()
def fill_with_master_copy(param: Any, start: int, source: Source | None) -> None:
    """Fill ds_tensor, and the optimizer's fp32 copy of it, which the next step and a checkpoint start from."""
    optimizer, part = getattr(param, "_z3_optimizer", None), param.ds_tensor
    if optimizer is None or optimizer.get_param_id(param) not in optimizer.grad_position:
        return fill(param, part, start, source)
    # Many callers name a modifier_rank only to read. What they leave alone keeps its fp32 precision.
    before = part.clone() if source is None else None
    fill(param, part, start, source)
    if before is not None and optimizer.offload_optimizer and torch.equal(part, before):
        return
    master, group = optimizer._get_fp32_opt_state_partition(param, release_swap_buffers=False)
    values = part.to(master)
    master.copy_(values if before is None else values.where((part != before).to(master.device), master))
    if optimizer._swappable_optimizer_subgroup(group):
        optimizer._optimizer_states_and_gradient_swap_out(group)
