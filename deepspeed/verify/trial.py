# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What each rank does: load, take one step and save, as a training script would. It judges nothing."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import checkpointing
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

from .oracle import LEARNING_RATE, engine_step, model_loss, whole_weights
from .precision import Precision
from .settings import Settings
from .small_model import Loader


@dataclass
class Trial:
    """The model is in `folder`/model, and results go to `folder` too.

    Args:
        training: False for a model that draws random numbers in training mode.
        precision: None for fp32.
        around: a context for each rank's work, with which tests plant faults.
    """
    folder: Path
    loader: Loader
    settings: Settings
    attention: str | None = None
    checkpointing: bool = False
    training: bool = True
    around: Callable[[], AbstractContextManager] = nullcontext
    precision: Precision | None = None

    def load(self) -> Any:
        dtype = self.precision.weights if self.precision else torch.float32
        return self.prepare(self.loader.load(self.folder / "model", self.attention, dtype))

    def prepare(self, model: Any) -> Any:
        if self.checkpointing:
            checkpointing.turn_on(model)
        return model.train(self.training)

    def batches_of(self, rank: int, everything: list) -> list:
        """Those of that rank's replica."""
        first = rank // self.settings.sp_size * self.settings.accumulation
        return everything[first:first + self.settings.accumulation]


def run_trial(trial: Trial, batches: list[dict], save: bool) -> None:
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
        torch.save(dict(held=held, loaded=loaded, losses=step.losses, update=step.update, trained=trained),
                   trial.folder / f"{rank}.pt")
        if save:
            engine.save_pretrained(trial.folder / "saved")


def _loss_of_slice(engine: Any, batch: dict) -> torch.Tensor:
    return deepspeed.sequence_parallel_loss(engine(**batch, labels=batch["shift_labels"]).loss, batch["shift_labels"])
