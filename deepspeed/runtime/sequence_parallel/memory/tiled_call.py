# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a module on a few tokens at a time, in forward and in backward, as one node of the autograd graph.

The weights are inputs of that node, so each gets one gradient however many tiles there are. That is all that ZeRO,
tied weights and gradient hooks see.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from deepspeed.runtime.backward_passes import first_order_only
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.sequence.linear_cross_entropy import _accumulate_matmul

Tensors = Sequence[torch.Tensor]
# On a weight, while its gradient is summed over the tiles: that sum.
_TOTAL = "ds_gradient_total"


class RandomState:
    """That of the host and of the device of `like`, as they are now."""

    def __init__(self, like: torch.Tensor) -> None:
        self._like = like.new_empty(0)
        self._states = torch.get_rng_state(), get_device_states(like)

    def swap(self) -> None:
        """Puts it in force, and keeps the one that was."""
        (host, device), self._states = self._states, RandomState(self._like)._states
        torch.set_rng_state(host)
        set_device_states(*device, device_type=self._like.device.type)


class TiledCall:
    """`function` takes a tile of each input and returns a tile of the output. It may use the weights of `module`.

    The methods take `tensors`: the inputs, then what stands in for `params`.

    Args:
        like: an input. Its device's autocast state, as it is now, holds for every later run.
        dim: the dimension to cut, in the inputs and the output.
        size: the length of a tile along `dim`.
    """

    def __init__(self, module: nn.Module, function: Callable[..., torch.Tensor], like: torch.Tensor, *, dim: int,
                 size: int) -> None:
        self.function, self._dim, self._size = function, dim, size
        self._modules = list(module.modules())
        self._places: dict[torch.Tensor, list[tuple[dict, str]]] = defaultdict(list)
        for owner in self._modules:
            for name, param in owner._parameters.items():
                # Other parameters stay in place, with the attributes that a quantized one needs.
                if param is not None and (param.requires_grad or is_zero_param(param)):
                    self._places[param].append((owner._parameters, name))
        self.params = list(self._places)
        self._device = like.device.type
        self.autocast_dtype = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(
            self._device) else None
        self._random = RandomState(like)
        # A later run must not see a switch that has moved since, such as peft's for its adapters.
        self._switches = [(vars(owner), key, copy.copy(value)) for owner in self._modules
                          for key, value in vars(owner).items() if _is_switch(key, value)]

    def of(self, function: Callable[..., torch.Tensor], like: torch.Tensor) -> "TiledCall":
        """Another function of the same weights, whose random numbers start from the present state."""
        other = copy.copy(self)
        other.function, other._random = function, RandomState(like)
        return other

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Dropout draws what it drew in the first run."""
        state = copy.copy(self._random)
        state.swap()
        try:
            yield
        finally:
            state.swap()

    def sample(self, tensors: Tensors) -> torch.Tensor | None:
        """The output for one token. None if it depends on another tensor with a gradient, which tiles would lose."""
        inputs, weights = self.split([tensor.detach() for tensor in tensors])
        first = (slice(1), ) * (self._dim + 1)
        with self.replaying(), self.using(weights), own_saved_tensors():
            output = self.function(*(tensor[first].contiguous() for tensor in inputs))
        return None if output.requires_grad else output

    @torch.no_grad()
    def values(self, tensors: Tensors) -> torch.Tensor:
        inputs, weights = self.split([tensor.detach() for tensor in tensors])
        output = None
        with self.using(weights):
            for span in self.spans(inputs[0]):
                tile = self.function(*(tensor.narrow(*span).contiguous() for tensor in inputs))
                if output is None:
                    output = tile.new_empty((*inputs[0].shape[:self._dim + 1], *tile.shape[self._dim + 1:]))
                output.narrow(*span).copy_(tile)
        assert output is not None
        return output

    def gradients(self, tensors: Tensors, needed: Sequence[bool],
                  grad: torch.Tensor | None) -> tuple[list[torch.Tensor | None], torch.Tensor]:
        """The gradients of the `needed` tensors. With no `grad` they are those of the output's sum, returned too."""
        inputs, weights = self.split([tensor.detach() for tensor in tensors])
        results: list[Any] = [None] * len(tensors)
        wanted = [index for index, need in enumerate(needed) if need]
        for index in wanted:
            if index < len(inputs):
                results[index] = torch.zeros_like(tensors[index])
            else:
                weight = weights[index - len(inputs)]
                # A 16-bit sum would drop the later tiles of a long sequence.
                results[index] = vars(weight)[_TOTAL] = torch.zeros_like(weight,
                                                                         dtype=torch.promote_types(
                                                                             weight.dtype, torch.float32))
        total = torch.zeros((), dtype=torch.float32, device=inputs[0].device)
        for span in self.spans(inputs[0]):
            leaves = [*(tensor.narrow(*span).contiguous() for tensor in inputs), *weights]
            sources = [leaves[index].requires_grad_() for index in wanted]
            with torch.enable_grad(), self.using(weights):
                tile = self.function(*leaves[:len(inputs)])
            if grad is None:
                total += tile.detach().sum()
            if not tile.requires_grad:
                continue
            with torch.autocast(self._device, enabled=False):
                found = torch.autograd.grad(tile,
                                            sources,
                                            torch.ones_like(tile) if grad is None else grad.narrow(*span),
                                            allow_unused=True)
            for index, part in zip(wanted, found, strict=True):
                if part is not None:
                    (results[index].narrow(*span) if index < len(inputs) else results[index]).add_(part)
            # They would last through the next tile.
            del tile, found, part
        return results, total

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        count = len(tensors) - len(self.params)
        return tensors[:count], tensors[count:]

    def spans(self, tensor: torch.Tensor) -> Iterator[tuple[int, int, int]]:
        """At least one, which may be empty."""
        length = tensor.shape[self._dim]
        return ((self._dim, start, min(self._size, length - start)) for start in range(0, length or 1, self._size))

    @contextmanager
    def using(self, weights: Tensors) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(gather_once.muted(self._modules))
            # Its cache would keep a copy of the weights until the engine's forward ends.
            stack.enter_context(
                torch.autocast(self._device, self.autocast_dtype, self.autocast_dtype is not None, False))
            for attributes, key, value in self._switches:
                if attributes.get(key, value) != value:
                    stack.callback(attributes.__setitem__, key, attributes[key])
                    attributes[key] = value
            for (param, places), weight in zip(self._places.items(), weights, strict=True):
                for parameters, name in places:
                    parameters[name] = weight
                    stack.callback(parameters.__setitem__, name, param)
            yield


