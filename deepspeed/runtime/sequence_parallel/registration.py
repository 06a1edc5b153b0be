# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which models are sequence-parallel: the one that is registered, or the one that an engine trains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.sequence.layer import register_all_to_all_group

from . import parallel_state_sp
from .attention import Route, Routes
from .hand_slices import HandSlices
from .layout import SliceTag
from .model import SequenceParallelModel, Settings
from .refusals import refuse_virtual_tokens


@dataclass
class Registration:
    """What register_with_transformers was last told. A name is not a model yet, so this waits for an engine."""
    settings: Settings
    config: Any
    routes: Routes

    def claim_layer(self, module: nn.Module, kwargs: dict) -> SliceTag | None:
        """Without an engine, the model being trained is known only by its name and its mode."""
        name = getattr(getattr(module, "config", None), "_name_or_path", None)
        if self is not latest() or not name or name != self.config._name_or_path or kwargs.get("position_ids") is None:
            return None
        return SliceTag(self.settings.group, {}) if module.training else None

    def takes_whole_sequences(self, layer: nn.Module) -> bool:
        """A sequence-parallel model's layer comes without its mask only then."""
        is_off = self.settings.disable_in_eval and not layer.training
        return self is not latest() or is_off or SequenceParallelModel.has_layer(layer)


_latest: Registration | None = None


def latest() -> Registration | None:
    """None also once its process group has been replaced or destroyed."""
    return _latest if _latest and _latest.settings.group is parallel_state_sp._SEQUENCE_PARALLEL_GROUP else None


def register(model: Any, config: Any, implementation: str, **options: Any) -> None:
    """`model` is a module, or whatever else named `config`."""
    global _latest
    registration = Registration(Settings(parallel_state_sp.get_sequence_parallel_group(), **options), config,
                                Routes(implementation))
    register_all_to_all_group(registration.settings.group)
    attached = attach_to(model, registration.settings, config) if isinstance(model, nn.Module) else []
    _latest = registration
    Route.claim = None if attached else registration.claim_layer
    Route.find_slices = HandSlices(registration.settings.group, registration.takes_whole_sequences).find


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
    return _guarded_at(root,
                       [SequenceParallelModel.attach(model, settings) for model in language_models(root, config)])


def _guarded_at(root: nn.Module, attached: list[SequenceParallelModel]) -> list[SequenceParallelModel]:
    """peft calls a model's forward by name, so a new forward has to be noticed in the call of `root`."""
    for model in attached:
        model.guard.watch(root)
    return attached


def attach_registered(root: nn.Module, *, has_mpu: bool, trains: bool) -> list[SequenceParallelModel]:
    """The sequence-parallel models of an engine whose config has no block."""
    inside = list(models.outermost_models(root))
    if attached := list(filter(None, map(SequenceParallelModel.of, inside))):
        refuse_virtual_tokens(root)
        return _guarded_at(root, attached)
    if (registration := latest()) is None:
        return []
    is_the_one = trains and Route.claim is not None and any(model.config.model_type == registration.config.model_type
                                                            for model in inside)
    attached = attach_to(root, registration.settings, registration.config) if has_mpu or is_the_one else []
    if attached:
        Route.claim = None
    return attached
