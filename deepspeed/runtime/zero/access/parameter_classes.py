# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The classes that a parameter takes on while the script, and not the engine, has it.

In its module's forward and backward it is a plain nn.Parameter, so kernels and the compiler see nothing of this.
"""

import functools
import sys
from collections.abc import Callable
from types import new_class
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from deepspeed.runtime.zero.access import callers, weights
from deepspeed.runtime.zero.access.sharded_tensor import ReleasedShape, ShardedTensor
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.sharding.torch_calls import Access, access_of, name_of, tensors_in

_plain_calls = torch._C.DisableTorchFunctionSubclass
_GRAD: Any = torch._C.TensorBase.__dict__["grad"]
# They are about the object and its memory.
_NOT_VALUES = frozenset("untyped_storage storage _typed_storage storage_offset share_memory_ record_stream is_set_to "
                        "detach_ retain_grad new __reduce_ex__ __deepcopy__ __format__ __setstate__".split())
_RANK = frozenset(("ndim.__get__", "dim", "ndimension"))


class ShowsGradient:
    """`.grad` stands for the gradient that ZeRO has reduced and sharded."""
    plain_class: type

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """For type(param)(values), as in copy.deepcopy."""
        return cls.plain_class(*args, **kwargs)

    @property
    def grad(self) -> torch.Tensor | None:
        if not callers.means_placeholder(sys._getframe(1)) and (window := _window(self)):
            return window.of(self)
        with _plain_calls():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if not callers.means_placeholder(sys._getframe(1)) and (window := _window(self)):
            return window.assign(self, value)
        with _plain_calls():
            _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        if window := _window(self):
            window.assign(self, None)
        self.grad = None


def _window(param: object) -> Any:
    window = vars(param).get("ds_gradients")
    return window if window is not None and window.is_shown() else None


class GathersOnUse(ShowsGradient):
    """A ZeRO-3 parameter that no module is using. An operation gathers it, and what one writes reaches its shard."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_call)(func, types, args, kwargs or {})
        return _call(func, types, args, kwargs or {})


def _call(func: Callable, types: tuple, args: tuple, kwargs: dict) -> Any:
    access, frame = access_of(func), sys._getframe(1)
    if func in (torch.autograd.grad, torch.autograd.backward):
        return _call_on_placeholders(func, args, kwargs)
    if (access in (Access.NOTHING, Access.IDENTITY) or callers.means_placeholder(frame, access is Access.SHAPE)
            or name_of(func) in _NOT_VALUES):
        if len(types) > 1:
            return _call_on_placeholders(func, args, kwargs)
        with _plain_calls():
            return func(*args, **kwargs)
    name, first = name_of(func), args[0] if args else None
    if access is Access.SHAPE and first is not None:
        return _shape(func, name, args, kwargs, exact=callers.asked_by_torch(frame))
    if name == "data.__set__" and isinstance(first, GathersOnUse):
        return _set_data(*args)
    if name in ("data.__get__", "detach") and isinstance(first, GathersOnUse):
        return weights.alias_of(args[0])
    if name in ("numpy", "tolist", "contiguous") and isinstance(first, GathersOnUse):
        return getattr(values_of(first), name)(*args[1:], **kwargs)
    values = {id(tensor): values_of(tensor) for tensor in tensors_in((*args, *kwargs.values()))}
    args, kwargs = tree_map_only(GathersOnUse, lambda param: values[id(param)], (args, kwargs))
    result = func(*args, **kwargs)
    # An operation in place, or one that converts nothing, returns the parameter.
    return first if args and result is args[0] else result


def _call_on_placeholders(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Unlike _plain_calls, it leaves the other tensor subclasses at work."""
    params = [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, GathersOnUse)]
    for param in params:
        make_plain(param)
    try:
        return func(*args, **kwargs)
    finally:
        for param in params:
            release(param)


def _shape(func: Callable, name: str, args: tuple, kwargs: dict, exact: bool) -> Any:
    param = args[0]
    if not shards.is_available(param):
        if exact or name in _RANK:
            return func(torch.empty(param.ds_shape, dtype=param.dtype, device="meta"), *args[1:], **kwargs)
        if name in ("shape.__get__", "size"):
            shape, dim = ReleasedShape(param.ds_shape), (*args[1:], *kwargs.values(), None)[0]
            return shape if dim is None else shape[dim]
    with _plain_calls():
        return func(*args, **kwargs)


def _set_data(param: Any, value: torch.Tensor) -> None:
    source = weights.Weights(param)
    if isinstance(value, ShardedTensor) and value.stands_for(source):
        return
    value = values_of(value).detach()
    shape = value.meta.shape if isinstance(value, ShardedTensor) else value.shape
    if shape == param.ds_shape:
        source.prepare(writes=True)
        whole = source.agree(value.to(source.dtype))
        weights.keep_for_aliases(param)
        source.store(whole)
        value = param.data.to(value.device, value.dtype)
    elif shape.numel():
        raise RuntimeError(
            f"{source.name} is sharded with the shape {tuple(param.ds_shape)}, so its .data cannot get "
            f"the shape {tuple(shape)}. Replace it with a new nn.Parameter before deepspeed.initialize.")
    param.data = value


def values_of(tensor: Any) -> Any:
    """What stands for a parameter that gathers on use, for DeepSpeed's code that computes on the script's behalf."""
    return weights.values_of(tensor) if isinstance(tensor, GathersOnUse) else tensor  # type: ignore[arg-type]


@functools.cache
def _subclass(behaviour: type, plain: type) -> type:
    """One that converts or computes in its own way, such as a quantized parameter, stays as it is."""
    own_ways = [vars(cls).keys() & {"to", "__torch_function__"} for cls in plain.__mro__ if cls is not nn.Parameter]
    if not issubclass(plain, nn.Parameter) or any(own_ways[:plain.__mro__.index(nn.Parameter)]):
        return plain
    # Libraries know parameters by their class's name.
    return new_class(plain.__name__, (behaviour, plain),
                     exec_body=lambda body: body.update(plain_class=plain, __module__=plain.__module__))


def plain_class(param: object) -> Any:
    return param.plain_class if isinstance(param, ShowsGradient) else type(param)


def make_plain(param: torch.Tensor) -> None:
    if isinstance(param, ShowsGradient):
        param.__class__ = param.plain_class


def keep_plain(param: torch.Tensor) -> None:
    """For DeepCompile, whose graphs take the placeholders."""
    vars(param)["ds_stays_plain"] = True
    make_plain(param)


def show_gradient(param: torch.Tensor) -> None:
    """For a parameter that is whole, and that the script may use as it likes."""
    plain = plain_class(param)
    param.__class__ = _subclass(ShowsGradient, plain) if "ds_gradients" in vars(param) else plain


def release(param: Any) -> None:
    """For a ZeRO-3 parameter that a module or the script is done with, be it freed or kept for later."""
    if isinstance(param, GathersOnUse):
        return
    attributes = vars(param)
    # ZeRO-Inference's INT4 parameters do not hold their values.
    if "ds_stays_plain" in attributes or "weight_quantized" in attributes or param.ds_active_sub_modules:
        return
    if shards.is_available(param) and shards.is_gathered_by_user(param):
        show_gradient(param)
    else:
        param.__class__ = _subclass(GathersOnUse, plain_class(param))
