# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The torch functions that a WholeTensor computes on each rank's own tokens, in tiles.

Each has the arguments of its namesake, with `Rows` for the first. NotImplemented leaves the call to torch.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from ..memory.tiled_loss import tile_log_probs
from .formulas import Source, Step, heads_of
from .operators import is_among
from .tensor import Rows, WholeTensor, is_pooled, rows_of


def _is_along_vectors(rows: Rows, dim: object) -> bool:
    (dim, ) = dim if isinstance(dim, (tuple, list)) and len(dim) == 1 else (dim, )
    return isinstance(dim, int) and dim % (rows.numbers.ndim + 1) == rows.axis


def _shaped(rows: Rows, values_NK: torch.Tensor, keepdim: bool = True) -> torch.Tensor:
    values = values_NK.view(*rows.numbers.shape, values_NK.shape[1])
    return values.movedim(-1, rows.axis) if keepdim else values[..., 0]


def _for_each_token(rows: Rows, function: Callable, *args: object, **kwargs: object) -> torch.Tensor:
    """(N, K). A loop over the pieces of a tensor would have one rank work at a time, so the first does them all."""
    numbers_N = rows.numbers.flatten()

    def last(tile: torch.Tensor) -> torch.Tensor:
        return function(tile, *args, **kwargs)

    # A checkpoint that runs one piece again must save what it saved the first time.
    if rows.family is None or (torch.is_grad_enabled() and rows.formula.requires_grad):
        return rows.tokens.values(rows.formula, numbers_N, last)
    key = Step.of(function, rows.formula, *args,
                  **kwargs).key, torch.is_autocast_enabled(rows.formula.sample.device.type)
    if key not in rows.family.results:
        all_N = rows.family.numbers_N.unique()
        values_NK = rows.tokens.values(rows.formula, all_N, last)
        by_token = values_NK.new_zeros((rows.tokens.count, values_NK.shape[1]))
        rows.family.results[key] = rows.formula, by_token.index_copy(0, all_N.to(by_token.device), values_NK)
    by_token = rows.family.results[key][1]
    return by_token[numbers_N.to(by_token.device)]


def _reduce(function: Callable, rows: Rows, dim: object = None, keepdim: bool = False, **options: Any) -> Any:
    if options.keys() - {"dtype"}:
        return NotImplemented
    if dim is None and function in (torch.sum, torch.mean) and not keepdim:
        return function(_for_each_token(rows, function, 1, keepdim=True, **options))
    if not _is_along_vectors(rows, dim):
        return NotImplemented
    return _shaped(rows, _for_each_token(rows, function, 1, keepdim=True, **options), keepdim)


def _gather(rows: Rows, dim: int, index: torch.Tensor, **options: object) -> Any:
    if any(options.values()) or not _is_along_vectors(rows, dim) or index.ndim != rows.numbers.ndim + 1:
        return NotImplemented
    if (index := index.movedim(rows.axis, -1)).shape[:-1] != rows.numbers.shape:
        return NotImplemented
    # Only the rank that holds a token would fail for its index.
    if index.numel() and not 0 <= index.min() <= index.max() < rows.formula.sample.shape[1]:
        raise IndexError(
            f"gather has an index outside 0 to {rows.formula.sample.shape[1] - 1}. Replace labels such as "
            "-100 first.")
    return _shaped(
        rows,
        rows.tokens.values(rows.formula, rows.numbers.flatten(), lambda tile, index_TK: tile.gather(1, index_TK),
                           index.reshape(-1, index.shape[-1])))


def _take_along_dim(rows: Rows, indices: torch.Tensor, dim: int | None = None) -> Any:
    return NotImplemented if dim is None or bool((indices < 0).any()) else _gather(rows, dim, indices)


