# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Replaces methods on single modules, in a way that copies of them do not inherit."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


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


def patch_method(module: nn.Module, name: str, around: Callable) -> Callable[[], None]:
    """Returns the function that undoes it. Unlike a hook, this also sees callers such as peft that call forward."""
    own = vars(module).get(name)
    # Looked up at each call, since libraries of fused kernels replace the class's method at any time.
    patched = Patched(lambda: own or getattr(type(module), name).__get__(module), around)
    vars(module)[name] = patched

    def undo() -> None:
        # Whatever has wrapped the patch since then still calls it.
        patched._around = lambda original, *args, **kwargs: original(*args, **kwargs)
        if vars(module).get(name) is patched:
            del vars(module)[name]
            if own is not None:
                vars(module)[name] = own

    return undo
