# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The parts of a model outside attention that need to know about the whole sequence."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from deepspeed import comm as dist

from .layout import gather_sequence, own_slice


def rotary_for_whole_length(forward: Callable, group: Any, args: tuple, kwargs: dict) -> Any:
    """Run a rotary embedding that picks its frequencies by the highest position, which lies on another rank.

    That position is added as one more token, and taken off the result.
    """
    bound = inspect.signature(forward).bind(*args, **kwargs)
    positions = bound.arguments["position_ids"]
    highest = positions.max().reshape(1)
    dist.all_reduce(highest, op=dist.ReduceOp.MAX, group=group)
    bound.arguments["position_ids"] = torch.cat((positions, highest.expand(*positions.shape[:-1], 1)), dim=-1)
    return tree_map_only(torch.Tensor, lambda result: result[..., :-1, :], forward(*bound.args, **bound.kwargs))


def gather_router_logits(output: Any, group: Any) -> tuple | None:
    """Put the whole sequence's router logits in a backbone's output, and return the slice's.

    The model's own balancing loss, which is not a mean over tokens, is then that of the whole sequence.
    """
    own = getattr(output, "router_logits", None)
    if not own or not all(map(torch.is_tensor, own)):
        return None
    output["last_hidden_state"], *whole = _GatherTokens.apply(group, output["last_hidden_state"], *own)
    output["router_logits"] = tuple(whole)
    return own


class _GatherTokens(torch.autograd.Function):
    """Gathers tensors whose rows and tokens are flattened into one dimension, the last but one.

    The hidden states pass through untouched. They make sure that every rank comes here in backward.
    """

    @staticmethod
    def forward(ctx: Any, group: Any, hidden_BsD: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.group, ctx.rows = group, len(hidden_BsD)
        ctx.flat = [tensor.shape[:2] != hidden_BsD.shape[:2] or tensor.ndim == 2 for tensor in tensors]
        whole = [
            gather_sequence(tensor.unflatten(-2, (ctx.rows, -1)), group, -2).flatten(-3, -2)
            if flat else gather_sequence(tensor, group) for tensor, flat in zip(tensors, ctx.flat, strict=True)
        ]
        return hidden_BsD.view_as(hidden_BsD), *whole

    @staticmethod
    def backward(ctx: Any, hidden_grad: torch.Tensor, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        own = []
        for grad, flat in zip(grads, ctx.flat, strict=True):
            total = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=ctx.group)
            mine = own_slice(total.unflatten(-2,
                                             (ctx.rows, -1)), ctx.group, -2).flatten(-3, -2) if flat else own_slice(
                                                 total, ctx.group)
            own.append(mine.clone())
        return None, hidden_grad, *own
