# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Turns a user's config into one whose step can be compared exactly, on a small model and a few ranks."""

import copy
import os
from dataclasses import dataclass, field

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.config_batch import positive_integer
from deepspeed.runtime.config_input import DeepSpeedConfigError, normalize_config, precision_is_auto
from deepspeed.runtime.sequence_parallel.config import KEY, read_sequence_parallel_config
from deepspeed.utils.patching import Patch

from .precision import Precision, read_precision
from .ranks import backend_for

_STEPS = "gradient_accumulation_steps"
_PRECISION = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast", "data_types", "communication_data_type",
              "seq_parallel_communication_data_type")
_REPLACED = ("optimizer", "scheduler", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu")
# These would report to the outside, or change the job.
_LEFT_OUT = ("wandb", "tensorboard", "csv_monitor", "comet", "flops_profiler", "autotuning", "elasticity",
             "sequence_parallel_size", "data_parallel_size")
# These change the result by design, or need an optimizer of their own.
_OFF = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zenflow",
        "reflow")
# Small enough that a small model fills several buckets, and has both sharded and persistent parameters.
_SIZES = dict(reduce_bucket_size=20000,
              allgather_bucket_size=20000,
              sub_group_size=200000,
              stage3_prefetch_bucket_size=20000,
              stage3_param_persistence_threshold=100)
_TILE_TOKENS = 5


@dataclass
class Settings:
    """`config` is for the check, and `own` is the user's, as DeepSpeed reads it.

    `config` is in fp32. `precision` is that of a second round, if the user trains in 16 bits.
    """
    config: dict
    own: DeepSpeedConfig
    ranks: int
    sp_size: int
    precision: Precision | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def stage(self) -> int:
        """The ZeRO stage."""
        return self.config["zero_optimization"].get("stage", 0)

    @property
    def has_block(self) -> bool:
        """Whether the config's sequence_parallel block sets up SP, in place of register_with_transformers."""
        return self.config.get(KEY) is not None

    @property
    def accumulation(self) -> int:
        """Micro-steps in the check's one step."""
        return self.config[_STEPS]


def make_settings(given: dict,
                  ranks: int | None,
                  sp_size: int | None,
                  *,
                  job_ranks: int | None = None,
                  dtype: str | None = None) -> Settings:
    """The settings of the check for the user's config `given`, which stays unchanged.

    Args:
        ranks: how many the check runs. None for the SP size, and at least 2.
        sp_size, dtype: override the config's.
        job_ranks: those of the real job, against which its total batch size is checked.

    Raises:
        DeepSpeedConfigError: DeepSpeed refuses the config, it has tensor parallelism, or the sizes do not divide.
    """
    filled = normalize_config(given, provisional=True)
    block = read_sequence_parallel_config(filled)
    own_size = block.size if block else positive_integer(filled, "sequence_parallel_size") or 1
    sp_size = sp_size or own_size
    ranks = ranks or max(2, sp_size)
    if ranks % sp_size:
        raise DeepSpeedConfigError(f"The sequence-parallel size {sp_size} does not divide {ranks} ranks. Pass --ranks "
                                   f"{sp_size}, or check smaller groups with --sp-size {ranks}.")
    may_accumulate = _STEPS in given or "train_batch_size" in given
    steps = min(2, positive_integer(filled, _STEPS) or 1 + may_accumulate)
    config = {key: value for key, value in given.items() if key not in _PRECISION + _REPLACED + _LEFT_OUT}
    config = copy.deepcopy(normalize_config({**config, "train_micro_batch_size_per_gpu": 1, _STEPS: steps}))
    config.update(gradient_clipping=0.0, zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
    if block is not None:
        tiles = {key: _TILE_TOKENS for key in ("tiled_loss", "tiled_mlp") if getattr(block.memory, key)}
        config[KEY].update(tiles, size=sp_size)
    own = _read_own(filled, job_ranks and max(1, job_ranks // max(own_size, sp_size)))
    if own.tensor_parallel_config.autotp_size > 1:
        raise DeepSpeedConfigError("ds_verify checks ZeRO and sequence parallelism. Remove tensor_parallel for that.")
    settings = Settings(config, own, ranks, sp_size, read_precision(given, filled, own, dtype))
    if settings.precision is not None and dtype is None and precision_is_auto(given):
        settings.notes.append(f'It took "auto" precision for {settings.precision.name}. --dtype sets another.')
    if block is None and sp_size == 1:
        settings.notes.append("It ran without SP. If Trainer or your script turns that on, pass --sp-size.")
    _fit_zero(settings)
    return settings


def _read_own(filled: dict, replicas: int | None) -> DeepSpeedConfig:
    """DeepSpeed's own checks, also of the keys that the trial drops. Only the real job can judge its total batch."""
    unchecked = (*_LEFT_OUT, KEY, *(() if replicas else ("train_batch_size", )))
    config = copy.deepcopy({key: value for key, value in filled.items() if key not in unchecked})
    try:
        with Patch(os.environ, WORLD_SIZE=str(replicas or 1), RANK="0"):
            if config.get("train_batch_size") is None:
                config.setdefault("train_micro_batch_size_per_gpu", 1)
            return DeepSpeedConfig(normalize_config(config, unused=("optimizer", "scheduler")))
    except Exception as error:
        raise DeepSpeedConfigError(
            f"DeepSpeed does not accept this config. {type(error).__name__}: {error}") from error


def _fit_zero(settings: Settings) -> None:
    zero = settings.config.get("zero_optimization") or {}
    zero = settings.config["zero_optimization"] = zero if isinstance(zero, dict) else {"stage": 1}
    for key in _OFF:
        if zero.pop(key, None):
            settings.notes.append(f"{key} was off, since it cannot match plain SGD.")
    for key, most in _SIZES.items():
        # The keys of stage 3 have two spellings.
        zero[key] = min(most, zero.pop(key.removeprefix("stage3_"), most), zero.get(key, most))
    if settings.ranks % (zero.get("zero_hpz_partition_size") or 1):
        zero["zero_hpz_partition_size"] = settings.ranks
        settings.notes.append(f"zero_hpz_partition_size was {settings.ranks}, to fit the ranks.")
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key) or {}
        if offload.get("device") == "nvme":
            offload["device"] = "cpu"
            settings.notes.append(f"{key} went to the CPU, not to NVMe.")
        if (offload.pop("ratio", 1), offload.pop("super_offload", False)) != (1, False):
            settings.notes.append(f"{key} had no ratio or super_offload, which need Adam.")
        if offload and backend_for(settings.ranks) == "gloo":
            offload["pin_memory"] = False
