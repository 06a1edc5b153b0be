# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Applies the config's memory keys to one model."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from deepspeed import comm as dist
from deepspeed.comm.flags import all_reduce_any
from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils.patching import Handles

from ..config import MemoryConfig, tile_tokens
from ..context import SequenceContext
from .lazy_logits import lazy_head
from .offloaded_checkpoints import OffloadedCheckpoints
from .tiled_layers import WATCHED_LAYERS, TiledLayer, decoder_layers
from .tiled_mlp import tile_mlps

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class MemoryOptimizations:
    """Installed when it is made, until `remove()`.

    Args:
        mixes_tokens: tells the MLPs that must not be cut into tiles.
        is_adapted: tells the layers that must not be.

    Raises:
        DeepSpeedConfigError: if the model has nothing that a key could apply to.
    """

    def __init__(self, model: "PreTrainedModel", backbone: "PreTrainedModel", config: MemoryConfig,
                 mixes_tokens: Callable[[torch.nn.Module], bool], is_adapted: Callable[[torch.nn.Module],
                                                                                       bool]) -> None:
        self._model, self._tiled_loss = model, config.tiled_loss
        self._handles = Handles()
        self.offload: OffloadedCheckpoints | None = None
        self._backbone, self._layers = backbone, list[TiledLayer]()
        with self._handles.removed_on_error():
            if config.tiled_mlp:
                self._handles.add(*tile_mlps(backbone, tile_tokens(config.tiled_mlp), mixes_tokens))
                for layer in decoder_layers(backbone) if config.tiled_layers else ():
                    self._layers.append(TiledLayer(layer, tile_tokens(config.tiled_mlp), is_adapted))
                    self._handles.add(self._layers[-1])
            if config.offload_checkpoints:
                self.offload = OffloadedCheckpoints(model)
                self._handles.add(self.offload)

    def remove(self) -> None:
        self._handles.remove()

    @torch.compiler.disable
    def tiles_layers(self, *, is_on_all_ranks: bool) -> bool:
        """Whether some layers will look for a context, and for a SequenceMask among their arguments.

        Args:
            is_on_all_ranks: this forward is known to be. Under ZeRO-3 any is.
        """
        if not (torch.is_grad_enabled() and any(layer.is_checkpointed for layer in self._layers)):
            return False
        return is_on_all_ranks or dist.get_world_size() == 1 or any(map(is_zero_param, self._model.parameters()))

    @torch.compiler.disable
    def allow_tiled_layers(self, context: SequenceContext | None, inputs: dict, *, is_on_all_ranks: bool) -> None:
        """Before the forward that has `context`. A collective over all ranks, if it `tiles_layers`."""
        if self.tiles_layers(is_on_all_ranks=is_on_all_ranks):
            shown = models.shows_inner_outputs(self._backbone, inputs)
            # A script may hook the layers of one rank only, and tiles change the order of the collectives.
            watched = all_reduce_any([shown or layer.has_hooks_inside for layer in self._layers],
                                     dist.get_world_group())
            if context is not None:
                context.cache[WATCHED_LAYERS] = set(itertools.compress(self._layers, watched))

    @torch.compiler.disable
    def in_forward(self, inputs: dict) -> AbstractContextManager:
        if self.offload is not None:
            self.offload.wrap()
        # Without labels, the logits are what the caller is after.
        return self.lazy_logits_if_tiled() if inputs.get("labels") is not None else nullcontext()

    def lazy_logits_if_tiled(self) -> AbstractContextManager:
        return self.lazy_logits() if self._tiled_loss else nullcontext()

    @torch.compiler.disable
    def lazy_logits(self) -> AbstractContextManager:
        head = self._model.get_output_embeddings() if models.predicts_next_token(self._model) else None
        return lazy_head(head, tile_tokens(self._tiled_loss)) if isinstance(head, torch.nn.Module) else nullcontext()
