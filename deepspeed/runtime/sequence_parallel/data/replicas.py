# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Each sequence-parallel group as one data-parallel process, for code that knows nothing of slices."""

import functools
import io
import itertools
import math
import random
import socket
from typing import Any

import numpy
import torch
from torch.distributed import ProcessGroup
from torch.serialization import default_restore_location
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .. import parallel_state_sp


def ensure_groups(size: int) -> Any:
    """The mpu for groups of this size. A collective over all ranks, unless such groups exist."""
    if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is not None:
        if parallel_state_sp.get_sequence_parallel_world_size() == size:
            return parallel_state_sp
        parallel_state_sp._release_sequence_parallel_groups()
    parallel_state_sp.initialize_sequence_parallel(size)
    return parallel_state_sp


def node_size(group: ProcessGroup) -> int:
    """The most ranks of `group` for which each run of so many lies in one node. A collective."""
    hosts = [""] * dist.get_world_size(group)
    dist.all_gather_object(hosts, socket.gethostname(), group=group)
    return math.gcd(*(len(list(ranks)) for _, ranks in itertools.groupby(hosts)))


class Replicas:
    """Groups of `size` ranks. Where the ranks of a group disagree, its first rank, the leader, is right."""

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def count(self) -> int:
        return torch.distributed.get_world_size() // self.size

    @property
    def index(self) -> int:
        return torch.distributed.get_rank() // self.size

    @property
    def is_leader(self) -> bool:
        return torch.distributed.get_rank() % self.size == 0

    @property
    def group(self) -> ProcessGroup:
        """The first use is a collective over all ranks."""
        if not dist.is_initialized():
            dist.init_distributed()
        return ensure_groups(self.size).get_sequence_parallel_group()

    def broadcast(self, value: Any, *, source: int = 0) -> Any:
        """That of the group's rank `source`, with a device's tensors on this rank's. A collective of the group."""
        is_source = dist.get_rank(self.group) == source
        sent = [to_bytes(value) if is_source else b""]
        dist.broadcast_object_list(sent, src=self.index * self.size + source, group=self.group)
        return value if is_source else from_bytes(sent[0])

    def share_random_state(self, *, source: int = 0) -> None:
        """The ranks of a group then draw the same numbers, as one process would. A collective of the group."""
        accelerator = get_accelerator()
        device = None if accelerator.device_name() == "cpu" else accelerator.current_device()
        states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        python, arrays, host, on_device = self.broadcast(
            (*states, None if device is None else accelerator.get_rng_state(device)), source=source)
        random.setstate(python)
        numpy.random.set_state(arrays)
        torch.set_rng_state(host)
        if device is not None:
            accelerator.set_rng_state(on_device, device)

    def gather(self, tensor: torch.Tensor, *, is_uneven: bool = False) -> list[torch.Tensor]:
        """Each leader's tensor. A collective over all ranks.

        Args:
            is_uneven: the replicas' tensors may differ in their first dimension.
        """
        # Unlike clone, this gives an ordinary tensor for any kind.
        tensor = torch.atleast_1d(tensor.new_empty(tensor.shape).copy_(tensor.detach()))
        dist.broadcast(tensor, src=self.index * self.size, group=self.group)
        if self.count == 1:
            return [tensor]
        lengths = [len(tensor)] * self.count
        if is_uneven:
            lengths = [int(length) for length in self.gather(torch.tensor(len(tensor), device=tensor.device))]
            tensor = torch.cat((tensor, tensor.new_zeros((max(lengths) - len(tensor), *tensor.shape[1:]))))
        parts = tensor.new_empty((self.count, *tensor.shape))
        dist.all_gather_into_tensor(parts.view(-1), tensor.view(-1), group=_across(self.group))
        return [part[:length] for part, length in zip(parts, lengths, strict=True)]

    def agree_on(self, value: object) -> bool:
        """Whether all ranks have their leader's `value`, but for rounding. A collective over all ranks."""
        own, leaders = tree_leaves(value), tree_leaves(self.broadcast(value))
        answers = [None] * dist.get_world_size()
        dist.all_gather_object(answers, len(own) == len(leaders) and all(map(_is_alike, own, leaders)))
        return all(answers)

    def gather_object(self, value: object) -> list:
        """Each leader's value. A collective over all ranks."""
        values = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(values, value if self.is_leader else None)
        return values[::self.size]


def _is_alike(one: Any, other: Any) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        return one.shape == other.shape and torch.allclose(
            one.cpu().float(), other.cpu().float(), 1e-3, equal_nan=True)
    return math.isclose(one, other, rel_tol=1e-3) if type(one) is type(other) is float else numpy.array_equal(
        one, other)


@functools.cache
def _across(group: ProcessGroup) -> ProcessGroup:
    """The ranks that have this one's place in their groups. A collective over all ranks."""
    size = dist.get_world_size(group)
    return [dist.new_group(range(place, dist.get_world_size(), size)) for place in range(size)][dist.get_rank(group)]


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    """They come from a rank of this job, and may hold any object that a collator makes."""

    def place(storage: Any, location: str) -> Any:
        return default_restore_location(storage,
                                        location if location == "cpu" else get_accelerator().current_device_name())

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)
