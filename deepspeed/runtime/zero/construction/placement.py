# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gets a model ready for ZeRO-3 without ever putting all of it on one device."""

from collections.abc import Collection

import torch
from torch import nn

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.access.parameter_classes import plain_class
from deepspeed.runtime.zero.meta.meta_parameters import prepare_meta_module
from deepspeed.runtime.zero.meta.unfilled_guard import list_names, tensor_slots
from deepspeed.runtime.zero.sharding.zero_parameter import zero_parameters
from deepspeed.runtime.zero.utils import is_quantized_partition


def prepare_for_sharding(module: nn.Module, device: torch.device, *, move: bool) -> None:
    """Give a model's meta buffers storage on `device`, and with `move` put its other buffers there too."""
    prepare_meta_module(module, device)
    if move:
        move_all_but_parameters(module, device)


def check_no_meta_tensors(module: nn.Module) -> None:
    """Raise RuntimeError for any. It is for an engine that does not shard, and so cannot give them storage."""
    if names := [name for name, (owner, key) in tensor_slots(module).items() if getattr(owner, key).is_meta]:
        raise RuntimeError(f"{list_names(names)}: on the meta device, with no values. Below ZeRO stage 3, fill the "
                           "model before deepspeed.initialize, as with load_state_dict(weights, assign=True).")


def move_all_but_parameters(module: nn.Module, device: torch.device) -> None:
    """Like module.to(device), but parameters stay behind: each is moved when its turn comes to be sharded."""
    # A subclass may do work of its own when it is moved, such as quantizing.
    module._apply(lambda tensor: tensor
                  if plain_class(tensor) is nn.Parameter or tensor.is_meta else tensor.to(device))


def cast_auto_dtype_shards(module: nn.Module, dtype: torch.dtype, castable: Collection[torch.dtype],
                           kept_ids: Collection[int]) -> None:
    """Cast a pretrained model whose dtype no zero.Init chose, as the engine casts one that is not sharded.

    Args:
        castable: the dtypes that may be changed.
        kept_ids: the id() of each parameter that stays in fp32.
    """
    params = list(module.parameters())
    if not any(getattr(param, "ds_dtype_is_auto", False) for param in params):
        return
    for param in params:
        if id(param) not in kept_ids and param.dtype in castable:
            _cast(param, dtype)


def match_pretrained_dtype(module: nn.Module) -> None:
    """With no mixed precision, what a bare zero.Init built beside a pretrained model takes that model's dtype."""
    params = zero_parameters(module)
    pretrained = [param for param in params if getattr(param, "ds_dtype_is_auto", False)]
    if not pretrained:
        return
    dtype = max(pretrained, key=lambda param: param.ds_numel * param.is_floating_point()).dtype
    for param in params:
        if not hasattr(param, "ds_dtype_is_auto") and param.dtype in (torch.float16, torch.bfloat16):
            _cast(param, dtype)


def _cast(param: nn.Parameter, dtype: torch.dtype) -> None:
    shards = [getattr(param, name, None) for name in ("ds_tensor", "ds_secondary_tensor")]
    if any(map(is_quantized_partition, shards)):
        return
    for tensor in (param, *shards):
        if tensor is None or tensor.dtype == dtype:
            continue
        cast = tensor.data.to(dtype)
        if get_accelerator().is_pinned(tensor):
            cast = get_accelerator().pin_memory(cast)
            # DeepSpeed's own pinned memory is freed with the tensor that it returned, and by the address noted on it.
            vars(tensor).update(vars(cast), ds_pinned_owner=cast)
        tensor.data = cast
