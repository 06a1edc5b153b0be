# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""UlyssesSPAttentionHF.register_with_transformers, which may name a model that does not exist yet."""

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed.runtime.hf_internals import models
from deepspeed.sequence.layer import register_all_to_all_group
from deepspeed.utils.patching import Handles, Patch

from .. import parallel_state_sp
from ..engine import SequenceParallelSupport
from ..hf.attach import attach_to
from ..hf.dispatcher import DISPATCHER
from ..hf.model import ModelSettings, SequenceParallelModel
from .hand_slices import HandSlices

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def register(model: object, config: "PretrainedConfig", implementation: str, *, disable_in_eval: bool,
             allow_token_mixing: bool) -> None:
    """Takes the place of the call before. `model` is a module, or whatever else named `config`."""
    group = parallel_state_sp.get_sequence_parallel_group()
    settings = ModelSettings(group, disable_in_eval=disable_in_eval, allow_token_mixing=allow_token_mixing)
    register_all_to_all_group(group)
    attached = attach_to(model, settings, config)[0] if isinstance(model, nn.Module) else []
    registration = Registration(group, settings, config, is_pending=not attached)
    DISPATCHER.acquire(registration, implementation)
    _latest.remove()
    _latest.add(
        Patch(DISPATCHER, find_slice=registration.find_slice).install(),
        Patch(SequenceParallelSupport, find_registered=registration.find_models).install(),
        lambda: DISPATCHER.release(registration))


_latest = Handles()


class Registration:
    """What register_with_transformers was told.

    Args:
        is_pending: it had only a name or a config, and waits for an engine with such a model.
    """

    def __init__(self, group: ProcessGroup, settings: ModelSettings, config: "PretrainedConfig", *,
                 is_pending: bool) -> None:
        self._group, self._settings, self._config, self._is_pending = group, settings, config, is_pending
        self._hand_slices = HandSlices(group, self._takes_whole_sequences)

    def _is_current(self) -> bool:
        """Not once its process group has been replaced or destroyed."""
        return self._group is parallel_state_sp._SEQUENCE_PARALLEL_GROUP

    def find_slice(self, module: nn.Module, position_ids: torch.Tensor,
                   is_self_attention: bool) -> ProcessGroup | None:
        """A SliceFinder. Without an engine, the model being trained is known only by its name and its mode."""
        if self._is_pending and module.training and self._is_current():
            name = getattr(getattr(module, "config", None), "_name_or_path", None)
            if name and name == self._config._name_or_path:
                return self._group
        return self._group if is_self_attention and self._hand_slices.is_slice(module, position_ids) else None

    def _takes_whole_sequences(self, layer: nn.Module) -> bool:
        """A sequence-parallel model's layer comes without its mask only then."""
        is_off = self._settings.disable_in_eval and not layer.training
        return not self._is_current() or is_off or any(layer in model.modules for model in SequenceParallelModel.all())

    def find_models(self, root: nn.Module, has_mpu: bool, trains: bool) -> tuple[list[SequenceParallelModel], Handles]:
        """`attach_to`, for an engine with no block in its config and no attached model, if it is the one meant."""
        inside = models.outermost_models(root)
        is_named = trains and self._is_pending and any(model.config.model_type == self._config.model_type
                                                       for model in inside)
        if not self._is_current() or not (has_mpu or is_named):
            return [], Handles()
        attached, undo = attach_to(root, self._settings, self._config)
        if attached:
            undo.add(Patch(self, _is_pending=False).install())
        return attached, undo
