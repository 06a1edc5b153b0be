# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives torch's tensor constructors the device and dtype of a zero.Init, without changing what they mean."""

from collections.abc import Callable

import torch

import deepspeed
from deepspeed.runtime.zero.construction.fp32_constants import Fp32Constants

# These make the same values in every floating type, or random ones.
_ANY_DTYPE = ("empty", "zeros", "ones", "eye")


def construct(function: Callable, dtype: torch.dtype | None, args: tuple, kwargs: dict) -> torch.Tensor:
    """Call a constructor such as torch.zeros. A floating result gets `dtype`, unless that would change its values."""
    if (out := kwargs.get("out")) is not None:
        return function(*args, **{**kwargs, "device": out.device})
    if dtype is None or kwargs.get("dtype") is not None:
        return function(*args, **kwargs)
    # What is computed from a range, such as RoPE's frequencies, needs its precision even where the range does not.
    if function.__name__ == "arange":
        values = function(*args, **kwargs)
        _fp32_constants().arange_count += values.is_floating_point() and values.dtype != dtype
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


def _fp32_constants() -> Fp32Constants:
    """Those of the open zero.Init. A constructor that was imported by name inside one outlives it."""
    init = deepspeed.zero.partition_parameters.top_level_context
    return init.session.fp32_constants if init else Fp32Constants()


def _cast(tensor: torch.Tensor, dtype: torch.dtype, may_round: bool) -> torch.Tensor:
    if tensor.is_floating_point() and tensor.dtype != dtype:
        cast = tensor.data.to(dtype)
        if may_round or tensor.is_meta or torch.equal(cast.to(tensor.dtype), tensor.data):
            tensor.data = cast
        else:
            _fp32_constants().skipped_casts[tensor] = dtype
    return tensor
