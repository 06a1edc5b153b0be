# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes the update the gradient of the loss value that was passed to backward, when that is the whole sequence's.

The engine sums gradients over the sequence-parallel group, which is right when each rank passes its own share. A
loss built with a differentiable all_gather or all_reduce is the whole loss on every rank, so it would be counted once
per rank. The two forms are told apart by the autograd graph, with no communication.
"""

import functools
import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION
from deepspeed.utils import log_dist_once

from .loss import SumOfShares
from .loss_division import Division, LossGraph, children

Node = Any

# Collectives that give every rank the same value, and whose backward sums the ranks' gradients.
_FUNCTIONS = {("torch.distributed.nn.functional", name)
              for name in ("_AllGather", "_AllGatherBase", "_AllReduce", "_Broadcast")}
_FUNCTIONAL_OPS = ("c10d_functional_all_reduce", "c10d_functional_all_gather", "c10d_functional_autograd_all_gather")
# Keys in a node's metadata.
_SCALES, _OUTPUT, _BESIDE = "deepspeed_gradient_scales", "deepspeed_model_output", "deepspeed_beside_sum"


def mark_activations(outputs: Any) -> None:
    """Note what a forward returned. The graph holds no data, so it would look like a penalty on the weights."""
    for output in tree_leaves(outputs):
        if torch.is_tensor(output) and output.grad_fn is not None:
            node: Node = output.grad_fn
            node.metadata[_OUTPUT] = True


def mark_beside(whole_loss: torch.Tensor, logits: torch.Tensor | None) -> None:
    """A script may drop a whole loss on a rank without labels, and use zero times these logits in its place."""
    if logits is None or logits.grad_fn is None or whole_loss.grad_fn is None:
        return
    _, (own, ) = _walk([whole_loss.grad_fn], stop=_is_ours)
    node: Node = logits.grad_fn
    node.metadata[_BESIDE] = _StandIn(weakref.ref(own), own.group, own._input_metadata[0].shape)


def count_loss_once(loss: torch.Tensor,
                    sp_group: Any,
                    *,
                    correct_collectives: bool = True,
                    division: Division | None = None,
                    steps: int = 1,
                    scale_wrt_gas: bool | None = None) -> torch.Tensor:
    """The tensor to call backward on in place of `loss`. Its value is only fit for that.

    Args:
        sp_group: the group over which the engine sums gradients. None if it averages over all ranks.
        correct_collectives: False leaves a loss that uses torch's collectives as it is.
        division: if given, so does a script's own division by the group's size.
        steps: the accumulation steps.
        scale_wrt_gas: True if `loss` is the engine's division by them, False if the script sees to that, and None if
            backward will.
    """
    if loss.grad_fn is None or (sp_group is None and not SumOfShares.ever_used):
        return loss
    sp_size = 1 if sp_group is None else dist.get_world_size(sp_group)
    joins, behind, local = _split(loss, sp_group)
    if not joins:
        return loss
    _complete_earlier_sums(joins, behind)

    terms = _whole_terms(local)
    roots = [node.next_functions[index][0] for node, index in terms] if local else [loss.grad_fn]
    _, whole = _walk(roots, stop=joins.__contains__)
    ours = {node for node in joins if _is_ours(node) and not node.sum_gradients}
    # A script for 0.20.3 has none of our sums.
    if division is not None and whole and not any(map(_is_ours, whole)):
        sizes = {node: dist.get_world_size(_group_of(node)) for node in whole}
        given = children(loss.grad_fn)[0] if scale_wrt_gas else loss.grad_fn
        graph = LossGraph(given, sizes, _OUTPUT, sp_group, sp_size, steps, scale_wrt_gas is False)
        if division.makes_up_for_overcount(graph):
            correct_collectives = False
            log_dist_once(
                f"The script divides its aggregated loss by {sp_size}, which makes up for the overcount of the "
                "differentiable collective, so DeepSpeed does not correct that again. If the division is part of the "
                f'loss, set "{SEQ_PARALLEL_LOSS_CORRECTION}": true in the config.',
                ranks=[0],
                level=logging.WARNING)
    if whole - ours and not correct_collectives:
        whole = set()
    elif whole - ours:
        log_dist_once(
            f"The loss was aggregated over the {sp_size} sequence-parallel ranks with a differentiable collective, "
            f"which would make its gradient {sp_size} times too large. DeepSpeed corrects that. If your script makes "
            f'up for it already, remove that, or set "{SEQ_PARALLEL_LOSS_CORRECTION}": false in the config.',
            ranks=[0],
            level=logging.WARNING)

    for node, index in terms:
        _scale_gradient(node, index, 1 / sp_size if whole else 1)
    for node in ours:
        # Its backward does not sum over its group, as that of torch's collectives does.
        _scale_gradient(node, 0, dist.get_world_size(node.group) / (1 if node in whole else sp_size))
    return loss / sp_size if whole and not local else loss


def is_whole(loss: torch.Tensor, sp_group: Any) -> bool:
    """Whether all of `loss` has been aggregated over the group."""
    joins, _, local = _split(loss, sp_group)
    return bool(joins) and not local


def _split(loss: torch.Tensor, sp_group: Any) -> tuple[set[Node], set[Node], set[Node]]:
    """The last collectives in the graph, the nodes behind them, and the nodes after them that differ by rank."""
    head, joins = _walk([loss.grad_fn], stop=lambda node: _is_ours(node) or _sums_gradients(node, sp_group))
    behind, _ = _walk([child for node in joins for child in children(node)], stop=lambda _: False)
    return joins, behind, _local_nodes(head, joins, behind) if joins else set()


def _local_nodes(head: set[Node], joins: set[Node], behind: set[Node]) -> set[Node]:
    """The nodes of `head` whose values differ by rank, since activations reach them past the collectives."""
    parents = defaultdict(list)
    for node in head:
        for child in children(node):
            parents[child].append(node)
    joined, _ = _walk(joins, stop=lambda _: False, neighbours=parents.__getitem__)
    activations = [
        node for node in head - joined if _OUTPUT in node.metadata or (node in behind and not _is_parameter(node))
    ]
    return _walk(activations, stop=lambda _: False, neighbours=parents.__getitem__)[0]


def _whole_terms(local: set[Node]) -> list[tuple[Node, int]]:
    """The inputs at which a number that all ranks share is added to a local one.

    A collective that meets local values in any other way is the model's own, as in attention over gathered keys, and
    its backward is right.
    """
    return [(node, index) for node in local
            if node.name().startswith(("AddBackward", "SubBackward", "StackBackward")) and all(
                child is None or math.prod(child._input_metadata[slot].shape) == 1
                for child, slot in node.next_functions) for index, (child, _) in enumerate(node.next_functions)
            if child is not None and child not in local]


def _walk(roots: Iterable[Node],
          stop: Callable[[Node], bool],
          neighbours: Callable[[Node], list[Node]] = children) -> tuple[set[Node], set[Node]]:
    """The nodes that `roots` reach without passing one where `stop` holds, and the nodes where they stopped."""
    passed, stops = set(), set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node in passed or node in stops:
            continue
        if stop(node):
            stops.add(node)
        else:
            passed.add(node)
            stack.extend(neighbours(node))
    return passed, stops


def _complete_earlier_sums(joins: set[Node], behind: set[Node]) -> None:
    """A loss that is aggregated twice reaches the first sum with only a share of its gradient on each rank."""
    for node in joins | behind:
        if _is_ours(node):
            node.sum_gradients = node in behind
        elif (stand_in := node.metadata.get(_BESIDE)) and stand_in.own() not in joins | behind:
            del node.metadata[_BESIDE]
            node.register_prehook(stand_in.take_part)


class _StandIn(NamedTuple):
    """Joins the backward all-reduce of a sum that the other ranks have in their graphs and this one has not."""
    own: Callable[[], Node]
    group: Any
    shape: list[int]

    def take_part(self, grads: tuple) -> None:
        device = next(grad for grad in grads if grad is not None).device
        dist.all_reduce(torch.zeros(self.shape, dtype=torch.float32, device=device), group=self.group)


def _is_leaf(node: Node) -> bool:
    return not node.next_functions


def _is_parameter(node: Node) -> bool:
    """A parameter, or the cast of it that autocast shares among all its uses."""
    return _is_leaf(node) or (node.name() == "ToCopyBackward0" and _is_leaf(node.next_functions[0][0]))


def _is_ours(node: Node) -> bool:
    return getattr(node, "_forward_cls", None) is SumOfShares


def _sums_gradients(node: Node, sp_group: Any) -> bool:
    """Whether `node` is such a collective, over a group that includes all of `sp_group`."""
    if sp_group is None or (group := _group_of(node)) is None:
        return False
    # dist.get_all_ranks_from_group never returns for the world.
    ranks_of = torch.distributed.get_process_group_ranks
    return set(ranks_of(sp_group)) <= set(ranks_of(group))


def _group_of(node: Node) -> Any:
    """None unless `node` is such a collective."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return None
    if (function.__module__, function.__name__) in _FUNCTIONS:
        group = node.group
    elif function.__name__ == "_GatherSequenceLoss" and getattr(node, "sum_gradients", False):
        group = node.sp_group
    elif any(op in function.__name__ for op in _FUNCTIONAL_OPS):
        group = node.group_name
        if type(group) is str:
            group = torch._C._distributed_c10d._resolve_process_group(node.group_name)
    else:
        return None
    return dist.get_world_group() if group is None else group


def _scale_gradient(node: Node, index: int, scale: float) -> None:
    """Scale what `node` sends back to its input number `index`."""
    # A retained graph comes here again, so the hook is added once and reads the latest scales.
    if _SCALES not in node.metadata:
        node.metadata[_SCALES] = {}
        node.register_hook(functools.partial(_apply_scales, node.metadata[_SCALES]))
    node.metadata[_SCALES][index] = scale


def _apply_scales(scales: dict[int, float], grads: tuple, _: tuple) -> tuple:
    return tuple(None if grad is None else grad * scales.get(index, 1) for index, grad in enumerate(grads))
