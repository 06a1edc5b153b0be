# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The course of engine.save_checkpoint, around the engine's own writing of its files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from deepspeed import comm as dist
from deepspeed.comm import host_sync
from deepspeed.comm.errors import DeferredError, all_gather_or_raise, propagate_errors
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointCommitInfo
from deepspeed.runtime.saving import files
from deepspeed.runtime.saving.staging import StagingDir
from deepspeed.runtime.zero.editing.save_guard import allow_placeholders
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

_OPERATION = "save_checkpoint"
_WriteFiles = Callable[[str], None]


def wait_for_all_ranks(operation: str) -> None:
    """A barrier through the store. Raises RuntimeError if rank 0 is alone in the call `operation`."""
    hint = f"Call {operation} on every rank, not under `if rank == 0`: each one holds a part of the state."
    StoreBarrier(operation).wait(hint, fail_if_alone=True)


def prepare(engine: "DeepSpeedEngine") -> None:
    """Before a save or a load: make a writer if the engine has none yet, and commit() the last save."""
    if engine.checkpoint_engine is None:
        engine._configure_checkpointing()
    commit(engine)


@host_sync.heartbeat()
def save(engine: "DeepSpeedEngine", save_dir: str, tag: object, save_latest: bool, write: _WriteFiles) -> None:
    """Write a checkpoint so that a fault leaves the old one or the new one. A collective.

    Args:
        tag: None stands for global_step<N>.
        write: writes this rank's files under the tag that it is given.

    Raises:
        RuntimeError: rank 0 is alone, or another rank has failed. That rank raises its own error.
    """
    wait_for_all_ranks(_OPERATION)
    prepare(engine)
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    engine._checkpoint_tag_validation(tag)
    with propagate_errors(_OPERATION):
        if (engine.local_rank if engine.use_node_local_storage() else engine.global_rank) == 0:
            engine.checkpoint_engine.makedirs(save_dir, exist_ok=True)
        stage = StagingDir(_OPERATION, save_dir, tag)
    if engine._optimizer_has_ckpt_event_prologue():
        engine.optimizer.checkpoint_event_prologue()
    info = CheckpointCommitInfo(tag=tag, save_dir=save_dir, save_latest=save_latest)
    with _abandoned_on_error(stage):
        engine.checkpoint_engine.create(info)
        with _deferring_write_errors(engine.checkpoint_engine, stage.written), allow_placeholders():
            write(stage.tag)
    if engine._optimizer_has_ckpt_event_epilogue():
        engine.optimizer.checkpoint_event_epilogue()
    vars(engine)["_uncommitted"] = stage, info
    # SuperOffload updates the tensors that a decoupled writer reads before step() would commit.
    if not engine.checkpoint_engine.is_decoupled() or engine.super_offload():
        commit(engine)


def commit(engine: "DeepSpeedEngine") -> None:
    """Finish the checkpoint that is being written, if there is one. It is then a collective."""
    if "_uncommitted" not in vars(engine):
        return
    stage, info = vars(engine).pop("_uncommitted")
    with host_sync.heartbeat():
        with _abandoned_on_error(stage):
            engine.checkpoint_engine.commit(info)
            all_gather_or_raise(_OPERATION)
            stage.mark_done()
        with propagate_errors(_OPERATION):
            stage.publish()
            if info.save_latest and dist.get_rank() == 0:
                with files.errors_with_path(os.path.join(info.save_dir, "latest"), "write"):
                    engine._write_latest_tag(info.save_dir, info.tag)


def commit_on_shutdown(engine: "DeepSpeedEngine") -> None:
    """When a decoupled writer has been shut down with the engine, at a time of each rank's own."""
    if "_uncommitted" in vars(engine) and engine.checkpoint_engine.get_commit_info() is None:
        stage, _ = vars(engine).pop("_uncommitted")
        stage.mark_done()
        stage.publish_if_last()


@contextmanager
def _abandoned_on_error(stage: StagingDir) -> Iterator[None]:
    try:
        with propagate_errors(_OPERATION):
            yield
    except Exception as error:
        # After a lost connection the others may have gone on, and the stage may be the checkpoint.
        if "ds_is_on_every_rank" in vars(error):
            with suppress(OSError):
                stage.abandon()
            host_sync.barrier(_OPERATION)
        raise


@contextmanager
def _deferring_write_errors(writer: "CheckpointEngine", written: list[str]) -> Iterator[None]:
    """Pipeline and MoE checkpoints have collectives between their files."""
    first, save_file, make_folder = DeferredError(), writer.save, writer.makedirs

    def save(state_dict: object, path: str) -> None:
        if first.error is None:
            written.append(path)
            with first, files.errors_with_path(path, "write"):
                save_file(state_dict, path)

    def makedirs(path: str, exist_ok: bool = False) -> None:
        with first:
            make_folder(path, exist_ok=exist_ok)

    with Patch(writer, save=save, makedirs=makedirs):
        yield
    first.reraise()
