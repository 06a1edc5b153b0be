# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives each trained parameter of a ZeRO-3 leaf module a gradient, in the same order on every rank.

Ranks may take different paths through a leaf. So each call adds a zero to every parameter's gradient, as its last
step in backward, and ZeRO reduces these gradients like any others.
"""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .utils import apply_to_tensors_only


def attach(leaf: Any) -> list[RemovableHandle]:
    """Call it after ZeRO's own hooks are registered. These must run inside them, while the leaf is gathered."""
    params: list[torch.Tensor] = []
    anchors: list[torch.Tensor] = []
    may_miss_all = False

    @torch.compiler.disable
    def before(_: Any, args: tuple, kwargs: dict | None = None) -> tuple | None:
        nonlocal may_miss_all
        # ZeRO releases the leaf when its inputs have their gradients, and looks only at positional ones.
        if kwargs and not leaf.ds_grads_remaining:
            kwargs = {key: leaf.post_bwd_fn.apply(x) if _needs_gradient(x) else x for key, x in kwargs.items()}
        every = list(leaf.parameters()) if torch.is_grad_enabled() else []
        params[:] = filter(_needs_gradient, every)
        may_miss_all = len(params) < len(every) and not leaf.ds_grads_remaining
        # Backward takes nodes in the reverse order of their making, so each parameter has a node of its own.
        anchors[:] = map(_Anchor.apply, params)
        return (args, kwargs) if kwargs else None

    @torch.compiler.disable
    def after(_: Any, __: tuple, output: Any) -> Any:
        is_object = hasattr(output, "__dict__") and not isinstance(output, (torch.Tensor, tuple, list, dict))
        parts = vars(output) if is_object else output
        if anchors:
            floats = _floats(parts)
            # Ranks must agree on what needs a gradient, also if one met only frozen experts.
            needed = [] if may_miss_all else list(filter(_needs_gradient, floats))
            chosen = set(map(id, needed or floats))
            parts = apply_to_tensors_only(lambda x: _Join.apply(x, params[:], *anchors)
                                          if id(x) in chosen else x, parts)
            anchors.clear()
        if not is_object:
            return parts
        # ZeRO's hook, which gathers the leaf for backward, does not look into objects such as dataclasses.
        apply_to_tensors_only(lambda x: leaf.pre_bwd_fn.apply(x) if x.requires_grad else x, parts)
        return output

    return [leaf.register_forward_pre_hook(before, with_kwargs=True), leaf.register_forward_hook(after, prepend=True)]


def _needs_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _floats(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (tuple, list, dict)):
        return [found for part in (value.values() if isinstance(value, dict) else value) for found in _floats(part)]
    return [value] if torch.is_tensor(value) and value.is_floating_point() else []


class _Anchor(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, param: torch.Tensor) -> torch.Tensor:
        ctx.param, ctx.shape = param, param.shape
        return param.new_empty(())

    @staticmethod
    def backward(ctx: Any, zero: torch.Tensor) -> torch.Tensor:
        ctx.param.ds_grad_is_ready = True
        return zero.expand(ctx.shape)


class _Join(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, params: list[torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        ctx.params = params
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # A reentrant checkpoint in the leaf delivers gradients early, for the experts of this rank alone.
        for param in ctx.params:
            param.ds_grad_is_ready = False
        # Not None, for which an older torch would leave the device's thread, and so its order.
        return grad, None, *[grad.new_zeros(())] * len(ctx.params)
