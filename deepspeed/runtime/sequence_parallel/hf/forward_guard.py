# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the patches on a model's forward in effect when a library such as Liger assigns another forward.

A new forward that cuts the slices, or only passes its call on, is left outside the patch. One that goes straight to
the model's parts, or keeps the labels for itself, is stopped there and run again inside the patch.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from deepspeed.utils.method_patching import MethodPatch, call_original
from deepspeed.utils.patching import Handles

from ..data.keys import tokens_of


class _Bypassed(BaseException):
    """No Exception, so that the new forward does not catch it."""


class _Trial(NamedTuple):
    """The call of a part's new forward."""
    part: nn.Module
    shape: torch.Size
    has_unshifted_labels: bool


class ForwardGuard:
    """Sends the forward of each model on `path` through `around`, until `remove()`.

    Args:
        path: from a model to its backbone.
        around, traced: as for MethodPatch, with the part as their first argument.
        is_idle: whether the patches have nothing to do at the moment.
    """

    def __init__(self, path: list[nn.Module], around: Callable, traced: Callable, is_idle: Callable[[], bool]) -> None:
        self._path, self._around, self._is_idle = path, around, is_idle
        self._patches = {
            part: MethodPatch(part, "forward", functools.partial(self._enter, part), functools.partial(traced, part))
            for part in path
        }
        self._handles = Handles(*self._patches.values())
        self._bypassing: dict[nn.Module, Callable] = {}
        self._watched: set[nn.Module] = set()
        self._is_guarding = False
        self._trial: _Trial | None = None
        # The parts whose patch is running around a new forward.
        self._covered: set[nn.Module] = set()
        self.watch(*path)

    def watch(self, *modules: nn.Module) -> None:
        """Look for new forwards at each call of these. A hook would come after torch has fetched the forward."""
        for module in set(modules) - self._watched:
            self._handles.add(MethodPatch(module, "_call_impl", functools.partial(self._call, module), call_original))
        self._watched.update(modules)

    def remove(self) -> None:
        self._handles.remove()

    def is_replaced(self, module: nn.Module) -> bool:
        return not self._patches[module].is_outermost

    @torch.compiler.disable
    def guarding(self, called: nn.Module | None = None, kwargs: dict | None = None) -> ExitStack:
        with ExitStack() as stack:
            if not self._is_guarding:
                self._is_guarding = True
                stack.callback(setattr, self, "_is_guarding", False)
                for module in filter(self.is_replaced, self._path):
                    if called in self._path and module in self._path[:self._path.index(called)]:
                        _refuse_if_running(module, kwargs or {})
                    stack.enter_context(MethodPatch(module, "forward", functools.partial(self._try, module)))
            return stack.pop_all()

    @torch.compiler.disable
    def _judge(self, reached: nn.Module, args: tuple, kwargs: dict) -> None:
        """Ends the trial, if one is on, now that its forward has come to a part."""
        trial, self._trial = self._trial, None
        if trial is None or _shape_of_tokens(args, kwargs) != trial.shape:
            return
        if reached is not trial.part or (trial.has_unshifted_labels and kwargs.get("labels") is None):
            raise _Bypassed

    @torch.compiler.disable(recursive=False)
    def _call(self, module: nn.Module, call: Callable, /, *args: object, **kwargs: object) -> Any:
        # Before ZeRO-3's hooks on that part have begun anything.
        if self._trial is not None and module is not self._trial.part and module in self._path:
            self._judge(module, args, kwargs)
        with self.guarding(module, kwargs):
            return call(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _enter(self, part: nn.Module, forward: Callable, /, *args: object, **kwargs: object) -> Any:
        self._judge(part, args, kwargs)
        return forward(*args, **kwargs) if part in self._covered else self._around(part, forward, *args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _try(self, part: nn.Module, forward: Callable, /, *args: object, **kwargs: object) -> Any:
        self._judge(part, args, kwargs)
        # TRL sends other methods through forward, for its hooks.
        if (shape := _shape_of_tokens(args, kwargs)) is None or self._is_idle():
            return forward(*args, **kwargs)
        if self._bypassing.get(part) != getattr(forward, "__func__", forward):
            self._trial = _Trial(part, shape, kwargs.get("labels") is not None and kwargs.get("shift_labels") is None)
            try:
                output = forward(*args, **kwargs)
                if self._trial is None:
                    return output
                del output
            except _Bypassed:
                pass
            finally:
                self._trial = None
            self._bypassing[part] = getattr(forward, "__func__", forward)
        self._covered.add(part)
        try:
            return self._around(part, forward, *args, **kwargs)
        finally:
            self._covered.discard(part)


@torch.compiler.disable
def _shape_of_tokens(args: tuple, kwargs: dict) -> torch.Size | None:
    tokens = args[0] if args and torch.is_tensor(args[0]) else tokens_of(kwargs)
    return None if tokens is None else tokens.shape[:2]


def _refuse_if_running(model: nn.Module, passed_on: dict) -> None:
    """A new forward that was called by name is already past the place where its labels would be shifted."""
    code, frame = getattr(model.forward, "__code__", None), inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    variables = {} if frame is None else {**frame.f_locals, **passed_on}
    if variables.get("labels") is not None and variables.get("shift_labels") is None:
        raise RuntimeError(
            f"The forward of {type(model).__name__} was replaced after it became sequence-parallel, and "
            "then called as model.forward(...). Call model(...), or replace it before registering.")
