# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs real code on tensors that have a size but cost neither memory nor time, and counts the bytes that are alive.

Fake tensors would not do, since the engine reads positions, labels and flags. Here integers and small tensors are
real, and a large floating-point result is left as untouched pages, which read as zeros.
"""

import mmap
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_MOST_REAL_ELEMENTS = 4096
_MOST_HEAP_BYTES = 2**16
# Python has the name since 3.13. Without it, Linux refuses a tensor that is larger than this machine's memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class HollowTensors(TorchDispatchMode):
    """`live` has the bytes of each storage that was made under it and still exists, and `total` their sum.

    Args:
        on_growth: is called with the operator, after it has made a storage.
        counts_integers: False if they would stay on the host.
    """

    def __init__(self, on_growth: Callable[[Any], None], *, counts_integers: bool) -> None:
        super().__init__()
        self._on_growth, self._counts_integers = on_growth, counts_integers
        self.live: dict[int, int] = {}
        self.total = 0
        self._recipes: dict[tuple, tuple | None] = {}

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            return _without_data(func, args, kwargs)
        inputs = tree_leaves((args, kwargs))
        result = self._run(func, args, kwargs, inputs)
        known = {id(one.untyped_storage()) for one in inputs if torch.is_tensor(one)}
        before = self.total
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and not tensor.is_meta and (self._counts_integers
                                                                   or tensor.is_floating_point()):
                if (key := id(storage := tensor.untyped_storage())) not in known and key not in self.live:
                    self.live[key] = storage.nbytes()
                    self.total += storage.nbytes()
                    weakref.finalize(storage, self._forget, key)
        if self.total > before:
            self._on_growth(func)
        return result

    def _forget(self, key: int) -> None:
        self.total -= self.live.pop(key)

    def _run(self, func: Any, args: tuple, kwargs: dict, inputs: list) -> Any:
        if func is torch.ops.aten.topk.default and args[0].is_floating_point():
            # With equal scores, a router would send all tokens to the same experts.
            return func(torch.rand(args[0].shape).to(args[0].dtype), *args[1:], **kwargs)
        key = func, *kwargs, *((*_layout(one), one.is_meta) if torch.is_tensor(one) else repr(one) for one in inputs)
        if key not in self._recipes:
            self._recipes[key] = _recipe(func, args, kwargs, inputs)
        if (recipe := self._recipes[key]) is None:
            return func(*args, **kwargs)
        parts, structure = recipe
        return tree_unflatten(
            [_hollow(part) if isinstance(part, _Layout) else part if part is None else inputs[part] for part in parts],
            structure)


def _layout(tensor: torch.Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _recipe(func: Any, args: tuple, kwargs: dict, inputs: list) -> tuple | None:
    """For each result a layout, or the place of the input that it is, and their nesting. None to run the operator."""
    tensors = [one for one in inputs if torch.is_tensor(one)]
    if str(kwargs.get("device")) == "meta" or (any(one.is_meta for one in tensors) and not kwargs.get("device")):
        return None
    on_meta = tree_map_only(torch.Tensor,
                            lambda one: torch.empty_strided(*_layout(one)[:2], dtype=one.dtype, device="meta"),
                            (args, kwargs))
    places = {id(one): place for place, one in enumerate(tree_leaves(on_meta)) if torch.is_tensor(one)}
    takes_device = any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments)
    try:
        results, structure = tree_flatten(
            func(*on_meta[0], **on_meta[1] | ({
                "device": "meta"
            } if takes_device else {})))
    except (RuntimeError, NotImplementedError):
        # Its shapes depend on the data.
        return None
    made = [one for one in results if one is not None]
    storages = {id(one.untyped_storage()) for one in tree_leaves(on_meta) if torch.is_tensor(one)}
    if not all(
            torch.is_tensor(one) and one.is_floating_point() and
        (id(one) in places or id(one.untyped_storage()) not in storages) for one in made):
        return None
    if "empty" not in func.name() and all(one.numel() <= _MOST_REAL_ELEMENTS for one in (*made, *tensors)):
        return None
    return [one if one is None else places.get(id(one), _layout(one)) for one in results], structure


def _hollow(layout: _Layout) -> torch.Tensor:
    shape, stride, dtype = layout
    size = shape.numel() and dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True)))
    if size <= _MOST_HEAP_BYTES:
        return torch.empty_strided(shape, stride, dtype=dtype, device="cpu").zero_()
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride)


def _without_data(func: Any, args: tuple, kwargs: dict) -> Any:
    """A collective of torch's fake back end, which would copy its input."""
    tensors = [one for one in tree_leaves(args) if torch.is_tensor(one)]
    if not any(one.is_floating_point() for one in tensors):
        return func(*args, **kwargs)
    emptied = tree_map_only(torch.Tensor, lambda one: one.new_empty(0), args)
    return func(*([] if isinstance(one, list) and type(next(iter(one), None)) is int else one for one in emptied),
                **kwargs)
