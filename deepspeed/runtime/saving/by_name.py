# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Saves and restores parameters by name, where the optimizer's flat buffers do not carry them."""

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from deepspeed.checkpoint.constants import PARAM, PARAM_SHAPES
from deepspeed.checkpoint.universal_states import UNOPTIMIZED_PARAMS, unoptimized_params
from deepspeed.runtime.saving import files
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter
from deepspeed.runtime.zero.utils import ZeRORuntimeException, is_zero_param
from deepspeed.utils import logger

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

OTHER_OPTIMIZER = "Build the optimizer as it was, or pass load_module_only=True for the weights alone."
ParamShapes = list[dict[str, torch.Size]]


def has_optimizer(engine: "DeepSpeedEngine") -> bool:
    """Whether the engine has one that updates weights, and not a stand-in for inference."""
    is_stand_in = engine.optimizer is None or isinstance(engine.optimizer, DeepSpeedZeRoOffload)
    return not is_stand_in and getattr(engine.optimizer, "using_real_optimizer", True)


def optimized_names(engine: "DeepSpeedEngine") -> set[str]:
    """The names of the parameters that a ZeRO optimizer holds."""
    return {name for group in engine._get_zero_param_shapes() for name in group}


def param_shapes(engine: "DeepSpeedEngine") -> ParamShapes | None:
    """The optimizer's parameters, in the order of its state. Only at stage 0 may some be outside the model."""
    if engine.zero_optimization():
        return engine._get_zero_param_shapes()
    if not has_optimizer(engine):
        return None
    optimizer = engine.optimizer
    groups = getattr(optimizer, "bf16_groups", None) or getattr(optimizer, "fp16_groups", None)
    groups = groups or [group["params"] for group in getattr(optimizer, "param_groups", ())]
    return [{
        engine.param_names.get(param, f"parameter {number}"): param.shape
        for number, param in enumerate(group)
    } for group in groups]


def unoptimized_entry(engine: "DeepSpeedEngine") -> dict:
    """For a ZeRO-3 model_states file that leaves out the frozen parameters."""
    found = {
        name: (param.ds_shape, engine._get_param_fragment_func(param))
        for name, param in unoptimized(engine) if param.requires_grad and param.ds_numel
    }
    return {UNOPTIMIZED_PARAMS: found} if found else {}


def param_shapes_difference(saved: ParamShapes | None, current: ParamShapes | None) -> str | None:
    """The first difference in words, or None. Parameters that have only been renamed are no difference."""
    if saved is None or current is None:
        return None
    old, new = ([(number, name, tuple(shape)) for number, group in enumerate(groups) for name, shape in group.items()]
                for groups in (saved, current))
    old_names, new_names = ({name for _, name, _ in entries} for entries in (old, new))
    for before, now in itertools.zip_longest(old, new):
        if before is None or now is None:
            return f"only {'the checkpoint' if before else 'the optimizer'} has {(before or now)[1]}"
        moved = before[1] != now[1] and (before[1] in new_names or now[1] in old_names)
        if moved or before[::2] != now[::2]:
            return "it has {1} {2} in group {0} where the checkpoint has {4} {5} in group {3}".format(*now, *before)
    return None


def difference_in_any_order(saved: ParamShapes | None, current: ParamShapes | None) -> str | None:
    """The same, for parameters that are matched by name."""
    old, new = ({
        name: tuple(shape)
        for group in groups or ()
        for name, shape in group.items()
    } for groups in (saved, current))
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            return f"only {'the checkpoint' if name in old else 'the optimizer'} has {name}"
        if old[name] != new[name]:
            return f"{name} has the shape {new[name]}, and in the checkpoint {old[name]}"
    return None


