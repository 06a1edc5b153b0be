# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A tensor that holds no values: each operation takes them from the ranks' pieces, and writes changes back.

Views of it, and what autograd saves of it, hold none either. So only the operands of one operation are ever whole.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from deepspeed import comm as dist
from deepspeed.runtime.zero.access import callers
from deepspeed.runtime.zero.access.source import Source, joined, of_rank_0

aten = torch.ops.aten
_ALSO_POINTWISE = (aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)


class ReleasedShape(tuple):
    """A released parameter's shape: its true rank and no rows. It also equals (0,), which scripts compare it with."""

    def __new__(cls, shape: tuple[int, ...]) -> "ReleasedShape":
        return super().__new__(cls, (0, *shape[1:]) if shape else ())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and tuple(other) in ((0, ), tuple(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def numel(self) -> int:
        return 0


class ShardedTensor(torch.Tensor):
    """The values of `source`, or a view of them. Every operation on it is a collective."""
    _source: Source
    # A tensor on the meta device with the same strides and offset.
    meta: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source, meta: torch.Tensor | None = None) -> "ShardedTensor":
        with torch.inference_mode(False):
            meta = torch.empty(source.shape, dtype=source.dtype, device="meta") if meta is None else meta
            self = torch.Tensor._make_wrapper_subclass(cls,
                                                       meta.shape,
                                                       meta.stride(),
                                                       meta.storage_offset(),
                                                       dtype=meta.dtype,
                                                       device=source.device)
        self._source, self.meta = source, meta
        return self

    @property
    def source(self) -> Source:
        return self._source.kept or self._source

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not (isinstance(values, ShardedTensor) and values.stands_for(self.source)):
            self.detach().copy_(values.detach())

    def stands_for(self, source: Source) -> bool:
        return self.source.identity() == source.identity() and self.is_all_of_source()

    def is_all_of_source(self) -> bool:
        return self.meta.shape == self.source.shape and self.meta.is_contiguous()

    def _looks_empty(self) -> bool:
        return self.source.looks_empty() and self.is_all_of_source() and not callers.asked_by_torch(sys._getframe(2))

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return ReleasedShape(self.meta.shape) if self._looks_empty() else self.meta.shape

    def size(self, dim: int | None = None) -> Any:
        shape = ReleasedShape(self.meta.shape) if self._looks_empty() else self.meta.shape
        return shape if dim is None else shape[dim]

    def numel(self) -> int:
        return 0 if self._looks_empty() else self.meta.numel()

    nelement = numel

    def _gathered(self) -> torch.Tensor:
        self.source.prepare(writes=False)
        return _view(self, self.source.whole())

    def numpy(self, **options: bool) -> Any:
        return self._gathered().numpy(**options)

    def tolist(self) -> Any:
        return self._gathered().tolist()

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        """It comes before code that reads a tensor's memory, such as safetensors' or a kernel."""
        return self.clone(memory_format=memory_format)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._gathered().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self._gathered().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedTensor({self.source.name}, shape={tuple(self.meta.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
            cls, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, func._opname
        # Under inference_mode, composite operations arrive as they are.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and func is not aten.view.dtype:
            source = args[0].source
            return tree_map_only(torch.Tensor, lambda meta: cls(source, meta), func(args[0].meta, *args[1:], **kwargs))
        if name.startswith("new_") or name.endswith("_like"):
            return func(
                torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].meta.shape), *args[1:],
                **kwargs)
        if not name.startswith("_foreach_"):
            return _run(func, args, kwargs)
        # One tensor at a time, or the whole model would be gathered.
        results = [
            _run(func, tuple(arg[at:at + 1] if isinstance(arg, list) else arg for arg in args), kwargs)
            for at in range(len(args[0]))
        ]
        return None if name.endswith("_") else [result for result, in results]


def _run(func: Any, args: tuple, kwargs: dict) -> Any:
    operands, targets = _sharded((args, kwargs)), _sharded(_written(func, args, kwargs))
    if targets and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func._opname} would change the shape or the storage of {targets[0].source.name}, which "
                           "ZeRO has sharded. Do that before deepspeed.initialize.")
    if torch.is_grad_enabled() and any(target.requires_grad for target in targets):
        raise RuntimeError(f"{targets[0].source.name} requires grad, so {func._opname} needs torch.no_grad().")
    written = {target.source.identity() for target in targets}
    for identity, source in {operand.source.identity(): operand.source for operand in operands}.items():
        if func._opname.endswith(("vector_norm", "foreach_norm")):
            source.check_norm()
        source.prepare(writes=identity in written)
    with torch.no_grad():
        is_pointwise = (torch.Tag.pointwise in func.tags or func in _ALSO_POINTWISE
                        or func._opname.startswith("_foreach_"))
        if is_pointwise and func._opname.endswith("_") and len(targets) == 1 and _is_in_pieces(targets[0]):
            return _run_on_piece(func, args, kwargs, targets[0])
        if func is aten.linalg_vector_norm.default and _is_in_pieces(args[0]):
            if (norm := _norm(*args, **kwargs)) is not None:
                return norm
        return _run_on_whole(func, args, kwargs, targets)


