# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells ZeRO-3's linear function that it runs under an activation checkpoint, where torch's own will do.

A checkpoint keeps no view of a gathered weight, which is all that ZeRO's function is for. And its recomputation can
stop before the last product, which torch's function allows, since it saves its inputs first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# An older torch cannot tell, and keeps ZeRO's function.
_innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_hooks: ContextVar[object] = ContextVar("checkpoint_hooks", default=False)


@contextmanager
def inside() -> Iterator[None]:
    """For a function that torch.utils.checkpoint runs, both times."""
    token = _hooks.set(_innermost_hooks is not None and _innermost_hooks(True))
    try:
        yield
    finally:
        _hooks.reset(token)


def is_inside() -> bool:
    """Not within a further checkpoint, whose own recomputation would not know."""
    if torch.compiler.is_compiling() or _innermost_hooks is None:
        return False
    return _hooks.get() == _innermost_hooks(True)
