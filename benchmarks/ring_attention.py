# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A zigzag ring for one causal document on CPUs, as the peer of gathered keys. Its tensors are B H s D.

Rank r of N holds the chunks r and 2N - 1 - r of the sequence, which evens out the work.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def own_chunks(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    rank, chunks = torch.distributed.get_rank(), tensor.chunk(2 * torch.distributed.get_world_size(), dim)
    return torch.cat((chunks[rank], chunks[-1 - rank]), dim)


def _pass_on(tensor: torch.Tensor, tag: int) -> Callable[[], torch.Tensor]:
    rank, size, received = torch.distributed.get_rank(), torch.distributed.get_world_size(), torch.empty_like(tensor)
    works: Any = (torch.distributed.isend(tensor, (rank + 1) % size,
                                          tag=tag), torch.distributed.irecv(received, (rank - 1) % size, tag=tag))
    return lambda: ([work.wait() for work in works], received)[1]


def _turns(pair: torch.Tensor) -> Iterator[tuple[torch.Tensor, slice, slice, bool]]:
    """Each rank's keys and values, with the queries that see them, those that are seen, and whether it is causal."""
    rank, size, half = torch.distributed.get_rank(), torch.distributed.get_world_size(), pair.shape[3] // 2
    for turn in range(size):
        coming, source = _pass_on(pair, 0) if turn < size - 1 else None, (rank - turn) % size
        yield pair, slice(half * (source > rank), None), slice(half if source < rank else None), source == rank
        pair = coming() if coming else pair


class RingAttention(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output, log_sum = torch.zeros_like(query), query.new_full(query.shape[:3], -torch.inf)
        for pair, queries, keys, is_causal in _turns(own := torch.stack((key, value))):
            part, part_sum = _FORWARD(query[:, :, queries], *pair[..., keys, :], 0.0, is_causal)
            output[:, :, queries].lerp_(part, (part_sum - log_sum[..., queries]).sigmoid()[..., None])
            log_sum[..., queries] = log_sum[..., queries].logaddexp(part_sum)
        ctx.save_for_backward(query, own, output, log_sum)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        query, own, output, log_sum = ctx.saved_tensors
        query_grad, coming = torch.zeros_like(query), torch.zeros_like(own).clone
        for pair, queries, keys, is_causal in _turns(own):
            found = _BACKWARD(grad[:, :, queries], query[:, :, queries], *pair[..., keys, :], output[:, :, queries],
                              log_sum[..., queries], 0.0, is_causal)
            query_grad[:, :, queries] += found[0]
            (pair_grad := coming())[..., keys, :] += torch.stack(found[1:])
            coming = _pass_on(pair_grad, 1)  # type: ignore[assignment]
        return query_grad, *coming()
