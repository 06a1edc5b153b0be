# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention layers that scale each query by its index in the sequence, as in Llama 4."""

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.utils.patching import Handle, Patch

from ...context import SequenceContext
from ...data.keys import on_the_host
from ...data.segments import segment_starts

# On an attention layer: a function (layer, query, context) whose result takes the place of a slice's queries.
QUERY_TRANSFORM = "ds_query_transform"


class QueryTemperature:
    """The layer counts from the start of its slice, so it gets the factor for the token's place in its document."""

    mixes_tokens = False
    needs_slices = False

    def matches(self, module: nn.Module) -> bool:
        return models.has_query_temperature(module)

    def install(self, module: nn.Module) -> Handle:
        return Patch(vars(module), **{QUERY_TRANSFORM: at_global_temperature}).install()


def at_global_temperature(module: nn.Module, query_BHsD: torch.Tensor, context: SequenceContext) -> torch.Tensor:
    index_s = torch.arange(query_BHsD.shape[2], device=query_BHsD.device)
    applied_s = models.query_temperature(module, index_s)
    wanted_Bs = models.query_temperature(module, _indices(context).to(query_BHsD.device, non_blocking=True))
    return (query_BHsD * (wanted_Bs / applied_s)[:, None, :, None]).to(query_BHsD.dtype)


@on_the_host
def _indices(context: SequenceContext) -> torch.Tensor:
    """(B, s). A sample of one document counts its padding too, as on one device."""
    index_S = torch.arange(context.layout.seq_length)
    is_packed_B1 = context.document_starts.sum(1, keepdim=True) > 1
    return context.slice(index_S - (index_S * (segment_starts(context) & is_packed_B1)).cummax(1).values)
