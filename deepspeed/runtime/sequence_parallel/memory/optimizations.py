# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Applies the config's memory keys to one model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from deepspeed.runtime.hf_internals import models
from deepspeed.utils.patching import Handles

from ..config import MemoryConfig, tile_tokens
from .lazy_logits import lazy_head
from .offloaded_checkpoints import OffloadedCheckpoints
from .tiled_mlp import tile_mlps

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class MemoryOptimizations:
    """Installed when it is made, until `remove()`.

    Args:
        mixes_tokens: tells the MLPs that must not be cut into tiles.

    Raises:
        DeepSpeedConfigError: if the model has nothing that a key could apply to.
    """

    def __init__(self, model: "PreTrainedModel", backbone: "PreTrainedModel", config: MemoryConfig,
                 mixes_tokens: Callable[[torch.nn.Module], bool]) -> None:
        self._model, self._tiled_loss = model, config.tiled_loss
        self._handles = Handles()
        self.offload: OffloadedCheckpoints | None = None
        with self._handles.removed_on_error():
            if config.tiled_mlp:
                self._handles.add(*tile_mlps(backbone, tile_tokens(config.tiled_mlp), mixes_tokens))
            if config.offload_checkpoints:
                self.offload = OffloadedCheckpoints(model)
                self._handles.add(self.offload)

    def remove(self) -> None:
        self._handles.remove()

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
