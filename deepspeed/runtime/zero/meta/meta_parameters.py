# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shards parameters that have a shape but no values, and lets them be filled afterwards.

A meta tensor gets real storage with every bit set, which is NaN in each floating type. Whether it was filled is then
read from its content, so every way of writing to it counts, and a partial write does not.
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

import deepspeed

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init

# The dtype that zero.Init owes a parameter it has not sharded yet. This cannot be an attribute: accelerate rebuilds a
# parameter on the meta device by passing all its attributes to the constructor.
init_dtypes = WeakIdKeyDictionary()

_ALL_BITS = 0xFF


class MetaModules:
    """The modules built inside one zero.Init that hold meta tensors. As a context, it shards them at its end.

    They cost no memory, so they stay ordinary modules until the block ends or something needs their storage. Until
    then a parent's constructor can read, tie and initialise them as in plain PyTorch.
    """

    def __init__(self, init: "Init") -> None:
        self._init = init
        self._roots: dict[int, nn.Module] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.shard()
        self._roots = {}

    def add(self, module: nn.Module) -> None:
        """Note a module whose constructor has just finished."""
        if not any(tensor.is_meta for tensor in _tensors(module, recurse=bool(self._roots))):
            return
        # Only roots are kept, so that a child which is replaced later is never given storage.
        for child in module.modules():
            self._roots.pop(id(child), None)
        self._roots[id(module)] = module
        _make_fillable(module)

    def shard(self) -> None:
        """Shard the modules noted so far. It is a collective if there are any."""
        roots, self._roots = self._roots, {}
        for root in roots.values():
            # A parameter that accelerate rebuilt after its module's constructor has no entry yet.
            if deepspeed.zero.DeepSpeedTensorOverride.dtype in (self._init.tensor_overrides or ()):
                for param in root.parameters():
                    if param.is_meta and param.is_floating_point():
                        init_dtypes.setdefault(param, self._init.dtype)
                self._init._keep_in_fp32(root)
            prepare_meta_module(root, self._init.local_device)
            self._init._convert_to_zero_parameters(root.parameters(), apply_init_dtype=True)


def shard_pending_meta_modules() -> None:
    """MetaModules.shard for the zero.Init block that is open, if any."""
    if init := deepspeed.zero.partition_parameters.top_level_context:
        init.meta_modules.shard()


def prepare_meta_module(root: nn.Module, device: torch.device) -> None:
    """Before a `root` with meta tensors is sharded: put its buffers on `device`, and make to_empty harmless."""
    holders = [module for module in root.modules() if any(tensor.is_meta for tensor in _tensors(module))]
    for module in holders:
        _make_fillable(module)
    storage: dict[torch.Tensor, torch.Tensor] = {}
    for module in root.modules() if holders else ():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:
                vars(module)["_ds_meta_buffers"].add(name)
            if buffer not in storage:
                storage[buffer] = _unfilled_like(buffer, device) if buffer.is_meta else buffer.to(device)
            module._buffers[name] = storage[buffer]


def allocate_unfilled(param: nn.Parameter, device: torch.device) -> None:
    """Give a meta parameter storage. It stays the same object, since ties and optimizers refer to it."""
    # Unlike torch.utils.swap_tensors, this allows the weak references that DeepSpeed itself holds.
    torch._C._swap_tensor_impl(param, nn.Parameter(_unfilled_like(param, device), param.requires_grad))
    vars(param)["ds_was_meta"] = True


def fill_as_unfilled(out: torch.Tensor, _start: int = 0) -> None:
    """Set every bit of a contiguous tensor."""
    out.view(-1).view(torch.uint8).fill_(_ALL_BITS)


def default_device_is_meta() -> bool:
    """Whether the caller is under torch.device("meta"). It asks a constructor that zero.Init leaves alone."""
    return torch.empty_strided((), ()).is_meta


def prime_device_context() -> None:
    """Call before torch's constructors are replaced, since torch takes note of them only once.

    Otherwise torch.device("meta") would ignore the real ones for the rest of the process, and dynamo, which
    transformers imports along with its first model class, would fail to import.
    """
    importlib.import_module("torch._dynamo")
    with torch.device("cpu"):
        torch.empty(0)


def was_meta(module: nn.Module, key: str) -> bool:
    """Whether this parameter or buffer of `module` got its storage here."""
    return key in vars(module).get("_ds_meta_buffers", ()) or hasattr(module._parameters.get(key), "ds_was_meta")


def is_unfilled(tensor: torch.Tensor) -> torch.Tensor:
    """Whether it still lacks values, as a boolean scalar on its device."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.isnan().any()
    return (tensor.reshape(-1).view(torch.uint8) == _ALL_BITS).all() & (tensor.numel() > 0)


def _unfilled_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    real = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    fill_as_unfilled(real)
    return real


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))


def _make_fillable(module: nn.Module) -> None:
    if "_ds_meta_buffers" not in vars(module):
        vars(module).update(_ds_meta_buffers=set(), _apply=functools.partial(_apply, module))


def _apply(module: nn.Module, function: Callable, *args: bool, **kwargs: bool) -> nn.Module:
    """to_empty, here or on any parent, would put the whole module on every rank, in memory that looks filled."""
    if "to_empty" in getattr(function, "__qualname__", ""):
        shard_pending_meta_modules()
        if not any(tensor.is_meta for tensor in _tensors(module)):
            return module
    return type(module)._apply(module, function, *args, **kwargs)
