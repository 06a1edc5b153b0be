# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives each trained parameter of a ZeRO-3 leaf module a gradient, in the same order on every rank.

Ranks may take different paths through a leaf. So each call adds a zero to every parameter's gradient, as its last
step in backward, and ZeRO reduces these gradients like any others.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .utils import apply_to_tensors_only


def attach(leaf: nn.Module) -> list[RemovableHandle]:
    """Call it after ZeRO's own hooks are registered. These must run inside them, while the leaf is gathered."""
    anchors: list[torch.Tensor] = []

    @torch.compiler.disable
    def before(module: nn.Module, _: tuple) -> None:
        # Backward takes nodes in the reverse order of their making, so each parameter has a node of its own.
        anchors[:] = [
            _Anchor.apply(param) for param in module.parameters() if param.requires_grad and torch.is_grad_enabled()
        ]

    @torch.compiler.disable
    def after(_: nn.Module, __: tuple, output: Any) -> Any:
        if not anchors:
            return None
        floats = [part for part in tree_leaves(output) if torch.is_tensor(part) and part.is_floating_point()]
        # None needs a gradient if this rank met only frozen experts.
        chosen = {id(part) for part in [part for part in floats if part.requires_grad] or floats[:1]}
        output = apply_to_tensors_only(lambda part: _Join.apply(part, *anchors)
                                       if id(part) in chosen else part, output)
        anchors.clear()
        return output

    return [leaf.register_forward_pre_hook(before), leaf.register_forward_hook(after, prepend=True)]


class _Anchor(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, param: torch.Tensor) -> torch.Tensor:
        ctx.shape = param.shape
        return param.new_empty(())

    @staticmethod
    def backward(ctx: Any, zero: torch.Tensor) -> torch.Tensor:
        return zero.expand(ctx.shape)


class _Join(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Not None, for which an older torch would leave the device's thread, and so its order.
        return grad, *[grad.new_zeros(())] * (len(ctx.needs_input_grad) - 1)
