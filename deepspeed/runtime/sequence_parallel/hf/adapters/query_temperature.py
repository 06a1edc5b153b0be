# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention layers that scale each query by its index in the sequence, as in Llama 4."""

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.utils.patching import Handle, Patch

from ...context import SequenceContext

# On an attention layer: a function (layer, query, context) whose result takes the place of a slice's queries.
QUERY_TRANSFORM = "ds_query_transform"


class QueryTemperature:
    """The layer counts from the start of its slice, so its factor is exchanged for the whole sequence's."""

    mixes_tokens = False

    def matches(self, module: nn.Module) -> bool:
        return models.has_query_temperature(module)

    def install(self, module: nn.Module) -> Handle:
        return Patch(vars(module), **{QUERY_TRANSFORM: at_global_temperature}).install()


def at_global_temperature(module: nn.Module, query_BHsD: torch.Tensor, context: SequenceContext) -> torch.Tensor:
    index_s = torch.arange(query_BHsD.shape[2], device=query_BHsD.device)
    applied_s = models.query_temperature(module, index_s)
    wanted_s = models.query_temperature(module, index_s + context.layout.start)
    return (query_BHsD * (wanted_s / applied_s)[:, None]).to(query_BHsD.dtype)
