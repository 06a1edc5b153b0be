# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A tensor with a vector for each token of the whole sequence, which no rank holds until something needs it.

`operators` only change which tokens are meant, or their formula. `reductions` computes the usual reductions from that,
in tiles. Anything else gathers the tensor, and is exact too.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed.runtime.backward_passes import first_order_only
from deepspeed.runtime.deferred_outputs import DeferredOutput
from deepspeed.utils import log_dist_once, logger

from .formulas import Formula, Mapper, detached
from .tokens import Tokens

# Vectors this narrow cost no more than a batch's own tensors, and are gathered at once.
NARROW = 16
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
    # Takes an operator and its arguments. It gives the result if that needs no values, and otherwise None.
    defer: ClassVar[Callable]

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

    def viewed_as(self, like: torch.Tensor, family: Family | None) -> "WholeTensor":
        """For an operator: a view with the shape and strides of `like`."""
        # Read first, since leaving inference mode turns gradients on.
        is_traced = torch.is_grad_enabled() and self._is_traced
        with torch.inference_mode(self.is_inference()):
            return self._wrap(self._memory, like, family, is_traced)

    @classmethod
    def new_storage(cls, rows: Rows) -> "WholeTensor":
        """For an operator: a tensor that shares no memory, and has no place in the graph yet."""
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
        if not rows.formula.tensors():
            return self
        return self.of(rows._replace(formula=rows.formula.map(function), family=None))

    def _gathered(self, cause: str) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self._memory.gather(cause).as_strided(self.shape, self.stride(), self.storage_offset())

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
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
    def __torch_dispatch__(cls, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunctionSubclass():
            # In inference mode no autograd has taken operators such as reshape apart.
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                return func.decompose(*args, **kwargs)
            if name.startswith("new_"):
                return func(args[0]._memory.formula.sample, *args[1:], **kwargs)
            if (result := cls.defer(func, args, kwargs)) is not None:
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
    asked = dict(grad=(args[1:2], kwargs.get("inputs")), backward=kwargs.get("inputs")).get(name, args[:1])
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


class _Root(torch.autograd.Function):
    """A gradient comes this way only from an operator that gathered the tensor. Reductions go round it."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, *_: torch.Tensor) -> WholeTensor:
        ctx.rows = rows
        return WholeTensor.new_storage(rows)

    @staticmethod
    @first_order_only("an output that stands for the whole sequence", "Use a sequence-parallel size of 1.")
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows: Rows = ctx.rows
        formula = rows.formula.map(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
        wanted = [tensor for tensor in formula.tensors() if tensor.requires_grad]
        with torch.enable_grad():
            places_n, own_nK = rows.tokens.own_values(formula, rows.numbers.flatten())
        grad_NK = rows.tokens.sum_of_gradients(grad.movedim(rows.axis, -1).reshape(-1, own_nK.shape[1]))
        found = iter(torch.autograd.grad(own_nK, wanted, grad_NK[places_n.to(grad.device)], allow_unused=True))
        return None, *(next(found) if tensor.requires_grad else None for tensor in formula.tensors())
