# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gathers parameters for the graph that a backward with create_graph=True builds, as a gradient penalty has.

That graph passes no module's hooks. Each of its nodes needs what was gathered for the node that made it.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from deepspeed.runtime.backward_passes import at_end_of_backward, current_node
from deepspeed.runtime.zero.access import weights
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter, has_shard

_SEEN, _FOLLOWED = "deepspeed_first_order", "deepspeed_second_order"


class SecondOrder:
    """For the parameters of one model. It holds those of one node at a time."""

    def __init__(self, params: list[ZeroParameter]) -> None:
        self._params = params
        self._held: list[ZeroParameter] = []

    def follow(self, root: Any) -> None:
        """Call it from a hook of a backward that builds a graph, before `root` runs."""
        for node in _walk([root]):
            node.register_hook(self._after)

    def _after(self, grads: tuple, _: tuple) -> None:
        if not torch.is_grad_enabled():
            return
        needed = self._held + [param for param in self._params if param.ds_active_sub_modules]
        made = list(_walk(grad.grad_fn for grad in grads if grad is not None))
        for node in made:
            node.register_hook(self._after)
        # The new graph also leads back into the middle of the old one.
        for node in (*made, current_node()):
            if _FOLLOWED not in node.metadata:
                node.metadata[_FOLLOWED] = True
                node.register_prehook(functools.partial(self._hold, needed))

    def _hold(self, needed: list[ZeroParameter], _: tuple) -> None:
        wanted = set(needed)
        self._release([param for param in self._held if param not in wanted])
        if missing := [param for param in dict.fromkeys(needed) if not shards.is_available(param)]:
            if not self._held:
                at_end_of_backward(lambda: self._release(self._held))
            missing[0].all_gather(missing)
            self._held = self._held + missing

    def _release(self, params: list[ZeroParameter]) -> None:
        for param in params:
            if shards.is_available(param) and not param.ds_active_sub_modules:
                param.partition()
        released = set(params)
        self._held = [param for param in self._held if param not in released]


def _walk(roots: Iterable[Any]) -> Iterator[Any]:
    """The nodes that have not been seen, without the leaves."""
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node is None or _SEEN in node.metadata:
            continue
        if hasattr(node, "variable"):
            if has_shard(node.variable):
                weights.keep_shape(node)
            continue
        node.metadata[_SEEN] = True
        stack += [child for child, _ in node.next_functions]
        yield node
