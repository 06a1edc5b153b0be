# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The attributes of a parameter that ZeRO-3 has sharded, as a type."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed.runtime.zero.utils import is_zero_param

if TYPE_CHECKING:
    from deepspeed.runtime.swap_tensor.partitioned_param_swapper import AsyncPartitionedParameterSwapper
    from deepspeed.runtime.zero import Init, ZeroParamStatus


class Shard(torch.Tensor):
    """For annotations only: one rank's part of a parameter, of shape [ceil(ds_numel / ranks)]."""
    # "nvme", or else None or "not-nvme" for a shard that stays in memory.
    final_location: str | None


class ZeroParameter(nn.Parameter):
    """For annotations only: zero.Init sets these on an ordinary parameter, which has the shape [0] until gathered."""
    ds_shape: torch.Size
    ds_numel: int
    ds_status: "ZeroParamStatus"
    # None while from_pretrained has yet to load it.
    ds_tensor: Shard
    ds_process_group: ProcessGroup
    ds_init: "Init"
    # Its number in the group, the same on all ranks.
    ds_serial: int
    # hpZ's second copy, and the group that it is sharded over.
    ds_secondary_tensor: Shard | None
    ds_zero_param_process_group: ProcessGroup | None
    ds_active_sub_modules: set[int]
    ds_enable_sanity_checks: bool
    nvme_swapper: "AsyncPartitionedParameterSwapper"
    all_gather: Callable[..., None]
    all_gather_coalesced: Callable
    partition: Callable[..., None]
    partition_numel: Callable[[], int]

    # The rest may be absent.
    ds_engine: "EngineRef"
    # from_pretrained chose its dtype, so deepspeed.initialize may cast it.
    ds_dtype_is_auto: bool
    # The constructor's values, whole, until it has a shard.
    ds_initial: torch.Tensor
    ds_was_meta: bool
    # How often load_state_dict wrote it before there was an engine.
    ds_loads: int
    ds_grad_is_ready: bool


class EngineRef(weakref.ref):
    """The engine that runs a parameter. All its parameters share one."""
    # torch passes one list of errors through a whole load_state_dict call, so it tells the calls apart.
    latest_load: list[str] | None = None


def has_shard(tensor: object) -> TypeGuard[ZeroParameter]:
    """Whether ZeRO-3 has sharded it, be it gathered now or not. It is is_zero_param for a type checker."""
    return is_zero_param(tensor)


def zero_parameters(module: nn.Module, recurse: bool = True) -> list[ZeroParameter]:
    """The module's parameters that ZeRO-3 has sharded."""
    return list(filter(has_shard, module.parameters(recurse)))
