# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How to compute a vector for any token that this rank holds, such as its logits divided by a temperature.

Shapes: N tokens that are asked for, n of them on this rank, T in a tile, and K the width of a vector.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..memory.tiled_call import TiledCall

Mapper = Callable[[torch.Tensor], torch.Tensor]


class Formula:
    """It treats each token by itself, and never changes.

    Attributes:
        sample: (1, K), with the dtype and device of its values.
        key: equal for formulas that are the same, for as long as both are alive.
    """
    sample: torch.Tensor

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors())

    @property
    def key(self) -> object:
        return id(self)

    def tensors(self) -> list[torch.Tensor]:
        """Those that its gradient goes to."""
        raise NotImplementedError

    def map(self, function: Mapper) -> "Formula":
        """The same formula of `function(tensor)`, for each of `tensors()`."""
        raise NotImplementedError

    def leaves(self, *, with_grad: bool = False) -> Iterator["Source | Operand"]:
        raise NotImplementedError

    def on(self, tiles: dict["Formula", torch.Tensor]) -> torch.Tensor:
        """Its values (T, K), from those of its leaves."""
        return tiles[self]


@dataclass(frozen=True, eq=False)
class Source(Formula):
    """This rank's vectors (B * s, D), or what a model's head makes of them with `weights`.

    Attributes:
        places: if there are vectors for only some tokens, the row of each token of the slice.
    """
    vectors: torch.Tensor
    sample: torch.Tensor
    head: TiledCall | None = None
    weights: tuple[torch.Tensor, ...] = ()
    places: torch.Tensor | None = None

    @classmethod
    def of(cls, vectors: torch.Tensor) -> "Source":
        return cls(vectors, vectors.new_zeros((1, vectors.shape[1])))

    def tensors(self) -> list[torch.Tensor]:
        return [self.vectors, *self.weights]

    def map(self, function: Mapper) -> "Source":
        return replace(self, vectors=function(self.vectors), weights=tuple(map(function, self.weights)))

    def leaves(self, *, with_grad: bool = False) -> Iterator["Source"]:
        if self.requires_grad or not with_grad:
            yield self

    def rows(self, tokens_n: torch.Tensor, local_n: torch.Tensor) -> torch.Tensor:
        local_n = local_n if self.places is None else self.places[local_n]
        if len(local_n) and bool((local_n.diff() == 1).all()):
            return self.vectors.narrow(0, int(local_n[0]), len(local_n))
        return self.vectors.index_select(0, local_n.to(self.vectors.device))


@dataclass(frozen=True, eq=False)
class Operand(Formula):
    """An ordinary tensor (..., K) that every rank has whole, and `places[token]`, the token's row in it."""
    tensor: torch.Tensor
    shape: tuple[int, ...]
    axis: int
    places: torch.Tensor
    sample: torch.Tensor
    version: int | None

    def tensors(self) -> list[torch.Tensor]:
        return [self.tensor]

    def map(self, function: Mapper) -> "Operand":
        self._check()
        return replace(self, tensor=function(self.tensor), version=None)

    def leaves(self, *, with_grad: bool = False) -> Iterator["Operand"]:
        if self.requires_grad or not with_grad:
            yield self

    def rows(self, tokens_n: torch.Tensor, local_n: torch.Tensor) -> torch.Tensor:
        self._check()
        whole = self.tensor.to(self.sample.device).expand(self.shape).movedim(self.axis, -1)
        if self.tensor.numel() == whole.shape[-1]:
            return self.tensor.to(whole.device).reshape(1, -1).expand(len(tokens_n), -1)
        return whole[torch.unravel_index(self.places[tokens_n].to(whole.device), whole.shape[:-1])]

    def _check(self) -> None:
        if self.version is not None and self.tensor._version != self.version:
            raise RuntimeError(
                "A tensor was changed in place after it was combined with a sequence-parallel model's logits or "
                "hidden states, which are computed later. Change a clone of it.")


@dataclass(frozen=True, eq=False)
class Step(Formula):
    """`function(*args, **kwargs)`, with the values of the formulas among those in their place."""
    function: Callable
    args: tuple
    kwargs: dict
    sample: torch.Tensor
    passes_grad: bool

    @classmethod
    def of(cls, function: Callable, *args: object, **kwargs: object) -> "Step":
        """It passes a gradient on if that is enabled now."""
        samples = tree_map_only(Formula, lambda formula: formula.sample, (args, kwargs))
        sample = function(*samples[0], **samples[1]).detach()
        return cls(function, args, kwargs, sample, torch.is_grad_enabled() and sample.is_floating_point())

    def _inputs(self) -> list[Formula]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Formula)]

    @property
    def key(self) -> object:

        def describe(value: object) -> object:
            return value.key if isinstance(value, Formula) else id(value) if torch.is_tensor(value) else repr(value)

        return self.function, self.passes_grad, repr(tree_map(describe, (self.args, self.kwargs)))

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for leaf in dict.fromkeys(self.leaves(with_grad=True)) for tensor in leaf.tensors()]

    def map(self, function: Mapper) -> "Step":
        return self._replacing({leaf: leaf.map(function) for leaf in dict.fromkeys(self.leaves(with_grad=True))})

    def _replacing(self, leaves: dict[Any, Formula]) -> "Step":
        args, kwargs = tree_map_only(
            Formula, lambda inner: inner._replacing(leaves)
            if isinstance(inner, Step) else leaves.get(inner, inner), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def leaves(self, *, with_grad: bool = False) -> Iterator[Source | Operand]:
        for formula in self._inputs() if self.passes_grad or not with_grad else ():
            yield from formula.leaves(with_grad=with_grad)

    def on(self, tiles: dict[Formula, torch.Tensor]) -> torch.Tensor:
        if self not in tiles:
            args, kwargs = tree_map_only(Formula, lambda formula: formula.on(tiles), (self.args, self.kwargs))
            result = self.function(*args, **kwargs)
            tiles[self] = result if self.passes_grad else result.detach()
        return tiles[self]


def detached(formula: Formula) -> Formula:
    return Step(torch.detach, (formula, ), {}, formula.sample, False) if formula.requires_grad else formula


def heads_of(formula: Formula, *, with_grad: bool = False) -> list[Source]:
    leaves = dict.fromkeys(formula.leaves(with_grad=with_grad))
    return [leaf for leaf in leaves if isinstance(leaf, Source) and leaf.head is not None]
