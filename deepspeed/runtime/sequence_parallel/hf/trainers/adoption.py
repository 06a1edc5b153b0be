# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides whether an Accelerator, and the Trainer around it, get whole batches under sequence parallelism."""

import copy
from types import FrameType
from typing import Any

from deepspeed.comm.world import find_world
from deepspeed.runtime.config_batch import count_replicas
from deepspeed.runtime.config_input import DeepSpeedConfigError, normalize_config
from deepspeed.runtime.hf_internals import callers
from deepspeed.utils.patching import Handles, Patch

from ...config import KEY, read_sequence_parallel_config
from ...data.replicas import Replicas
from .accelerator import AcceleratorRun
from .checkpoints import follow_saving_config
from .saving import stream_saves
from .trainer import TrainerHooks, keeps_slices

_HOOKS = "_ds_hooks"


def adopt(accelerator: Any, config: dict, frame: FrameType) -> None:
    """`frame` is in a call of `accelerator`, and `config` is the one that its engines will get. No collective."""
    trainer = callers.trainer_in(frame)
    if trainer is not None and "accelerator" not in vars(trainer):
        # It is making this one, and will come again.
        return
    trainer = trainer if trainer is not None and trainer.accelerator is accelerator else None
    block = read_sequence_parallel_config(normalize_config({KEY: config.get(KEY)}, provisional=True))
    is_made = "state" in vars(accelerator)
    if not is_made and (block is None or callers.argument_in(frame, "parallelism_config") is not None):
        # Its prepare will come again, when all is known.
        return
    vars(accelerator)[callers.RUN] = None
    if trainer is not None:
        # A hyperparameter search makes an Accelerator for each trial.
        vars(trainer).pop(_HOOKS, Handles()).remove()
        vars(trainer)[_HOOKS] = Handles(stream_saves(trainer), follow_saving_config(accelerator, trainer, config))
    else:
        follow_saving_config(accelerator, None, config)
    parallelism = getattr(accelerator, "parallelism_config", None) if is_made else None
    named_size = getattr(parallelism, "sp_size", 1)
    if named_size > 1 and block is not None and block.size != named_size:
        raise DeepSpeedConfigError(
            f"The sequence-parallel size is given twice: ParallelismConfig says {named_size} and "
            f"{KEY}.size in the config says {block.size}. Make them equal.")
    size = named_size if block is None else block.size
    # With ParallelismConfig accelerate's own loops get slices, as do scripts that were written for them.
    if trainer is None:
        takes_slices = named_size > 1 or callers.mentions(callers.own_callers(frame), {"shard_loader"})
    else:
        takes_slices = named_size > 1 and keeps_slices(trainer)
    if size == 1 or takes_slices or find_world() is None:
        return
    count_replicas({KEY: dict(size=size)})
    run = AcceleratorRun(Replicas(size), "accelerate" if trainer is None else type(trainer).__name__, trainer is None)
    with run.handles.removed_on_error():
        if named_size > 1:
            # Trainer and accelerate would slice batches and weight losses themselves.
            run.parallelism = copy.deepcopy(parallelism)
            run.parallelism.sp_size = run.parallelism._sizes["sp"] = 1
            run.handles.add(Patch(config, **{KEY: config.get(KEY) or dict(size=size)}).install())
        run.install(accelerator, is_active=not getattr(getattr(trainer, "args", None), "use_vllm", False))
        if trainer is not None:
            TrainerHooks(trainer, run, config)
            vars(trainer)[_HOOKS].add(run.handles)
