# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives torch's tensor constructors the device and dtype of a zero.Init, without changing what they mean."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# These make the same values in every floating type, or random ones.
_ANY_DTYPE = ("empty", "zeros", "ones", "eye")
# The dtype that each tensor would have had, but for its values.
_kept_exact = WeakIdKeyDictionary()
# How many ranges have been spared.
exact_ranges = 0


def construct(function: Callable, dtype: torch.dtype | None, args: tuple, kwargs: dict) -> torch.Tensor:
    """Call a constructor such as torch.zeros. A floating result gets `dtype`, unless that would change its values."""
    if (out := kwargs.get("out")) is not None:
        return function(*args, **{**kwargs, "device": out.device})
    if dtype is None or kwargs.get("dtype") is not None:
        return function(*args, **kwargs)
    # What is computed from a range, such as RoPE's frequencies, needs its precision even where the range does not.
    if function.__name__ == "arange":
        values = function(*args, **kwargs)
        global exact_ranges
        exact_ranges += values.is_floating_point() and values.dtype != dtype
        return values
    if function.__name__ in _ANY_DTYPE:
        return function(*args, **{**kwargs, "dtype": dtype})
    return _cast(function(*args, **kwargs), dtype, may_round=function.__name__ == "randn")


def new_tensor(cls: type, dtype: torch.dtype | None, device: torch.device | None, args: tuple,
               kwargs: dict) -> torch.Tensor:
    """torch.Tensor(...), which takes sizes, values, or a tensor to alias."""
    new = torch.Tensor.__mro__[1].__new__
    if cls is not torch.Tensor or (args and isinstance(args[0], (torch.Tensor, torch.UntypedStorage))):
        return new(cls, *args, **kwargs)
    if len(args) == 1 and hasattr(args[0], "__len__") and not isinstance(args[0], torch.Size):
        values = torch.as_tensor(args[0], dtype=torch.get_default_dtype(), device="cpu")
        tensor = values.to(kwargs.get("device") or device or values.device)
        return tensor if dtype is None else _cast(tensor, dtype, may_round=False)
    return torch.empty(*(args or (0, )), **kwargs)


def round_constants(module: nn.Module) -> None:
    """Fractions that a finished module keeps as they were written, such as a mean, will meet its activations."""
    for holder in (module._buffers, vars(module)) if _kept_exact else ():
        for name, tensor in holder.items():
            if type(tensor) is torch.Tensor and tensor.dim() and tensor.is_floating_point():
                dtype = _kept_exact.get(tensor if tensor._base is None else tensor._base)
                if dtype is not None and tensor.frac().any():
                    holder[name] = tensor.to(dtype)


def _cast(tensor: Any, dtype: torch.dtype, may_round: bool) -> torch.Tensor:
    if tensor.is_floating_point() and tensor.dtype != dtype:
        cast = tensor.data.to(dtype)
        if may_round or tensor.is_meta or torch.equal(cast.to(tensor.dtype), tensor.data):
            tensor.data = cast
        else:
            _kept_exact[tensor] = dtype
    return tensor
