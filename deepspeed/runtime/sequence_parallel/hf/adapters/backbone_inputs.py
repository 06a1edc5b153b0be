# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""For adapters that give a model some inputs whole, while its backbone runs on the slice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models

from ...context import SequenceContext
from ...data.keys import is_per_token


@torch.compiler.disable(recursive=False)
def on_the_slice(backbone: nn.Module, context: SequenceContext, forward: Callable, /, *args: Any,
                 **kwargs: Any) -> Any:
    """Call the backbone's `forward` with this rank's part of each input that covers the whole sequence."""
    inputs = {**dict(zip(models.forward_parameters(backbone), args, strict=False)), **kwargs}
    batch_size, length = context.attention_mask.shape
    for key, value in inputs.items():
        if key == "position_ids" and value is not None and value.shape[-1] == length:
            inputs[key] = context.slice(value, -1)
            context.attach_to(inputs[key])
        elif key != "position_ids" and is_per_token(value, batch_size, length):
            inputs[key] = context.slice(value)
    return forward(**inputs)
