# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Chooses which models inside a module become sequence-parallel."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.sequence.layer import register_all_to_all_group
from deepspeed.utils.patching import Handles

from .model import ModelSettings, SequenceParallelModel
from .refusals import refuse_virtual_tokens

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


def language_models(root: nn.Module, config: "PretrainedConfig | None" = None) -> list["PreTrainedModel"]:
    """The language model in `root`, or several alike, without the teachers, encoders and towers beside it."""
    chosen = [model for model in models.outermost_models(root) if model.main_input_name == "input_ids"]
    preferences: list[Callable[[PreTrainedModel], object]] = [
        SequenceParallelModel.of,
        lambda model: any(param.requires_grad for param in model.parameters()),
        lambda model: model.config is config,
        lambda model: config is not None and model.config.model_type == config.model_type,
        lambda model: model.can_generate(),
    ]
    for prefer in preferences:
        chosen = list(filter(prefer, chosen)) or chosen
    return chosen


def attached_models(root: nn.Module) -> list[SequenceParallelModel]:
    """Those in `root` that are sequence-parallel already. From now on they may be called through `root`."""
    if attached := list(filter(None, map(SequenceParallelModel.of, models.outermost_models(root)))):
        refuse_virtual_tokens(root)
    for model in attached:
        model.guard.watch(root)
    return attached


def attach_to(root: nn.Module,
              settings: ModelSettings,
              config: "PretrainedConfig | None" = None) -> tuple[list[SequenceParallelModel], Handles]:
    """Make the language models in `root` sequence-parallel: all of them, or none if it raises. No collective.

    Args:
        config: that of the model which is meant, if `root` has several.

    Returns:
        Those models, and the handle that makes them what they were before.
    """
    if settings.group is not None:
        refuse_virtual_tokens(root)
        register_all_to_all_group(settings.group)
    attached, undo = [SequenceParallelModel(model, settings) for model in language_models(root, config)], Handles()
    with undo.removed_on_error():
        for model in attached:
            earlier = SequenceParallelModel.of(model.model)
            # peft calls a model's forward by name, so a new forward has to be noticed in the call of `root`.
            model.attach().guard.watch(root)
            undo.add(earlier.attach if earlier else model.detach)
    return attached, undo
