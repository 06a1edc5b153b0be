# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""copy.deepcopy of sharded parameters, and of modules that an engine runs."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import deepspeed
from deepspeed.runtime.zero.access.parameter_classes import plain_class
from deepspeed.runtime.zero.editing.sharded_module import explain_forward_errors
from deepspeed.runtime.zero.sharding import shards, working_set
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter

_INHERITED = ("ds_zero_partition_process_group", "ds_dtype_is_auto", "ds_was_meta")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_ENGINE_STATE = ("__deepcopy__", "_original_parameters", "ds_hooked_by", "ds_grads_remaining", "ds_id",
                 "ds_inflight_param_registry", "ds_recompute_parameters", "post_bwd_fn", "pre_bwd_fn")


def copy_parameter(param: ZeroParameter, memo: dict) -> nn.Parameter:
    """The __deepcopy__ of a ZeRO-3 parameter: a sharded copy, or a whole one if the program has gathered it.

    It is a collective inside zero.Init, and for a shard that is on NVMe, is quantized or has hpZ's second copy.
    """
    with working_set.collective([param]):
        if shards.is_gathered_by_user(param):
            return plain_class(param).__deepcopy__(param, memo)
        # It has the shape, and the memory of one element.
        spec = torch.empty((), dtype=param.dtype, device=param.device).expand(param.ds_shape)
        clone: Any = torch.Tensor._make_subclass(plain_class(param), spec, param.requires_grad)
        is_local = shards.is_in_memory(param) and param.ds_zero_param_process_group is None
        inherited = {key: value for key, value in vars(param).items() if key in _INHERITED}
        vars(clone).update(inherited, ds_is_rank_local=is_local and not working_set.manages(param))
        param.ds_init._convert_to_deepspeed_param(clone)
        if is_local:
            shards.overwrite(clone, shards.shard_reader(param.ds_tensor))
        else:
            with deepspeed.zero.GatheredParameters(param):
                shards.overwrite(clone, shards.reader_of(param))
        return clone


def copy_without_engine(module: nn.Module, memo: dict) -> nn.Module:
    """A module's __deepcopy__. The engine's hooks would gather the original for the copy, and count its steps."""
    state = vars(module)
    plain = {key: value for key, value in state.items() if key not in _ENGINE_STATE}
    plain["_parameters"] = dict(module._parameters.items())
    for name in _HOOKS:
        plain[name] = type(state[name])(
            (key, hook) for key, hook in state[name].items() if not _is_deepspeed_hook(hook))
    if not hasattr(type(module), "__deepcopy__"):
        # A wrapper such as peft's would otherwise answer with that of the module inside it.
        plain["__deepcopy__"] = None
    object.__setattr__(module, "__dict__", plain)
    try:
        clone = copy.deepcopy(module, memo)
    finally:
        object.__setattr__(module, "__dict__", state)
    vars(clone).pop("__deepcopy__", None)
    if any(map(shards.is_placeholder, clone.parameters())):
        explain_forward_errors(clone)
    return clone


def leave_engine_out_of_copies(root: nn.Module) -> None:
    """Give `root` and all its submodules copy_without_engine as their __deepcopy__."""
    for module in root.modules():
        vars(module)["__deepcopy__"] = functools.partial(copy_without_engine, module)


def _is_deepspeed_hook(hook: Callable) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("deepspeed.")
