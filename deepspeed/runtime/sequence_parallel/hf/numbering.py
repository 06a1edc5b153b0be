# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Positions for a model that would count its tokens from their ids, which it cannot do on a slice."""

from dataclasses import replace

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models

from ..context import SequenceContext


def with_own_numbering(context: SequenceContext, backbone: nn.Module, inputs: dict) -> SequenceContext:
    """Gives `inputs` the positions that the model would give each document, unless they have their own."""
    if context.has_own_positions or inputs.get("input_ids") is None or not (number := models.own_numbering(backbone)):
        return context
    ids_BS = context.gather(inputs["input_ids"])
    documents = ids_BS.view(1, -1).split(context.cu_seqlens.diff().tolist(), dim=1)
    positions_BS = torch.cat(list(map(number, documents)), dim=1).view_as(ids_BS)
    # The loader's padding has another id than the model's, and must not count past the last position.
    positions_BS = positions_BS.minimum(positions_BS[context.attention_mask.to(
        ids_BS.device)].max()) if context.attention_mask.any() else positions_BS
    inputs["position_ids"] = context.slice(positions_BS)
    return replace(context, position_ids=positions_BS, has_own_positions=True)
