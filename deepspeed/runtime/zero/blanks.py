# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells which parameters a constructor has left without values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from deepspeed.runtime.zero.torch_calls import Need, need_of, tensors_in
from deepspeed.runtime.zero.utils import is_zero_param


class Blanks(TorchFunctionMode):
    """Notes the memory that torch.empty returns, until something uses it."""

    def __init__(self) -> None:
        super().__init__()
        self._untouched: weakref.WeakSet = weakref.WeakSet()

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", None) == "empty":
            with torch._C.DisableTorchFunction():
                self._untouched.add(result.untyped_storage())
        elif need_of(function) not in (Need.NOTHING, Need.SHAPE):
            with torch._C.DisableTorchFunction():
                for tensor in tensors_in((*args, *(kwargs or {}).values())):
                    if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided:
                        self._untouched.discard(tensor.untyped_storage())
        return result

    def make_meta(self, module: nn.Module) -> None:
        """Give up the memory of the module's blank parameters. It was never touched, so it was never resident."""
        for param in module.parameters(recurse=False):
            if type(param) is nn.Parameter and not is_zero_param(param) and param.untyped_storage() in self._untouched:
                outline = nn.Parameter(torch.empty_like(param, device="meta"), param.requires_grad)
                torch._C._swap_tensor_impl(param, outline)
