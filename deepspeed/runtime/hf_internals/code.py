# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the code of a layer refers to, which tells kinds of layer apart without naming any model."""

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn


def functions_in(wrapper: object) -> Iterator[FunctionType]:
    """From the outermost to the innermost."""
    while wrapper is not None:
        if isinstance(wrapper, functools.partial):
            yield from functions_in(wrapper.func)
        elif isinstance(function := wrapper.__func__ if isinstance(wrapper, MethodType) else wrapper, FunctionType):
            yield function
        wrapper = getattr(wrapper, "__wrapped__", None)


def names_used(module: nn.Module) -> dict[str, dict]:
    """The names and keywords in its class's forward and the methods that this calls, each with that code's globals."""
    kind: Any = type(module)
    return _names_used(kind, kind.forward)


@functools.lru_cache(maxsize=1024)
def _names_used(kind: type, _forward: object) -> dict[str, dict]:
    found: dict[str, dict] = {}
    methods = ["forward"]
    for method in methods:
        for owner in (base for base in kind.__mro__ if base not in nn.Module.__mro__):
            for function in functions_in(vars(owner).get(method)):
                new = [name for name in dict.fromkeys(_names_in(function.__code__)) if name not in found]
                found.update(dict.fromkeys(new, function.__globals__))
                methods += [name for name in new if name != "forward"]
    return found


def _names_in(value: object) -> Iterator[str]:
    if isinstance(value, CodeType):
        yield from _names_in((*value.co_names, *value.co_consts))
    elif isinstance(value, tuple):
        for item in value:
            yield from _names_in(item)
    elif isinstance(value, str) and value.isidentifier():
        yield value


def globals_used(module: nn.Module, *names: str) -> dict[str, dict]:
    """Those of `names` that its code finds as functions among its globals, each with these."""
    used = names_used(module)
    return {name: used[name] for name in names if name in used and callable(used[name].get(name))}
