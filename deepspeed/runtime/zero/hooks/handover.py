# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Leaves one set of ZeRO-3's hooks on a model that several engines run: the newest engine's, which serve them all."""

import weakref
from typing import Any

from deepspeed.runtime.zero.hooks import prefetches

_HOOKED_BY = "ds_hooked_by"


def take_over(offload: Any) -> None:
    """Before `offload` hooks its model. No collective."""
    modules = list(offload.module.modules())
    earlier = {vars(module)[_HOOKED_BY]() for module in modules if _HOOKED_BY in vars(module)} - {None, offload}
    offload.predecessors = [other for other in earlier if other.has_hooks]
    for other in offload.predecessors:
        prefetches.finish(list(other.module.parameters()))
        other._remove_module_hooks()
    for module in modules:
        # They are bound to the hooks that made them.
        for name in ("pre_bwd_fn", "post_bwd_fn"):
            vars(module).pop(name, None)
        vars(module)[_HOOKED_BY] = weakref.ref(offload)


def hand_back(offload: Any) -> None:
    """After `offload` has been destroyed. No collective."""
    owner = vars(offload.module).get(_HOOKED_BY, lambda: None)()
    predecessors, offload.predecessors = offload.predecessors, []
    if owner is not offload:
        if owner is not None:
            owner.predecessors += predecessors
        return
    for module in offload.module.modules():
        vars(module).pop(_HOOKED_BY, None)
    for other in predecessors:
        if other._has_fwd_stack_entry:
            kept = other.predecessors
            other.setup_zero_stage3_hooks()
            other.predecessors += kept