def _extreme(find: Callable, result: Callable, rows: Rows, dim: object = None, keepdim: bool = False) -> Any:
    if not isinstance(dim, int) or not _is_along_vectors(rows, dim):
        return NotImplemented
    indices = _reduce(find, rows, dim, True)
    both = _gather(rows, dim, indices), indices
    return result(both if keepdim else [part.squeeze(rows.axis) for part in both])


def _top_indices(tile: torch.Tensor, count: int, largest: bool) -> torch.Tensor:
    return tile.topk(count, 1, largest).indices


def _topk(rows: Rows, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not _is_along_vectors(rows, dim):
        return NotImplemented
    indices = _shaped(rows, _for_each_token(rows, _top_indices, k, largest))
    return torch.return_types.topk((_gather(rows, dim, indices), indices))


def _elements(rows: Rows, index: object) -> Any:
    """As in log_probs[torch.arange(n), labels]."""
    if not (isinstance(index, tuple) and len(index) - 1 == rows.numbers.ndim == rows.axis
            and all(torch.is_tensor(part) and part.dtype == torch.long for part in index)):
        return NotImplemented
    *places, columns = torch.broadcast_tensors(*(part.cpu() for part in index))
    chosen = Rows(rows.tokens, rows.formula, rows.numbers[tuple(places)], columns.ndim)
    width = rows.formula.sample.shape[1]
    return _gather(chosen, -1, torch.where(columns < 0, columns + width, columns)[..., None])[..., 0]


def _class_loss(function: Callable,
                rows: Rows,
                target: torch.Tensor,
                weight: torch.Tensor | None = None,
                ignore_index: int = -100,
                reduction: str = "mean",
                **options: Any) -> Any:
    is_deprecated = any(options.pop(key, None) is not None for key in ("size_average", "reduce"))
    if is_deprecated or rows.axis != 1 or target.dtype != torch.long or target.shape != rows.numbers.shape:
        return NotImplemented
    # One host sync, which spares the head all prompts and padding.
    target_N, sample = target.flatten().cpu(), rows.formula.sample
    places_N = (target_N != ignore_index).nonzero()[:, 0]
    numbers_N, target_N = rows.numbers.flatten()[places_N], target_N[places_N]
    if len(target_N) and not 0 <= target_N.min() <= target_N.max() < sample.shape[1]:
        raise IndexError(f"A label is neither {ignore_index} nor from 0 to {sample.shape[1] - 1}.")

    def losses(tile: torch.Tensor, target_T: torch.Tensor) -> torch.Tensor:
        if function is functional.cross_entropy and weight is None and not any(
                options.values()) and sample.itemsize < 8:
            return -tile_log_probs(tile[None], target_T[None], ignore_index)[0]
        return function(tile, target_T, weight, reduction="none", **options)

    dtype = function(sample, target_N.new_zeros(1, device=sample.device)).dtype
    if reduction == "none":
        found_N = rows.tokens.values(rows.formula, numbers_N, losses, target_N).to(dtype)
        return found_N.new_zeros(target.numel()).index_copy(0, places_N.to(sample.device), found_N).view(target.shape)
    total = rows.tokens.total(rows.formula, numbers_N, losses, target_N)
    if reduction == "mean" and not len(target_N):
        # As in torch, the value is NaN and the gradient zero.
        total = total + torch.nan
    elif reduction == "mean":
        total = total / (len(target_N) if weight is None else weight[target_N.to(weight.device)].sum())
    return total.to(dtype)


def _kl_div(rows: Rows,
            target: torch.Tensor,
            reduction: str = "mean",
            log_target: bool = False,
            **options: object) -> Any:
    if reduction == "none" or any(value is not None for value in options.values()):
        return NotImplemented
    terms = functional.kl_div(WholeTensor.of(rows), target, reduction="none", log_target=log_target)
    total = terms.sum() if (own := rows_of(terms)) is None else _reduce(torch.sum, own)
    return total / dict(sum=1, mean=terms.numel(), batchmean=len(terms))[reduction]


def _pad(rows: Rows, pad: tuple[int, ...], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "constant" or any(pad[:2]) or rows.axis != rows.numbers.ndim:
        return NotImplemented
    if (rows.numbers == rows.tokens.blank).any():
        # It has another value already.
        return NotImplemented
    formula = Step.of(torch.masked_fill, rows.formula, is_among(rows, rows.tokens.blank), value or 0)
    return WholeTensor.of(
        Rows(rows.tokens, formula, functional.pad(rows.numbers, pad[2:], value=rows.tokens.blank), rows.axis))


def has_no_head(rows: Rows) -> bool:
    """Whether its vectors are last, and are real tokens' hidden states or made from those pointwise."""
    return rows.axis == rows.numbers.ndim and not heads_of(rows.formula) and not (rows.numbers
                                                                                  == rows.tokens.blank).any()


def own_vectors(rows: Rows, tokens_n: torch.Tensor, local_n: torch.Tensor) -> torch.Tensor:
    """(n, K), in one piece, for rows that have no head."""
    with torch.autocast(rows.formula.sample.device.type, enabled=False):
        return rows.formula.on({leaf: leaf.rows(tokens_n, local_n) for leaf in rows.formula.leaves()})


def through_layer(rows: Rows, layer: Callable[[torch.Tensor], Source], *, on_all: bool = False) -> torch.Tensor:
    """Run `layer` now, on this rank's vectors (n, K) of rows that have no head. It gets at least one.

    Args:
        on_all: give it the whole slice, so that all ranks draw as many random numbers.
    """
    tokens = rows.tokens
    is_asked = torch.zeros(tokens.count, dtype=torch.bool, device="cpu")
    is_asked[rows.numbers] = True
    all_N = tokens.numbers(tokens.layout.seq_length).flatten()
    own_n = all_N[tokens.own(all_N)[0]]
    local_n = is_asked[own_n].nonzero()[:, 0]
    # A copy of the vectors is not worth sparing a few of them.
    if on_all or len(local_n) > 0.9 * len(own_n):
        local_n = torch.arange(len(own_n), device="cpu")
    elif not len(local_n):
        local_n = local_n.new_zeros(1)
    places = local_n.new_zeros(len(own_n)).index_copy_(0, local_n, torch.arange(len(local_n), device="cpu"))
    source = replace(layer(own_vectors(rows, own_n[local_n], local_n)), places=places)
    return WholeTensor.of(Rows(tokens, source, rows.numbers, rows.axis))


def _layer(name: str, rows: Rows, *args: Any, **kwargs: Any) -> Any:
    """A layer of a head runs at once, since ZeRO-3 is about to release its weights."""
    is_per_token = bool(args) and len(
        args[0]) == 1 if name == "layer_norm" else name != "linear" or bool(args) and args[0].ndim == 2
    if is_pooled(rows) or not is_per_token or kwargs.get("inplace") or not has_no_head(rows):
        return NotImplemented
    # Looked up now, since ZeRO-3 has a linear of its own.
    return through_layer(rows,
                         lambda vectors: Source.of(getattr(functional, name)(vectors, *args, **kwargs)),
                         on_all=name == "dropout")


WholeTensor.reductions.update({
    function.__name__: functools.partial(_reduce, function)
    for function in (torch.sum, torch.mean, torch.logsumexp, torch.amax, torch.amin, torch.argmax, torch.argmin)
} | {name: functools.partial(_layer, name)
     for name in ("linear", "layer_norm", "dropout")},
                              gather=_gather,
                              take_along_dim=_take_along_dim,
                              max=functools.partial(_extreme, torch.argmax, torch.return_types.max),
                              min=functools.partial(_extreme, torch.argmin, torch.return_types.min),
                              topk=_topk,
                              pad=_pad,
                              getitem=_elements,
                              cross_entropy=functools.partial(_class_loss, functional.cross_entropy),
                              nll_loss=functools.partial(_class_loss, functional.nll_loss),
                              kl_div=_kl_div)
