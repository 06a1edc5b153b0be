# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The loss of a whole sequence, from the losses of its slices."""

import math
from typing import Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.utils import groups

from .. import parallel_state_sp
from ..data.keys import IGNORE_INDEX, LOSS_WEIGHT
from ..data.tags import tag_of
from .all_reduce import SumOfShares
from .graph import Node, split


def sequence_parallel_loss(loss: torch.Tensor,
                           shift_labels: torch.Tensor,
                           group: ProcessGroup | None = None,
                           *,
                           reduction: str = "mean",
                           ignore_index: int = IGNORE_INDEX) -> torch.Tensor:
    """The mean loss over all labelled tokens of a sequence that is split across ranks.

    The result is the same float32 scalar on every rank, ready for ``engine.backward``. It is a collective: one
    all-reduce of two numbers, nothing in backward, and no host sync. A slice with no labels adds nothing, even if its
    ``loss`` is NaN, and a sequence with no labels gives 0.

    Args:
        loss: this rank's scalar loss over its slice.
        shift_labels: the labels, of any shape, that ``loss`` was computed from. They are only counted.
        group: the sequence-parallel process group. By default the engine's, or the one that
            ``register_with_transformers`` made. With neither, the slice is the whole sequence.
        reduction: how ``loss`` combines its tokens, ``"mean"`` or ``"sum"``.
        ignore_index: the label of tokens that do not count.

    Raises:
        ValueError: if ``loss`` is not one number, or mixes a model's whole ``.loss`` with a term of the slice.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction is {reduction!r}. It says how the slice\'s loss was made: "mean" or "sum".')
    if loss.numel() != 1:
        raise ValueError(f"The loss has shape {tuple(loss.shape)}. Pass one number: its mean over the labelled "
                         'tokens, or their sum with reduction="sum".')
    tag = tag_of(shift_labels)
    if group is None and tag is not None:
        group = tag.group
    elif group is None:
        group = default_group()
    whole = whole_loss(loss, shift_labels, group, reduction=reduction, ignore_index=ignore_index)
    # Labels from engine.shard_loader bring their batch's weight.
    if tag is not None and LOSS_WEIGHT in tag.inputs:
        return _weighted_once(whole, loss, tag.inputs[LOSS_WEIGHT])
    return whole


def _weighted_once(whole: torch.Tensor, own: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if len(weights := _weights_of_terms(own)) > 1:
        raise ValueError("A model's .loss is the whole sequence's already, and has its weight. Pass only your own "
                         "term to sequence_parallel_loss, and add .loss to the result.")
    return whole if True in weights else weighted(whole, weight)


def whole_loss(loss: torch.Tensor,
               shift_labels: torch.Tensor,
               group: ProcessGroup | None,
               *,
               reduction: str = "mean",
               ignore_index: int = IGNORE_INDEX) -> torch.Tensor:
    count = (shift_labels != ignore_index).sum().to(loss.device, torch.float32, non_blocking=loss.device.type != "cpu")
    local_sum = torch.where(count > 0, loss.reshape(()).float(), 0.0)
    if reduction == "mean":
        local_sum = local_sum * count
    share = torch.stack((local_sum, count))
    total, total_count = share if group is None else SumOfShares.apply(share, group)
    return total / total_count.detach().clamp(min=1)


def weighted(loss: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """The same value, with `weight` times the gradient."""
    return loss if weight is None else _Weighted.apply(loss, weight)


class _Weighted(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        # Without labels a mean is NaN, and the weight is 0.
        return torch.where(weight > 0, loss, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad * ctx.weight, None


def weighted_result(result: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """The same for what a loss will be made from, such as rewards. It keeps its value even with a weight of 0."""
    return result if weight is None else _WeightedResult.apply(result, weight)


class _WeightedResult(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.where(ctx.weight > 0, grad * ctx.weight, 0).to(grad.dtype), None


def has_weight(loss: torch.Tensor) -> bool:
    return True in _weights_of_terms(loss) or _has_a_weighted_result(loss)


def _has_a_weighted_result(loss: torch.Tensor) -> bool:
    nodes: list[Node] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if getattr(node, "_forward_cls", None) is _WeightedResult:
            return True
        nodes += (new := {child for child, _ in node.next_functions if child is not None} - seen)
        seen |= new
    return False


def _weights_of_terms(loss: torch.Tensor) -> set[bool]:
    """For each of the numbers that `loss` is put together from, whether it has been through `weighted`."""
    nodes: list[Node] = [loss.grad_fn]
    found = set()
    for node in nodes:
        is_weighted = getattr(node, "_forward_cls", None) is _Weighted
        # A share and its count travel as a pair.
        if is_weighted or node is None or any(math.prod(output.shape) > 2 for output in node._input_metadata):
            found.add(is_weighted)
        else:
            nodes += [child for child, _ in node.next_functions if child is not None and child not in nodes]
    return found or {False}


def mean_over_ranks(loss: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """A collective. The engine sees that the result is no rank's share."""
    return SumOfShares.apply(loss.float(), group) / dist.get_world_size(group)


def is_whole(loss: torch.Tensor, group: ProcessGroup) -> bool:
    """Whether all of `loss` has been aggregated over the group."""
    joins, _, local = split(loss, group)
    return bool(joins) and not local


def default_group() -> ProcessGroup | None:
    if dist.is_initialized() and groups._get_sequence_parallel_world_size() > 1:
        return groups._get_sequence_parallel_group()
    return parallel_state_sp._SEQUENCE_PARALLEL_GROUP
