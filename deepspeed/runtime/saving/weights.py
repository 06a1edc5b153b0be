# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Brings a model's tensors to rank 0, a bounded chunk at a time. All ranks make the same calls.

Rank 0 writes between two chunks, so the others wait for it before they enter the next collective.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm import host_sync
from deepspeed.comm.errors import DeferredError
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.utils import is_zero_param

BUFFER_BYTES = 16 << 20
_OPERATION = "Saving the weights"


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a ZeRO-3 parameter that the script has not gathered."""
    return is_zero_param(tensor) and not shards.is_gathered_by_user(tensor)


@dataclass
class Weight:
    """A tensor of the model, sharded or not."""
    tensor: Any

    @property
    def spec(self) -> torch.Tensor:
        """A meta tensor with its full shape and its dtype."""
        shape = self.tensor.ds_shape if is_sharded(self.tensor) else self.tensor.shape
        return torch.empty(shape, dtype=self.tensor.dtype, device="meta")

    def chunks(self) -> Iterator[tuple[int, torch.Tensor]]:
        """On rank 0, elements with the flat index of the first. A collective if the tensor is sharded.

        A chunk lasts until the next is asked for. Other ranks get none, but must iterate too.
        """
        param, is_writer = self.tensor, dist.get_rank() == 0
        if not is_sharded(param):
            yield from [(0, param.detach())] if is_writer else []
        elif not shards.is_in_memory(param):
            host_sync.wait_for_rank_0(_OPERATION)
            with deepspeed.zero.GatheredParameters(param):
                yield from [(0, param.detach())] if is_writer else []
                host_sync.wait_for_rank_0(_OPERATION)
        elif param.ds_numel:
            yield from self._gathered_chunks(param.ds_tensor.detach(), is_writer)

    def full_tensor(self) -> torch.Tensor | None:
        """A copy with the full shape on rank 0, and None elsewhere. A collective if the tensor is sharded."""
        whole = torch.empty_like(self.spec, device=self.tensor.device) if dist.get_rank() == 0 else None
        for start, chunk in self.chunks():
            assert whole is not None
            whole.view(-1)[start:start + chunk.numel()].view(chunk.shape).copy_(chunk)
        return whole

    def _gathered_chunks(self, shard: torch.Tensor, is_writer: bool) -> Iterator[tuple[int, torch.Tensor]]:
        group, device = self.tensor.ds_process_group, get_accelerator().current_device_name()
        ranks = dist.get_world_size(group)
        step = min(len(shard), max(1, BUFFER_BYTES // ranks // shard.element_size()))
        buffer = torch.empty(ranks * step, dtype=shard.dtype, device=device)
        for begin in range(0, len(shard), step):
            part = shard[begin:begin + step].to(device)
            parts = buffer[:ranks * len(part)]
            host_sync.wait_for_rank_0(_OPERATION)
            # NCCL gathers to one rank over point-to-point links, whose buffers it would have to allocate now.
            dist.all_gather_into_tensor(parts.view(torch.uint8), part.view(torch.uint8), group=group)
            for rank, row in enumerate(parts.view(ranks, -1) if is_writer else ()):
                start = rank * len(shard) + begin
                yield start, row[:max(0, self.tensor.ds_numel - start)]


@dataclass
class ComputedWeight:
    """One of the tensors that `compute` makes on rank 0 from a whole copy of `module`."""
    spec: torch.Tensor
    key: str
    module: nn.Module
    compute: Callable[[nn.Module], dict[str, torch.Tensor]]
    errors: DeferredError

    def chunks(self) -> Iterator[tuple[int, torch.Tensor]]:
        """As Weight.chunks, in one chunk."""
        if (whole := self.full_tensor()) is not None:
            yield 0, whole

    def full_tensor(self) -> torch.Tensor | None:
        """As Weight.full_tensor. An error on rank 0 is kept in `errors`, and gives None."""
        copies: dict = {id(param): Weight(param).full_tensor() for param in self.module.parameters()}
        if dist.get_rank() == 0 and self.errors.error is None:
            with self.errors, torch.no_grad():
                memo: dict = {key: nn.Parameter(whole, requires_grad=False) for key, whole in copies.items()}
                return self.compute(copy.deepcopy(self.module, memo))[self.key].to(self.spec.dtype)
        return None
