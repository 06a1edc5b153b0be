# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps torch.inference_mode from what ZeRO-3 gathers and frees, which outlasts it and is trained later."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def outside_inference_mode(function: Callable) -> Callable:

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return call
