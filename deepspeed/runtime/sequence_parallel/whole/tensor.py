# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A tensor with a vector for each token of the whole sequence, which no rank holds until something needs it.

Views, indexing by token and pointwise operators only change which tokens are meant, or their formula. `reductions`
computes the usual reductions from that, in tiles. Anything else gathers the tensor, and is exact too.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from deepspeed.runtime.deferred_outputs import DeferredOutput
from deepspeed.utils import log_dist_once, logger

from .formulas import Formula, Mapper, Operand, Step, detached, heads_of
from .tokens import Tokens

aten: Any = torch.ops.aten
# Vectors this narrow cost no more than a batch's own tensors, and are gathered at once.
NARROW = 16
_ALONG_A_VECTOR = (aten._softmax.default, aten._log_softmax.default)
_ALSO_POINTWISE = (aten._to_copy.default, aten.clone.default, aten.masked_fill.Scalar)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# These reach for a tensor's memory without an operator.
_NEED_MEMORY = {"numpy", "array", "tolist", "data_ptr", "reduce_ex", "deepcopy", "dlpack", "untyped_storage"}
# After these, a gradient has to pass through the tensor itself.
_WATCH_GRADIENT = {"register_hook", "retain_grad", "requires_grad", "set", "grad", "backward"}
_DESCRIBE = {"get", "size", "dim", "numel", "len", "hash", "stride", "storage_offset", "is_floating_point"}
_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow"}
_GATHERED = (
    "The whole sequence's logits or hidden states are gathered on every rank. That is exact, but their memory "
    "does not shrink with sequence parallelism. cross_entropy, and reductions over the last dimension such as "
    "gather, logsumexp and argmax, need no gathering. For compute_metrics, reduce them in "
    "preprocess_logits_for_metrics. The log level info names the operator.")


@dataclass(eq=False)
class _Storage:
    """A row for each of `numbers_N`, shared by a tensor and its views."""
    tokens: Tokens
    formula: Formula
    numbers_N: torch.Tensor
    gathered: torch.Tensor | None = None
    # Whether a gradient may go round these tensors, straight to the formula's.
    is_bypassed: bool = False

    @property
    def width(self) -> int:
        return self.formula.sample.shape[1]

    def gather(self, cause: str) -> torch.Tensor:
        if self.gathered is None:
            if len(self.numbers_N) > self.tokens.batch_size:
                log_dist_once(_GATHERED, ranks=[0], level=logging.WARNING)
                logger.info(f"{len(self.numbers_N)} x {self.width} values are gathered for {cause}.")
            # A normal tensor, which later code may change in place.
            with torch.inference_mode(False), torch.no_grad():
                self.gathered = self.tokens.values(self.formula, self.numbers_N)
        return self.gathered


@dataclass(eq=False)
class Family:
    """The tokens of a tensor that was split into many pieces, and the reductions computed for all of them at once."""
    numbers_N: torch.Tensor
    results: dict[object, tuple[Formula, torch.Tensor]] = field(default_factory=dict)


class Rows(NamedTuple):
    """What a WholeTensor stands for: `numbers` has its shape without `axis`, along which the vectors lie."""
    tokens: Tokens
    formula: Formula
    numbers: torch.Tensor
    axis: int
    family: Family | None = None

    def values(self) -> torch.Tensor:
        """As an ordinary tensor with a gradient. A collective."""
        values_NK = self.tokens.values(self.formula, self.numbers.flatten())
        return values_NK.view(*self.numbers.shape, values_NK.shape[1]).movedim(-1, self.axis)