def own_saved_tensors() -> saved_tensors_hooks:
    """For a graph that ends within the forward, and that a checkpoint around the call must not see."""
    return saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved)


def _is_switch(key: str, value: object) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    return not key.startswith("ds_") and all(isinstance(item, (bool, int, float, str)) for item in items)


def recomputed(call: TiledCall, tensors: Tensors, output: Callable[[], torch.Tensor] | None = None) -> torch.Tensor:
    """The call's values, or `output` in their place. Backward runs each tile again."""
    return _Recomputed.apply(call, output or (lambda: call.values(tensors)), Keep.apply(*tensors), *tensors)


def summed(call: TiledCall, tensors: Tensors) -> torch.Tensor:
    """The sum of the call's values. Its gradients are worked out at once, so no tile runs twice."""
    # In fp16 they would underflow, since only backward brings the loss scale.
    is_half = torch.float16 in (call.autocast_dtype, *(tensor.dtype for tensor in tensors))
    if is_half or not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
        return recomputed(call, tensors).sum()
    return _Summed.apply(call, *tensors)


def linear(layer: nn.Linear, tile: torch.Tensor) -> torch.Tensor:
    """A Linear's forward for a TiledCall. It adds to the weight's gradient in place, so no tile makes its own."""
    return _Linear.apply(tile, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, tile: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(tile, weight)
        ctx.total = vars(weight).get(_TOTAL)
        return nn.functional.linear(tile, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (tile, weight), (for_tile, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        if for_weight and len(rows):
            _accumulate_matmul(ctx.total, rows.t(), tile.flatten(0, -2).to(grad.dtype))
        return grad @ weight.to(grad.dtype) if for_tile else None, None, rows.sum(0) if for_bias else None


class Keep(torch.autograd.Function):
    """Saves tensors ahead of the work. A checkpointed layer that runs again stops at its last saved tensor."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: object) -> tuple[None, ...]:
        return (None, ) * len(ctx.needs_input_grad)


class _Recomputed(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, call: TiledCall, output: Callable, kept: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.keeper = call, kept.grad_fn
        return output()

    @staticmethod
    @first_order_only("a tiled loss or MLP", 'Set "tiled_loss" and "tiled_mlp" to false in sequence_parallel.')
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.keeper.saved_tensors
        # With None, an older torch would run the keeper on another thread, and so reorder ZeRO's reductions.
        for_keeper = grad.new_empty(0, dtype=torch.float32)
        with ctx.call.replaying():
            return None, None, for_keeper, *ctx.call.gradients(tensors, ctx.needs_input_grad[3:], grad)[0]


class _Summed(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, call: TiledCall, *tensors: torch.Tensor) -> torch.Tensor:
        with own_saved_tensors():
            grads, total = call.gradients(tensors, ctx.needs_input_grad[1:], None)
        ctx.save_for_backward(*grads)
        ctx.dtypes = [tensor.dtype for tensor in tensors]
        return total

    @staticmethod
    @first_order_only("a tiled loss or MLP", 'Set "tiled_loss" and "tiled_mlp" to false in sequence_parallel.')
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # With no dimension, the scale would be rounded to 16 bits first.
        return None, *(None if grad is None else torch.mul(
            grad, scale.reshape([1] * grad.ndim), out=torch.empty_like(grad, dtype=dtype))
                       for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True))
