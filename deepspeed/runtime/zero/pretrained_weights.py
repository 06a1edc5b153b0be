# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts the weights of a from_pretrained call into shards. transformers decides which goes where."""

import ctypes
import gc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.zero import deferred, meta_parameters, shards, working_set
from deepspeed.runtime.zero.shared_checkpoint import SharedCheckpoint
from deepspeed.runtime.zero.stored_tensors import StoredTensor
from deepspeed.runtime.zero.utils import is_zero_param


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Building a model makes enough lasting objects to set off a full collection, which takes longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_free_memory() -> None:
    """glibc keeps freed tensors resident when shards lie between them, which adds up to the whole model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class PretrainedWeights:
    """The half of hf_internals.shard_loading that knows of ZeRO."""

    def __init__(self, init: Any) -> None:
        self._init = init
        self._group = init.ds_process_group
        self.device = init.local_device

    @property
    def is_constructing(self) -> bool:
        return self._init.block.loader.deferrer is not None

    @contextmanager
    def reading(self, files: list[str] | None, state_dict: dict | None,
                load_file: Callable[[str], dict]) -> Iterator[dict[str, Any]]:
        """Yields the checkpoint's tensors by key, unread."""
        meta_parameters.shard_pending_meta_modules()
        with without_garbage_collection():
            checkpoint = SharedCheckpoint(files, state_dict, load_file, self._group)
            with working_set.opened(self._group), checkpoint as tensors:
                yield tensors

    def write(self, param: Any, tensor: Any) -> None:
        with working_set.paused():
            shards.overwrite(param, shards.source_of(tensor) if torch.is_tensor(tensor) else tensor.source())
        vars(param).pop("ds_was_meta", None)
        if not isinstance(tensor, StoredTensor):
            release_free_memory()

    def touching(self) -> Any:
        """A context for code that uses parameters as if they were whole. All ranks leave it together."""
        return working_set.opened(self._group)

    @contextmanager
    def completing(self, model: nn.Module, missing: Collection[str]) -> Iterator[None]:
        """Around the model's own initialisation of what the checkpoint lacks, and the tying of its weights."""
        with self.touching():
            before = set(model.parameters())
            yield
            for param in filter(is_zero_param, model.parameters()):
                if param.ds_tensor is None:
                    with working_set.collective([param]):
                        deferred.allocate(param)
        # Its reference cycles would keep the shard of a head that has been tied until the next garbage collection.
        for param in before.difference(model.parameters()):
            if shards.is_placeholder(param):
                vars(param).update(ds_tensor=None, ds_secondary_tensor=None)
        for name, buffer in model.named_buffers():
            if name in missing:
                values = buffer.to(self.device).contiguous()
                working_set.broadcast_from_rank_0(values, self._group)
                buffer.copy_(values)

    def are_equal(self, first: Any, second: Any) -> bool:
        if is_zero_param(second) and second.ds_tensor is None:
            # Its shape in the checkpoint was another.
            return True
        if not all(shards.is_placeholder(param) and shards.is_in_memory(param) for param in (first, second)):
            return torch.equal(first, second)
        with working_set.collective([first, second]):
            same = first.ds_shape == second.ds_shape and torch.equal(first.ds_tensor,
                                                                     second.ds_tensor.to(first.ds_tensor.device))
            vote = torch.tensor([same], dtype=torch.int32, device=self.device)
            dist.all_reduce(vote, op=dist.ReduceOp.MIN, group=self._group)
            return bool(vote)
