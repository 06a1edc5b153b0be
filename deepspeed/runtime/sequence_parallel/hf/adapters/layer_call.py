# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One call of a layer that is known only by the shapes and names of its arguments, made again for other tokens."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from deepspeed.comm.flags import all_reduce_any

from ...context import SequenceContext
from ...data.keys import is_whole_media

TRIAL_TOKENS = 4


class LayerCall:
    """`forward(*args, **kwargs)` on a slice of `context`."""

    def __init__(self, context: SequenceContext, forward: Callable, args: tuple, kwargs: dict) -> None:
        self._forward, self._shape = forward, (len(context.attention_mask), context.layout.slice_length)
        parameters = inspect.signature(forward).parameters.values()
        names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
        found, self._structure = tree_flatten_with_path((args, kwargs))
        self.values = [value for _, value in found]
        self.names = []
        for (holder, argument, *inner), _ in found:
            place: Any = argument
            name = place.key if holder.idx else "".join(names[place.idx:place.idx + 1])  # type: ignore[attr-defined]
            self.names.append(name + keystr(tuple(inner)))

    def token_dim(self, name: str, value: object) -> int | None:
        """The dimension in which an argument has the slice's tokens, after that of its samples. Masks have none."""
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or "mask" in name or is_whole_media(name):
            return None
        dim = value.ndim - 1 if name == "position_ids" else 1
        return dim if value.shape[dim] == self._shape[1] and value.shape[dim - 1] in (1, self._shape[0]) else None

    def arguments(self) -> list[tuple[str, Any, int | None]]:
        """Each value at any depth, with its name before it and its `token_dim` after."""
        return [(name, value, self.token_dim(name, value))
                for name, value in zip(self.names, self.values, strict=True)]

    def trial_values(self, variant: int) -> list:
        """For one sample of TRIAL_TOKENS made-up tokens, the same on every rank. Variants share only the last."""
        generator = torch.Generator("cpu")

        def made_up(value: torch.Tensor, dim: int) -> torch.Tensor:
            shape = part_of(value, dim, slice(1), slice(1)).shape
            tokens = [
                torch.randn(shape, generator=generator.manual_seed(seed), device="cpu")
                if value.is_floating_point() else torch.full(shape, seed, device="cpu")
                for seed in (*range(1 + variant, TRIAL_TOKENS + variant), 0)
            ]
            return torch.cat(tokens, dim).to(value)

        return [
            made_up(value, dim) if dim else None if "mask" in name else value for name, value, dim in self.arguments()
        ]

    def __call__(self, values: list) -> Any:
        """With these in the place of the values of `arguments`."""
        args, kwargs = tree_unflatten(values, self._structure)
        return self._forward(*args, **kwargs)


def on_any_rank(context: SequenceContext, finding: bool) -> bool:
    """So that the group acts alike on a trial. A collective."""
    return all_reduce_any([finding], context.group)[0] if context.layout.size > 1 else finding


def part_of(tensor: torch.Tensor, dim: int, samples: slice, tokens: slice) -> torch.Tensor:
    """`dim` is as from `token_dim`. One sample's values may serve all."""
    return tensor[(*[slice(None)] * (dim - 1), samples if tensor.shape[dim - 1] > 1 else slice(None), tokens)]


def counts_of(valid_BS: torch.Tensor) -> torch.Tensor:
    """(B, S + 1): the real tokens before each. Layers with an indexer take that in the place of a mask."""
    return torch.nn.functional.pad(valid_BS.cumsum(1), (1, 0))


@contextmanager
def aside() -> Iterator[None]:
    """For a trial inside a forward, which that forward's recomputation will not repeat."""
    try:
        # Selective checkpointing counts operators.
        with torch.no_grad(), _disable_current_modes():
            yield
    finally:
        # It would hand out weights that were cast without a gradient.
        torch.clear_autocast_cache()


@contextmanager
def without_zero_weights(module: torch.nn.Module) -> Iterator[None]:
    """For a trial, with the weights gathered. A new branch often starts at zero, and mixes once it is trained."""
    zeros = [param.data for param in module.parameters() if param.is_floating_point() and not param.data.any()]
    generator = torch.Generator("cpu").manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(torch.randn(weight.shape, generator=generator, device="cpu") / 8)
        yield
    finally:
        for weight in zeros:
            weight.zero_()
