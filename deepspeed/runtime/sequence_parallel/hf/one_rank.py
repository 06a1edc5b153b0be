# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Packed documents with a sequence-parallel size of 1, where plain transformers may let them see each other."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models

from ..context import SequenceContext, use_context
from ..data.documents import context_of_one_rank
from .adapters.installed import ModelAdapters
from .mask import sequence_masks
from .recomputation import checkpoints_reenter
from .refusals import can_wrap_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@torch.compiler.disable
def context_for_one_rank(path: list["PreTrainedModel"], adapters: ModelAdapters,
                         inputs: dict) -> SequenceContext | None:
    """None if the model is to run as it is.

    Adapted layers change the order of ZeRO's collectives. So whether they have a context depends only on the batch's
    keys, in which replicas agree, and not on whether this one happens to be a single document.
    """
    backbone = path[-1]
    if path[0].config.is_encoder_decoder or models.cache_in(inputs) is not None:
        return None
    context = context_of_one_rank(inputs, gaps_split=hf_attention.splits_at_gaps(backbone, inputs))
    if context is None:
        return None
    adapters.refresh()
    is_packed = len(context.cu_seqlens) > len(context.attention_mask) + 1
    if adapters.in_mixers:
        return context if is_packed or torch.is_grad_enabled() else replace(context, is_plain=True)
    can_separate = adapters.gathers_backbone or can_wrap_attention(backbone)
    return context if is_packed and can_separate and not _has_own_mask(inputs) else None


@torch.compiler.disable
def apart_on_one_rank(path: list["PreTrainedModel"], checkpointed_layers: list[nn.Module], context: SequenceContext,
                      inputs: dict) -> ExitStack:
    """The block in which the model's layers see `context`. It changes `inputs`."""
    with ExitStack() as stack:
        stack.enter_context(use_context(context))
        stack.enter_context(checkpoints_reenter(checkpointed_layers, context))
        if can_wrap_attention(path[-1]) and not _has_own_mask(inputs):
            stack.enter_context(sequence_masks(path, context, type(path[0]).__name__))
            if context.has_own_positions:
                inputs["position_ids"] = inputs["position_ids"].clone()
                context.attach_to(inputs["position_ids"])
        return stack.pop_all()


def _has_own_mask(inputs: dict) -> bool:
    """One for all queries and keys, which attention is left to follow."""
    return inputs.get("attention_mask") is not None and getattr(inputs["attention_mask"], "ndim", None) != 2
