# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What an engine does for sequence parallelism. It imports the rest only for a job that uses it."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.config_input import DeepSpeedConfigError
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION
from deepspeed.runtime.hf_internals import models
from deepspeed.utils import groups, log_dist_once

from . import parallel_state_sp
from .config import KEY, read_block
from .inputs import WindowPlace
from .loss import has_weight
from .loss_division import Division
from .loss_graph import count_loss_once, is_whole, mark_activations

_EXAMPLE = f'"{KEY}": {{"size": N}}'


def ensure_groups(size: int) -> Any:
    """The mpu for groups of this size. Groups that fit are kept."""
    if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is not None:
        if parallel_state_sp.get_sequence_parallel_world_size() == size:
            return parallel_state_sp
        parallel_state_sp._release_sequence_parallel_groups()
    parallel_state_sp.initialize_sequence_parallel(size)
    return parallel_state_sp


class EngineGroups:
    """Settles an engine's mpu before the engine is built."""

    # Whether the process-wide mpu was put there for a config block.
    _made_for_a_block = False

    def __init__(self, config: dict, mpu: Any, *, is_pipeline: bool) -> None:
        block = read_block(config)
        self.mpu, self._hidden = mpu, None
        if block is not None and block.size > 1:
            other_mpu = mpu is not None and mpu is not parallel_state_sp
            if is_pipeline or other_mpu or config.get("tensor_parallel", {}).get(
                    "autotp_size", 0) > 1 or "autosp" in (config.get("compile", {}).get("passes") or ()):
                raise DeepSpeedConfigError(
                    f"{KEY} cannot be combined with pipeline or tensor parallelism, AutoSP or an "
                    "mpu of your own. Remove one of them.")
            self.mpu, EngineGroups._made_for_a_block = ensure_groups(block.size), mpu is None
        elif mpu is not None:
            EngineGroups._made_for_a_block = False
        elif (EngineGroups._made_for_a_block or block is not None) and groups.mpu is parallel_state_sp:
            # An engine without an mpu takes the last one given, and would sum its gradients over that one's groups.
            self._hidden, groups.mpu = groups.mpu, None

    def restore(self) -> None:
        groups.mpu = groups.mpu or self._hidden


