# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Functions with which a script runs code of its own in tiles of the sequence.

Each tile is a checkpoint in the script's own graph. So a weight gets one gradient, after any scaling of the loss,
and ZeRO has to be told nothing. Every rank runs exactly `shards` tiles, since ZeRO-3 gathers in each.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..data.keys import IGNORE_INDEX

_LABEL_TYPES = (torch.int16, torch.int32, torch.int64)


class TiledMLP:
    """An MLP whose activations exist for one tile at a time. Backward runs each tile again."""

    @staticmethod
    def apply(fn: Callable,
              self: object,
              x: torch.Tensor,
              shards: int,
              compute_params: Iterable[torch.Tensor] | None = None) -> torch.Tensor:
        """``fn(self, x)``, on `shards` tiles of the last dimension but one. `compute_params` is not needed."""
        tiles = _tiles([x], x.shape[-2], shards, dim=-2)
        return torch.cat([
            _run(fn, self, *tile).narrow(-2, 0, 0) if is_spare else _run(fn, self, *tile) for tile, is_spare in tiles
        ],
                         dim=-2)


class TiledFusedLogitsLoss:
    """A loss whose logits exist for one tile at a time. Backward runs each tile again."""

    @staticmethod
    def apply(fn: Callable, self: object, x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor | None, shards: int,
              compute_params: Iterable[torch.Tensor] | None, output_reduction: str) -> torch.Tensor:
        """``fn(self, x, y)``, or ``fn(self, x, y, mask)``, on `shards` tiles of the flattened batch.

        Args:
            compute_params: not needed.
            output_reduction: ``"sum"`` adds the tiles' losses. ``"mean"`` gives the mean of the whole input, whether
                `fn` divides by all tokens, or by those whose `y` is not -100 and whose `mask` is not 0.
        """
        if output_reduction not in ("mean", "sum"):
            raise ValueError(f'output_reduction is {output_reduction!r}. It must be "mean" or "sum".')
        for name, tensor in (("x", x), ("y", y), ("mask", mask)):
            if tensor is not None and (tensor.ndim < 2 or
                                       (tensor.shape if name == "mask" else tensor.shape[:2]) != x.shape[:2]):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and x {tuple(x.shape)}. x and y must begin "
                                 "with the same batch size and length, and a mask must have only those.")
        flat = [tensor.flatten(0, 1) for tensor in (x, y, mask) if tensor is not None]
        labelled = _labelled(flat[1], 1)
        if mask is not None:
            labelled = labelled * flat[2]

        def on_tokens(index: torch.Tensor) -> torch.Tensor:
            hidden, labels, *masks = (tensor[index] for tensor in flat)
            for tile in masks:
                tile[1:] = 0
            return fn(self, hidden, labels, *masks)

        counts = _counts(on_tokens, labelled) if output_reduction == "mean" else labelled
        losses, weights = [], []
        for (count, hidden, labels, *masks), is_spare in _tiles([counts, *flat], len(counts), shards, dim=0):
            weight = count.sum() if output_reduction == "mean" else count.new_ones(())
            masks = [tile.masked_fill(weight == 0, 1) for tile in masks]
            losses.append(_run(fn, self, hidden, _relabelled(labels, weight), *masks))
            weights.append(weight * (not is_spare))
        return _combined(losses, weights, output_reduction).sum()


def sequence_tiled_compute(fn: Callable,
                           seqlen: int,
                           shards: int,
                           kwargs_to_shard: dict[str, torch.Tensor],
                           kwargs_to_pass: dict[str, Any],
                           grad_requiring_tensor_key: str,
                           compute_params: Iterable[torch.Tensor] | None = None,
                           output_unshard_dimension: int = 1,
                           output_reduction: str | None = "mean") -> torch.Tensor:
    """``fn(**kwargs_to_shard, **kwargs_to_pass)``, on `shards` tiles of dimension 1. Backward runs each tile again.

    Args:
        seqlen: the length of that dimension.
        grad_requiring_tensor_key: not needed. Every tensor that requires a gradient gets one.
        compute_params: not needed.
        output_unshard_dimension: where to join the outputs. 0 stacks them, for a function that returns a loss.
        output_reduction: None, ``"sum"`` or ``"mean"`` of the joined outputs. In a mean of stacked losses, a tile
            counts by its tokens, without those that have a -100 in an integer input if `fn` leaves them out.
    """
    if output_reduction not in (None, "mean", "sum"):
        raise ValueError(f'output_reduction is {output_reduction!r}. It must be None, "mean" or "sum".')

    def on_tile(*tile: torch.Tensor) -> torch.Tensor:
        return fn(**dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass)

    tensors = list(kwargs_to_shard.values())
    if output_unshard_dimension != 0:
        tiles = _tiles(tensors, seqlen, shards, dim=1)
        joined = torch.cat([
            _run(on_tile, *tile).narrow(output_unshard_dimension, 0, 0) if is_spare else _run(on_tile, *tile)
            for tile, is_spare in tiles
        ],
                           dim=output_unshard_dimension)
        return joined if output_reduction is None else getattr(joined, output_reduction)()
    batch_size, length = tensors[0].shape[:2]
    counts = tensors[0].new_ones((batch_size, length), dtype=torch.float32)
    if output_reduction == "mean" and (labels := [
            tensor for tensor in tensors if tensor.dtype in _LABEL_TYPES and tensor.shape[:2] == (batch_size, length)
    ]):

        def on_tokens(index: torch.Tensor) -> torch.Tensor:
            return on_tile(*(tensor[index // length % len(tensor),
                                    index % length].expand(len(tensor), -1, *tensor.shape[2:]).contiguous()
                             for tensor in tensors))

        labelled = functools.reduce(torch.minimum, (_labelled(tensor, 2) for tensor in labels))
        counts = _counts(on_tokens, labelled.flatten()).view(batch_size, length)
    losses, weights = [], []
    for (count, *tile), is_spare in _tiles([counts, *tensors], seqlen, shards, dim=1):
        weight = count.sum() if output_reduction == "mean" else count.new_ones(())
        losses.append(_run(on_tile, *(_relabelled(tensor, weight) for tensor in tile)))
        weights.append(weight * (not is_spare))
    parts = _combined(losses, weights, output_reduction)
    return parts if output_reduction is None else parts.sum()


