# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ways in which the config block saves memory on one model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from deepspeed.runtime.config_input import DeepSpeedConfigError
from deepspeed.runtime.hf_internals import models

from .config import Memory, tile_tokens
from .lazy_logits import lazy_head
from .offloaded_checkpoints import OffloadedCheckpoints
from .tiled_mlp import tile_mlps


class Savings:
    """`path` leads from the model to its backbone."""

    def __init__(self, path: list[Any], memory: Memory) -> None:
        self._model, self._tiled_loss = path[0], memory.tiled_loss
        self._undo: list[Callable[[], None]] = []
        self.offload: OffloadedCheckpoints | None = None
        try:
            if memory.tiled_mlp:
                self._undo += tile_mlps(path[-1], tile_tokens(memory.tiled_mlp))
            if memory.offload_checkpoints:
                self.offload = OffloadedCheckpoints(path[0])
                self._undo.append(self.offload.remove)
        except DeepSpeedConfigError:
            self.remove()
            raise

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    @torch.compiler.disable
    def in_forward(self, inputs: dict) -> AbstractContextManager:
        if self.offload is not None:
            self.offload.wrap()
        # Without labels, the logits are what the caller is after.
        return self.lazy_logits() if self._tiled_loss and inputs.get("labels") is not None else nullcontext()

    @torch.compiler.disable
    def lazy_logits(self) -> AbstractContextManager:
        head = self._model.get_output_embeddings() if models.predicts_next_token(self._model) else None
        return lazy_head(head, tile_tokens(self._tiled_loss)) if isinstance(head, torch.nn.Module) else nullcontext()
