# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a model's MLPs and its last norm in tiles, so that their activations never exist for a whole slice."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.config_input import DeepSpeedConfigError
from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.utils import log_dist_once
from deepspeed.utils.method_patching import MethodPatch

from ..context import current_context
from .layer_passes import STAND_IN
from .tiled_call import TiledCall, recomputed

_FEWEST_TOKENS = 256


def tile_mlps(backbone: nn.Module, tile_tokens: int | None, mixes_tokens: Callable[[nn.Module],
                                                                                   bool]) -> list[MethodPatch]:
    if not (found := list(models.mlps(backbone))):
        raise DeepSpeedConfigError(f"sequence_parallel.tiled_mlp is on, but {type(backbone).__name__} has no MLP "
                                   "that is a module of its own. Turn it off.")
    return [
        MethodPatch(part, "forward", functools.partial(_forward, part, tile_tokens, mixes_tokens))
        for part in (*found, *models.outer_norms(backbone))
    ]


def tile_length(hidden: torch.Tensor, dim: int, tile_tokens: int | None) -> int:
    """Along `dim`, before which come the samples."""
    # With as many tokens as the hidden size, a tile's activations are about the size of the weights.
    return max(1, (tile_tokens or max(hidden.shape[-1], _FEWEST_TOKENS)) // (hidden.shape[:dim].numel() or 1))


@torch.compiler.disable
def _forward(mlp: nn.Module, tile_tokens: int | None, mixes_tokens: Callable[[nn.Module], bool], forward: Callable, /,
             *args: Any, **kwargs: Any) -> Any:
    if (context := current_context()) is not None and STAND_IN in context.cache:
        # Its whole layer runs in tiles.
        return forward(*args, **kwargs)
    if mixes_tokens(mlp):
        _warn(mlp, "a LayerAdapter says that tokens are mixed in it or around it")
        return forward(*args, **kwargs)
    values = (*args, *kwargs.values())
    if not all(
            torch.is_tensor(value) and value.ndim > 1 and value.shape[:-1] == values[0].shape[:-1]
            for value in values):
        _warn(mlp, "it takes arguments that are not one vector for each token")
        return forward(*args, **kwargs)
    positional, names, hidden = len(args), list(kwargs), values[0]

    def on_tile(*tiles: torch.Tensor) -> torch.Tensor:
        output = forward(*tiles[:positional], **dict(zip(names, tiles[positional:], strict=True)))
        if not torch.is_tensor(output) or output.shape[:-1] != tiles[0].shape[:-1]:
            raise ValueError(f"{type(mlp).__name__} does not return one vector for each token, so it cannot run in "
                             "tiles. Turn sequence_parallel.tiled_mlp off.")
        return output

    call = TiledCall(mlp, on_tile, hidden, dim=hidden.ndim - 2, size=tile_length(hidden, hidden.ndim - 2, tile_tokens))

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and call.sample([*inputs, *call.params]) is None:
            _warn(mlp, "it uses a trained tensor that is not its own parameter, as with LoRA on fused experts")
            return on_tile(*inputs)
        # Even a single tile goes this way: ranks with other lengths must get their gradients in the same order.
        return recomputed(call, [*inputs, *call.params])

    return gather_once.call(list(mlp.modules())[1:], run, values)


def _warn(mlp: nn.Module, cause: str) -> None:
    log_dist_once(f"{type(mlp).__name__} does not run in tiles, since {cause}.", ranks=[0], level=logging.WARNING)
