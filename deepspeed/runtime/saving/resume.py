# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the checkpoint for load_checkpoint, and refuses one that would load wrong before anything is changed."""

import functools
import os
import shlex
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from deepspeed import comm as dist
from deepspeed.checkpoint.constants import PARAM_GROUPS, PARAM_SHAPES
from deepspeed.comm import errors
from deepspeed.comm.rendezvous import Rendezvous, call_site
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.engine_backward import per_parameter
from deepspeed.runtime.saving import background, by_name, checkpoints, files, staging, torch_file
from deepspeed.runtime.saving.shards_on_disk import different_steps
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils import logger
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

OPERATION = "load_checkpoint"
_AT_ONCE = f"call {OPERATION} on all ranks at once, so that they can share what they see."


class CheckpointNotFound(FileNotFoundError, AssertionError):
    """There is no such checkpoint. It is an AssertionError too, which is what 0.20.3 raised."""


def with_error_propagation(load_checkpoint: Callable) -> Callable:
    """Decorates load_checkpoint, to raise any rank's error on all. Call raise_if_any_failed() before a collective."""

    @functools.wraps(load_checkpoint)
    def load(engine: "DeepSpeedEngine", *args: object, **kwargs: object) -> Any:
        error_scope = nullcontext() if _all_ranks_arrived(engine) else errors.local_only()
        checkpoints.prepare(engine)
        torch_load: Callable = torch.load

        def load_file(f: object, *args: object, **kwargs: Any) -> Any:
            with files.errors_with_path(f, "read"):
                is_whole = not args and kwargs.keys() <= {"map_location", "weights_only"}
                if is_whole and isinstance(f, (str, os.PathLike)) and kwargs.get("weights_only") is False:
                    return torch_file.load(f, map_location=kwargs.get("map_location"))
                return torch_load(f, *args, **kwargs)

        checking_files = Patch(torch, load=functools.wraps(torch_load)(load_file))
        with error_scope, _undone_on_error(engine), errors.propagate_errors(OPERATION), checking_files:
            try:
                background.wait_for_every_save()
                return load_checkpoint(engine, *args, **kwargs)
            finally:
                # With pipeline_loading_checkpoint the next rank waits for this one, which has failed.
                turn = vars(engine).pop("_turn_to_load", None)
                if turn is not None and dist.get_rank() + 1 < dist.get_world_size():
                    dist.send(turn, dist.get_rank() + 1)

    return load


@contextmanager
def _undone_on_error(engine: "DeepSpeedEngine") -> Iterator[None]:
    try:
        yield
    except BaseException:
        if "_reading" in vars(engine):
            engine._reading.undo.remove()
        raise
    finally:
        vars(engine).pop("_reading", None)


def _all_ranks_arrived(engine: "DeepSpeedEngine") -> bool:
    """Waits for them. A load that sends nothing may also be made by some ranks, or by each in turn."""
    is_collective = getattr(engine.optimizer, "persistent_parameters", None) or engine.load_universal_checkpoint()
    if is_collective or engine._config.zero_config.pipeline_loading_checkpoint or "_uncommitted" in vars(engine):
        StoreBarrier(OPERATION).wait(f"Call {OPERATION} on every rank.", fail_if_alone=False)
        return True
    return Rendezvous(f"{OPERATION}/{call_site()}", dist.get_world_group()).all_arrived(
        f"Not all ranks are in {OPERATION}, so each loads by itself, and its errors do not reach the others.")


def raise_if_any_failed() -> None:
    """A collective, unless this rank loads by itself. Raises RuntimeError if another rank has failed."""
    errors.all_gather_or_raise(OPERATION)


