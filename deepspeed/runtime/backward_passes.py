# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells a backward that trains from one that only returns gradients, as torch.autograd.grad does."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch


def current_backward() -> int:
    """The number of the running backward, or -1. A reentrant checkpoint runs one of its own."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return current_backward() != -1


def current_node() -> Any:
    """In a parameter's hook it is the node that adds to `.grad`."""
    return torch._C._current_autograd_node()


def will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # torch refuses the question for a leaf that is an input of torch.autograd.grad, whose node does not run.
        return False


def trains(params: Iterable[torch.Tensor]) -> bool:
    """In an output's hook: whether the backward is for `.grad`, of these parameters or of whatever it reaches."""
    # That is false if the call has named its inputs, unless this output is one of them and it ends here.
    if torch.autograd._is_checkpoint_valid():
        return any(will_run(child) for child, _ in current_node().next_functions if child is not None)
    with torch.enable_grad():
        return any(
            will_run(torch.autograd.graph.get_gradient_edge(param).node) for param in params if param.requires_grad)


def first_order_only(what: str, fix: str) -> Callable[[Callable], Callable]:
    """For a Function's backward that builds no graph. once_differentiable would leave its terms out in silence."""

    def decorate(backward: Callable) -> Callable:

        @functools.wraps(backward)
        def run(ctx: Any, *grads: torch.Tensor) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError(f"A backward with create_graph=True cannot pass {what}. {fix}")
            return backward(ctx, *grads)

        return run

    return decorate


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
