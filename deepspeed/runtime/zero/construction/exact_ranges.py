# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets layers take what has been computed from an fp32 range inside a 16-bit zero.Init.

0.20.3 rounded the range, and so every table made from it was 16-bit. Left exact, such a table makes the activations
fp32 where it meets them, which a 16-bit layer would refuse.
"""

import logging
from typing import Any

import torch
from torch import nn

from deepspeed.utils import log_dist_once

_MARK = "ds_has_exact_range"
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.LayerNorm, nn.GroupNorm, nn.MultiheadAttention, nn.RNNBase)
_HALF = (torch.float16, torch.bfloat16)


def adapt_layers(module: nn.Module, made_a_range: bool) -> None:
    """Call when `module` is built. `made_a_range` is whether its constructor, or a part's, has."""
    holds_a_table = made_a_range and any(
        type(value) is torch.Tensor and value.dtype == torch.float32
        for value in (*module._buffers.values(), *vars(module).values()))
    if not (holds_a_table or any(_MARK in vars(child) for child in module.children())):
        return
    vars(module)[_MARK] = True
    for layer in module.modules():
        if isinstance(layer, _LAYERS) and _cast_inputs not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_cast_inputs)


def _cast_inputs(layer: nn.Module, args: tuple) -> tuple | None:

    def is_wide(value: Any) -> bool:
        return torch.is_tensor(value) and value.dtype == torch.float32 and not torch.is_autocast_enabled(
            value.device.type)

    dtype = next((param.dtype for param in layer.parameters()), None)
    if dtype not in _HALF or not any(map(is_wide, args)):
        return None
    if not torch.compiler.is_compiling():
        log_dist_once(
            "A buffer that was computed from torch.arange inside zero.Init is fp32, so the 16-bit layers behind it "
            "cast their inputs. Cast the buffer where you use it, or set data_types.buffer_dtype.",
            ranks=[0],
            level=logging.WARNING)
    return tuple(value.to(dtype) if is_wide(value) else value for value in args)
