# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The loss of a whole sequence, from the losses of its shards."""

import math
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.utils import groups

from . import parallel_state_sp
from .layout import tag_of

IGNORE_INDEX = -100
LOSS_WEIGHT = "loss_weight"


def sequence_parallel_loss(loss: torch.Tensor,
                           shift_labels: torch.Tensor,
                           group: Any = None,
                           *,
                           reduction: str = "mean",
                           ignore_index: int = IGNORE_INDEX) -> torch.Tensor:
    """The mean loss over all labelled tokens of a sequence that is split across ranks.

    The result is the same float32 scalar on every rank, ready for ``engine.backward``. It costs one all-reduce of
    two numbers, nothing in backward, and no host sync. A shard with no labels adds nothing, even if its ``loss`` is
    NaN, and a sequence with no labels gives 0.

    Args:
        loss: this rank's scalar loss over its shard.
        shift_labels: the labels that ``loss`` was computed from. They are only counted.
        group: the sequence-parallel process group. By default the engine's, or the one that
            ``register_with_transformers`` made. With neither, the shard is the whole sequence.
        reduction: how ``loss`` combines its tokens, ``"mean"`` or ``"sum"``.
        ignore_index: the label of tokens that do not count.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction is {reduction!r}. It says how the shard\'s loss was made: "mean" or "sum".')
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
               group: Any,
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


def has_weight(loss: torch.Tensor) -> bool:
    return True in _weights_of_terms(loss)


def _weights_of_terms(loss: torch.Tensor) -> set[bool]:
    """For each of the numbers that `loss` is put together from, whether it has been through `weighted`."""
    nodes: list[Any] = [loss.grad_fn]
    found = set()
    for node in nodes:
        is_weighted = getattr(node, "_forward_cls", None) is _Weighted
        # A share and its count travel as a pair.
        if is_weighted or node is None or any(math.prod(output.shape) > 2 for output in node._input_metadata):
            found.add(is_weighted)
        else:
            nodes += [child for child, _ in node.next_functions if child is not None and child not in nodes]
    return found or {False}


class SumOfShares(torch.autograd.Function):
    """An all-reduce whose gradient stays on its rank. The engine sums the ranks' gradients, completing it."""

    # Until it is, an engine without sequence parallelism need not look for it in the graph.
    ever_used = False

    @staticmethod
    def forward(ctx: Any, share: torch.Tensor, group: Any) -> torch.Tensor:
        SumOfShares.ever_used = True
        ctx.group, ctx.sum_gradients = group, False
        return _summed(share, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(grad, ctx.group) if ctx.sum_gradients else grad, None


def _summed(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    total = tensor.clone()
    # The back end's thread holds its argument for a while, and would hold the graph that `total` joins.
    dist.all_reduce(total.detach(), group=group)
    return total


def default_group() -> Any:
    if dist.is_initialized() and groups._get_sequence_parallel_world_size() > 1:
        return groups._get_sequence_parallel_group()
    return parallel_state_sp._SEQUENCE_PARALLEL_GROUP
