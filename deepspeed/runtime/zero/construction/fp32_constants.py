# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps track of the constants that a 16-bit zero.Init leaves in fp32, since rounding would change them.

0.20.3 rounded torch.arange, and so every table made from it was 16-bit. Left in fp32, such a table makes the
activations fp32 where it meets them, which a 16-bit layer would refuse.
"""

import logging

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed.utils import log_dist_once

_MARK = "ds_has_exact_range"
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.LayerNorm, nn.GroupNorm, nn.MultiheadAttention, nn.RNNBase)
_HALF = (torch.float16, torch.bfloat16)


class Fp32Constants:
    """Those of one zero.Init.

    Attributes:
        arange_count: how many results of torch.arange have stayed in fp32.
        skipped_casts: the dtype that each tensor would have had, but for its values.
    """

    def __init__(self) -> None:
        self.arange_count = 0
        self.skipped_casts = WeakIdKeyDictionary()

    def finish_module(self, module: nn.Module, arange_count_before: int) -> None:
        """Make a module that has just been built fit for 16-bit activations. No collective.

        Args:
            arange_count_before: arange_count when its constructor began.
        """
        # Fractions that it keeps as they were written, such as a mean, will meet its activations.
        for holder in (module._buffers, vars(module)) if self.skipped_casts else ():
            for name, tensor in holder.items():
                if type(tensor) is torch.Tensor and tensor.dim() and tensor.is_floating_point():
                    dtype = self.skipped_casts.get(tensor if tensor._base is None else tensor._base)
                    if dtype is not None and tensor.frac().any():
                        holder[name] = tensor.to(dtype)
        _hook_layers(module, self.arange_count > arange_count_before)


def _hook_layers(module: nn.Module, called_arange: bool) -> None:
    holds_a_table = called_arange and any(
        type(value) is torch.Tensor and value.dtype == torch.float32
        for value in (*module._buffers.values(), *vars(module).values()))
    if not (holds_a_table or any(_MARK in vars(child) for child in module.children())):
        return
    vars(module)[_MARK] = True
    for layer in module.modules():
        if isinstance(layer, _LAYERS) and _cast_inputs not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_cast_inputs)


def _cast_inputs(layer: nn.Module, args: tuple) -> tuple | None:

    def is_fp32(value: object) -> bool:
        return torch.is_tensor(value) and value.dtype == torch.float32 and not torch.is_autocast_enabled(
            value.device.type)

    dtype = next((param.dtype for param in layer.parameters()), None)
    if dtype not in _HALF or not any(map(is_fp32, args)):
        return None
    if not torch.compiler.is_compiling():
        log_dist_once(
            "A buffer that was computed from torch.arange inside zero.Init is fp32, so the 16-bit layers behind it "
            "cast their inputs. Cast the buffer where you use it, or set data_types.buffer_dtype.",
            ranks=[0],
            level=logging.WARNING)
    return tuple(value.to(dtype) if is_fp32(value) else value for value in args)
