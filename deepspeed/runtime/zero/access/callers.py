# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells code that means a released parameter's empty placeholder from code that means its values.

DeepSpeed moves placeholders about in hundreds of places, and torch does so in state_dict() and Module.to(), which may
run on one rank. Everyone else means the values.
"""

import functools
from types import FrameType

from torch import nn

_MODULE_METHODS = ("_apply", "_save_to_state_dict", "_load_from_state_dict")
_COMPILER = ("torch._dynamo", "torch._inductor", "torch._subclasses", "torch._functorch", "torch.fx")
# They pass on their caller's call.
_RELAYS = ("torch._dynamo.eval_frame", "deepspeed.runtime.sequence_parallel.whole")


def means_placeholder(frame: FrameType | None, for_shape: bool = False) -> bool:
    """Whether the call that `frame` makes is for the placeholder."""
    while frame is not None:
        if frame.f_code.co_name in _MODULE_METHODS and _is_a_modules(frame):
            return True
        if (verdict := _verdict(_module(frame), frame.f_code.co_name, for_shape)) is not None:
            return verdict
        frame = frame.f_back
    return False


def asked_by_torch(frame: FrameType | None) -> bool:
    """Whether torch's own code asks for a shape, as nn.init does. It computes with the answer."""
    while frame is not None and (frame.f_code.co_name == "__torch_function__" or _module(frame).startswith(_RELAYS)):
        frame = frame.f_back
    return frame is not None and _module(frame).startswith("torch.")


def _is_a_modules(frame: FrameType) -> bool:
    return isinstance(frame.f_locals.get("self"), nn.Module)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@functools.lru_cache(maxsize=4096)
def _verdict(module: str, function: str, for_shape: bool) -> bool | None:
    """None leaves it to the frame's caller."""
    if function == "__torch_function__" or module.startswith(_RELAYS):
        return None
    if module.startswith(("deepspeed.", *_COMPILER)):
        return True
    if not module.startswith("torch."):
        return False
    if module.startswith("torch.optim.") and function == "__init__":
        # Adagrad would make its state for the whole model. Muon checks the rank.
        return not for_shape
    return False if function == "forward" else None
