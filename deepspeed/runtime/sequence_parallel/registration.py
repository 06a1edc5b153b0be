# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which models are sequence-parallel: the one that is registered, or the one that an engine trains."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.sequence.layer import register_all_to_all_group
from deepspeed.utils import log_dist_once

from . import parallel_state_sp
from .attention import Route
from .layout import SliceTag
from .model import SequenceParallelModel, Settings
from .refusals import refuse_virtual_tokens


@dataclass
class Registration:
    """What register_with_transformers was last told. A name is not a model yet, so this waits for an engine."""
    settings: Settings
    config: Any
    routes: dict[str, Route]

    def claim_layer(self, module: nn.Module, kwargs: dict) -> SliceTag | None:
        """Without an engine, the model being trained is known only by its name and its mode."""
        name = getattr(getattr(module, "config", None), "_name_or_path", None)
        if self is not latest() or not name or name != self.config._name_or_path or kwargs.get("position_ids") is None:
            return None
        if module.training:
            return SliceTag(self.settings.group, {})
        if not self.settings.disable_in_eval:
            log_dist_once(
                f"{name} runs without sequence parallelism here, since no engine has it yet. That is right for a "
                "whole sequence. For slices, pass the model itself to register_with_transformers.",
                ranks=[0],
                level=logging.WARNING)
        return None


_latest: Registration | None = None


def latest() -> Registration | None:
    """None also once its process group has been replaced or destroyed."""
    return _latest if _latest and _latest.settings.group is parallel_state_sp._SEQUENCE_PARALLEL_GROUP else None


def register(model: Any, config: Any, **options: Any) -> None:
    """`model` is a module, or whatever else named `config`."""
    global _latest
    registration = Registration(Settings(parallel_state_sp.get_sequence_parallel_group(), **options), config,
                                Route.open_all())
    register_all_to_all_group(registration.settings.group)
    attached = attach_to(model, registration.settings, config) if isinstance(model, nn.Module) else []
    _latest = registration
    Route.claim = None if attached else registration.claim_layer


def language_models(root: nn.Module, config: Any = None) -> list[Any]:
    """The language model in `root`, or several alike, without the teachers, encoders and towers beside it."""
    chosen = [model for model in models.outermost_models(root) if model.main_input_name == "input_ids"]
    preferences: list[Callable[[Any], Any]] = [
        SequenceParallelModel.of,
        lambda model: any(param.requires_grad for param in model.parameters()),
        lambda model: model.config is config,
        lambda model: config is not None and model.config.model_type == config.model_type,
        lambda model: model.can_generate(),
    ]
    for prefer in preferences:
        chosen = list(filter(prefer, chosen)) or chosen
    return chosen


def attach_to(root: nn.Module, settings: Settings, config: Any = None) -> list[SequenceParallelModel]:
    if settings.group is not None:
        refuse_virtual_tokens(root)
        register_all_to_all_group(settings.group)
    return [SequenceParallelModel.attach(model, settings) for model in language_models(root, config)]


def attach_registered(root: nn.Module, *, has_mpu: bool, trains: bool) -> list[SequenceParallelModel]:
    """The sequence-parallel models of an engine whose config has no block."""
    inside = list(models.outermost_models(root))
    if attached := list(filter(None, map(SequenceParallelModel.of, inside))):
        refuse_virtual_tokens(root)
        return attached
    if (registration := latest()) is None:
        return []
    is_the_one = trains and Route.claim is not None and any(model.config.model_type == registration.config.model_type
                                                            for model in inside)
    attached = attach_to(root, registration.settings, registration.config) if has_mpu or is_the_one else []
    if attached:
        Route.claim = None
    return attached
