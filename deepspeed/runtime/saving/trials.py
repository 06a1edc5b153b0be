# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out before a load whether the engine will take its state, or else keeps what is needed to undo it."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from deepspeed.checkpoint.constants import BASE_OPTIMIZER_STATE, OPTIMIZER_STATE_DICT
from deepspeed.runtime.engine_backward import per_parameter
from deepspeed.runtime.saving import by_name
from deepspeed.runtime.zero.editing.save_guard import allow_placeholders
from deepspeed.runtime.zero.per_parameter import saved_state
from deepspeed.runtime.zero.per_parameter.groups import fill_in_scheduler_state
from deepspeed.runtime.zero.utils import ZeRORuntimeException, is_zero_param
from deepspeed.utils.patching import Handles, Patch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def module_undo(engine: "DeepSpeedEngine", saved: object, *, strict: bool, is_custom: bool) -> Handles:
    """load_state_dict raises after it has copied what fits. A model's hooks may make the rest fit, so it is not
    refused here. Where it could fail, the result holds a copy of the tensors that are not sharded."""
    if not isinstance(saved, dict):
        return Handles()
    with allow_placeholders():
        own = {key: value for key, value in engine.module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    whole = {key: value for key, value in own.items() if not is_zero_param(value)}
    known = {id(tensor) for tensor in (*engine.module.parameters(), *engine.module.buffers())}
    fits = all(key in own and (key not in whole or getattr(value, "shape", None) == own[key].shape)
               for key, value in saved.items())
    if fits and not is_custom and not (strict and own.keys() - saved.keys()) and known.issuperset(
            id(own[key]) for key in saved):
        return Handles()
    before = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in whole.values()]

    def undo() -> None:
        for tensor, values in before:
            if tensor.shape == values.shape:
                tensor.data.copy_(values)

    return Handles(undo)


def try_scheduler(engine: "DeepSpeedEngine", saved: dict | None) -> None:
    """Raises what the scheduler's load_state_dict would."""
    if (scheduler := engine.lr_scheduler) is None:
        return
    if saved is None:
        raise ZeRORuntimeException("The checkpoint has no state for the learning-rate scheduler. Pass "
                                   "load_lr_scheduler_states=False to start the schedule afresh.")
    before = copy.deepcopy(scheduler.state_dict())
    if (support := per_parameter(engine)) is not None:
        saved = fill_in_scheduler_state(saved, before, support.groups)
    groups = getattr(engine.optimizer, "param_groups", ())
    entries = [(own, dict(own)) for own in (getattr(scheduler, "__dict__", {}), *groups)]
    try:
        scheduler.load_state_dict(copy.deepcopy(saved))
    finally:
        scheduler.load_state_dict(before)
        for own, values in entries:
            own.clear()
            own.update(values)


def try_optimizer(engine: "DeepSpeedEngine", saved: dict) -> None:
    """Raises what the load_state_dict of the engine's optimizer would, as far as that can be tried."""
    zero, support = engine.optimizer, per_parameter(engine)
    if not engine.zero_optimization():
        if hasattr(zero, "fp16_groups"):
            if lacking := [key for key in zero.state_dict() if key.startswith("fp32_groups") and key not in saved]:
                raise ZeRORuntimeException(
                    f"The checkpoint's optimizer has no {lacking[0]}: it was of another kind or "
                    f"precision. {by_name.OTHER_OPTIMIZER}")
            zero, saved = zero.optimizer, saved[OPTIMIZER_STATE_DICT]
        return _try_torch_optimizer(zero, getattr(zero, "param_groups", []), saved)
    if hasattr(zero, "partition_gradients") and not engine.zero_optimization_partition_weights():
        settings = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")
        with Patch(vars(zero), **{name: getattr(zero, name) for name in settings}):
            zero._load_global_state(saved)
    if support is not None:
        saved_state.check(support, saved)
        layout = support.layout
        groups = [
            dict(group,
                 params=[master for flat, master in enumerate(layout.masters) if layout.group_index(flat) == at])
            for at, group in enumerate(support.groups.inner)
        ]
        _try_torch_optimizer(support.optimizer, groups, saved.get(BASE_OPTIMIZER_STATE,
                                                                  saved.get(OPTIMIZER_STATE_DICT)))


def _try_torch_optimizer(optimizer: Any, groups: list[dict], saved: object) -> None:
    """torch's method replaces two attributes, and checks no shape, so one element stands for each tensor."""
    if not isinstance(saved, dict) or type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        return
    if optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks:
        return
    try:
        small = tree_map_only(torch.Tensor, lambda value: value[:1]
                              if type(value) is torch.Tensor and value.dim() else value, saved["state"])
        with Patch(vars(optimizer), state=optimizer.state, param_groups=groups):
            torch.optim.Optimizer.load_state_dict(optimizer, dict(saved, state=small))
    except (KeyError, ValueError) as error:
        error.args = (f"{type(optimizer).__name__} cannot take the checkpoint's optimizer state: {error}. "
                      f"{by_name.OTHER_OPTIMIZER}", )
        raise
