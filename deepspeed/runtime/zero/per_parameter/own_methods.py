# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The methods of the script's own optimizer, for a script that calls them past the engine."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from deepspeed.runtime.zero.per_parameter import saved_state
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils import log_dist_once
from deepspeed.utils.patching import Handles, Patch

if TYPE_CHECKING:
    from deepspeed.runtime.zero.per_parameter.support import PerParameter

_NO_STEP = "optimizer.step() does nothing under ZeRO. engine.step() makes the update."


class OwnMethods:
    """When ZeRO calls them, its groups are in place, and they are left as they are.

    Args:
        steps_taken: changes whenever the engine or ZeRO's optimizer is stepped.
    """

    def __init__(self, support: "PerParameter", steps_taken: Callable[[], object]) -> None:
        self._support, self._groups, self._steps_taken = support, support.groups, steps_taken
        self._latest: object = None
        self._in_step = ExitStack()

    def install(self) -> Handles:
        optimizer = self._support.optimizer
        handles = Handles(
            Patch(optimizer,
                  __getstate__=self._state_to_pickle,
                  state_dict=functools.partial(self._state_dict, optimizer.state_dict),
                  load_state_dict=functools.partial(self._load_state_dict, optimizer.load_state_dict)).install())
        # One that only joins others may not have run torch's constructor.
        if hasattr(optimizer, "_optimizer_step_pre_hooks"):
            handles.add(optimizer.register_step_pre_hook(self._before_step),
                        optimizer.register_step_post_hook(lambda *_: self._in_step.close()))
        return handles

    def _with_buffers(self, method: Callable, *args: object) -> Any:
        with self._groups.hidden(), ExitStack() as stack:
            if self._support.stage == 3:
                self._support.zero._set_fp32_optimizer_param_groups()
                stack.callback(self._support.zero._clear_fp32_optimizer_param_groups)
            return method(*args)

    def _state_dict(self, method: Callable) -> dict:
        if self._groups.is_hidden():
            return method()
        return saved_state.save(self._support, functools.partial(self._with_buffers, method))

    def _load_state_dict(self, method: Callable, state_dict: dict) -> None:
        if self._groups.is_hidden():
            return method(state_dict)
        saved_state.load(self._support, state_dict, functools.partial(self._with_buffers, method, state_dict))

    def _state_to_pickle(self) -> dict:
        """With ZeRO's groups, since the model's parameters now refer to process groups."""
        kind: Any = type(self._support.optimizer)
        with self._groups.hidden():
            groups = [dict(group) for group in self._groups.inner]
            return kind.__getstate__(self._support.optimizer) | {"param_groups": groups}

    def _before_step(self, *_: object) -> None:
        """Scripts call it beside engine.step(), to no effect. One that calls it instead would never train."""
        if self._groups.is_hidden():
            return
        if self._support.gradients.present:
            if self._latest == (taken := self._steps_taken()):
                raise ZeRORuntimeException(_NO_STEP)
            self._latest = taken
        log_dist_once(_NO_STEP, ranks=[0], level=logging.WARNING)
        self._in_step.enter_context(self._groups.hidden())
        for group in self._groups.inner:
            self._in_step.enter_context(Patch(group, params=[]))