class WholeTensor(DeferredOutput):
    """Reading it is a collective of the sequence-parallel group. Its strides are those of the gathered tensor."""

    # By the name of a torch function. Each takes `Rows` first, and may return NotImplemented.
    reductions: ClassVar[dict[str, Callable]] = {}

    _memory: _Storage
    _family: Family | None
    # Whether autograd saw the operators that made it, and no function with a backward of its own.
    _is_traced: bool

    @staticmethod
    def _wrap(memory: _Storage, like: torch.Tensor, family: Family | None, is_traced: bool) -> "WholeTensor":
        sample = memory.formula.sample
        tensor = torch.Tensor._make_wrapper_subclass(WholeTensor,
                                                     like.shape,
                                                     strides=like.stride(),
                                                     storage_offset=like.storage_offset(),
                                                     dtype=sample.dtype,
                                                     device=sample.device)
        tensor._memory, tensor._family, tensor._is_traced = memory, family, is_traced
        return tensor

    @classmethod
    def _new(cls, rows: Rows) -> "WholeTensor":
        memory = _Storage(rows.tokens, rows.formula, rows.numbers.flatten().contiguous())
        like = torch.empty(*rows.numbers.shape, memory.width, device="meta").movedim(-1, rows.axis)
        return cls._wrap(memory, like, rows.family, torch.is_grad_enabled())

    @classmethod
    def of(cls, rows: Rows) -> torch.Tensor:
        """A tensor whose gradient goes to the formula's tensors. A collective, if the vectors are narrow."""
        if rows.formula.sample.shape[1] <= NARROW:
            return rows.values()
        tensor = _Root.apply(rows, *rows.formula.tensors())
        tensor._is_traced = True
        return tensor

    def sources(self) -> list[torch.Tensor]:
        return [self] if (rows := rows_of(self)) is None else rows.formula.tensors()

    def map_sources(self, function: Mapper) -> torch.Tensor:
        if (rows := rows_of(self)) is None:
            return function(self)
        return self.of(rows._replace(formula=rows.formula.map(function),
                                     family=None)) if rows.formula.tensors() else self

    def _gathered(self, cause: str) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self._memory.gather(cause).as_strided(self.shape, self.stride(), self.storage_offset())

    def __repr__(self, *, tensor_contents: object = None) -> str:
        # One rank may print it alone.
        return f"WholeTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        full_name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name, first = full_name.strip("_"), args[0] if args else None
        writes = full_name == f"{name}_" or name == "setitem" or "out" in kwargs or name in _IN_PLACE_OPERATORS
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBE:
                return func(*args, **kwargs)
            if name in _WATCH_GRADIENT:
                _watch_gradient(name, args, kwargs)
                return func(*args, **kwargs)
            if not isinstance(first, cls):
                return func(*map(_lasting, args), **kwargs) if not writes else func(*args, **kwargs)
            if name in _NEED_MEMORY:
                return func(first._gathered(name).requires_grad_(first.requires_grad), *args[1:], **kwargs)
            if writes or (rows := rows_of(first)) is None:
                return func(*args, **kwargs)
            result = _reduced(cls.reductions.get(name), rows, args[1:], kwargs)
            if result is NotImplemented and is_pooled(rows):
                result = func(rows.values(), *args[1:], **kwargs)
            if result is NotImplemented:
                return func(*map(_lasting, args), **kwargs)
            _note_bypass(first)
            return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
            cls, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunctionSubclass():
            # In inference mode no autograd has taken operators such as reshape apart.
            if func.has_kernel_for_dispatch_key(
                    torch._C.DispatchKey.CompositeImplicitAutograd) and (result := func.decompose(
                        *args, **kwargs)) is not NotImplemented:
                return result
            if name.startswith("new_"):
                return func(args[0]._memory.formula.sample, *args[1:], **kwargs)
            if (result := _deferred(func, args, kwargs)) is not None:
                if not func.is_view:
                    _note_bypass(*args)
                return result
            plain = tree_map_only(cls, lambda tensor: tensor._gathered(name), (args, kwargs))
            return func(*plain[0], **plain[1])


def _reduced(reduction: Callable | None, rows: Rows, rest: tuple, kwargs: dict) -> Any:
    if reduction is None:
        return NotImplemented
    try:
        inspect.signature(reduction).bind(rows, *rest, **kwargs)
    except TypeError:
        # torch has other spellings, such as axis for dim.
        return NotImplemented
    return reduction(rows, *rest, **kwargs)


def _lasting(value: object) -> object:
    """A formula reads its operands later, when ZeRO-3 has released a weight or the optimizer has changed it."""
    if not torch.is_tensor(value) or isinstance(value, WholeTensor) or not value.requires_grad:
        return value
    is_weight = isinstance(value, torch.nn.Parameter) or isinstance(value._base, torch.nn.Parameter)
    return value.clone() if is_weight else value


