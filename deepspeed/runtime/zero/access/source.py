# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where the values of a ShardedTensor are."""

from collections.abc import Hashable

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.store_barrier import wait_for_all
from deepspeed.runtime.zero.sharding.working_set import broadcast_from_rank_0


class Source:
    """`prepare`, `whole` and `agree` are collectives.

    Attributes:
        name: what it is, for errors.
        key: names it alike on all ranks.
        span: this rank's elements of the flattened tensor, or None if only `whole` and `store` reach them.
        layout: sources with equal ones have the same span on every rank.
        kept: what has taken its place, since its owner got other values while the script still held these.
    """
    name: str
    key: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    group: ProcessGroup
    span: slice | None = None
    layout: Hashable = None
    kept: "Kept | None" = None
    hint = "It is sharded, so every rank must make the same call."

    def identity(self) -> Hashable:
        """Equal for sources of the same values."""
        return self.key

    def agree(self, operand: torch.Tensor) -> torch.Tensor:
        """What all ranks compute with, when each has brought an operand for a write."""
        return of_rank_0(operand, self.group)

    def check_norm(self) -> None:
        """Raises RuntimeError if the norm would differ between ranks."""

    def prepare(self, writes: bool) -> None:
        """Before each operation. Raises RuntimeError if the other ranks do not come."""
        wait_for_all(self.key, self.group, f"A use of {self.name}", self.hint)

    def looks_empty(self) -> bool:
        """Whether numel() is to be 0, as scripts expect of a released parameter."""
        return False

    def read(self) -> torch.Tensor:
        """The elements of `span`, in the dtype and on the device where they are kept. It may be a view."""
        raise NotImplementedError

    def write(self, piece: torch.Tensor) -> None:
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        """A collective. A contiguous tensor of all values."""
        if self.span is None:
            return self.read().to(self.dtype, copy=True).view(self.shape)
        return joined(self.read().to(self.dtype), self.span, self.shape, self.group).to(self.device)

    def store(self, whole: torch.Tensor) -> None:
        """Keep this rank's part of `whole`. Elements that it leaves as they were keep their precision."""
        old = self.read()
        new = whole.reshape(-1)[self.span or slice(None)].to(old.device)
        self.write(torch.where(new == old.to(new.dtype), old, new.to(old.dtype)))


class Kept(Source):
    """A copy of this rank's `piece` of `source`, which holds all of it if `span` is None."""

    def __init__(self, source: Source, piece: torch.Tensor, span: slice | None) -> None:
        self.name, self.key, self._piece, self.span = source.name, f"kept {source.key}", piece.clone(), span
        self.shape, self.dtype, self.device = source.shape, source.dtype, source.device
        self.group, self.layout = source.group, source.layout

    def identity(self) -> Hashable:
        return id(self)

    def read(self) -> torch.Tensor:
        return self._piece

    def write(self, piece: torch.Tensor) -> None:
        self._piece.copy_(piece)


def joined(piece: torch.Tensor, span: slice, shape: torch.Size, group: ProcessGroup) -> torch.Tensor:
    """A collective. The tensor of which each rank passes the elements `span`, on the accelerator."""
    whole = torch.zeros(shape.numel(), dtype=piece.dtype, device=get_accelerator().current_device_name())
    whole[span] = piece
    dist.all_reduce(whole, group=group)
    return whole.view(shape)


def of_rank_0(tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """A collective. Its values are the ones that are written, since ranks may have drawn different random numbers."""
    tensor = tensor.detach().to(get_accelerator().current_device_name()).clone(memory_format=torch.contiguous_format)
    broadcast_from_rank_0(tensor, group)
    return tensor
