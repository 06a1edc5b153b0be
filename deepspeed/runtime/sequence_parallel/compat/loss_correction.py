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
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION
from deepspeed.utils import log_dist_once

from ..loss.all_reduce import SumOfShares
from ..loss.graph import STAND_IN, Node, is_sum_of_shares, split, walk

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine

_SCALES = "deepspeed_gradient_scales"


class LossCorrection:
    """One engine's. Call it with each loss, to get the tensor to call backward on. That value is only fit for this."""

    def __init__(self) -> None:
        # The micro-step at which the engine last summed whole gradients in place, as it does without ZeRO.
        self.summed_at_step: int | None = None
        # Tells whether a script has made up for the overcount itself.
        self.is_compensated: Callable[..., bool] = lambda *_: False
        # Divides a loss that all ranks are known to have whole, and otherwise gives None.
        self.average: Callable[[torch.Tensor], torch.Tensor | None] = lambda _: None

    def __call__(self,
                 engine: "DeepSpeedEngine",
                 loss: torch.Tensor,
                 scale_wrt_gas: bool | None = None) -> torch.Tensor:
        group = engine.seq_parallel_group if engine.sequence_parallel_size > 1 else None
        if group is not None and self.summed_at_step == engine.micro_steps:
            _back_to_shares(engine)
        self.summed_at_step = None

        def should_correct(collectives: set[Node]) -> bool:
            if engine._config._param_dict.get(SEQ_PARALLEL_LOSS_CORRECTION) is not None:
                return engine._config.seq_parallel_loss_correction
            return not self.is_compensated(engine, loss, collectives, scale_wrt_gas)

        if (averaged := self.average(loss)) is not None:
            return count_loss_once(averaged, None)
        return count_loss_once(loss, group, should_correct)


def count_loss_once(loss: torch.Tensor,
                    sp_group: ProcessGroup | None,
                    should_correct: Callable[[set[Node]], bool] = lambda _: True) -> torch.Tensor:
    """`sp_group` is the one over which the engine sums gradients, or None if it averages over all ranks."""
    if loss.grad_fn is None or (sp_group is None and not SumOfShares.ever_used):
        return loss
    sp_size = 1 if sp_group is None else dist.get_world_size(sp_group)
    joins, behind, local = split(loss, sp_group)
    if not joins:
        return loss
    _complete_earlier_sums(joins, behind)

    terms = _whole_terms(local)
    roots = [node.next_functions[index][0] for node, index in terms] if local else [loss.grad_fn]
    _, whole = walk(roots, stop=joins.__contains__)
    ours = {node for node in joins if is_sum_of_shares(node) and not node.sum_gradients}
    if whole - ours and not should_correct(whole):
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


def _complete_earlier_sums(joins: set[Node], behind: set[Node]) -> None:
    """A loss that is aggregated twice reaches the first sum with only a share of its gradient on each rank."""
    for node in joins | behind:
        if is_sum_of_shares(node):
            node.sum_gradients = node in behind
        elif (stand_in := node.metadata.get(STAND_IN)) and stand_in.own() not in joins | behind:
            del node.metadata[STAND_IN]
            node.register_prehook(stand_in.take_part)


def _scale_gradient(node: Node, index: int, scale: float) -> None:
    """Scale what `node` sends back to its input number `index`."""
    # A retained graph comes here again, so the hook is added once and reads the latest scales.
    if _SCALES not in node.metadata:
        node.metadata[_SCALES] = {}
        node.register_hook(functools.partial(_apply_scales, node.metadata[_SCALES]))
    node.metadata[_SCALES][index] = scale


def _apply_scales(scales: dict[int, float], grads: tuple, _: tuple) -> tuple:
    return tuple(None if grad is None else grad * scales.get(index, 1) for index, grad in enumerate(grads))


def _back_to_shares(engine: "DeepSpeedEngine") -> None:
    """A second backward before the step would sum the first one's sum over the group again."""
    if hasattr(engine.optimizer, "get_grads_for_reduction"):
        grads = engine.optimizer.get_grads_for_reduction()[0]
    else:
        grads = [
            param.grad for param in engine.module.parameters() if param.grad is not None and not is_moe_param(param)
        ]
    for grad in grads:
        grad.div_(engine.sequence_parallel_size)
