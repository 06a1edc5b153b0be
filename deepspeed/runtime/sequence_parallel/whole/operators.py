# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The operators that make one WholeTensor of another without any values: views, indexing by token, and pointwise ones.

They run below autograd, which therefore has their usual backward for a gradient that does not bypass them.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .formulas import Formula, Operand, Step, heads_of
from .tensor import Family, Rows, WholeTensor, rows_of

aten: Any = torch.ops.aten
_ALONG_A_VECTOR = (aten._softmax.default, aten._log_softmax.default)
_ALSO_POINTWISE = (aten._to_copy.default, aten.clone.default, aten.masked_fill.Scalar)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


def defer(func: Any, args: tuple, kwargs: dict) -> Any:
    """The result of an operator that needs no values, or None."""
    first = args[0] if args else None
    if isinstance(first, WholeTensor) and (func.is_view or func is aten._unsafe_view.default):
        return _view(func, first, args[1:], kwargs)
    if func in (aten.index.Tensor, aten.index_select.default):
        return _indexed(func, first, args[1:])
    if func in _ALONG_A_VECTOR:
        if (rows := rows_of(first)) is None or args[1] % args[0].ndim != rows.axis:
            return None
        return WholeTensor.new_storage(rows._replace(formula=Step.of(func, rows.formula, 1, *args[2:])))
    is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    if is_pointwise and func._schema.is_mutable:
        return _in_place(func, first, args[1:], kwargs)
    if func in _ALSO_POINTWISE or (is_pointwise and len(func._schema.returns) == 1):
        return _pointwise(func, args, kwargs)
    return None


def _view(func: Any, tensor: WholeTensor, rest: tuple, kwargs: dict) -> Any:
    memory, family = tensor._memory, tensor._family
    base = torch.empty(len(memory.numbers_N) * memory.width, dtype=tensor.dtype, device="meta")
    views = func(base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *rest, **kwargs)
    if any(view.dtype != tensor.dtype for view in tree_leaves(views)):
        return None
    if func in _SPLITS and len(views) > 2 and family is None and (rows := rows_of(tensor)) is not None:
        family = Family(rows.numbers.flatten())
    return tree_map(lambda view: tensor.viewed_as(view, family), views)


def _indexed(func: Any, tensor: object, rest: tuple) -> WholeTensor | None:
    if (rows := rows_of(tensor)) is None or rows.axis != rows.numbers.ndim:
        return None
    if func is aten.index.Tensor:
        used = sum(1 if index is None or index.dtype not in (torch.bool, torch.uint8) else index.ndim
                   for index in rest[0])
    else:
        used = rest[0] % (rows.axis + 1) + 1
    if used > rows.axis:
        return None
    numbers = func(rows.numbers, *tree_map_only(torch.Tensor, torch.Tensor.cpu, rest))
    return WholeTensor.new_storage(Rows(rows.tokens, rows.formula, numbers, numbers.ndim))


def _pointwise(func: Any, args: tuple, kwargs: dict) -> WholeTensor | None:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    first = next(tensor for tensor in tensors if isinstance(tensor, WholeTensor))
    if (rows := rows_of(first)) is None or torch.broadcast_shapes(*(t.shape for t in tensors)) != first.shape:
        return None
    is_last = rows.axis == rows.numbers.ndim
    if kwargs.get("device", first.device) != first.device or (kwargs.get("memory_format") == torch.contiguous_format
                                                              and not is_last):
        return None
    dtype = next((tensor.dtype for tensor in tensors if tensor.ndim and tensor.is_floating_point()), None)
    formulas = {id(tensor): _aligned(tensor, rows, first.shape, dtype) for tensor in tensors}
    if any(formula is None for formula in formulas.values()):
        return None
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: formulas[id(tensor)], (args, kwargs))
    formula = args[0] if func is aten.clone.default else Step.of(func, *args, **kwargs)
    if len(heads_of(formula, with_grad=True)) > 1:
        return None
    in_family = all(getattr(tensor, "_family", None) is rows.family for tensor in tensors if tensor.ndim)
    return WholeTensor.new_storage(rows._replace(formula=formula, family=rows.family if in_family else None))


def _aligned(tensor: torch.Tensor, rows: Rows, shape: torch.Size,
             dtype: torch.dtype | None) -> Formula | torch.Tensor | None:
    """What stands for `tensor` in a tile of `rows`, which has `shape`. None if nothing can.

    Args:
        dtype: that of the floating-point tensors beside it, if there are any.
    """
    if isinstance(tensor, WholeTensor):
        own = rows_of(tensor)
        is_alike = own is not None and (own.axis, own.tokens.layout) == (rows.axis, rows.tokens.layout)
        return own.formula if own is not None and is_alike and torch.equal(own.numbers, rows.numbers) else None
    if tensor.ndim == 0 and not tensor.requires_grad:
        return tensor.clone()
    sizes = list(shape)
    sizes[rows.axis] = ([1] * (len(shape) - tensor.ndim) + list(tensor.shape))[rows.axis]
    if tensor.numel() == sizes[rows.axis] and not tensor.requires_grad:
        return tensor.reshape(1, -1).clone()
    numbers_N = rows.numbers.flatten()
    order_N = torch.arange(len(numbers_N), device="cpu")
    places = numbers_N.new_zeros(rows.tokens.count).index_copy_(0, numbers_N, order_N)
    if not torch.equal(places[numbers_N], order_N):
        return None
    sample = rows.formula.sample.new_zeros((1, sizes[rows.axis]), dtype=tensor.dtype)
    is_small = not tensor.requires_grad and tensor.numel() <= rows.tokens.count
    operand = Operand(tensor.clone() if is_small else tensor, tuple(sizes), rows.axis, places, sample,
                      None if is_small or tensor.is_inference() else tensor._version)
    # A tensor without dimensions does not widen the result's dtype.
    return operand if tensor.ndim or dtype is None else Step.of(torch.Tensor.to, operand, dtype)


def is_among(rows: Rows, numbers: torch.Tensor | int) -> Operand:
    """A mask to combine with the formula of `rows`."""
    mask = torch.zeros(rows.tokens.count, 1, dtype=torch.bool, device="cpu")
    mask[numbers] = True
    return Operand(mask, tuple(mask.shape), 1, torch.arange(len(mask), device="cpu"),
                   mask[:1].to(rows.formula.sample.device), None)


def _in_place(func: Any, tensor: Any, rest: tuple, kwargs: dict) -> WholeTensor | None:
    """Such as a division by the temperature. It changes the formula of these rows, in every view of them."""
    if (rows := rows_of(tensor)) is None or any(map(torch.is_tensor, tree_leaves((rest, kwargs)))):
        return None
    memory = tensor._memory
    is_seen_by_autograd = rows.formula is memory.formula and (torch.is_grad_enabled()
                                                              or not rows.formula.requires_grad)
    if not is_seen_by_autograd or len(memory.numbers_N.unique()) < len(memory.numbers_N):
        return None
    result = Step.of(lambda tile, *others, **options: func(tile.clone(), *others, **options), memory.formula, *rest,
                     **kwargs)
    memory.formula = Step.of(torch.where, is_among(rows, rows.numbers), result, memory.formula)
    return tensor


WholeTensor.defer = defer
