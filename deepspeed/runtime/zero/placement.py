# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gets a model ready for ZeRO-3 without ever putting all of it on one device."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import is_quantized_partition


def move_all_but_parameters(module: nn.Module, device: torch.device) -> None:
    """Like module.to(device), but parameters stay behind: each is moved when its turn comes to be sharded."""
    # A subclass may do work of its own when it is moved, such as quantizing.
    module._apply(lambda tensor: tensor if type(tensor) is nn.Parameter or tensor.is_meta else tensor.to(device))


def cast_open_shards(module: nn.Module, dtype: torch.dtype, castable: Collection[torch.dtype],
                     kept_ids: Collection[int]) -> None:
    """Cast a pretrained model whose dtype no zero.Init chose, as the engine casts a model that is not sharded."""
    params: list[Any] = list(module.parameters())
    if not any(getattr(param, "ds_dtype_is_open", False) for param in params):
        return
    for param in params:
        shards = [getattr(param, name, None) for name in ("ds_tensor", "ds_secondary_tensor")]
        if id(param) in kept_ids or param.dtype not in castable or any(map(is_quantized_partition, shards)):
            continue
        for tensor in (param, *shards):
            if tensor is not None and tensor.dtype != dtype:
                cast = tensor.data.to(dtype)
                tensor.data = get_accelerator().pin_memory(cast) if get_accelerator().is_pinned(tensor) else cast
