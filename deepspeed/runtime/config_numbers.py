# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Checks the numeric keys of the config's sections that have no pydantic model to do so."""

import math
import re
from collections.abc import Iterator
from numbers import Real

from .config_values import DeepSpeedConfigError

_KEYS = {
    "":
    "gradient_clipping gradient_predivide_factor steps_per_print vocabulary_size sequence_parallel_size "
    "data_parallel_size",
    "optimizer.params":
    "lr betas eps weight_decay momentum dampening max_grad_norm max_coeff min_coeff lr_decay "
    "initial_accumulator_value freeze_step muon_lr adam_lr",
    "scheduler.params":
    "warmup_min_lr warmup_max_lr warmup_num_steps warmup_min_ratio cos_min_ratio total_num_steps "
    "last_batch_iteration lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate cycle_min_lr "
    "cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size cycle_first_stair_count "
    "cycle_second_stair_count decay_step_size cycle_min_mom cycle_max_mom decay_mom_rate gamma step_size milestones "
    "T_max T_0 T_mult eta_min start_factor end_factor total_iters power max_lr total_steps pct_start",
    "activation_checkpointing":
    "number_checkpoints",
    "aio":
    "block_size queue_depth intra_op_parallelism thread_count",
    "autotuning":
    "start_profile_step end_profile_step tuner_early_stopping tuner_num_trials min_train_batch_size "
    "max_train_batch_size min_train_micro_batch_size_per_gpu max_train_micro_batch_size_per_gpu "
    "num_tuning_micro_batch_sizes mp_size",
    "checkpoint.writer":
    "io_buffer_size io_multiplier",
    "data_efficiency":
    "seed",
    "data_efficiency.data_sampling":
    "num_epochs num_workers",
    "data_efficiency.data_sampling.dynamic_batching":
    "min_batch_size max_batch_size max_tokens",
    "data_efficiency.data_routing.random_ltd":
    "total_layer_num random_ltd_layer_num random_ltd_layer_id",
    "flops_profiler":
    "recompute_fwd_factor profile_step module_depth top_modules",
    "pipeline":
    "stages activation_checkpoint_interval",
}


def check_numbers(config: dict) -> None:
    """Raises DeepSpeedConfigError, with the key, for a value that should be a number or a list of them."""
    for key, value in _values(config):
        if value is not None and not _is_numeric(value):
            comma = " Write a fraction with a point, as in 0.5." if re.search(r"\d,\d+\D*$", str(value)) else ""
            raise DeepSpeedConfigError(f"{key} is {value!r} in the DeepSpeed config. It must be a number.{comma}")


def _values(config: dict) -> Iterator[tuple[str, object]]:
    for path, names in _KEYS.items():
        section: object = config
        for part in filter(None, path.split(".")):
            section = section.get(part) if isinstance(section, dict) else None
        for name in names.split() if isinstance(section, dict) else ():
            yield f"{path}.{name}".lstrip("."), section.get(name)  # type: ignore[attr-defined]


def _is_numeric(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_numeric, value))
    # A dict that a script has built may hold a tensor, as for a learning rate.
    return not math.isnan(value) if isinstance(value, Real) else hasattr(value, "__float__")
