# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether a script has divided its gathered loss by the sequence-parallel size, as 0.20.3 needed.

The same division also takes a mean over ranks, or over accumulation steps. It makes up for the overcount only if
what it divides is a mean already.
"""

import enum
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.comm.flags import all_reduce_any
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION
from deepspeed.utils import log_dist_once

from ..loss.graph import OUTPUT, Node, children, group_of, is_sum_of_shares

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine

_SAME_VALUE = ("Neg", "ToCopy", "Clone", "View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Unbind", "Stack", "Cat",
               "Where", "MaskedFill")


class _Reading(enum.Enum):
    """Of one term of the loss. The values of the doubtful ones say what else the division could be."""
    # COUNTED is divided by a tensor, and not by the size.
    UNDIVIDED, COUNTED, MADE_UP_FOR, MEAN_OF_RANKS = range(4)
    STEPS = "a division by the accumulation steps"
    REPLICAS = "a mean over the replicas"
    COEFFICIENT = "a coefficient of the loss"
    MEAN = "a part of a mean"


class DivisionDetector:
    """For LossCorrection. Reads an engine's first such loss: later a count of labels may equal the size by chance."""

    def __init__(self) -> None:
        self._compensates: bool | None = None

    def __call__(self, engine: "DeepSpeedEngine", loss: torch.Tensor, collectives: set[Node],
                 scale_wrt_gas: bool | None) -> bool:
        """A collective at first, which raises on all ranks of the group if the graph could mean either.

        Args:
            scale_wrt_gas: True if `loss` is the engine's division by the accumulation steps, False if the script sees
                to that, and None if backward will.
        """
        # A script for 0.20.3 has none of our sums.
        if any(map(is_sum_of_shares, collectives)):
            return False
        size = engine.sequence_parallel_size
        if self._compensates is None:
            self._compensates = LossGraph(
                children(loss.grad_fn)[0] if scale_wrt_gas else loss.grad_fn, {
                    node: dist.get_world_size(group_of(node))
                    for node in collectives
                }, engine.seq_parallel_group, size, engine.gradient_accumulation_steps(), scale_wrt_gas
                is False).makes_up_for_overcount()
        if self._compensates:
            log_dist_once(
                f"The script divides its aggregated loss by {size}, which makes up for the overcount of the "
                "differentiable collective, so DeepSpeed does not correct that again. If the division is part of the "
                f'loss, set "{SEQ_PARALLEL_LOSS_CORRECTION}": true in the config.',
                ranks=[0],
                level=logging.WARNING)
        return self._compensates