class SequenceTiledCompute:
    """sequence_tiled_compute, with the keys and the values of its dicts apart."""

    @staticmethod
    def apply(fn: Callable, seqlen: int, shards: int, keys_to_shard: list[str], keys_to_pass: list[str],
              grad_requiring_tensor_key: str, compute_params: Iterable[torch.Tensor] | None,
              output_unshard_dimension: int, output_reduction: str | None, *args: Any) -> torch.Tensor:
        count = len(keys_to_shard)
        return sequence_tiled_compute(fn, seqlen, shards, dict(zip(keys_to_shard, args[:count], strict=True)),
                                      dict(zip(keys_to_pass, args[count:], strict=True)), grad_requiring_tensor_key,
                                      compute_params, output_unshard_dimension, output_reduction)


def _tiles(tensors: Iterable[torch.Tensor], length: int, shards: int, *, dim: int) -> Iterator[tuple[list, bool]]:
    """Each tile, and whether it is a spare one. That repeats two tokens, since `fn` may not take an empty tile."""
    if shards < 1:
        raise ValueError(f"shards is {shards}. It must be at least 1.")
    size = -(-length // shards) or 1
    columns = [tensor.split(size, dim) for tensor in tensors]
    for index in range(shards):
        if index < len(columns[0]):
            yield [column[index] for column in columns], False
        else:
            yield [column[0].narrow(dim, 0, min(length, size, 2)) for column in columns], True


def _run(function: Callable, *args: Any) -> torch.Tensor:

    def dense(*values: Any) -> torch.Tensor:
        return function(*(value.contiguous() if torch.is_tensor(value) else value for value in values))

    if not torch.is_grad_enabled():
        return dense(*args)
    # The check would compare a frozen ZeRO-3 weight with its placeholder.
    return checkpoint(dense, *args, use_reentrant=False, determinism_check="none")


def _labelled(labels: torch.Tensor, dims: int) -> torch.Tensor:
    """The share of each token's targets that count. The first `dims` dimensions are the tokens."""
    counted = labels != IGNORE_INDEX if labels.dtype in _LABEL_TYPES else torch.ones_like(labels, dtype=torch.bool)
    return counted[..., None].flatten(dims).float().mean(-1)


@torch.no_grad()
def _counts(on_tokens: Callable[[torch.Tensor], torch.Tensor], labelled: torch.Tensor) -> torch.Tensor:
    """What each token adds to the divisor of a mean.

    Only the function knows if it divides by unlabelled tokens too. It does if adding some dilutes its result.
    """
    with_label, without = labelled.argmax()[None], labelled.argmin()[None]
    few, many = (on_tokens(torch.cat((with_label, without.expand(count)))).float().abs().sum() for count in (1, 7))
    return torch.where(many < few / 2, 1.0, labelled.float())


def _relabelled(labels: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A mean over no labels is NaN, and its gradient may be too, which no weight of 0 could remove."""
    return labels.masked_fill((weight == 0) & (labels == IGNORE_INDEX), 0) if labels.dtype in _LABEL_TYPES else labels


def _combined(losses: list[torch.Tensor], weights: list[torch.Tensor], reduction: str | None) -> torch.Tensor:
    """Each tile's part of the result."""
    stacked, weight = torch.stack(losses), torch.stack(weights)
    if reduction == "mean":
        total = weight.sum()
        if stacked.dtype == torch.bfloat16:
            # torch's losses round the count that they divide by, in a tile and on the whole input alike.
            weight, total = weight.bfloat16().float(), total.bfloat16().float()
        weight = weight / (total * losses[0].numel()).clamp(min=torch.finfo(weight.dtype).tiny)
    weight = weight.view(-1, *[1] * losses[0].ndim)
    return torch.where(weight != 0, stacked * weight, 0).to(stacked.dtype)