def find_tag(engine: "DeepSpeedEngine", load_dir: str, tag: object) -> str | None:
    """The tag to read, or None if nothing has been saved there yet. A collective.

    Args:
        tag: None stands for the one in the file `latest`.

    Raises:
        CheckpointNotFound: `load_dir` is a tag's own folder, or this node lacks `latest`.
        ValueError: there is no converted checkpoint for load_universal.
        ZeRORuntimeException: a save was cut short, and this rank cannot tell alone how far it came.
    """
    # Under ZeRO-3 each rank has files of its own, so nodes need no setting to keep them apart.
    sees_a_part = errors.is_local_only() and (engine.use_node_local_storage()
                                              or engine.zero_optimization_partition_weights())
    if tag is None:
        latest = Path(load_dir, "latest_universal" if engine.load_universal_checkpoint() else "latest")
        # Only rank 0's node has the file if storage is local.
        tags = errors.all_gather_or_raise(OPERATION,
                                          latest.read_text("utf-8-sig").strip() if latest.is_file() else None)
        tag = next((tag for tag in tags if tag is not None), None)
        if tag is None:
            _check_not_a_tag_dir(load_dir)
            if sees_a_part and _tags_in(load_dir):
                raise CheckpointNotFound(f"{latest} is not on this node. Pass the tag, or {_AT_ONCE}")
            if engine.load_universal_checkpoint():
                raise ValueError(f"{latest} does not exist. Convert a checkpoint with ds_to_universal, pass the tag "
                                 "of a converted one, or turn checkpoint.load_universal off.")
            logger.warning(f"No checkpoint is loaded, since {latest} does not exist.{_tags_in(load_dir)}")
            return None
    if sees_a_part and staging.may_be_complete_elsewhere(load_dir, str(tag)):
        raise ZeRORuntimeException(f"A save of {tag!r} was cut short, and no one node can tell how far: {_AT_ONCE}")
    return staging.tag_to_read(OPERATION, load_dir, str(tag))


def raise_not_found(engine: "DeepSpeedEngine", load_dir: str, tag: str, wanted: str) -> NoReturn:
    """For a rank that does not find the model_states file `wanted`. Raises CheckpointNotFound, with why."""
    folder = Path(load_dir, tag)
    others = [path for path in staging.checkpoint_files(folder) if path.name.endswith("model_states.pt")]
    if not others:
        _check_not_a_tag_dir(load_dir)
        raise CheckpointNotFound(f"There is no checkpoint with the tag {tag!r} in {load_dir}.{_tags_in(load_dir)}")
    was_stage_3 = any(path.name.startswith("zero_pp_rank_") for path in others)
    if was_stage_3 != engine.zero_optimization_partition_weights():
        raise CheckpointNotFound(f"{folder} was saved {'at' if was_stage_3 else 'below'} ZeRO stage 3. Load it at the "
                                 "same stage, or take its weights with zero_to_fp32.py.")
    raise CheckpointNotFound(f"{wanted} is missing, so the checkpoint is incomplete.")


def check(engine: "DeepSpeedEngine", folder: Path, state: dict, *, optimizer_states: bool) -> None:
    """Raise ZeRORuntimeException if the checkpoint in `folder` does not fit the engine. A collective.

    Args:
        state: this rank's model_states file.
        optimizer_states: they are to be loaded.
    """
    stage_3 = engine.zero_optimization_partition_weights()
    if stage_3 and not engine.load_universal_checkpoint():
        by_name.check_shapes(engine, state)
    if optimizer_states and not (engine.zero_optimization() or engine.has_moe_layers or state.get("optimizer")):
        raise ZeRORuntimeException(f"{folder} has no optimizer state for ZeRO stage 0. Pass load_module_only=True.")
    if optimizer_states and not (engine.pipeline_parallelism or engine.has_moe_layers):
        if not engine.zero_optimization():
            if difference := by_name.param_shapes_difference(state.get(PARAM_SHAPES), by_name.param_shapes(engine)):
                raise _other_parameters(folder, f" in the same order: {difference}")
        elif engine.load_universal_checkpoint():
            _check_groups(engine, folder, state)
    steps = set(errors.all_gather_or_raise(OPERATION, state.get("global_steps")))
    if stage_3 and len(steps) > 1:
        raise different_steps(folder, steps)


def needs_resharding(engine: "DeepSpeedEngine", folder: Path, state: dict, *, optimizer_states: bool) -> bool:
    """Whether ZeRO's shards in `folder` are not this job's. Raises ZeRORuntimeException if they cannot be made so."""
    saved, own, stage_3 = state.get(PARAM_SHAPES), by_name.param_shapes(
        engine), engine.zero_optimization_partition_weights()
    is_resized = state["dp_world_size"] != engine.seq_dp_world_size
    difference = None if engine.pipeline_parallelism else by_name.param_shapes_difference(saved, own)
    if not is_resized and difference is None:
        return False
    if is_resized and engine.has_moe_layers and not (stage_3 or optimizer_states):
        # ZeRO itself takes the weights of an elastic checkpoint, and refuses others.
        return False
    is_usual = per_parameter(engine) is not None or engine.pipeline_parallelism
    obstacles = {
        "expert parallelism": engine.has_moe_layers and (is_resized or optimizer_states or not stage_3),
        "another model-parallel size": state["mp_world_size"] != engine.mp_world_size,
        "ZenFlow, SuperOffload, Reflow or DeepCompile": optimizer_states and not is_usual,
        "files that do not list their parameters": saved is None and (not stage_3 or optimizer_states)
    }
    if obstacle := next((name for name, is_there in obstacles.items() if is_there), None):
        what = (f"is sharded for a DP world size of {state['dp_world_size']}, and this job's is "
                f"{engine.seq_dp_world_size}" if is_resized else f"has its parameters in another order: {difference}")
        raise ZeRORuntimeException(f"{folder} {what}. With {obstacle}, it must be converted:{convert_command(folder)}")
    return True


