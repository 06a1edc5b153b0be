# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What each rank does: load, take one step and save, as a training script would. It judges nothing."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

import deepspeed
from deepspeed import DeepSpeedEngine
from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import checkpointing
from deepspeed.runtime.sequence_parallel.hf.model import SequenceParallelModel
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

from .oracle import LEARNING_RATE, Batch, engine_step, model_loss, whole_weights
from .precision import Precision
from .settings import Settings
from .small_model import ModelLoader


@dataclass
class Trial:
    """The model is in `folder`/model, and results go to `folder` too.

    Args:
        training: False for a model that draws random numbers in training mode.
        precision: None for fp32.
        frozen: the parameters that the model's constructor freezes. Loading them without ZeRO-3 may undo that.
        around: a context for each rank's work, with which tests plant faults.
    """
    folder: Path
    loader: ModelLoader
    settings: Settings
    attention: str | None = None
    checkpointing: bool = False
    training: bool = True
    around: Callable[[], AbstractContextManager] = nullcontext
    precision: Precision | None = None
    frozen: Sequence[str] = ()

    def load(self) -> PreTrainedModel:
        """The small model, prepared, in the trial's dtype and attention. Collective inside zero.Init."""
        dtype = self.precision.weights if self.precision else torch.float32
        return self.prepare(self.loader.load(self.folder / "model", self.attention, dtype))

    def prepare(self, model: PreTrainedModel) -> PreTrainedModel:
        """Set the model's mode and activation checkpointing, and return it."""
        for name in self.frozen:
            model.get_parameter(name).requires_grad_(False)
        if self.checkpointing:
            checkpointing.turn_on(model)
        return model.train(self.training)

    def batches_of(self, rank: int, everything: list) -> list:
        """Of a list with an item for each micro-batch of the step, those of that rank's replica."""
        first = rank // self.settings.sp_size * self.settings.accumulation
        return everything[first:first + self.settings.accumulation]


def run_trial(trial: Trial, batches: list[Batch], save: bool) -> None:
    """Load, step and write this rank's results to `trial.folder`/RANK.pt. Collective.

    Args:
        batches: the micro-batches of all replicas, the same on every rank.
        save: also save the trained model to `trial.folder`/saved.
    """
    settings, rank = trial.settings, dist.get_rank()
    config = copy.deepcopy(settings.config | (trial.precision.keys if trial.precision else {}))
    with trial.around(), ExitStack() as stack:
        with deepspeed.zero.Init(config_dict_or_path=config) if settings.stage == 3 else nullcontext():
            model = trial.load()
        held = sum(param.numel() + getattr(param, "ds_tensor", torch.empty(0)).numel() for param in model.parameters())
        mpu = None if settings.has_block else UlyssesSPAttentionHF.register_with_transformers(
            model, model.config._attn_implementation, settings.sp_size, 1)
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], LEARNING_RATE)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]
        stack.callback(engine.destroy)
        loaded = whole_weights(model)

        # One rank of a group reads its batches, so that it is known which fall into the step.
        mine = trial.batches_of(rank, batches) if rank % settings.sp_size == 0 else []
        if settings.has_block:
            step = engine_step(engine, engine.shard_loader(mine))
        elif mpu is None:
            step = engine_step(
                engine, mine, lambda engine, batch: model_loss(engine, {
                    key: value.to(engine.device)
                    for key, value in batch.items()
                }))
        else:
            group = mpu.get_sequence_parallel_group()
            slices = UlyssesSPDataLoaderAdapter(mine, dist.get_rank(group), group, settings.sp_size, engine.device)
            step = engine_step(engine, slices, _loss_of_slice)
        trained = whole_weights(model) if save else None
        attached = SequenceParallelModel.of(model)
        gathered = attached.gathered_parts() if attached and settings.sp_size > 1 else []
        results = dict(held=held, loaded=loaded, losses=step.losses, update=step.update, trained=trained)
        torch.save(dict(results, gathered=gathered), trial.folder / f"{rank}.pt")
        if save:
            engine.save_pretrained(trial.folder / "saved")


def _loss_of_slice(engine: DeepSpeedEngine, batch: Batch) -> torch.Tensor:
    return deepspeed.sequence_parallel_loss(engine(**batch, labels=batch["shift_labels"]).loss, batch["shift_labels"])