class EngineSupport:
    """Holds an engine's sequence-parallel models."""

    def __init__(self, engine: Any, *, trains: bool) -> None:
        config = engine._config._param_dict
        block = read_block(config)
        self._attached: list = []
        self._place: WindowPlace | None = None
        self._needs_weight = True
        self._division = Division()
        # The micro-step at which the engine last summed whole gradients in place, as it does without ZeRO.
        self.summed_at_step: int | None = None
        has_mpu = engine.mpu is parallel_state_sp
        if block is not None:
            self._attach_block(engine, block)
        elif registration := sys.modules.get(f"{__package__}.registration"):
            self._attached = registration.attach_registered(engine.module,
                                                            has_mpu=engine.sequence_parallel_size > 1,
                                                            trains=trains)
        for model in self._attached:
            model.owner = self
        # Whether each rank loads its own samples, for shard_loader to slice.
        self.shards_data = block is not None or (has_mpu and bool(self._attached))
        if config.get("sequence_parallel_size",
                      1) not in (None, 1) and not (self._attached or engine.sequence_parallel_size > 1):
            log_dist_once(
                "sequence_parallel_size alone starts no sequence parallelism. It only divides the number of replicas "
                f"in the batch sizes. To split sequences, replace it with {_EXAMPLE} and use engine.shard_loader. "
                "With an attention of your own, add data_parallel_size or pass an mpu.",
                ranks=[0],
                level=logging.WARNING)

    def _attach_block(self, engine: Any, block: Any) -> None:
        from .model import SequenceParallelModel, Settings
        from .registration import attach_to, language_models

        if engine.sequence_parallel_size != block.size:
            raise DeepSpeedConfigError(f"{KEY}.size is {block.size}, but the engine's groups have "
                                       f"{engine.sequence_parallel_size} ranks. Build it with deepspeed.initialize.")
        group = engine.seq_parallel_group if block.size > 1 else None
        earlier = filter(None, map(SequenceParallelModel.of, language_models(engine.module)))
        registered = any(not model.settings.loader_only for model in earlier)
        self._attached = attach_to(
            engine.module,
            Settings(group,
                     loader_only=True,
                     was_registered=registered,
                     allow_token_mixing=block.allow_token_mixing,
                     memory=block.memory))
        if not self._attached:
            raise DeepSpeedConfigError(
                f"{KEY} needs a transformers language model, and {type(engine.module).__name__} holds none. With an "
                "attention of your own, set sequence_parallel_size and data_parallel_size instead.")

    def shard_loader(self, engine: Any, loader: Any) -> Any:
        if not self._attached:
            raise DeepSpeedConfigError(f"shard_loader needs {_EXAMPLE} in the config. A size of 1 slices nothing.")
        from .loader import UlyssesSPDataLoaderAdapter
        from .windows import ShardLoader

        model = self._attached[0]
        return ShardLoader(loader.dl if isinstance(loader, UlyssesSPDataLoaderAdapter) else loader,
                           model.settings.group,
                           engine.device,
                           shifts=models.predicts_next_token(model.path[0]),
                           window=engine.gradient_accumulation_steps)

    def after_forward(self, engine: Any, outputs: Any) -> None:
        if engine.sequence_parallel_size > 1:
            mark_activations(outputs)

    def window_follower(self, engine: Any) -> Callable[[], None]:
        """What to call when backward reaches the forward that has just ended."""
        places = [model.window_place for model in self._attached if model.window_place is not None]
        for model in self._attached:
            model.window_place = None
        if torch.is_grad_enabled():
            self._place = places[0] if places else None
            self._needs_weight = not any(model.scores_sequences for model in self._attached)
        return functools.partial(_follow_window, engine, places[0].step, places[0].steps) if places else lambda: None

    def count_loss_once(self, engine: Any, loss: torch.Tensor, scale_wrt_gas: bool | None = None) -> torch.Tensor:
        if self.summed_at_step == engine.micro_steps and engine.sequence_parallel_size > 1:
            _back_to_shares(engine)
        self.summed_at_step = None
        correct = engine._config.seq_parallel_loss_correction
        group = engine.seq_parallel_group if engine.sequence_parallel_size > 1 else None
        # On a slice without labels, a script may put zero times the logits in place of the loss.
        if correct and self._place is not None and self._place.labels != 0:
            self._check_loader_loss(engine, loss, group)
        is_explicit = engine._config._param_dict.get(SEQ_PARALLEL_LOSS_CORRECTION) is not None
        return count_loss_once(loss,
                               group,
                               correct_collectives=bool(correct) or not is_explicit,
                               division=None if is_explicit else self._division,
                               steps=engine.gradient_accumulation_steps(),
                               scale_wrt_gas=scale_wrt_gas)

    def _check_loader_loss(self, engine: Any, loss: torch.Tensor, group: Any) -> None:
        has_others = engine.train_batch_size() > engine.train_micro_batch_size_per_gpu()
        if has_others and self._needs_weight and not has_weight(loss):
            log_dist_once(
                "This loss does not have its batch's weight, so batches count the same whatever their numbers of "
                "labels. For a mean over tokens, use .loss or sequence_parallel_loss with the batch's own "
                'shift_labels, unless you multiply by batch["loss_weight"] yourself.',
                ranks=[0],
                level=logging.WARNING)
        # A local part is more likely a slice's mean than a share.
        if group is not None and loss.grad_fn is not None and not is_whole(loss, group):
            raise ValueError(
                "This loss, or a term of it, covers only this rank's slice of a batch from shard_loader. Use the "
                'model\'s .loss, and deepspeed.sequence_parallel_loss(term, batch["shift_labels"]) for each term of '
                "your own. If it is a share that you have weighted yourself, set "
                f'"{SEQ_PARALLEL_LOSS_CORRECTION}": false.')

    def remove(self) -> None:
        for model in self._attached:
            if model.owner is self:
                model.detach()


def _follow_window(engine: Any, index: int, length: int) -> None:
    """Move the count of micro-steps on, so that the last batch of a short window is a boundary."""
    window = engine.gradient_accumulation_steps()
    place, is_last = engine.micro_steps % window, index == length - 1
    counts_steps = engine.managed_gradient_accumulation() and engine._is_gradient_accumulation_boundary is None
    if counts_steps and place != index and not (is_last and place == window - 1 and length < window):
        log_dist_once(
            "The engine's accumulation window is out of step with shard_loader's, so its tokens weigh unequally. "
            "Call backward and step once for each batch, and leave the loop only at the end of a window.",
            ranks=[0],
            level=logging.WARNING)
    if is_last:
        engine.micro_steps += window - 1 - place


def _back_to_shares(engine: Any) -> None:
    """A second backward before the step would sum the first one's sum over the group again."""
    if hasattr(engine.optimizer, "get_grads_for_reduction"):
        grads = engine.optimizer.get_grads_for_reduction()[0]
    else:
        grads = [
            param.grad for param in engine.module.parameters() if param.grad is not None and not is_moe_param(param)
        ]
    for grad in grads:
        grad.div_(engine.sequence_parallel_size)
