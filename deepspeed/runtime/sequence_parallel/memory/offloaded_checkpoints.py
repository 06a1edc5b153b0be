# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the input of each checkpointed layer in host memory until backward needs it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from deepspeed.runtime.activation_checkpointing.offload_activations import _ActivationOffloadEngine
from deepspeed.runtime.config_input import DeepSpeedConfigError
from deepspeed.runtime.hf_internals import checkpointing
from deepspeed.utils.method_patching import Wrapper

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class HostStore(_ActivationOffloadEngine):
    """DeepSpeed's pinned buffers and side stream, for graphs that come and go in any order."""

    def discard(self, key: int) -> None:
        self._keep_last.pop(key, None)
        self._fwd_stash.pop(key, None)
        if (tracked := self._tracker.pop(key, None)) is not None and self.s1 is not None:
            # A copy may still be writing to it.
            self._pending_cpu_buffers.append((tracked[-1], tracked[0], self.s1.record_event()))

    def _empty_cpu_like(self, tensor: torch.Tensor) -> tuple:
        self._reap_cpu_buffer_pool()
        if self._buffer_key(tensor) not in self._cpu_buffer_pool:
            # Each length would otherwise leave its buffers behind.
            self._cpu_buffer_pool.clear()
            self._cpu_buffer_pool_count = 0
        return super()._empty_cpu_like(tensor)


class _Stored:
    """Lives as long as the graph needs the tensor."""

    def __init__(self, store: HostStore, key: int) -> None:
        self._store, self._key = store, key
        self._tensor: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self._tensor is None:
            self._tensor = self._store.restore_input(self._key)
        return self._tensor

    def __del__(self) -> None:
        self._store.discard(self._key)


class OffloadedCheckpoints:
    """Turns on a model's activation checkpointing if it is off, and offloads whichever layers have it."""

    def __init__(self, model: "PreTrainedModel") -> None:
        if not model.supports_gradient_checkpointing:
            raise DeepSpeedConfigError(f"sequence_parallel.offload_checkpoints is on, but {type(model).__name__} has "
                                       "no activation checkpointing. Turn it off.")
        self._model, self.store = model, HostStore()
        self._turned_on = not checkpointing.is_on(model)
        if self._turned_on:
            checkpointing.turn_on(model)
        self._layers = checkpointing.layers(model)

    def wrap(self) -> None:
        """Again before each forward, since turning checkpointing on replaces the layers' functions."""
        for layer in self._layers:
            if not isinstance(own := vars(layer).get(checkpointing.FUNCTION), (Wrapper, type(None))):
                vars(layer)[checkpointing.FUNCTION] = Wrapper(lambda own=own: own, self._checkpoint)  # type: ignore

    def remove(self) -> None:
        for layer in self._layers:
            if isinstance(patched := vars(layer).get(checkpointing.FUNCTION), Wrapper):
                vars(layer)[checkpointing.FUNCTION] = patched.__wrapped__
        if self._turned_on:
            checkpointing.turn_off(self._model)

    @torch.compiler.disable(recursive=False)
    def _checkpoint(self, checkpoint: Callable, function: Callable, /, *args: object, **kwargs: object) -> Any:
        # The other inputs are shared by all layers. The graph keeps the hooks, so they must not hold the tensor.
        hidden, store = id(args[0]) if args else None, self.store

        @torch.compiler.disable
        def pack(tensor: torch.Tensor) -> Any:
            key = store.offload_input(tensor.detach()) if id(tensor) == hidden else None
            return tensor.detach() if key is None else _Stored(store, key)

        with saved_tensors_hooks(pack, lambda saved: saved.get() if isinstance(saved, _Stored) else saved):
            return checkpoint(function, *args, **kwargs)
