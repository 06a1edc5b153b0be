# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a universal checkpoint holds for each parameter, whatever the optimizer, and whether or not it is trained."""

import copy
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from deepspeed.checkpoint.constants import (FROZEN_PARAM_FRAGMENTS, FROZEN_PARAM_SHAPES, OPTIMIZER_STATE_DICT,
                                            PARAM_SHAPES)
from deepspeed.checkpoint.utils import torch_load_mmap

# Name to (shape, shard) of the trainable parameters that the optimizer does not hold. It is written only where the
# frozen ones are left out, since 0.20.3 fails on a list of frozen parameters that lacks any.
UNOPTIMIZED_PARAMS = "unoptimized_params"
# In an optimizer's state dict, by name, what its flat buffers do not hold. With flat state: a parameter's other
# entries, such as step, or None if it has no state. With whole tensors: a list of one dict, on the owner alone.
PARAMETER_STATES = "parameter_states"
# Beside it, by position, the settings of the groups that are in no buffer, being empty or frozen.
OTHER_GROUPS = "other_groups"


def per_element(state: dict) -> dict[str, torch.Tensor]:
    """The tensors with a value for each element, such as exp_avg, in an optimizer's state for one flat group."""
    return {key: value for key, value in state.items() if key != "step" and torch.is_tensor(value) and value.dim()}


def per_group(state: dict) -> dict[str, Any]:
    """The rest of that state, such as step. It is a copy, since optimizers count their steps in place."""
    return copy.deepcopy({key: state[key] for key in state.keys() - per_element(state).keys()})


def dumped_states(folder: str) -> list[str]:
    """The per-element states of which a parameter's `folder` holds fragments."""
    return sorted({file.rpartition(".")[0] for _, _, files in os.walk(folder) for file in files} - {"step"})


def unoptimized_params(model_state: dict) -> dict[str, tuple[torch.Size, torch.Tensor]]:
    """The shape and this rank's shard of each parameter that a model_states file holds."""
    shapes, fragments = model_state.get(FROZEN_PARAM_SHAPES) or {}, model_state.get(FROZEN_PARAM_FRAGMENTS) or {}
    found = {name: (shapes.get(name), fragment) for name, fragment in fragments.items()}
    found.update(model_state.get(UNOPTIMIZED_PARAMS) or {})
    optimized = {name for group in model_state.get(PARAM_SHAPES) or () for name in group}
    return {name: entry for name, entry in found.items() if name not in optimized}  # type: ignore[misc]


def dump_frozen(files_of_ranks: list[str], exclude: Collection[str], dump: Callable) -> dict[str, torch.Size]:
    """Gives their shards to the converter's `dump`, as if they were an optimizer's. Returns their shapes."""
    shapes = {}
    for rank, path in enumerate(files_of_ranks):
        state = torch_load_mmap(path, map_location="cpu", weights_only=False)
        for name, (shape, shard) in unoptimized_params(state).items():
            if name not in exclude and shape.numel():
                shapes[name] = shape
                count = max(0, min(len(shard), shape.numel() - rank * len(shard)))
                dump(rank, "fp32", shard.float() if shard.is_floating_point() else shard, name, 0, count)
    return shapes


def dump_parameter_states(optim_files: list[str], output_folder: str) -> None:
    """They are by name already, so each rank's go into a file as they are."""
    folder = Path(output_folder, "zero", PARAMETER_STATES)
    for number, path in enumerate(optim_files):
        state = torch_load_mmap(path, map_location="cpu", weights_only=False).get(OPTIMIZER_STATE_DICT) or {}
        if own := {key: state[key] for key in (PARAMETER_STATES, OTHER_GROUPS) if key in state}:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(own, folder / f"rank_{number}.pt")


def load_parameter_states(folder: str) -> dict[str, dict]:
    """What dump_parameter_states has written, with the entries of all ranks together. The files are mapped."""
    found: dict[str, dict] = {}
    for path in sorted(Path(folder, "zero", PARAMETER_STATES).glob("rank_*.pt")):
        for key, entries in torch_load_mmap(str(path), map_location="cpu", weights_only=False).items():
            found.setdefault(key, {}).update(entries)
    return found
