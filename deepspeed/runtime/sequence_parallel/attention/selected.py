# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sparse attention, in which each query sees the K keys that an indexer has chosen for it."""

from collections.abc import Callable

import torch

from deepspeed.runtime.hf_internals.attention import Pattern

from ..context import SequenceContext
from ..data.keys import on_the_host
from .kernels import LayerView, with_a_key_for_each_query
from .patterns import key_ranges
from .tiles import TiledAttention


class SelectedAttention:
    """One layer's kernel, as those in `kernels`. Making it is a collective.

    Args:
        kind: of mask that the attention function takes. A flash kernel takes the indices instead.
        indices_BsK: for each query of the slice, its keys' places in the whole sequence, or -1.
    """

    def __init__(self, kind: str | None, context: SequenceContext, indices_BsK: torch.Tensor) -> None:
        self._indices_BSK = context.gather(indices_BsK.int())
        self._tiles = None if kind == "flash" else _tiles(context)

    def __call__(self, function: Callable, module: LayerView, qkv: list[torch.Tensor], args: tuple,
                 kwargs: dict) -> torch.Tensor:
        if self._tiles is None:
            return function(module, *qkv, None, *args, **{**kwargs, "indices": self._indices_BSK})[0]
        kwargs = {key: value for key, value in kwargs.items() if key != "indices"}

        def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None,
                   _: bool) -> torch.Tensor:
            return function(module, query, key, value, mask, *args, **kwargs)[0]

        return self._tiles(kernel, with_a_key_for_each_query(module, qkv), additive=True, chosen_BSK=self._indices_BSK)


@on_the_host
def _tiles(context: SequenceContext) -> TiledAttention:
    if "selected_tiles" not in context.cache:
        context.cache["selected_tiles"] = TiledAttention(*key_ranges(context, Pattern("causal")),
                                                         context.attention_mask,
                                                         context.position_ids.device,
                                                         needs_mask=True,
                                                         has_bands=False)
    return context.cache["selected_tiles"]
