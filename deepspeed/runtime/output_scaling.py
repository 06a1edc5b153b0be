# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Divides the gradient of a plain loss.backward() by the accumulation steps once, at the engine's outputs.

One output often lies behind another, as logits lie behind a loss. What reaches it from there has been divided
already, so that part is multiplied back on its way.
"""

import functools
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch.autograd.graph import Node

from deepspeed.runtime.backward_passes import current_backward, current_node
from deepspeed.runtime.compiler import lazy_disable


@lazy_disable
def scale_once(outputs: object, scale: Callable[[torch.Tensor], torch.Tensor], steps: Callable[[], int]) -> None:
    """Hook the tensors in `outputs`, which may be nested, so that each gradient is divided once. No collective.

    Args:
        scale: divides a gradient by `steps()`, or returns the same tensor if this backward needs no scaling.
        steps: gives the gradient accumulation steps.
    """
    tensors = {id(tensor): tensor for tensor in _with_gradient(outputs)}.values()
    scaling = _Scaling(scale, steps, may_nest=len(tensors) > 1)
    for tensor in tensors:
        _marks(cast(Node, tensor.grad_fn))[scaling, tensor.output_nr] = True
        tensor.register_hook(scaling.enter)


def _marks(node: Node) -> dict:
    """torch declares this attribute as a method."""
    return cast(dict, node.metadata)


def _with_gradient(outputs: object) -> Iterator[torch.Tensor]:
    if isinstance(outputs, (tuple, list, dict)):
        for item in outputs.values() if isinstance(outputs, dict) else outputs:
            yield from _with_gradient(item)
    elif torch.is_tensor(outputs) and outputs.grad_fn is not None:
        yield outputs


class _Scaling:
    """For one forward. The graph holds it, so it holds no node: it is the key of its marks in their metadata."""

    def __init__(self, scale: Callable[[torch.Tensor], torch.Tensor], steps: Callable[[], int], *,
                 may_nest: bool) -> None:
        self._scale, self._steps, self._may_nest = scale, steps, may_nest
        # The latest backward that divided. The hooks stay on a retained graph for others too.
        self._task: int | None = None

    def enter(self, grad: torch.Tensor) -> torch.Tensor:
        scaled = self._scale(grad)
        if scaled is not grad and self._may_nest and self._steps() > 1:
            self._task = current_backward()
            self._hook_inner_uses(current_node())
        return scaled

    def _hook_inner_uses(self, root: Node) -> None:
        nodes: list[Node | None] = [root]
        while nodes:
            node = nodes.pop()
            # A parameter's node outlives the graph, and would collect marks.
            if node is None or not node.next_functions or self in _marks(node):
                continue
            _marks(node)[self] = True
            nodes += [child for child, _ in node.next_functions]
            to_output = [child is not None and (self, slot) in _marks(child) for child, slot in node.next_functions]
            if any(to_output):
                node.register_hook(functools.partial(self._undo, to_output))

    def _undo(self, to_output: list[bool], grads: tuple, _: tuple) -> tuple:
        if self._task != current_backward():
            return grads
        return tuple(grad * self._steps() if undo and grad is not None else grad
                     for grad, undo in zip(grads, to_output, strict=True))
