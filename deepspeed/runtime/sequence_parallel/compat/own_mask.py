# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""UlyssesSPAttentionHF as a module that a script calls itself."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ..attention.kernels import LayerView
from ..attention.heads import HeadExchange
from ..context import gather_sequence


def attend_with_own_mask(function: Callable, group: ProcessGroup, module: nn.Module, qkv_BHsD: tuple, mask: object,
                         args: tuple, kwargs: dict) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The all-to-alls alone: `function` gets the caller's mask, and the whole sequence's position_ids."""
    heads = HeadExchange(group, qkv_BHsD[0].shape[1], qkv_BHsD[1].shape[1])
    kwargs = {name: heads.select(argument) for name, argument in kwargs.items()}
    kwargs["position_ids"] = gather_sequence(kwargs["position_ids"], group, dim=-1)
    layer = LayerView(module, heads, heads.queries_per_key)
    output_BShD, weights = function(layer, *heads.scatter_heads(*qkv_BHsD), mask, *args, **kwargs)
    return heads.gather_heads(output_BShD).flatten(2), weights
