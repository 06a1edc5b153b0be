# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention on a slice in a layer that was given no SequenceMask.

Before transformers 4.53 every model makes its own mask. So does a model that is not sequence-parallel, such as a
reference model, when it is given a loader's slice. The layer's arguments then have to say what that mask meant.
"""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import nn

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.hf_internals.attention import Pattern

from ..attention.kernels import make_kernel
from ..context import SequenceContext
from ..data.documents import gather_context
from ..data.tags import BatchTag


def context_for_plain_model(module: nn.Module, query_BHsD: torch.Tensor, own_mask: object, kwargs: dict,
                            tag: BatchTag) -> SequenceContext:
    """For a model that is not sequence-parallel. A collective in its first layer that has this tag."""
    config = getattr(module, "config", None)
    if models.rope_depends_on_length(config) or models.unusual_layer_types(config):
        refuse_plain_model(module)
    if tag.context is None:
        assert tag.group is not None
        inputs = tag.inputs or {**kwargs, "attention_mask": _real_tokens(own_mask)}
        unmasked = "attention_mask" in tag.made or "attention_mask" not in inputs
        gaps_split = unmasked and hf_attention.splits_at_gaps(module, kwargs)
        tag.context = gather_context(tag.group, len(query_BHsD), kwargs["position_ids"], inputs, gaps_split=gaps_split)
    return tag.context


def kernel_from_arguments(module: nn.Module, kwargs: dict, context: SequenceContext,
                          implementation: str) -> Callable[..., torch.Tensor]:
    """As a SequenceMask's. Layers with the same pattern share it."""
    pattern = _pattern(module, kwargs, context)
    if (implementation, pattern) not in context.cache:
        context.cache[implementation, pattern] = make_kernel(hf_attention.mask_kind(implementation), context, pattern)
    return context.cache[implementation, pattern]


def _pattern(module: nn.Module, kwargs: dict, context: SequenceContext) -> Pattern:
    config = getattr(module, "config", None)
    if context.mask_override is not None and not models.narrows_a_given_mask(config):
        return Pattern(context.mask_override)
    untold = ["attention_chunk_size"] + ([] if hf_attention.tells_its_window(config, kwargs) else ["sliding_window"])
    if any(0 < (getattr(config, key, None) or 0) < context.layout.seq_length for key in untold):
        refuse_plain_model(module)
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    direction, window = Pattern("causal" if causal else "all"), kwargs.get("sliding_window")
    return Pattern("and", (direction, Pattern("around", window - 1))) if window else direction


def _real_tokens(mask: object) -> torch.Tensor | None:
    """A real token always sees itself."""
    if not isinstance(mask, torch.Tensor) or mask.ndim == 2:
        return mask if isinstance(mask, torch.Tensor) else None
    own_Bs = mask[:, 0].diagonal(dim1=1, dim2=2)
    return own_Bs == 0 if own_Bs.is_floating_point() else own_Bs


def refuse_plain_model(module: nn.Module) -> NoReturn:
    raise ValueError(f"{type(module).__name__} was given a slice, but its window or positions are known only to its "
                     "model. Pass that model to UlyssesSPAttentionHF.register_with_transformers, with transformers "
                     "4.53 or later, or give it the whole sequence.")
