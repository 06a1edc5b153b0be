# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps ZeRO-3's hooks off the modules that a rank calls only for the experts that its own tokens chose.

The hooks gather and trace, so ranks that make different calls hang or crash.
"""

import logging
import re
from collections.abc import Callable, Iterable

from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals.names import is_pretrained_model
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.runtime.zero.sharding.zero_parameter import zero_parameters
from deepspeed.utils import log_dist_once, set_z3_leaf_module, z3_leaf_module

_ROUTED = re.compile(r"(?!.*shared).*experts", re.IGNORECASE)


def mark_leaves(module: nn.Module, max_numel: int, in_transformers: bool = False) -> None:
    """Make a ZeRO-3 leaf of each module that chooses among experts, unless the user has set or unset that.

    Args:
        max_numel: a module with more parameters beside its largest part gets a warning in place of the mark.
        in_transformers: `module` is a part of a transformers model.
    """
    # Elsewhere the names say too little, and a leaf holds more at once.
    in_transformers = in_transformers or is_pretrained_model(module)
    if in_transformers and not hasattr(module, "_z3_leaf") and dist.get_world_size() > 1 and calls_experts(module):
        sizes = [sum(param.ds_numel for param in zero_parameters(part, recurse=False)) for part in module.modules()]
        # The largest part is gathered whole in any case.
        if sum(sizes) - max(sizes) <= max_numel:
            set_z3_leaf_module(module, True)
            vars(module)["_z3_leaf_by_default"] = True
        else:
            name = type(module).__name__
            log_dist_once(
                f"The experts of a {name} have {sum(sizes):,} parameters, more than stage3_max_live_parameters, so "
                "they are gathered one by one. ZeRO-3 will hang if a rank skips one that gets no tokens. To gather "
                f'them together, set "leaf_module": {{"classes": ["{name}"]}} in zero_optimization.',
                ranks=[0],
                level=logging.WARNING)
    if not z3_leaf_module(module):
        for child in module.children():
            mark_leaves(child, max_numel, in_transformers)


def children_to_hook(module: nn.Module) -> Iterable[nn.Module]:
    """The children that get ZeRO's hooks. Fused experts may call their activation once for each chosen expert."""
    return () if _is_experts(module) and not _has_parts(module) else module.children()


def is_leaf_by_default(module: nn.Module) -> bool:
    """Whether mark_leaves made it a leaf. On 0.20.3 it was none, so a script may treat it like any module."""
    return z3_leaf_module(module) and "_z3_leaf_by_default" in vars(module)


def hook_leaf_children(leaf: nn.Module, register: Callable[[nn.Module], None]) -> None:
    """The parts of such a leaf get ZeRO's hooks from `register`, for the calls in which the leaf is not gathered."""
    if not is_leaf_by_default(leaf):
        return
    first = zero_parameters(leaf)[0]
    for child in leaf.children():
        with gather_once.gated(child.modules(), lambda: leaf.ds_id not in first.ds_active_sub_modules):
            register(child)


def calls_experts(module: nn.Module) -> bool:
    holds_a_list = any(
        _ROUTED.fullmatch(name) and not _has_forward(child) and _has_parts(child)
        for name, child in module.named_children())
    return (holds_a_list and _has_forward(module)) or (_is_experts(module) and _has_parts(module))


def _is_experts(module: nn.Module) -> bool:
    return bool(_ROUTED.fullmatch(type(module).__name__)) and _has_forward(module)


def _has_parts(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
