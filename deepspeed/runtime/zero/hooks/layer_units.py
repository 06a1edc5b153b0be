# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ZeRO-3 gather, trace and release a small layer as one, since its work can outweigh a small module's.

Unlike another leaf, a unit takes the same path on every rank, so its gradients are reduced as those of any module.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from deepspeed.runtime.zero.hooks import gather_once, routed_experts
from deepspeed.runtime.zero.sharding.zero_parameter import zero_parameters
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module

_MARK = "_z3_unit"


def mark(layer: nn.Module) -> None:
    """Before ZeRO's hooks are registered. A layer with experts to choose from, or a setting of the user's, stays."""
    is_mixed = any(hasattr(part, "_z3_leaf") or routed_experts.calls_experts(part) for part in layer.modules())
    if not is_mixed and next(layer.parameters(), None) is not None:
        set_z3_leaf_module(layer, True)
        vars(layer).update({_MARK: True, "_z3_leaf_by_default": True})


def is_unit(module: nn.Module) -> bool:
    return z3_leaf_module(module) and _MARK in vars(module)


def attach(unit: Any, gather_for_backward: Callable[[nn.Module], None]) -> list[RemovableHandle]:
    """The hooks for what ZeRO's own on `unit` miss."""
    first = zero_parameters(unit)[0]

    def is_gathered() -> bool:
        return unit.ds_id in first.ds_active_sub_modules

    def gather(_: object) -> None:
        if not is_gathered():
            gather_for_backward(unit)

    def watch(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(gather)
        return tensor

    def after_part(_: nn.Module, __: tuple, output: object) -> None:
        """A loss may come from inside the unit, and not from its output."""
        if not torch.compiler.is_compiling() and is_gathered():
            apply_to_tensors_only(watch, output)

    @torch.compiler.disable
    def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """ZeRO releases a module when its positional inputs have their gradients."""
        if args:
            return None
        return args, {key: unit.post_bwd_fn.apply(one) if torch.is_tensor(one) else one for key, one in kwargs.items()}

    parts = [part for part in unit.modules() if part is not unit and part._parameters]
    handles = {part: part.register_forward_hook(after_part) for part in parts}
    handles[unit] = unit.register_forward_pre_hook(before, with_kwargs=True)
    for module, handle in handles.items():
        gather_once.record_hooks(module, [handle])
    return list(handles.values())