def _note_bypass(*values: object) -> None:
    for value in values:
        if isinstance(value, WholeTensor) and value.requires_grad and torch.is_grad_enabled():
            value._memory.is_bypassed = True


def _watch_gradient(name: str, args: tuple, kwargs: dict) -> None:
    """From now on every gradient passes through the tensors for which it is asked."""
    asked = args[1:2] or kwargs.get("inputs") if name == "grad" else kwargs.get(
        "inputs") if name == "backward" else args[0]
    for tensor in tree_leaves(asked):
        if isinstance(tensor, WholeTensor):
            if tensor._memory.is_bypassed and tensor.requires_grad:
                raise RuntimeError(
                    "The gradient of a sequence-parallel model's logits or hidden states was asked for after they had "
                    "been used without it. Call retain_grad() on them first, which gathers them.")
            tensor._gathered(name)


def is_pooled(rows: Rows) -> bool:
    """Whether it has at most a vector for each sample, and may as well be an ordinary tensor."""
    return rows.numbers.numel() <= rows.tokens.batch_size


def rows_of(tensor: object) -> Rows | None:
    """None unless `tensor` is a WholeTensor of entire vectors, which can be bypassed with its gradient."""
    if not isinstance(tensor, WholeTensor) or tensor._memory.gathered is not None:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        memory, shape, strides, offset = tensor._memory, tensor.shape, tensor.stride(), tensor.storage_offset()
        has_grad = tensor.grad_fn is not None
    axes = [
        axis for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if size > 1 and stride % memory.width
    ]
    if len(axes) != 1 or (shape[axes[0]], strides[axes[0]], offset % memory.width) != (memory.width, 1, 0):
        return None
    if has_grad and not tensor._is_traced:
        return None
    (axis, ) = axes
    numbers = memory.numbers_N.as_strided([*shape[:axis], *shape[axis + 1:]],
                                          [step // memory.width for step in (*strides[:axis], *strides[axis + 1:])],
                                          memory.numbers_N.storage_offset() + offset // memory.width)
    return Rows(memory.tokens, memory.formula if has_grad else detached(memory.formula), numbers, axis, tensor._family)


def _deferred(func: Any, args: tuple, kwargs: dict) -> Any:
    """The result of an operator that needs no values, or None."""
    first = args[0] if args else None
    if isinstance(first, WholeTensor) and (func.is_view or func is aten._unsafe_view.default):
        return _view(func, first, args[1:], kwargs)
    if func in (aten.index.Tensor, aten.index_select.default):
        return _indexed(func, first, args[1:])
    if func in _ALONG_A_VECTOR:
        if (rows := rows_of(first)) is None or args[1] % first.ndim != rows.axis:
            return None
        return WholeTensor._new(rows._replace(formula=Step.of(func, rows.formula, 1, *args[2:])))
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
    is_traced = torch.is_grad_enabled() and tensor._is_traced
    with torch.inference_mode(tensor.is_inference()):
        return tree_map(lambda view: WholeTensor._wrap(memory, view, family, is_traced), views)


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
    return WholeTensor._new(Rows(rows.tokens, rows.formula, numbers, numbers.ndim))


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
    return WholeTensor._new(rows._replace(formula=formula, family=rows.family if in_family else None))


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


class _Root(torch.autograd.Function):
    """A gradient comes this way only from an operator that gathered the tensor. Reductions go straight to its sources."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, *_: torch.Tensor) -> WholeTensor:
        ctx.rows = rows
        return WholeTensor._new(rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows: Rows = ctx.rows
        formula = rows.formula.map(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
        wanted = [tensor for tensor in formula.tensors() if tensor.requires_grad]
        with torch.enable_grad():
            places_n, own_nK = rows.tokens.own_values(formula, rows.numbers.flatten())
        grad_NK = rows.tokens.sum_of_gradients(grad.movedim(rows.axis, -1).reshape(-1, own_nK.shape[1]))
        found = iter(torch.autograd.grad(own_nK, wanted, grad_NK[places_n.to(grad.device)], allow_unused=True))
        return None, *(next(found) if tensor.requires_grad else None for tensor in formula.tensors())