def _sharded(tree: object) -> list[ShardedTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, ShardedTensor)]


def _written(func: Any, args: tuple, kwargs: dict) -> list:
    if func.namespace == "c10d":
        # Their schemas do not say so.
        return [args[0]]
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return [
        given.get(argument.name) for argument in func._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def _is_in_pieces(tensor: ShardedTensor) -> bool:
    return tensor.source.span is not None and tensor.is_all_of_source()


def _view(tensor: ShardedTensor, whole: torch.Tensor) -> torch.Tensor:
    meta = tensor.meta
    return whole.as_strided(meta.shape, meta.stride(), whole.storage_offset() + meta.storage_offset())


def _run_on_piece(func: Callable, args: tuple, kwargs: dict, target: ShardedTensor) -> Any:
    source = target.source
    piece = source.read().clone()

    def own_part(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is target:
            return piece
        if isinstance(tensor, ShardedTensor):
            if _is_in_pieces(tensor) and (tensor.source.layout, tensor.source.shape) == (source.layout, source.shape):
                return tensor.source.read().to(piece.device)
            tensor = _view(tensor, tensor.source.whole())
        elif tensor.dim():
            tensor = source.agree(tensor)
        return (tensor.expand(source.shape).reshape(-1)[source.span] if tensor.dim() else tensor).to(piece.device)

    args, kwargs = tree_map_only(torch.Tensor, own_part, (args, kwargs))
    result = func(*args, **kwargs)
    source.write(piece)
    return None if result is None else target


def _norm(tensor: ShardedTensor,
          ord: float = 2,
          dim: list[int] | None = None,
          keepdim: bool = False,
          dtype: torch.dtype | None = None) -> torch.Tensor | None:
    """The norm of the ranks' norms, or None for one that is not made so."""
    if ord <= 0 or keepdim or (dim and len(dim) < tensor.dim()):
        return None
    source = tensor.source
    piece, rank = source.read(), dist.get_rank(source.group)
    precision = torch.promote_types(dtype or piece.dtype, torch.float32)
    own = torch.linalg.vector_norm(piece.to(precision), ord) if len(piece) else torch.zeros((), dtype=precision)
    norms = joined(own, slice(rank, rank + 1), torch.Size([dist.get_world_size(source.group)]), source.group)
    return torch.linalg.vector_norm(norms, ord).to(tensor.device, dtype or tensor.dtype)


def _run_on_whole(func: Any, args: tuple, kwargs: dict, targets: list[ShardedTensor]) -> Any:
    wholes: dict[object, torch.Tensor] = {}
    originals: dict[int, ShardedTensor] = {}

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardedTensor):
            is_operand = targets and tensor.dim() and func.namespace != "c10d"
            return targets[0].source.agree(tensor).to(tensor.device) if is_operand else tensor
        if (identity := tensor.source.identity()) not in wholes:
            wholes[identity] = tensor.source.whole()
        originals[id(view := _view(tensor, wholes[identity]))] = tensor
        return view

    args, kwargs = tree_map_only(torch.Tensor, gather, (args, kwargs))
    result = func(*args, **kwargs)
    if func.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for identity, source in {target.source.identity(): target.source for target in targets}.items():
        source.store(of_rank_0(wholes[identity], source.group))
    return tree_map(lambda leaf: originals.get(id(leaf), leaf), result) if targets else result
