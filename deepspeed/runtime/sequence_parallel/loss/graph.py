# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds where in a loss's autograd graph the ranks' shares are put together. It needs no communication."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist

from .all_reduce import SumOfShares

# torch's own type lacks what a node saves.
Node: TypeAlias = Any

# Collectives that give every rank the same value, and whose backward sums the ranks' gradients.
_FUNCTIONS = {("torch.distributed.nn.functional", name)
              for name in ("_AllGather", "_AllGatherBase", "_AllReduce", "_Broadcast")}
_FUNCTIONAL_OPS = ("c10d_functional_all_reduce", "c10d_functional_all_gather", "c10d_functional_autograd_all_gather")
# Keys in a node's metadata.
OUTPUT, STAND_IN = "deepspeed_model_output", "deepspeed_stand_in"


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def mark_activations(outputs: object) -> None:
    """Note what a forward returned. The graph holds no data, so it would look like a penalty on the weights."""
    for output in tree_leaves(outputs):
        if torch.is_tensor(output) and output.grad_fn is not None:
            node: Node = output.grad_fn
            node.metadata[OUTPUT] = True


def split(loss: torch.Tensor, sp_group: ProcessGroup | None) -> tuple[set[Node], set[Node], set[Node]]:
    """The last collectives in the graph, the nodes behind them, and the nodes after them that differ by rank."""
    head, joins = walk([loss.grad_fn], stop=lambda node: is_sum_of_shares(node) or _sums_gradients(node, sp_group))
    behind, _ = walk([child for node in joins for child in children(node)], stop=lambda _: False)
    return joins, behind, _local_nodes(head, joins, behind) if joins else set()


def _local_nodes(head: set[Node], joins: set[Node], behind: set[Node]) -> set[Node]:
    """The nodes of `head` whose values differ by rank, since activations reach them past the collectives."""
    parents = defaultdict(list)
    for node in head:
        for child in children(node):
            parents[child].append(node)
    joined, _ = walk(joins, stop=lambda _: False, neighbours=parents.__getitem__)
    activations = [
        node for node in head - joined if OUTPUT in node.metadata or (node in behind and not _is_parameter(node))
    ]
    return walk(activations, stop=lambda _: False, neighbours=parents.__getitem__)[0]


def walk(roots: Iterable[Node],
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


def _is_parameter(node: Node) -> bool:
    """A parameter, or the cast of it that autocast shares among all its uses."""
    return not node.next_functions or (node.name() == "ToCopyBackward0" and not children(children(node)[0]))


def is_sum_of_shares(node: Node) -> bool:
    return getattr(node, "_forward_cls", None) is SumOfShares


def _sums_gradients(node: Node, sp_group: ProcessGroup | None) -> bool:
    """Whether `node` is such a collective, over a group that includes all of `sp_group`."""
    if sp_group is None or (group := group_of(node)) is None:
        return False
    # dist.get_all_ranks_from_group never returns for the world.
    ranks_of = torch.distributed.get_process_group_ranks
    return set(ranks_of(sp_group)) <= set(ranks_of(group))


def group_of(node: Node) -> ProcessGroup | None:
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
