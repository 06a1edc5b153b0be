# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ZeRO-3 see many calls of some modules as a single one.

Its hooks gather, release and trace at every call, so all ranks must make the same calls. A computation in tiles makes
as many as its sequence needs.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from deepspeed.utils.z3_leaf_module import z3_leaf_module

_hook_ids: "weakref.WeakKeyDictionary[nn.Module, set[int]]" = weakref.WeakKeyDictionary()


def record_hooks(module: nn.Module, handles: Iterable[RemovableHandle]) -> None:
    _hook_ids.setdefault(module, set()).update(handle.id for handle in handles)


class _Muted:

    def __init__(self, hook: Callable) -> None:
        self.hook = hook

    def __call__(self, *_: Any) -> None:
        return None


def _own(module: nn.Module, hooks: dict) -> dict[int, Callable]:
    ids = _hook_ids.get(module, ())
    return {key: hook.hook if isinstance(hook, _Muted) else hook for key, hook in hooks.items() if key in ids}


@contextmanager
def muted(modules: Iterable[nn.Module]) -> Iterator[None]:
    """ZeRO-3's hooks on `modules` do nothing. Other hooks run as always."""
    replaced = [(hooks, key, hooks[key], hook) for module in modules
                for hooks in (module._forward_pre_hooks, module._forward_hooks)
                for key, hook in _own(module, hooks).items()]
    for hooks, key, _, hook in replaced:
        hooks[key] = _Muted(hook)
    try:
        yield
    finally:
        for hooks, key, before, _ in replaced:
            hooks[key] = before


@contextmanager
def gated(modules: Iterable[nn.Module], is_open: Callable[[], bool]) -> Iterator[None]:
    """The hooks that ZeRO-3 puts on `modules` in this context will run only while `is_open()`."""
    before = {module: set(_hook_ids.get(module, ())) for module in modules}
    yield
    for module, ids in before.items():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in _own(module, hooks).keys() - ids:
                hooks[key] = functools.wraps(hooks[key])(functools.partial(_if_open, is_open, hooks[key]))


def _if_open(is_open: Callable[[], bool], hook: Callable, *args: Any) -> Any:
    return hook(*args) if is_open() else None


def call(modules: Iterable[nn.Module], function: Callable[..., torch.Tensor], inputs: tuple) -> torch.Tensor:
    """`function(*inputs)`, with the parameters of `modules` gathered for it and again for its backward."""
    owners = [
        module for module in modules
        if module in _hook_ids and next(module.parameters(recurse=z3_leaf_module(module)), None) is not None
    ]
    for module in owners:
        for hook in _own(module, module._forward_pre_hooks).values():
            inputs = hook(module, inputs) or inputs
    output = function(*inputs)
    for module in reversed(owners):
        for hook in _own(module, module._forward_hooks).values():
            output = output if (changed := hook(module, inputs, output)) is None else changed
    return output
