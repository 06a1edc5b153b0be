# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A decorator for ZeRO-3's gathering and freeing, which the script's modes are not meant for."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def on_placeholders(function: Callable) -> Callable:
    """Released parameters need not ask who is calling, which takes time. And nothing is made in inference_mode,
    since what is gathered outlasts it and is trained later."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.is_inference_mode_enabled():
                return function(*args, **kwargs)
            with torch.inference_mode(False), torch.no_grad():
                return function(*args, **kwargs)

    return call
