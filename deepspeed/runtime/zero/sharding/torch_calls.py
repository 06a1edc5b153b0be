# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a call that a TorchFunctionMode sees needs from its tensors."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class Access(enum.Enum):
    """What a call reads of its tensors."""
    NOTHING = enum.auto()
    SHAPE = enum.auto()
    # The memory of gathered parameters is reused, so their addresses would not tell them apart.
    IDENTITY = enum.auto()
    # It returns the tensor itself if there is nothing to convert.
    VALUES_UNLESS_SAME = enum.auto()
    VALUES = enum.auto()


_NAMES = {
    Access.NOTHING:
    "requires_grad_ is_floating_point is_complex is_signed is_inference is_pinned is_shared element_size get_device "
    "register_hook register_post_accumulate_grad_hook _has_compatible_shallow_copy_type _is_view __hash__ __dir__ "
    "__repr__",
    Access.SHAPE:
    "shape.__get__ ndim.__get__ nbytes.__get__ size dim ndimension numel nelement stride is_contiguous __len__",
    Access.IDENTITY:
    "data_ptr",
    Access.VALUES_UNLESS_SAME:
    "to cpu cuda half bfloat16 float",
    Access.VALUES:
    "data.__get__ data.__set__ T.__get__ mT.__get__ H.__get__ mH.__get__ real.__get__ imag.__get__",
}
_ACCESSES = {name: access for access, names in _NAMES.items() for name in names.split()}
_ACCESSORS = ("__get__", "__set__", "__delete__")


def name_of(function: Callable) -> str:
    """The name of a torch function. A property's is such as "shape.__get__"."""
    name = getattr(function, "__name__", "")
    return f"{getattr(getattr(function, '__self__', None), '__name__', '')}.{name}" if name in _ACCESSORS else name


@functools.lru_cache(maxsize=1024)
def access_of(function: Callable) -> Access:
    """What `function` reads. One that is not known is taken to read values."""
    name = name_of(function)
    return _ACCESSES.get(name, Access.NOTHING if name.endswith(_ACCESSORS) else Access.VALUES)


def tensors_in(values: Iterable) -> list[torch.Tensor]:
    """The tensors in nested lists and tuples. Every call comes here, and it is several times faster than pytree."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def call_across_dtypes(function: Callable, args: tuple, kwargs: dict) -> Any:
    """Call `function`, and again in one dtype if it refuses a mix of fp32 and 16 bits.

    zero.Init makes some tensors 16-bit that would all be fp32 without it.
    """
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        floats = [tensor for tensor in tensors_in((*args, *kwargs.values())) if tensor.is_floating_point()]
        dtypes = {tensor.dtype for tensor in floats}
        if len(dtypes) != 2 or torch.float32 not in dtypes or torch.float64 in dtypes or "out" in kwargs:
            raise
    writes = name_of(function) == "__setitem__" or name_of(function).removesuffix("__").endswith("_")
    dtype = floats[0].dtype if writes else torch.float32
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype)
                                 if tensor.is_floating_point() else tensor, (args, kwargs))
    return function(*args, **kwargs)


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take `mode` off torch's stack. Unlike its __exit__, this allows for later modes that are still on."""
    with modes_off() as stack:
        stack[:] = [other for other in stack if other is not mode]


@contextmanager
def modes_off() -> Iterator[list]:
    """A context with no torch function modes. Unlike DisableTorchFunction, it leaves tensor subclasses as they are."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield stack
    finally:
        for mode in reversed(stack):
            torch.overrides._push_mode(mode)
