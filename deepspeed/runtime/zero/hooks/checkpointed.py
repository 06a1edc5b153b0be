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

_inside = ContextVar("inside_a_checkpoint", default=False)


@contextmanager
def inside() -> Iterator[None]:
    """For a function that torch.utils.checkpoint runs, both times."""
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)


def is_inside() -> bool:
    return not torch.compiler.is_compiling() and _inside.get()
