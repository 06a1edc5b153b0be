# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Warns about config keys that are ignored where they stand, and were probably meant to be another."""

import difflib
import functools
from collections.abc import Iterator

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.utils import logger

ZERO = "zero_optimization"
TOP_LEVEL_KEYS = frozenset("""
    activation_checkpointing aio amp autotuning bf16 bfloat16 checkpoint comet comms_logger communication_data_type
    compile compression_training csv_monitor curriculum_learning data_efficiency data_parallel_size data_types
    dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state eigenvalue
    elasticity expert_parallel flops_profiler fp16 gradient_accumulation_steps gradient_allreduce_op gradient_clipping
    gradient_predivide_factor graph_harvesting hybrid_engine log_level managed_gradient_accumulation memory_breakdown
    nebula optimizer pipeline prescale_gradients progressive_layer_drop quantization quantize_training scheduler
    seq_parallel_communication_data_type sequence_parallel sequence_parallel_loss_correction sequence_parallel_size
    sparse_attention sparse_gradients steps_per_print tensor_parallel tensorboard timers torch_autocast
    train_batch_size train_micro_batch_size_per_gpu use_data_before_expert_parallelism vocabulary_size
    wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    zero_optimization
""".split())
_SAVING_KEYS = ("async_save", "sigterm_dir")
# TRL adds these together for a reference or reward model. No user has written them, or can remove them.
_FROM_TRL = frozenset(f"{ZERO}.{key}" for key in ("reduce_bucket_size", "stage3_param_persistence_threshold",
                                                  "stage3_prefetch_bucket_size"))


def warn_about_typos(config: dict) -> None:
    """Log what find_typos finds, once in the process, since a config is read several times."""
    for message in find_typos(config):
        _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def find_typos(config: dict) -> Iterator[str]:
    """A message for each key that is misspelt or misplaced. Other unknown keys may be the script's own."""
    zero_keys = {key for name, field in DeepSpeedZeroConfig.model_fields.items() for key in (name, field.alias) if key}
    ignored = TOP_LEVEL_KEYS | _FROM_TRL if config.keys() >= _FROM_TRL else TOP_LEVEL_KEYS
    for key in config:
        if not isinstance(key, str) or key in ignored:
            continue
        spelling = key.strip().lower().replace("-", "_").replace(" ", "_")
        inner = spelling.removeprefix(f"{ZERO}.")
        inner = inner if inner in zero_keys else inner.removeprefix("zero_")
        close = difflib.get_close_matches(spelling, sorted(TOP_LEVEL_KEYS | zero_keys), n=1, cutoff=0.8)
        meant = inner if inner in zero_keys else {"zero": ZERO, "bp16": "bf16"}.get(spelling, next(iter(close), None))
        if meant is not None:
            where = "" if meant in TOP_LEVEL_KEYS else f' inside "{ZERO}"'
            yield f'DeepSpeed ignores the top-level config key "{key}". Did you mean "{meant}"{where}?'
    for key in config["checkpoint"] if isinstance(config.get("checkpoint"), dict) else ():
        for meant in difflib.get_close_matches(str(key), _SAVING_KEYS, n=1, cutoff=0.65):
            if meant != key:
                yield f'DeepSpeed ignores the config key "checkpoint.{key}". Did you mean "{meant}"?'
    for key in sorted(config.keys() & _SAVING_KEYS):
        yield f'The config key "{key}" belongs inside "checkpoint".'
    for name, section in config.items():
        for key in section if name in TOP_LEVEL_KEYS and isinstance(section, dict) else ():
            if name == ZERO and key in TOP_LEVEL_KEYS - zero_keys:
                yield f'The config key "{key}" belongs at the top level, not inside "{ZERO}".'
            elif name != ZERO and (key == ZERO or (key in zero_keys and key.startswith(("stage3_", "offload_")))):
                if name != "compile":
                    where = "at the top level" if key == ZERO else f'inside "{ZERO}"'
                    yield f'The config key "{key}" belongs {where}, not inside "{name}".'
