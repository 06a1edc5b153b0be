# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Rotary embeddings that pick their frequencies by the highest position, such as dynamic NTK and LongRoPE."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import models
from deepspeed.utils.patching import Handle

from ...context import SequenceContext
from .wrapping import wrap_forward


class LengthDependentRope:
    """The highest position lies on another rank. It is added as one more token, and taken off the result."""

    mixes_tokens = False

    def matches(self, module: nn.Module) -> bool:
        return models.is_length_dependent_rotary(module)

    def install(self, module: nn.Module) -> Handle:
        return wrap_forward(module, _with_highest_position)


def _with_highest_position(context: SequenceContext, forward: Callable, /, *args: object, **kwargs: object) -> Any:
    bound = inspect.signature(forward).bind(*args, **kwargs)
    positions = bound.arguments["position_ids"]
    highest = positions.max().reshape(1)
    dist.all_reduce(highest, op=dist.ReduceOp.MAX, group=context.group)
    bound.arguments["position_ids"] = torch.cat((positions, highest.expand(*positions.shape[:-1], 1)), dim=-1)
    return tree_map_only(torch.Tensor, lambda result: result[..., :-1, :], forward(*bound.args, **bound.kwargs))
