# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A part of the backbone that holds the towers, and puts their features among the embeddings, as Phi-4's does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.hf_internals.names import is_pretrained_model
from deepspeed.utils.method_patching import MethodPatch, call_original
from deepspeed.utils.patching import Handle

from ...context import current_context, use_context
from .layer_call import LayerCall


class EmbeddedMedia:
    """Media lie anywhere in the sequence, so with any of them the part runs on all of it."""

    mixes_tokens = False

    def matches(self, module: nn.Module) -> bool:
        return (not is_pretrained_model(module) and "input_ids" in models.forward_parameters(module)
                and any(map(models.is_tower, module.modules())))

    def install(self, module: nn.Module) -> Handle:
        # Not wrap_forward, which would gather the towers' weights for a batch of text too.
        return MethodPatch(module, "forward", _embed, call_original)


@torch.compiler.disable(recursive=False)
def _embed(forward: Callable, /, *args: object, **kwargs: object) -> Any:
    if (context := current_context()) is None:
        return forward(*args, **kwargs)
    call = LayerCall(context, forward, args, kwargs)
    if not any(torch.is_tensor(value) and dim is None for _, value, dim in call.arguments()):
        return forward(*args, **kwargs)
    whole = [value if dim is None else context.gather(value, dim) for _, value, dim in call.arguments()]
    with use_context(None):
        return context.slice(call(whole))
