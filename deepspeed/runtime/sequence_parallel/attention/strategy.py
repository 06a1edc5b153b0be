# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The seam between how ranks exchange tokens and which kernel computes attention."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from deepspeed.runtime.config_input import DeepSpeedConfigError

from ..context import SequenceContext
from .balance import Span
from .ranges import KeyRanges


class HeadSelection(Protocol):
    """The heads that a rank computes, if those are not all."""

    @property
    def queries_per_key(self) -> int:
        """How many neighbouring query heads share a key head."""

    def select(self, value: object) -> object:
        """This rank's part of a value that is given per head, such as sinks. Anything else is returned as it is."""


class AttentionKernel(Protocol):
    """One layer's attention function, which knows the documents, the padding and the layer's window."""

    def __call__(self,
                 query: torch.Tensor,
                 key: torch.Tensor,
                 value: torch.Tensor,
                 heads: HeadSelection | None = None) -> torch.Tensor:
        """From (B, h, S, D), for the whole sequence, to (B, S, h, D). Keys and values may have fewer heads."""


@runtime_checkable
class SplittableKernel(AttentionKernel, Protocol):
    """One that can compute some of the queries, unless `ranges` is None."""

    ranges: KeyRanges | None

    def for_queries(self, queries: Span) -> AttentionKernel:
        """A kernel for these queries of the whole sequence, and the keys and values of `ranges.keys_of(queries)`."""


class AttentionPlan(Protocol):
    """One layer's attention in three steps, of which the first and the last can take any tile of the slice.

    The tensors between the steps have the tokens in dimension 1.
    """

    def pack(self, *qkv_BHsD: torch.Tensor) -> Iterable[torch.Tensor]:
        """What `attend` needs of these tokens."""

    def attend(self, parts: Iterable[torch.Tensor], /) -> list[torch.Tensor]:
        """A differentiable collective. The caller may overwrite the results."""

    def unpack(self, outputs: Sequence[torch.Tensor], /) -> torch.Tensor:
        """As B s H D."""


class AttentionStrategy(Protocol):
    """How the ranks bring queries and keys together."""

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, context: SequenceContext,
               kernel: AttentionKernel) -> torch.Tensor:
        """From a slice's (B, H, s, D) to its output (B, s, H, D). A differentiable collective over `context.group`."""


_strategies: dict[str, AttentionStrategy] = {}


def register_attention_strategy(name: str, strategy: AttentionStrategy) -> None:
    """Offer `strategy` as `"attention_strategy": name` in the config. Call it on every rank, before `initialize`.

    Raises:
        TypeError: if it is a class, or lacks `attend`.
    """
    if isinstance(strategy, type) or not callable(getattr(strategy, "attend", None)):
        raise TypeError("register_attention_strategy needs an instance with the method attend(query, key, value, "
                        f"context, kernel), but was given {strategy!r}.")
    _strategies[name] = strategy


def plan_attention(qkv_BHsD: Sequence[torch.Tensor], context: SequenceContext, kernel: AttentionKernel,
                   groups: int) -> AttentionPlan:
    """That of the context's strategy, with at most so many groups of heads if it makes plans of its own."""
    strategy: Any = get_attention_strategy(context.strategy if context.layout.size > 1 else "ulysses")
    # A subclass may have an `attend` of its own.
    owner = next(cls for cls in type(strategy).__mro__ if cls is object or {"plan", "attend"} & vars(cls).keys())
    if "plan" in vars(owner):
        return strategy.plan(qkv_BHsD, context, kernel, groups)
    return _AllAtOnce(strategy, context, kernel)


@dataclass
class _AllAtOnce:
    strategy: AttentionStrategy
    context: SequenceContext
    kernel: AttentionKernel

    def pack(self, *qkv_BHsD: torch.Tensor) -> Iterable[torch.Tensor]:
        return [tensor.transpose(1, 2) for tensor in qkv_BHsD]

    def attend(self, parts: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        query, key, value = (part.transpose(1, 2) for part in parts)
        return [self.strategy.attend(query, key, value, self.context, self.kernel).clone()]

    def unpack(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return outputs[0].contiguous()


def get_attention_strategy(name: str) -> AttentionStrategy:
    if name not in _strategies:
        raise DeepSpeedConfigError(f"sequence_parallel.attention_strategy is {name!r}. It must be one of "
                                   f"{', '.join(_strategies)}, or be added with register_attention_strategy first.")
    return _strategies[name]
