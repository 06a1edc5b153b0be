# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ranks tell each other about their slices in one small collective. The tensors here are on the host."""

import zlib

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist

# Enough for about 60 documents in a slice.
_CAPACITY = 256


def gather_messages(message: torch.Tensor, group: ProcessGroup, device: torch.device) -> list[torch.Tensor]:
    """Every rank's integers. Their numbers may differ, and only a long message takes a second collective."""

    def gather(values: torch.Tensor, capacity: int) -> torch.Tensor:
        mine = torch.nn.functional.pad(values, (0, capacity - len(values))).to(device, non_blocking=True)
        everyone = mine.new_empty(dist.get_world_size(group) * capacity)
        dist.all_gather_into_tensor(everyone, mine, group=group)
        return everyone.cpu().view(-1, capacity)

    counted = torch.cat((message.new_tensor([len(message)]), message))
    messages = gather(counted[:_CAPACITY], _CAPACITY)
    if (rest := int(messages[:, 0].max()) + 1 - _CAPACITY) > 0:
        messages = torch.cat((messages, gather(counted[_CAPACITY:], rest)), dim=1)
    return [theirs[1:1 + theirs[0]] for theirs in messages]


def checksum_of(*values: object) -> torch.Tensor:
    """A message that tells whether ranks have the same tensors. Of a 4-D mask it covers the last query."""

    def checksum(tensor: torch.Tensor) -> int:
        data = (tensor if tensor.ndim < 4 else tensor[:, 0, -1]).detach().cpu().contiguous()
        return zlib.crc32(data.view(-1).view(torch.uint8).numpy().data, zlib.crc32(repr(tensor.shape).encode()))

    return torch.tensor([checksum(value) if isinstance(value, torch.Tensor) else 0 for value in values], device="cpu")


def pack(values: torch.Tensor) -> torch.Tensor:
    """Positions and masks change by steady steps, so only the changes of step are listed, with their places."""
    flat = values.flatten()
    changes = flat.diff(n=2, prepend=flat.new_zeros(2))
    places = changes.nonzero()[:, 0]
    return torch.cat((places, changes[places])) if 2 * len(places) < len(flat) else flat


def unpack(message: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if len(message) == shape.numel():
        return message.view(shape)
    places, changes = message.view(2, len(message) // 2)
    return message.new_zeros(shape.numel()).index_copy(0, places, changes).cumsum(0).cumsum(0).view(shape)
