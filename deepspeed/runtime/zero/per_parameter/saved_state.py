# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Adds to an optimizer's state dict what ZeRO's flat buffers do not hold, and takes it out again."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from deepspeed.checkpoint.universal_states import OTHER_GROUPS, PARAMETER_STATES
from deepspeed.runtime.zero.per_parameter.optimizer_kinds import KEY, Kind
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils import log_dist_once

if TYPE_CHECKING:
    from deepspeed.runtime.zero.per_parameter.support import PerParameter


def save(support: "PerParameter", state_dict: Callable[[], dict]) -> dict:
    """`state_dict` gives that of the flat groups. No collective."""
    others = {at: dict(group) for at, group in support.groups.others().items()}
    for settings in others.values():
        del settings["params"]
    return support.steps.save(state_dict) | ({OTHER_GROUPS: others} if others else {})


def is_for_whole_tensors(state_dict: dict) -> bool:
    saved = state_dict.get(PARAMETER_STATES)
    return saved is not None and all(isinstance(entry, list) for entry in saved.values())


def check(support: "PerParameter", state_dict: dict) -> None:
    """Raises ZeRORuntimeException if the state is for whole tensors and the run is not."""
    if is_for_whole_tensors(state_dict) and support.kind is not Kind.WHOLE_TENSORS:
        raise ZeRORuntimeException(f'This optimizer state is for whole tensors. Set "{KEY}" to false.')


def load(support: "PerParameter", state_dict: dict, load_flat_groups: Callable[[], object]) -> None:
    """Raises as `check` does, before anything is loaded."""
    check(support, state_dict)
    saved, wants_whole = state_dict.get(PARAMETER_STATES), support.kind is Kind.WHOLE_TENSORS
    is_whole = is_for_whole_tensors(state_dict)
    with support.groups.hidden():
        load_flat_groups()
        state = getattr(support.optimizer, "state", {})
        if wants_whole and not is_whole and any(map(state.get, support.layout.masters)):
            log_dist_once(
                f"This checkpoint has {type(support.optimizer).__name__}'s state for flat shards, so the run goes on "
                "with those, which is right only if it treats each element by itself. For whole tensors, load with "
                "load_optimizer_states=False.",
                ranks=[0],
                level=logging.WARNING)
            support.choose_steps(Kind.ELEMENTWISE)
        support.wrap_state()
        support.steps.load(saved or {})
    for at, group in support.groups.others().items():
        group.update(state_dict.get(OTHER_GROUPS, {}).get(at, {}))
