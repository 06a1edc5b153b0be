# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether a script has divided its gathered loss by the sequence-parallel size, as 0.20.3 needed.

The same division also takes a mean over ranks, or over accumulation steps. It makes up for the overcount only if
what it divides is a mean already.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from deepspeed.comm.votes import on_any_rank
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION

Node = Any

_SAME_VALUE = ("Neg", "ToCopy", "Clone", "View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Unbind", "Stack", "Cat",
               "Where", "MaskedFill")


class _Reading(enum.Enum):
    """Of one term of the loss. The values of the doubtful ones say what else the division could be."""
    UNDIVIDED, MADE_UP_FOR, MEAN_OF_RANKS = range(3)
    STEPS = "a division by the accumulation steps"
    REPLICAS = "a mean over the replicas"
    COEFFICIENT = "a coefficient of the loss"
    MEAN = "a part of a mean"


@dataclass
class Division:
    """Reads the nodes between a loss and `joins`, which maps its collectives to their numbers of ranks.

    Args:
        steps: the accumulation steps.
        script_divides: the script divides by them, or by the length of a shorter window, and the engine does not.
    """
    joins: dict[Node, int]
    group: Any
    size: int
    steps: int
    script_divides: bool

    def makes_up_for_overcount(self, loss: Node, outputs: str) -> bool:
        """Raises on every rank if the graph could mean either. `outputs` is the metadata key of a model's outputs."""
        readings = set(self._read(loss, self.script_divides, False))
        if _Reading.MEAN_OF_RANKS in readings:
            # Before the collective the ranks' graphs may differ, as on one without labels.
            weighted = any(_is_weighted(child, outputs) for join in self.joins for child in children(join))
            readings.remove(_Reading.MEAN_OF_RANKS)
            readings.add(_Reading.MEAN if on_any_rank([weighted], self.group)[0] else _Reading.UNDIVIDED)
        if readings <= {_Reading.UNDIVIDED} or readings == {_Reading.MADE_UP_FOR}:
            return _Reading.MADE_UP_FOR in readings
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
        if node in self.joins or not _is_number(node):
            yield _Reading.UNDIVIDED
            return
        divisor, below = _divisor(node), children(node)
        if window_pending and self.steps > 1 and _is(node, "Div") and divisor in range(1, self.steps + 1):
            window_pending = False
        elif divisor is not None and any(math.isclose(divisor, self.size * steps) for steps in (1, self.steps)):
            yield self._judge(node, divisor, counted_later)
            return
        elif _is(node, "Div") and divisor is None:
            below, counted_later = below[:1], True
        elif not _is(node, "Add", "Sub", "Mul", "Div", *_SAME_VALUE):
            yield _Reading.UNDIVIDED
            return
        for child in below:
            yield from self._read(child, window_pending, counted_later)

    def _judge(self, node: Node, divisor: float, counted_later: bool) -> _Reading:
        operand = self._past_aliases(children(node)[0])
        terms = self._terms(operand)
        if not all(map(self._is_scaled, terms)):
            return _Reading.MEAN if counted_later else _Reading.MEAN_OF_RANKS
        if _is(node, "Mul"):
            return _Reading.COEFFICIENT
        # A count of all labels is a tensor. A number may be one slice's length, and a factor may be any weight.
        if (_is(operand, "Mul")
                or _divisor(operand) not in (None, self.size)) and not any(map(self._is_scaled, children(operand))):
            return _Reading.MEAN
        if not self.script_divides and divisor == self.steps and _divisor(operand) != self.size:
            return _Reading.STEPS
        if self.size**2 in self.joins.values():
            return _Reading.REPLICAS
        count = sum(_size_of_input(term) if _is(term, "Sum") else 1 for term in terms)
        return _Reading.MEAN if count == self.size else _Reading.MADE_UP_FOR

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


def _is_weighted(node: Node, outputs: str) -> bool:
    """Whether the script has scaled a rank's loss before the collective."""
    if outputs in node.metadata or not _is_number(node):
        return False
    return _is(node, "Mul", "Div") or (_is(node, *_SAME_VALUE)
                                       and any(_is_weighted(child, outputs) for child in children(node)))


def _divisor(node: Node) -> float | None:
    """The Python number by which `node` divides, if it does."""
    if not _is(node, "Mul", "Div") or len(children(node)) != 1 or node.next_functions[0][0] is None:
        return None
    other = node._saved_other
    # torch saves a number as a tensor, which differs from a count of labels only in how it promotes types.
    if torch.is_tensor(other) and (other.dtype not in (torch.int64, torch.float64)
                                   or torch.result_type(torch.empty((), dtype=torch.int8), other) == other.dtype):
        return None
    return float(other) if _is(node, "Div") else 1 / float(other) if other else None


def _is(node: Node, *operators: str) -> bool:
    return node.name().partition("Backward")[0] in operators


def _is_number(node: Node) -> bool:
    return all(math.prod(output.shape) == 1 for output in node._input_metadata)


def _size_of_input(node: Node) -> int:
    child, slot = node.next_functions[0]
    return math.prod(child._input_metadata[slot].shape)


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]
