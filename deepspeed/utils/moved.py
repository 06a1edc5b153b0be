# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the import paths that public names had in an earlier release of the fork."""

import functools
import importlib
import sys
from types import ModuleType

_SP = "deepspeed.runtime.sequence_parallel"
_TILED_FUNCTIONS = ("TiledMLP", "TiledFusedLogitsLoss", "SequenceTiledCompute", "sequence_tiled_compute")

MOVED = {
    f"{_SP}.config.Block": f"{_SP}.config.SequenceParallelConfig",
    f"{_SP}.config.Memory": f"{_SP}.config.MemoryConfig",
    f"{_SP}.config.read_block": f"{_SP}.config.read_sequence_parallel_config",
    f"{_SP}.lazy_logits.LazyLogits": f"{_SP}.memory.lazy_logits.LazyLogits",
    f"{_SP}.loader.UlyssesSPDataLoaderAdapter": f"{_SP}.data.loader.UlyssesSPDataLoaderAdapter",
    f"{_SP}.log_probs.sequence_parallel_log_probs": f"{_SP}.hf.log_probs.sequence_parallel_log_probs",
    f"{_SP}.loss.IGNORE_INDEX": f"{_SP}.data.keys.IGNORE_INDEX",
    f"{_SP}.loss.LOSS_WEIGHT": f"{_SP}.data.keys.LOSS_WEIGHT",
    f"{_SP}.loss.sequence_parallel_loss": f"{_SP}.loss.token_mean.sequence_parallel_loss",
    f"{_SP}.windows.ShardLoader": f"{_SP}.data.accumulation.ShardLoader",
    **{
        f"{_SP}.tiled_functions.{name}": f"{_SP}.compat.tiled_functions.{name}"
        for name in _TILED_FUNCTIONS
    },
}


def keep_old_paths() -> None:
    """Call it once the modules that still exist are imported. A name's new module is imported on its first use."""
    for path in {old.rpartition(".")[0] for old in MOVED}:
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, path)
        parent, _, name = path.rpartition(".")
        setattr(sys.modules[parent], name, module)


def _find(path: str, name: str) -> object:
    if (new := MOVED.get(f"{path}.{name}")) is None:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    new_path, _, new_name = new.rpartition(".")
    return getattr(importlib.import_module(new_path), new_name)
