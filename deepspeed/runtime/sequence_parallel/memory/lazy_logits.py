# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Logits that are computed only if something reads them.

For one forward, the model's head returns them in place of its result. What the model does to them next, such as
scaling or soft-capping, is noted and later done to each tile. So no model has to be known by name, and one that does
anything else to its logits simply gets them.
"""

import functools
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed import comm as dist
from deepspeed.runtime.zero.access.parameter_classes import plain_class
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils import log_dist_once
from deepspeed.utils.method_patching import MethodPatch

from .tiled_call import TiledCall, linear, recomputed

# With numbers for their other arguments, these treat every logit by itself.
_POINTWISE = {
    "add", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "true_divide", "tanh", "sigmoid", "clamp", "float",
    "to", "contiguous"
}
# These reach for a tensor's memory without an operator.
_NEED_MEMORY = {"numpy", "array", "tolist", "data_ptr", "reduce_ex", "deepcopy", "repr", "format", "dlpack"}


@dataclass
class LogitsRecipe:
    """How to get logits: `call` on tiles of `hidden_BSD`, with `weights`.

    Args:
        sample: the logits of one token.
    """
    call: TiledCall
    hidden_BSD: torch.Tensor
    weights: list[torch.Tensor]
    sample: torch.Tensor

    def then(self, step: Callable[[torch.Tensor], torch.Tensor]) -> "LogitsRecipe":
        before = self.call.function
        call = self.call.of(lambda tile: step(before(tile)), self.hidden_BSD)
        return replace(self, call=call, sample=step(self.sample))


def _warn(cause: str) -> None:
    log_dist_once(
        f"The model's logits are held whole, not in tiles, since {cause}. If that is meant, set "
        '"tiled_loss": false in the sequence_parallel block.',
        ranks=[0],
        level=logging.WARNING)


class _Values:
    """The memory behind lazy logits, shared with their detached twins."""

    def __init__(self, recipe: LogitsRecipe) -> None:
        self._call, self._tensors = recipe.call, [tensor.detach() for tensor in (recipe.hidden_BSD, *recipe.weights)]
        self.tensor: torch.Tensor | None = None
        # Afterwards a gradient has to pass through the logits, since the engine hooks its outputs.
        self.in_forward = True

    def get(self) -> torch.Tensor:
        if self.tensor is None:
            if self.in_forward:
                _warn("its forward, a hook or a loss_function of its own reads them")
            with torch.inference_mode(self._tensors[0].is_inference()), self._call.replaying():
                self.tensor = self._call.values(self._tensors)
            self._tensors = []
        return self.tensor

    def end_forward(self) -> None:
        self.in_forward = False
        if self._tensors:
            self._tensors[1:] = lasting_weights(self._call, self._tensors[1:])


def lasting_weights(call: TiledCall, weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """A script may read logits after the optimizer has changed the head. A gathered copy does not change."""

    def changes(param: Any) -> bool:
        return param.requires_grad and not (is_zero_param(param) and dist.get_world_size(param.ds_process_group) > 1)

    return [weight.clone() if changes(param) else weight for param, weight in zip(call.params, weights, strict=True)]


class LazyLogits(torch.Tensor):
    """A tensor like any other, with a gradient. Reading it needs no communication, so one rank alone may do that."""

    _memory: _Values
    _recipe: LogitsRecipe | None = None
    _made: weakref.WeakSet

    @staticmethod
    def _wrap(values: _Values, shape: tuple, like: torch.Tensor) -> "LazyLogits":
        logits = torch.Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=like.dtype, device=like.device)
        logits._memory = values
        return logits

    @classmethod
    def of(cls, recipe: LogitsRecipe, made: weakref.WeakSet) -> torch.Tensor:
        """`made` collects its memory, and that of the logits derived from it."""
        shape = (*recipe.hidden_BSD.shape[:2], *recipe.sample.shape[2:])
        logits: Any = recomputed(recipe.call, [recipe.hidden_BSD, *recipe.weights],
                                 lambda: cls._wrap(_Values(recipe), shape, recipe.sample))
        logits._recipe, logits._made = recipe, made
        made.add(logits._memory)
        return logits

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        first: Any = args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if name in _NEED_MEMORY and isinstance(first, cls):
                return func(first._memory.get().detach().requires_grad_(first.requires_grad), *args[1:], **kwargs)
            if _keeps_tokens_apart(func, name, args[1:], kwargs) and torch.is_grad_enabled() >= getattr(
                    first, "requires_grad", False) and (recipe := recipe_of(first)):
                derived = recipe.then(lambda tile, rest=args[1:]: func(tile, *rest, **kwargs))
                return first if derived.sample is recipe.sample else cls.of(derived, first._made)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
            cls, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        # ZeRO-3 detaches every output.
        if func is torch.ops.aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):
                return cls._wrap(args[0]._memory, args[0].shape, args[0])
        args, kwargs = tree_map_only(cls, lambda logits: logits._memory.get(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _keeps_tokens_apart(func: Callable, name: str, rest: tuple, kwargs: dict) -> bool:
    return name in _POINTWISE and func.__name__ != f"{name}_" and all(
        isinstance(value, (int, float, torch.dtype, type(None))) for value in tree_leaves((rest, kwargs)))


@torch.compiler.disable
def recipe_of(logits: object) -> LogitsRecipe | None:
    """None unless `logits` can be bypassed: nothing has read them or waits for their gradient."""
    if not isinstance(logits, LazyLogits) or logits._backward_hooks or logits.retains_grad:
        return None
    return logits._recipe if logits._memory.in_forward and logits._memory.tensor is None else None


@torch.compiler.disable
def lazy_head(head: nn.Module, tile_tokens: int | None) -> ExitStack:
    """A context in which `head` returns LazyLogits."""
    made: weakref.WeakSet[_Values] = weakref.WeakSet()

    def end_forward() -> None:
        for values in made:
            values.end_forward()

    with ExitStack() as stack:
        stack.callback(end_forward)
        stack.enter_context(gather_once.muted(head.modules()))
        stack.enter_context(MethodPatch(head, "forward", functools.partial(_forward, head, tile_tokens, made)))
        return stack.pop_all()


@torch.compiler.disable
def _forward(head: nn.Module, tile_tokens: int | None, made: weakref.WeakSet, forward: Callable, /, *args: Any,
             **kwargs: Any) -> torch.Tensor:
    if kwargs or len(args) != 1 or getattr(args[0], "ndim", None) != 3:
        return gather_once.call(head.modules(), functools.partial(forward, **kwargs), args)
    # A GPU needs many tokens to make up for each tile's pass over the weight and its gradient.
    size = tile_tokens or (128 if args[0].device.type == "cpu" else 2048)
    is_linear = getattr(forward, "__func__", None) is nn.Linear.forward and plain_class(
        head._parameters.get("weight")) is nn.Parameter
    function = functools.partial(linear, cast(nn.Linear, head)) if is_linear else forward
    call = TiledCall(head, function, args[0], dim=1, size=size)
    weights: list[torch.Tensor] = []
    sample = None

    def borrow(hidden_BSD: torch.Tensor) -> torch.Tensor:
        nonlocal sample
        if (sample := call.sample([hidden_BSD, *call.params])) is None:
            _warn("its head uses a trained tensor that is not its own parameter")
            return forward(hidden_BSD)
        hidden_BSD, *weights[:] = _Borrow.apply(hidden_BSD, *call.params)
        return hidden_BSD

    output = gather_once.call(head.modules(), borrow, args)
    return output if sample is None else LazyLogits.of(LogitsRecipe(call, output, weights, sample), made)


class _Borrow(torch.autograd.Function):
    """Aliases of the weights that stay whole when ZeRO-3 releases them.

    Gradients from the loss and from the logits meet here, so ranks that use either run the same collectives.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *params: torch.Tensor) -> tuple[torch.Tensor, ...]:
        aliases = [param.detach() for param in params]
        ctx.mark_non_differentiable(*(alias for alias, needed in zip(aliases, ctx.needs_input_grad[1:], strict=True)
                                      if not needed))
        ctx.set_materialize_grads(False)
        return hidden.detach(), *aliases

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return grads
