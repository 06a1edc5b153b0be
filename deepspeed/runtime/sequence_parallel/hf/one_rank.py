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

from ..config import AttentionSplit
from ..context import SequenceContext, use_context
from ..data.documents import context_of_one_rank, may_mark_documents
from ..data.keys import tokens_of
from . import fullgraph
from .adapters.installed import ModelAdapters
from .mask import sequence_masks
from .recomputation import checkpoints_reenter
from .refusals import can_wrap_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@torch.compiler.disable
def context_for_one_rank(path: list["PreTrainedModel"], adapters: ModelAdapters, inputs: dict, split: AttentionSplit,
                         *, tiles_layers: bool) -> SequenceContext | None:
    """None if the model is to run as it is.

    Adapted and tiled layers change the order of ZeRO's collectives. So they get a context whatever the batch holds.
    """
    backbone = path[-1]
    tiles_layers &= can_wrap_attention(backbone) and not (adapters.gathers_backbone or _has_own_mask(inputs))
    needs_one = tiles_layers or bool(adapters.in_mixers) or adapters.has_unknown_layers
    if models.cache_in(inputs) is not None or tokens_of(inputs).ndim < 2 or not (needs_one
                                                                                 or may_mark_documents(inputs)):
        return None
    context = context_of_one_rank(inputs, gaps_split=hf_attention.splits_at_gaps(backbone, inputs))
    if path[0].config.is_encoder_decoder:
        if not context.is_plain and not _has_own_mask(inputs):
            raise ValueError(f"{type(path[0]).__name__} is an encoder-decoder model, whose packed documents would see "
                             "each other. Pad its samples instead.")
        return None
    context = replace(context, split=split, is_plain=context.is_plain and not tiles_layers)
    if needs_one or not context.is_plain:
        adapters.refresh()
    can_separate = adapters.gathers_backbone or can_wrap_attention(backbone)
    if adapters.in_mixers or (can_separate and not context.is_plain and not _has_own_mask(inputs)):
        return context
    return replace(context, is_plain=True) if needs_one else None


@torch.compiler.disable
def apart_on_one_rank(path: list["PreTrainedModel"], adapters: ModelAdapters, checkpointed_layers: list[nn.Module],
                      context: SequenceContext | None, inputs: dict) -> ExitStack:
    """The block in which the model's layers see `context`. It changes `inputs`."""
    fullgraph.TRACE.is_plain = context is None or context.is_plain
    with ExitStack() as stack:
        if context is None:
            return stack
        stack.enter_context(use_context(context))
        stack.enter_context(checkpoints_reenter(checkpointed_layers, context))
        stack.enter_context(adapters.trying_unknown_layers())
        if not context.is_plain and can_wrap_attention(path[-1]) and not _has_own_mask(inputs):
            wants_weights = inputs.get("output_attentions", getattr(path[-1].config, "output_attentions", False))
            stack.enter_context(sequence_masks(path, context, type(path[0]).__name__, dense=bool(wants_weights)))
            if context.has_own_positions:
                inputs["position_ids"] = inputs["position_ids"].clone()
                context.attach_to(inputs["position_ids"])
        return stack.pop_all()


def _has_own_mask(inputs: dict) -> bool:
    """One for all queries and keys, which attention is left to follow."""
    return inputs.get("attention_mask") is not None and getattr(inputs["attention_mask"], "ndim", None) != 2
