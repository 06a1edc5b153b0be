# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ZeRO-3 see many calls of some modules as a single one.

Its hooks gather, release and trace at every call, so all ranks must make the same calls. A computation in tiles makes
as many as its sequence needs.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from deepspeed.utils.z3_leaf_module import z3_leaf_module

_MARK = "ds_is_zero_hook"


def record_hooks(module: nn.Module, handles: Iterable[RemovableHandle]) -> None:
    """Mark these forward hooks and pre-hooks of `module` as ZeRO-3's."""
    hooks = {**module._forward_pre_hooks, **module._forward_hooks}
    for handle in handles:
        setattr(hooks[handle.id], _MARK, True)


class _Muted:

    def __init__(self, hook: Callable) -> None:
        self.hook = hook

    def __call__(self, *_: object) -> None:
        return None


def is_zero_hook(hook: Callable) -> bool:
    return isinstance(hook, _Muted) or hasattr(hook, _MARK)


def _zero_hooks(hooks: dict[int, Callable]) -> dict[int, Callable]:
    unmuted = {key: hook.hook if isinstance(hook, _Muted) else hook for key, hook in hooks.items()}
    return {key: hook for key, hook in unmuted.items() if hasattr(hook, _MARK)}


@contextmanager
def muted(modules: Iterable[nn.Module]) -> Iterator[None]:
    """ZeRO-3's hooks on `modules` do nothing. Other hooks run as always."""
    replaced = [(hooks, key, hooks[key], hook) for module in modules
                for hooks in (module._forward_pre_hooks, module._forward_hooks)
                for key, hook in _zero_hooks(hooks).items()]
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
    before = {module: {*module._forward_pre_hooks, *module._forward_hooks} for module in modules}
    yield
    for module, ids in before.items():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in _zero_hooks(hooks).keys() - ids:
                hooks[key] = functools.wraps(hooks[key])(functools.partial(_if_open, is_open, hooks[key]))


def _if_open(is_open: Callable[[], bool], hook: Callable, *args: object) -> Any:
    return hook(*args) if is_open() else None


def call(modules: Iterable[nn.Module], function: Callable, inputs: tuple) -> Any:
    """`function(*inputs)`, with the parameters of `modules` gathered for it and again for its backward.

    Under ZeRO-3 it is a collective, like one call of each module. Call the modules inside `function` under muted().
    """
    owners = [
        module for module in modules
        if _zero_hooks(module._forward_pre_hooks) and next(module.parameters(
            recurse=z3_leaf_module(module)), None) is not None
    ]
    for module in owners:
        for hook in _zero_hooks(module._forward_pre_hooks).values():
            inputs = hook(module, inputs) or inputs
    output = function(*inputs)
    for module in reversed(owners):
        for hook in _zero_hooks(module._forward_hooks).values():
            output = output if (changed := hook(module, inputs, output)) is None else changed
    return output
