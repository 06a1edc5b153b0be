# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Wraps methods of single modules, in a way that torch.compile can pass and that copies do not inherit.

It imports torch._dynamo, which `patching` does not.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .patching import Patch


@torch.compiler.assume_constant_result
def is_fullgraph() -> bool:
    """Call it only while torch.compile traces. Whether a graph break would be an error."""
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)


class Wrapper:
    """Calls `around(original, *args, **kwargs)`. A deep copy or a pickle of it is the original alone."""

    def __init__(self, find_original: Callable[[], Callable], around: Callable) -> None:
        # torch.compile would rebuild a bound method by its name, and so find the patch.
        self._find_original, self._around = torch.compiler.disable(find_original), around

    @property
    def __wrapped__(self) -> Callable:
        return self._find_original()

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._around(self._find_original(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._find_original(), name)

    def __deepcopy__(self, memo: dict) -> Callable:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple:
        return tuple.__getitem__, ((self.__wrapped__, ), 0)


class TracedWrapper(Wrapper):
    """Calls `traced(*args, **kwargs)` in its place where torch.compile must not break its graph."""

    def __init__(self, find_original: Callable[[], Callable], around: Callable, traced: Callable) -> None:
        super().__init__(find_original, around)
        self._traced = traced

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling() and is_fullgraph():
            return self._traced(*args, **kwargs)
        # torch.compile cannot resume in a try block, so it leaves this frame alone and keeps no variants of it.
        try:
            return Wrapper.__call__(self, *args, **kwargs)
        finally:
            pass


class MethodPatch:
    """Sends the calls of one module's method through `around(original, *args, **kwargs)`, until `remove()`.

    Unlike a hook, this also sees callers such as peft that call forward by name. It is installed when it is made, and
    as a context manager it is removed at the end of the block.

    Args:
        traced: takes the place of `around` under torch.compile(fullgraph=True).
    """

    def __init__(self, module: nn.Module, name: str, around: Callable, traced: Callable | None = None) -> None:
        own = vars(module).get(name)

        def find_original() -> Callable:
            # Looked up at each call, since libraries of fused kernels replace the class's method at any time.
            return own or getattr(type(module), name).__get__(module)

        def original(*args: object, **kwargs: object) -> Any:
            return getattr(type(module), name)(module, *args, **kwargs) if own is None else own(*args, **kwargs)

        self._module, self._name, self._original = module, name, original
        self._wrapper = Wrapper(find_original, around) if traced is None else TracedWrapper(
            find_original, around, functools.partial(traced, original))
        self._patch = Patch(vars(module), **{name: self._wrapper}).install()

    @property
    def is_outermost(self) -> bool:
        """False once the method has been replaced or wrapped again."""
        return self._module.__dict__.get(self._name) is self._wrapper

    def remove(self) -> None:
        # Whatever has wrapped the patch since then still calls it.
        vars(self._wrapper).update(_around=call_original, _traced=self._original)
        if self.is_outermost:
            self._patch.remove()

    def __enter__(self) -> "MethodPatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def call_original(original: Callable, /, *args: object, **kwargs: object) -> Any:
    return original(*args, **kwargs)
