# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Speaks up when a sharded model is about to be saved in a way that would write its empty placeholders."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import peft_models, saving
from deepspeed.runtime.zero.sharding import shards, working_set
from deepspeed.runtime.zero.sharding.torch_calls import name_of, tensors_in
from deepspeed.utils import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HINT = ("To get the weights, call engine.save_pretrained(folder) or engine.save_checkpoint(folder) on every rank, "
         "or go inside deepspeed.zero.GatheredParameters(model.parameters()).")
# These call state_dict() for its keys, and their saves are checked in save_pretrained.
_LIBRARIES = ("transformers", "accelerate", "peft", "trl")
_WRITES = frozenset(
    "copy_ lerp_ mul_ add_ sub_ div_ zero_ fill_ clamp_ __setitem__ __iadd__ __isub__ __imul__".split())

_placeholders_allowed = ContextVar("placeholders_allowed", default=False)
# The state dict and the line of the latest warning.
_latest_call: tuple = ()


@contextmanager
def allow_placeholders() -> Iterator[None]:
    """A context in which placeholders are saved and loaded silently, as in a ZeRO-3 checkpoint's module state."""
    token = _placeholders_allowed.set(True)
    try:
        yield
    finally:
        _placeholders_allowed.reset(token)


def placeholders_allowed() -> bool:
    """Whether the caller is inside allow_placeholders()."""
    return _placeholders_allowed.get()


def install(module: nn.Module) -> None:
    """Make this module's state_dict() warn, and its save_pretrained raise RuntimeError, if they meet placeholders."""
    module._register_state_dict_hook(_warn_about_placeholders)
    if saving.is_pretrained_model(module) or peft_models.is_peft_model(module):
        vars(module).setdefault("save_pretrained", functools.partial(_save_pretrained, module))


def _is_empty(param: torch.Tensor) -> bool:
    return shards.is_placeholder(param) and param.ds_numel > 0


class _Placeholder(torch.Tensor):
    """In a script's state dict. It refuses writes, which would be lost, and is otherwise an empty tensor."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = name_of(func)
        if name in _WRITES or name.removeprefix("_foreach_") in _WRITES:
            if any(isinstance(target, cls) for target in tensors_in(args[:1])):
                raise RuntimeError(
                    f"{name} on an entry of a ZeRO-3 model's state_dict(), which is an empty placeholder, "
                    "would change nothing. Use model.parameters() or named_parameters() in its place.")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result.as_subclass(cls) if name in ("data.__get__", "detach") else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self.clone()


def _warn_about_placeholders(module: nn.Module, destination: dict, prefix: str, *_: object) -> None:
    """state_dict() may be called on one rank, and for its keys alone, so it can neither gather nor raise."""
    global _latest_call
    has_empty = any(_is_empty(param) and not working_set.manages(param) for param in module.parameters(False))
    if placeholders_allowed() or not has_empty:
        return
    caller = _caller()
    # It is how scripts take an adapter, for which they may have gathered only that.
    if caller and caller.f_code.co_name == "get_peft_model_state_dict":
        if any(param.requires_grad for param in module.parameters(False)):
            caller = caller.f_back
    if caller is None or _package(caller) in (*_LIBRARIES, "deepspeed"):
        return
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if _is_empty(param) and type(entry := destination.get(prefix + name)) is torch.Tensor:
            destination[prefix + name] = entry.as_subclass(_Placeholder)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    # Once for each line and model. The first module of a call speaks for the rest.
    places, call = vars(module).setdefault("_ds_warned_at", set()), (id(destination), place)
    if place not in places and (call != _latest_call or len(destination) <= len(module._parameters)):
        logger.warning(f"{place}: state_dict() of a ZeRO-3 model holds empty placeholders, not its weights, so a file "
                       f"that is saved from it is empty. {_HINT}")
    places.add(place)
    _latest_call = call


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and (_package(frame) in ("torch", "deepspeed") or frame.f_code.co_name == "state_dict"):
        frame = frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _save_pretrained(model: "PreTrainedModel", *args: object, **kwargs: object) -> Any:
    save = type(model).save_pretrained
    if not any(map(_is_empty, model.parameters())):
        return save(model, *args, **kwargs)
    given = {**inspect.signature(save).bind_partial(model, *args).arguments, **kwargs}
    if (state := given.get("state_dict")) is not None:
        sharded = {name for name, param in model.named_parameters() if getattr(param, "ds_numel", 0)}
        empty = {name for name, tensor in state.items() if name in sharded and not tensor.numel()}
    elif "state_dict" in given and (dist.get_rank() != 0 or not given.get("is_main_process", True)):
        # Only rank 0 gets the gathered state dict, which scripts then pass on every rank.
        return None
    else:
        empty = {name for name, param in model.named_parameters() if _is_empty(param)}
    with allow_placeholders():
        if empty and peft_models.has_adapter(model):
            empty.intersection_update(peft_models.saved_parameters(model))
        if empty:
            raise RuntimeError(f"{type(model).__name__}.save_pretrained would write empty weights, such as "
                               f"{min(empty)}, because ZeRO-3 has sharded them. {_HINT}")
        return save(model, *args, **kwargs)