def check_names(engine: "DeepSpeedEngine", folder: Path, state: dict, *, optimizer_states: bool) -> None:
    """Before shards are matched by name. Only ZeRO-3 can take the weights of an optimizer with other parameters."""
    if optimizer_states or not engine.zero_optimization_partition_weights():
        if difference := by_name.difference_in_any_order(state.get(PARAM_SHAPES), by_name.param_shapes(engine)):
            raise _other_parameters(folder, f": {difference}")


def _other_parameters(folder: Path, difference: str) -> ZeRORuntimeException:
    return ZeRORuntimeException(
        f"The optimizer lacks the parameters of {folder}{difference}. {by_name.OTHER_OPTIMIZER}")


def convert_command(folder: Path) -> str:
    """Lines for an error message, on how to make a universal checkpoint of `folder` and load it."""
    folder = folder.absolute()
    output = folder.parent if folder.name.startswith(".saving-") else folder
    output = output.with_name(f"{output.name}_universal")
    return (f"\n    python -m deepspeed.checkpoint.ds_to_universal --input_folder {shlex.quote(str(folder))} "
            f"--output_folder {shlex.quote(str(output))}\n"
            f'Then set "checkpoint": {{"load_universal": true}} in the config, and load the tag {output.name!r}.')


def _check_groups(engine: "DeepSpeedEngine", folder: Path, state: dict) -> None:
    """The universal format matches parameters by name, but the hyperparameters of their groups by position."""
    if not state.get(PARAM_SHAPES) or not (path := folder / "zero" / "optimizer_state.pt").is_file():
        return
    saved_groups = files.load_mmap(path)[PARAM_GROUPS]
    # ZeRO-3 splits a group into several flat ones.
    saved = {
        name: number
        for number, group in enumerate(saved_groups)
        for flat in group["params"]
        for name in state[PARAM_SHAPES][flat]
    }
    group_of = getattr(engine.optimizer, "sub_group_to_group_id", {})
    support = per_parameter(engine)
    comparable = len(saved_groups) == len(support.groups.inner if support else engine.optimizer.optimizer.param_groups)
    for flat, names in enumerate(engine._get_zero_param_shapes()):
        for name in names:
            if name not in saved or (comparable and saved[name] != group_of.get(flat, flat)):
                was = f"in parameter group {saved[name]}" if name in saved else "not in the optimizer"
                raise ZeRORuntimeException(f"In {folder}, {name} was {was}. {by_name.OTHER_OPTIMIZER}")


def check_optimizer_file(path: str) -> None:
    """Raises ZeRORuntimeException if it is truncated or missing."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file):
                raise ZeRORuntimeException(f"{path} is truncated. Load another tag.")
        return
    # It has other names in another precision, and in old versions.
    ending = os.path.basename(path).removeprefix("bf16_").removesuffix("_optim_states.pt")
    others = [other.name for other in staging.checkpoint_files(Path(path).parent)]
    if not any(ending in name and name.endswith("optim_states.pt") for name in others):
        raise ZeRORuntimeException(
            f"Unable to load ZeRO checkpoint: {path} is missing, and holds a part of the weights.")


def _check_not_a_tag_dir(load_dir: str) -> None:
    if staging.checkpoint_files(folder := Path(load_dir).absolute()):
        raise CheckpointNotFound(f"{load_dir} is the folder of one tag. Call load_checkpoint({str(folder.parent)!r}, "
                                 f"tag={folder.name!r}).")


def _tags_in(load_dir: str) -> str:
    found = sorted(Path(load_dir).iterdir()) if os.path.isdir(load_dir) else []
    tags = [folder.name for folder in found if os.access(folder, os.R_OK) and staging.checkpoint_files(folder)]
    return f" The tags there are: {', '.join(tags)}." if tags else ""
