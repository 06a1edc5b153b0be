# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-3 parameter's values as a ShardedTensor, joined to the parameter in autograd's graph."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.access.sharded_tensor import ShardedTensor
from deepspeed.runtime.zero.access.source import Kept, Source
from deepspeed.runtime.zero.hooks import prefetches
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.sharding.write_check import name_in_errors
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter

_GUARDED = "deepspeed_has_shape"
# Those that `.data` and detach() have handed out.
_aliases: "weakref.WeakSet[Weights]" = weakref.WeakSet()


class Weights(Source):
    """It holds no values, so it follows the parameter as that is gathered, released and updated."""
    hint = ("ZeRO-3 gathers a parameter when it is used, so use it on every rank. For one rank to have it, put that "
            "code inside deepspeed.zero.GatheredParameters(params), which every rank enters.")

    def __init__(self, param: ZeroParameter) -> None:
        self.param, self.group = param, param.ds_process_group
        self.key = f"weights/{self.group.group_name}/{param.ds_serial}"
        self.shape, self.dtype, self.device, self.layout = param.ds_shape, param.dtype, param.device, self.group
        self.name = name_in_errors(param)

    @property
    def span(self) -> slice | None:  # type: ignore[override]
        param = self.param
        if self.looks_empty() and shards.is_in_memory(param) and param.ds_secondary_tensor is None:
            return shards.span(param, dist.get_rank(self.group))
        return None

    def looks_empty(self) -> bool:
        return not shards.is_available(self.param)

    def prepare(self, writes: bool) -> None:
        if writes or self.looks_empty():
            super().prepare(writes)
            prefetches.finish([self.param])

    def read(self) -> torch.Tensor:
        span = shards.span(self.param, dist.get_rank(self.group))
        return self.param.ds_tensor.detach()[:span.stop - span.start]

    def write(self, piece: torch.Tensor) -> None:
        shards.update(self.param, piece)
        _wait_for_writes()

    def whole(self) -> torch.Tensor:
        if shards.is_available(param := self.param):
            return param.data.contiguous().to(self.dtype)
        param.all_gather()
        values = param.data
        param.partition()
        return values.to(self.device, self.dtype)

    def store(self, whole: torch.Tensor) -> None:
        param, span = self.param, shards.span(self.param, dist.get_rank(self.group))
        if shards.is_available(param):
            param.data.copy_(whole)
        if shards.is_in_memory(param):
            # hpZ makes its copy again.
            param.ds_secondary_tensor = None
            return self.write(whole.reshape(-1)[span])
        shards.overwrite(param, shards.reader_of(whole))
        _wait_for_writes()


def _wait_for_writes() -> None:
    """The next gather runs on a stream that does not wait for them."""
    if not get_accelerator().resolves_data_dependency():
        get_accelerator().current_stream().synchronize()


def alias_of(param: ZeroParameter) -> ShardedTensor:
    _aliases.add(source := Weights(param))
    return ShardedTensor(source)


def keep_for_aliases(param: ZeroParameter) -> None:
    """Before `.data` is replaced: what the script took from it earlier keeps the old values, to be put back."""
    for source in [source for source in _aliases if source.param is param]:
        span = shards.span(param, dist.get_rank(source.group))
        piece = shards.read_from_nvme(param)[:span.stop - span.start] if shards.is_on_nvme(param) else source.read()
        source.kept = Kept(source, piece, span)
        _aliases.remove(source)


def values_of(param: ZeroParameter) -> torch.Tensor:
    """What stands for `param` in an operation. No collective."""
    if not (torch.is_grad_enabled() and param.requires_grad):
        return ShardedTensor(Weights(param))
    with true_shape(param):
        values = _Connect.apply(param)
    keep_shape(values.grad_fn.next_functions[0][0])
    return values


@contextmanager
def true_shape(param: ZeroParameter) -> Iterator[None]:
    """Autograd checks a gradient against its parameter's shape. This gives it that, with the memory of one element."""
    data = param.data
    if data.shape == param.ds_shape:
        yield
        return
    param.data = data.new_empty(()).expand(param.ds_shape)
    try:
        yield
    finally:
        param.data = data


def keep_shape(accumulator: Any) -> None:
    """Let an AccumulateGrad node run while its parameter is released."""
    if _GUARDED not in accumulator.metadata:
        accumulator.metadata[_GUARDED], stack, param = True, ExitStack(), accumulator.variable
        accumulator.register_prehook(lambda _: stack.enter_context(true_shape(param)))
        accumulator.register_hook(lambda *_: stack.close())


class _Connect(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, param: ZeroParameter) -> torch.Tensor:
        ctx.param = param
        return ShardedTensor(Weights(param))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor | None:
        # Autograd would keep it until the module's own arrives: after a penalty on all weights, the whole model's.
        window = getattr(ctx.param, "ds_gradients", None)
        return None if window is not None and window.take(ctx.param, grad, ctx.next_functions[0][0]) else grad
