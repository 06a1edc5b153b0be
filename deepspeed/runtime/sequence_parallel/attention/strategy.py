# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The seam between how ranks exchange tokens and which kernel computes attention."""

from typing import Protocol

import torch

from deepspeed.runtime.config_input import DeepSpeedConfigError

from ..context import SequenceContext


class HeadSelection(Protocol):
    """The heads that a rank computes, if those are not all."""

    queries_per_key: int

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


def get_attention_strategy(name: str) -> AttentionStrategy:
    if name not in _strategies:
        raise DeepSpeedConfigError(f"sequence_parallel.attention_strategy is {name!r}. It must be one of "
                                   f"{', '.join(_strategies)}, or be added with register_attention_strategy first.")
    return _strategies[name]
