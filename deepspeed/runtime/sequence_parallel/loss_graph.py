# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes the update the gradient of the loss value that was passed to backward, when that is the whole sequence's.

The engine sums gradients over the sequence-parallel group, which is right when each rank passes its own share. A
loss built with a differentiable all_gather or all_reduce is the whole loss on every rank, so it would be counted once
per rank. The two forms are told apart by the autograd graph, with no communication.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION
from deepspeed.utils import log_dist_once

from .loss import SumOfShares

Node = Any

# Collectives that give every rank the same value, and whose backward sums the ranks' gradients.
_FUNCTIONS = {("torch.distributed.nn.functional", name)
              for name in ("_AllGather", "_AllGatherBase", "_AllReduce", "_Broadcast")}
_FUNCTIONAL_OPS = ("c10d_functional_all_reduce", "c10d_functional_all_gather", "c10d_functional_autograd_all_gather")
_SCALE = "deepspeed_gradient_scale"


def count_loss_once(loss: torch.Tensor, sp_group: Any) -> torch.Tensor:
    """The tensor to call backward on in place of `loss`. Its value is only fit for that.

    Args:
        sp_group: the group over which the engine sums gradients. None if it averages over all ranks.
    """
    if loss.grad_fn is None or (sp_group is None and not SumOfShares.ever_used):
        return loss
    sp_size = 1 if sp_group is None else dist.get_world_size(sp_group)
    head, joins = _walk([loss.grad_fn], stop=lambda node: _is_ours(node) or _sums_gradients(node, sp_group))
    if not joins:
        return loss
    _complete_earlier_sums(joins)
    ours = [node for node in joins if _is_ours(node) and not node.sum_gradients]
    theirs = [node for node in joins if node not in ours]
    has_direct_parameters = any(map(_is_leaf, head))

    if has_direct_parameters and _share_activations(head, joins):
        # Part of the loss bypasses the collectives and differs by rank, so it is a share. Collectives of larger
        # tensors are then the model's own, as in attention over gathered keys, and their backward is right.
        whole, gathered_losses = False, [node for node in theirs if _carries_loss_values(node)]
        scales = {node: 1 / sp_size if node in gathered_losses else 1 for node in joins}
    else:
        # The whole loss is on every rank, any penalty on the weights included.
        whole, gathered_losses = bool(theirs) or has_direct_parameters, theirs
        scales = {node: sp_size if whole and node in ours else 1 for node in joins}

    for node in ours:
        # Ranks of its group that the engine takes for replicas would be averaged, not summed.
        scales[node] *= dist.get_world_size(node.group) / sp_size
    for node, scale in scales.items():
        _scale_gradient(node, scale)
    if gathered_losses:
        log_dist_once(
            f"The loss was aggregated over the {sp_size} sequence-parallel ranks with a differentiable collective, "
            f"which would make its gradient {sp_size} times too large. DeepSpeed corrects that. If your script makes "
            f'up for it already, remove that, or set "{SEQ_PARALLEL_LOSS_CORRECTION}": false in the config.',
            ranks=[0],
            level=logging.WARNING)
    return loss / sp_size if whole else loss


def _walk(roots: Iterable[Node], stop: Callable[[Node], bool]) -> tuple[set[Node], set[Node]]:
    """The nodes that `roots` reach without passing one where `stop` holds, and the nodes where they stopped."""
    passed, stops = set(), set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node is None or node in passed or node in stops:
            continue
        if stop(node):
            stops.add(node)
        else:
            passed.add(node)
            stack.extend(child for child, _ in node.next_functions)
    return passed, stops


def _complete_earlier_sums(joins: set[Node]) -> None:
    """A loss that is aggregated twice reaches the first sum with only a share of its gradient on each rank."""
    inputs = [child for node in joins for child, _ in node.next_functions]
    earlier, _ = _walk(inputs, stop=lambda node: not _carries_loss_values(node))
    for node in filter(_is_ours, joins | earlier):
        node.sum_gradients = node in earlier


def _share_activations(head: set[Node], joins: set[Node]) -> bool:
    return bool(_walk(joins, stop=lambda node: node in head and not _is_parameter(node))[1])


def _is_leaf(node: Node) -> bool:
    return not node.next_functions


def _is_parameter(node: Node) -> bool:
    """A parameter, or the cast of it that autocast shares among all its uses."""
    return _is_leaf(node) or (node.name() == "ToCopyBackward0" and _is_leaf(node.next_functions[0][0]))


def _is_ours(node: Node) -> bool:
    return getattr(node, "_forward_cls", None) is SumOfShares


def _sums_gradients(node: Node, sp_group: Any) -> bool:
    """Whether `node` is such a collective, over a group that includes all of `sp_group`."""
    function = getattr(node, "_forward_cls", None)
    if function is None or sp_group is None:
        return False
    if (function.__module__, function.__name__) in _FUNCTIONS:
        group = node.group
    elif function.__name__ == "_GatherSequenceLoss" and getattr(node, "sum_gradients", False):
        group = node.sp_group
    elif any(op in function.__name__ for op in _FUNCTIONAL_OPS):
        group = node.group_name
        if type(group) is str:
            group = torch._C._distributed_c10d._resolve_process_group(node.group_name)
    else:
        return False
    return group is None or set(dist.get_all_ranks_from_group(sp_group)) <= set(dist.get_all_ranks_from_group(group))


def _carries_loss_values(node: Node) -> bool:
    """Losses are numbers or lists of numbers. Activations have at least a token and a feature dimension."""
    return all(sum(size > 1 for size in output.shape) <= 1 for output in node._input_metadata)


def _scale_gradient(node: Node, scale: float) -> None:
    # A retained graph comes here again, so the hook is added once and reads the latest scale.
    if _SCALE not in node.metadata:
        if scale == 1:
            return
        node.register_prehook(functools.partial(_apply_scale, node.metadata))
    node.metadata[_SCALE] = scale


def _apply_scale(metadata: dict, grads: tuple) -> tuple:
    return tuple(None if grad is None else grad * metadata[_SCALE] for grad in grads)
