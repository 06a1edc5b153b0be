# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Turns a user's config into one whose step can be compared exactly, on a small model and a few ranks."""

import copy
from dataclasses import dataclass, field

from deepspeed.runtime.config_batch import positive_integer
from deepspeed.runtime.config_input import DeepSpeedConfigError, normalize_config
from deepspeed.runtime.sequence_parallel.config import KEY, read_block
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

_PRECISION = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast", "data_types", "communication_data_type",
              "seq_parallel_communication_data_type")
_REPLACED = ("optimizer", "scheduler", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu")
# These would report to the outside, or change the job.
_LEFT_OUT = ("wandb", "tensorboard", "csv_monitor", "comet", "flops_profiler", "autotuning", "elasticity",
             "sequence_parallel_size", "data_parallel_size")
_INEXACT = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zenflow")
# Small enough that a small model fills several buckets, and has both sharded and persistent parameters.
_SIZES = dict(reduce_bucket_size=20000,
              allgather_bucket_size=20000,
              stage3_prefetch_bucket_size=20000,
              stage3_param_persistence_threshold=100)
_TILE_TOKENS = 5


@dataclass
class Settings:
    """`config` is for the check, and `own` is the user's, as far as it is filled in."""
    config: dict
    own: dict
    ranks: int
    sp_size: int
    notes: list[str] = field(default_factory=list)

    @property
    def stage(self) -> int:
        return self.config["zero_optimization"].get("stage", 0)

    @property
    def has_block(self) -> bool:
        return KEY in self.config

    @property
    def accumulation(self) -> int:
        return self.config["gradient_accumulation_steps"]


def make_settings(given: dict, ranks: int | None, sp_size: int | None, *, on_gpus: bool = False) -> Settings:
    own = normalize_config(given, provisional=True)
    steps = own.get("gradient_accumulation_steps", 2 if "gradient_accumulation_steps" in given else 1)
    config = {key: value for key, value in given.items() if key not in _PRECISION + _REPLACED + _LEFT_OUT}
    config = copy.deepcopy(
        normalize_config({
            **config, "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": steps
        }))
    config.update(gradient_accumulation_steps=min(2,
                                                  positive_integer(config, "gradient_accumulation_steps") or 1),
                  gradient_clipping=0.0,
                  zero_allow_untested_optimizer=True,
                  zero_force_ds_cpu_optimizer=False)
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        raise DeepSpeedConfigError(
            "ds_verify checks ZeRO and sequence parallelism. Remove tensor_parallel to check those.")
    block = read_block(config)
    sp_size = sp_size or (block.size if block else positive_integer(own, "sequence_parallel_size") or 1)
    ranks = ranks or max(2, sp_size)
    if ranks % sp_size:
        raise DeepSpeedConfigError(f"The sequence-parallel size {sp_size} does not divide {ranks} ranks. Pass --ranks "
                                   f"{sp_size}, or check smaller groups with --sp-size {ranks}.")
    if block is not None:
        config[KEY].update({key: _TILE_TOKENS
                            for key in ("tiled_loss", "tiled_mlp") if getattr(block.memory, key)},
                           size=sp_size)
    settings = Settings(config, own, ranks, sp_size)
    if any(key in given for key in _PRECISION):
        settings.notes.append("It ran in fp32, since rounding in 16 bits would hide a fault.")
    _fit_zero(settings, on_gpus)
    return settings


def _fit_zero(settings: Settings, on_gpus: bool) -> None:
    zero = settings.config.get("zero_optimization") or {}
    zero = settings.config["zero_optimization"] = zero if isinstance(zero, dict) else {"stage": 1}
    # Its errors name the key.
    DeepSpeedZeroConfig(**copy.deepcopy(zero))
    for key in _INEXACT:
        if zero.pop(key, None):
            settings.notes.append(f"{key} was off, since it changes the result by design.")
    for key, most in _SIZES.items():
        zero[key] = min(zero.get(key, most), most)
    for key in ("zero_hpz_partition_size", "mics_shard_size"):
        if zero.get(key, 0) > 1 and settings.ranks % zero[key]:
            zero[key] = settings.ranks
            settings.notes.append(f"{key} was {settings.ranks}, to fit the ranks.")
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key) or {}
        if offload.get("device") == "nvme":
            offload["device"] = "cpu"
            settings.notes.append(f"{key} went to the CPU, not to NVMe.")
        if offload and not on_gpus:
            offload["pin_memory"] = False
