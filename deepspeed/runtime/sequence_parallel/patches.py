# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Replaces methods on single modules, in a way that copies of them do not inherit."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import one_graph


class Patched:
    """Calls `around(original, *args, **kwargs)`. A deep copy or a pickle of it is the original alone."""

    def __init__(self, find_original: Callable[[], Callable], around: Callable) -> None:
        # torch.compile would rebuild a bound method by its name, and so find the patch.
        self._find_original, self._around = torch.compiler.disable(find_original), around

    @property
    def __wrapped__(self) -> Callable:
        return self._find_original()

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._find_original(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._find_original(), name)

    def __deepcopy__(self, memo: dict) -> Callable:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple:
        return tuple.__getitem__, ((self.__wrapped__, ), 0)


class TracedPatch(Patched):
    """Calls `traced(*args, **kwargs)` in its place where torch.compile must not break its graph."""

    def __init__(self, find_original: Callable[[], Callable], around: Callable, traced: Callable) -> None:
        super().__init__(find_original, around)
        self._traced = traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and one_graph.is_wanted():
            return self._traced(*args, **kwargs)
        # torch.compile cannot resume in a try block, so it leaves this frame alone and keeps no variants of it.
        try:
            return Patched.__call__(self, *args, **kwargs)
        finally:
            pass


def patch_method(module: nn.Module, name: str, around: Callable, traced: Callable | None = None) -> Callable[[], None]:
    """Returns the function that undoes it. Unlike a hook, this also sees callers such as peft that call forward.

    Args:
        traced: takes the place of `around` under torch.compile(fullgraph=True).
    """
    own = vars(module).get(name)

    def find_original() -> Callable:
        # Looked up at each call, since libraries of fused kernels replace the class's method at any time.
        return own or getattr(type(module), name).__get__(module)

    def original(*args: Any, **kwargs: Any) -> Any:
        return getattr(type(module), name)(module, *args, **kwargs) if own is None else own(*args, **kwargs)

    patched = Patched(find_original, around) if traced is None else TracedPatch(find_original, around,
                                                                                functools.partial(traced, original))
    vars(module)[name] = patched

    def undo() -> None:
        # Whatever has wrapped the patch since then still calls it.
        vars(patched).update(_around=call_original, _traced=original)
        if vars(module).get(name) is patched:
            del vars(module)[name]
            if own is not None:
                vars(module)[name] = own

    return undo


def call_original(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)