@dataclass
class LossGraph:
    """The nodes between `loss` and `joins`, which maps its collectives to their numbers of ranks.

    Args:
        steps: the accumulation steps.
        script_divides: the script divides by them, or by the length of a shorter window, and the engine does not.
    """
    loss: Node
    joins: dict[Node, int]
    group: ProcessGroup
    size: int
    steps: int
    script_divides: bool

    def makes_up_for_overcount(self) -> bool:
        readings = set(self._read(self.loss, self.script_divides and self.steps > 1, False))
        early = [node for join in self.joins for child in children(join) for node in self._scalings(child)]
        is_divided_early = self.size in map(_divisor, early) and (len(early) > 1 or _Reading.COUNTED in readings)
        # Before the collective the ranks' graphs may differ, as on one without labels.
        if all_reduce_any([is_divided_early or (_Reading.MEAN_OF_RANKS in readings and bool(early))], self.group)[0]:
            readings.add(_Reading.MEAN)
        if readings <= {_Reading.UNDIVIDED, _Reading.COUNTED, _Reading.MEAN_OF_RANKS}:
            return False
        if readings == {_Reading.MADE_UP_FOR}:
            return True
        doubts = sorted(reading.value for reading in readings if isinstance(reading.value, str))
        raise ValueError(
            f"The loss is aggregated with a differentiable collective and divided by {self.size}, the "
            f"sequence-parallel size. That may make up for DeepSpeed 0.20.3's gradient, which was {self.size} times "
            f"too large, or be {(doubts or [_Reading.COEFFICIENT.value])[0]}. For the first, set "
            f'"{SEQ_PARALLEL_LOSS_CORRECTION}": false in the config. For the second, set it to true.')

    def _read(self, node: Node, window_pending: bool, counted_later: bool) -> Iterator[_Reading]:
        """`counted_later`: a division by a tensor follows `node`."""
        if not self._reaches_a_join(node):
            return
        divisor, below = _divisor(node), children(node)
        if node in self.joins or not _is_number(node) or not _is(node, "Add", "Sub", "Mul", "Div", *_SAME_VALUE):
            yield _Reading.COUNTED if counted_later else _Reading.UNDIVIDED
            return
        if window_pending and divisor == self.steps:
            window_pending = False
        elif divisor == self.size or (window_pending and divisor == self.size * self.steps):
            yield self._judge(node, window_pending, counted_later)
            return
        elif _is(node, "Div") and divisor is None:
            below, counted_later = below[:1], True
        for child in below:
            yield from self._read(child, window_pending, counted_later)

    def _judge(self, node: Node, window_pending: bool, counted_later: bool) -> _Reading:
        operand = self._past_aliases(children(node)[0])
        terms, divisor, inner = self._terms(operand), _divisor(node), _divisor(operand)
        if not all(map(self._is_scaled, terms)):
            return _Reading.MEAN if counted_later else _Reading.MEAN_OF_RANKS
        if _is(node, "Mul"):
            return _Reading.COEFFICIENT
        # A count of all labels is a tensor. A number may be one slice's length, and a factor may be any weight.
        is_weighed = _is(operand, "Mul") or inner not in (None, self.size)
        if is_weighed and not any(map(self._is_scaled, children(operand))):
            return _Reading.MEAN
        windows = range(1, self.steps + 1) if window_pending else () if self.script_divides else (self.steps, )
        if divisor in windows and inner not in windows:
            return _Reading.STEPS
        if self.size**2 in self.joins.values():
            return _Reading.REPLICAS
        count = sum(_size_of_input(term) if _is(term, "Sum") else 1 for term in terms)
        return _Reading.MEAN if count == self.size else _Reading.MADE_UP_FOR

    def _scalings(self, node: Node) -> Iterator[Node]:
        """Those that the script has applied to a rank's loss before the collective."""
        if OUTPUT not in node.metadata and _is_number(node) and _is(node, "Mul", "Div", *_SAME_VALUE):
            yield from [node] if _is(node, "Mul", "Div") else []
            for child in children(node):
                yield from self._scalings(child)

    def _terms(self, node: Node) -> list[Node]:
        node = self._past_aliases(node)
        if not _is(node, "Add", "Sub"):
            return [node]
        return [term for child in children(node) if self._reaches_a_join(child) for term in self._terms(child)]

    def _past_aliases(self, node: Node) -> Node:
        while _is(node, *_SAME_VALUE) and len(set(children(node))) == 1:
            node = children(node)[0]
        return node

    def _is_scaled(self, node: Node) -> bool:
        """Whether `node` is more than a plain sum of what the ranks gave."""
        if node in self.joins or not self._reaches_a_join(node):
            return False
        return not _is(node, "Add", "Sub", "Sum", *_SAME_VALUE) or any(map(self._is_scaled, children(node)))

    def _reaches_a_join(self, node: Node) -> bool:
        seen, stack = set(), [node]
        while stack and stack[-1] not in self.joins:
            if (latest := stack.pop()) not in seen:
                seen.add(latest)
                stack += children(latest)
        return bool(stack)


def _divisor(node: Node) -> float | None:
    """The Python number by which `node` divides, if it does."""
    if not _is(node, "Mul", "Div") or len(children(node)) != 1 or node.next_functions[0][0] is None:
        return None
    other = node._saved_other
    # torch saves a number as a tensor, which differs from a count of labels only in how it promotes types.
    if torch.is_tensor(other) and (other.dtype not in (torch.int64, torch.float64)
                                   or torch.result_type(torch.empty((), dtype=torch.int8), other) == other.dtype):
        return None
    return float(other) if _is(node, "Div") else round(1 / float(other), 9) if other else None


def _is(node: Node, *operators: str) -> bool:
    return node.name().partition("Backward")[0] in operators


def _is_number(node: Node) -> bool:
    return all(math.prod(output.shape) == 1 for output in node._input_metadata)


def _size_of_input(node: Node) -> int:
    child, slot = node.next_functions[0]
    return math.prod(child._input_metadata[slot].shape)
