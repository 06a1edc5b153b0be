# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Starts and ends the engine's part in a backward once, however many forwards it passes and however often."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from deepspeed.runtime import backward_passes
from deepspeed.runtime.base_optimizer import ZeROOptimizer

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.per_parameter.support import PerParameter


def per_parameter(engine: "DeepSpeedEngine") -> "PerParameter | None":
    return getattr(engine.optimizer, "per_parameter", None)


@contextmanager
def forward(engine: "DeepSpeedEngine") -> Iterator[None]:
    """Around the model's forward. It is a collective if the parameters that are trained have changed."""
    if (hook := engine._engine_backward.before_next_forward) is not None and torch.is_grad_enabled():
        engine._engine_backward.before_next_forward = None
        hook(engine)
    if (support := per_parameter(engine)) is None or backward_passes.in_backward():
        yield
        return
    if torch.is_grad_enabled():
        support.follow_changes()
    support.gradients.hide()
    engine._engine_backward.forwards += 1
    try:
        yield
    finally:
        engine._engine_backward.forwards -= 1
        support.gradients.show()


class EngineBackward:
    """Methods are passed the engine, so that no cycle keeps it alive.

    Attributes:
        trains: whether the latest backward that reached the engine's outputs was for `.grad`.
        forwards: how many of the model's are running.
        micro_step, global_step: the engine's counts at the latest backward that trained.
        before_next_forward: is called once, before a forward that has gradients enabled.
    """

    def __init__(self) -> None:
        self.trains = True
        self.forwards = 0
        self.micro_step: int | None = None
        self.global_step: int | None = None
        self.before_next_forward: Callable[[DeepSpeedEngine], None] | None = None
        self._number = -1

    def begin(self, engine: "DeepSpeedEngine") -> bool:
        """When a backward reaches a forward's output. Returns whether the engine's prologue is to run."""
        if (number := backward_passes.current_backward()) == self._number:
            return False
        self._number, self.trains = number, backward_passes.trains(engine.module.parameters())
        optimizer = engine.optimizer
        if not self.trains:
            if engine.zero_optimization_partition_weights():
                offload = getattr(optimizer, "parameter_offload", optimizer)
                backward_passes.at_end_of_backward(offload.release_backward_leftovers)
            return False
        self.micro_step, self.global_step = engine.micro_steps, engine.global_steps
        if (support := per_parameter(engine)) is not None:
            support.check_can_train()
            support.gradients.before_backward()
        if isinstance(optimizer, ZeROOptimizer) and not optimizer._backward_active_depth:
            # No forward has come since the last backward if that retained its graph.
            optimizer.clear_backward_seen_flag()
        return True

    def divide_other_leaves(self, engine: "DeepSpeedEngine") -> bool:
        """At each output. Returns False if the output's own gradient must be divided by the accumulation steps.

        The parameters that a ZeRO optimizer holds divide theirs. This does it for other leaves, such as an input.
        """
        if (support := per_parameter(engine)) is None:
            return False
        nodes = [backward_passes.current_node()] if (divisor := support.gradients.divisor()) > 1 else []
        while nodes:
            node: Any = nodes.pop()
            if node is None or node.metadata.get(self) == self._number:
                continue
            node.metadata[self] = self._number
            nodes += [child for child, _ in node.next_functions]
            if hasattr(node, "variable") and not hasattr(node.variable, "ds_gradients"):
                handle = node.register_prehook(lambda grads: (None if grads[0] is None else grads[0] / divisor, ))
                backward_passes.at_end_of_backward(handle.remove)
        return True

    def end(self, engine: "DeepSpeedEngine") -> None:
        if (support := per_parameter(engine)) is not None:
            # Or a gradient that comes before the next backward has reached an output would resume this one.
            engine.optimizer._backward_seen_this_step = False
            support.gradients.after_backward(engine.is_gradient_accumulation_boundary())
