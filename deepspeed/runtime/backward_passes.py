# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells a backward that trains from one that only returns gradients, as torch.autograd.grad does."""

from collections.abc import Iterable
from typing import Any

import torch


def current_backward() -> int:
    """The number of the running backward, or -1. A reentrant checkpoint runs one of its own."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return current_backward() != -1


def will_accumulate(param: torch.Tensor, accumulator: Any = None) -> bool:
    """Whether the running backward adds to the `.grad` of a parameter that is in its graph."""
    # That is so unless the call has named its inputs.
    if torch.autograd._is_checkpoint_valid():
        return True
    with torch.enable_grad():
        accumulator = accumulator or torch.autograd.graph.get_gradient_edge(param).node
    try:
        return torch._C._will_engine_execute_node(accumulator)  # type: ignore[attr-defined]
    except RuntimeError:
        # torch refuses the question for an input of torch.autograd.grad.
        return False


def trains(params: Iterable[torch.Tensor]) -> bool:
    """Whether the running backward is for `.grad`, of these parameters or of whatever it reaches."""
    return torch.autograd._is_checkpoint_valid() or any(param.requires_grad and will_accumulate(param)
                                                        for param in params)


def at_end_of_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