def check_shapes(engine: "DeepSpeedEngine", state: dict) -> None:
    """Raise ZeRORuntimeException for a shape that differs in `state`, whose ZeRO-3 placeholders would fit any."""
    saved = {name: shape for group in state.get(PARAM_SHAPES) or () for name, shape in group.items()}
    saved.update({name: shape for name, (shape, _) in unoptimized_params(state).items()})
    absent = []
    for name, param in engine.module.named_parameters():
        if saved.get(name) is not None and tuple(saved[name]) != tuple(param.ds_shape):
            raise ZeRORuntimeException(f"size mismatch for {name}: the checkpoint has the shape {tuple(saved[name])}, "
                                       f"and the model {tuple(param.ds_shape)}.")
        if name not in saved and name in state["module"] and param.ds_numel and not state["module"][name].numel():
            absent.append(name)
    _warn_about_absent(absent)


def restore_shards(engine: "DeepSpeedEngine", state: dict) -> None:
    """From this rank's model_states `state`, restore the parameters that are outside the optimizer then and now."""
    saved = unoptimized_params(state)
    for name, param in unoptimized(engine):
        if name in saved:
            engine._restore_frozen_param_fragment(param, saved[name][1].data)
    for param in engine.module.parameters():
        # hpZ makes its copy again.
        param.ds_secondary_tensor = None


@torch.no_grad()
def restore_universal(engine: "DeepSpeedEngine", folder: str, state: dict) -> None:
    """Restore the parameters that are outside the optimizer from the universal checkpoint in `folder`.

    Raises:
        ZeRORuntimeException: one has another size there.
    """
    module_state, absent = state.get("module") or {}, []
    fragments = _Fragments(folder, engine.checkpoint_mp_rank, state["dp_world_size"])
    for name, param in unoptimized(engine):
        shape = getattr(param, "ds_shape", param.shape)
        path = os.path.join(folder, "zero", name, "fp32.pt")
        if not is_zero_param(param):
            saved = [module_state.get(name)] if state["mp_world_size"] == engine.mp_world_size else []
            saved += [_load_param(path)] if os.path.isfile(path) else []
            values = next((values for values in saved if values is not None and values.shape == shape), None)
        elif os.path.isfile(path) and engine.mp_world_size > 1 and has_optimizer(engine):
            shard = engine.optimizer.load_hp_checkpoint_state(os.path.dirname(path), "fp32", param=param)
            engine._restore_frozen_param_fragment(param, shard)
            continue
        else:
            values = _load_param(path) if os.path.isfile(path) else fragments.joined(name)
        if values is None:
            absent += [name] if name in module_state and 0 not in shape else []
        elif values.numel() != math.prod(shape):
            raise ZeRORuntimeException(f"size mismatch for {name}: {folder} has {values.numel()} elements, and the "
                                       f"model has the shape {tuple(shape)}.")
        elif is_zero_param(param):
            shards.overwrite(param, shards.reader_of(values))
        else:
            param.copy_(values)
    _warn_about_absent(absent)


class _Fragments:
    """0.20.3 converted no frozen parameter, but it copied the files that hold their shards."""

    def __init__(self, folder: str, mp_rank: int, count: int) -> None:
        self._paths = [
            Path(folder, f"zero_pp_rank_{rank}_mp_rank_{mp_rank:02d}_model_states.pt") for rank in range(count)
        ]
        self._ranks: list[dict] = []

    def joined(self, name: str) -> torch.Tensor | None:
        if not self._ranks and all(path.is_file() for path in self._paths):
            self._ranks = [unoptimized_params(files.load_mmap(path)) for path in self._paths]
        if not self._ranks or name not in self._ranks[0]:
            return None
        return torch.cat([rank[name][1] for rank in self._ranks])[:math.prod(self._ranks[0][name][0])]


def _load_param(path: str) -> torch.Tensor:
    saved = files.load_mmap(path)
    return saved[PARAM] if isinstance(saved, dict) else saved


def unoptimized(engine: "DeepSpeedEngine") -> Iterator[tuple[str, ZeroParameter]]:
    """The parameters that no ZeRO optimizer of the engine holds."""
    optimized = optimized_names(engine) if engine.zero_optimization() else ()
    return ((name, param) for name, param in engine.module.named_parameters() if name not in optimized)


def _warn_about_absent(absent: list[str]) -> None:
    if absent:
        logger.warning(f"The checkpoint has no values for {len(absent)} parameters that its optimizer did not hold, "
                       f"such as {absent[0]}. They keep their current ones.")
