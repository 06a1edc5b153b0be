# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The course of engine.save_checkpoint, around the engine's own writing of its files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from deepspeed import comm as dist
from deepspeed.comm import host_sync
from deepspeed.comm.errors import DeferredError, all_gather_or_raise, propagate_errors
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointCommitInfo
from deepspeed.runtime.saving import files
from deepspeed.runtime.saving.staging import StagingDir
from deepspeed.runtime.zero.editing.save_guard import allow_placeholders

_WHAT = "save_checkpoint"


def wait_for_all_ranks(what: str) -> None:
    advice = f"Call {what} on every rank, not under `if rank == 0`: each one holds a part of the state."
    StoreBarrier(what).wait(advice, fail_if_alone=True)


def prepare(engine: Any) -> None:
    """Before a save or a load. A ZeRO-3 engine with no optimizer has no writer until it needs one."""
    if engine.checkpoint_engine is None:
        engine._configure_checkpointing()
    commit(engine)


@host_sync.heartbeat()
def save(engine: Any, save_dir: str, tag: Any, save_latest: bool, write: Callable[[str], None]) -> None:
    """`write` is given the tag to write under."""
    wait_for_all_ranks(_WHAT)
    prepare(engine)
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    engine._checkpoint_tag_validation(tag)
    with propagate_errors(_WHAT):
        if (engine.local_rank if engine.use_node_local_storage() else engine.global_rank) == 0:
            engine.checkpoint_engine.makedirs(save_dir, exist_ok=True)
        stage = StagingDir(_WHAT, save_dir, tag)
    if engine._optimizer_has_ckpt_event_prologue():
        engine.optimizer.checkpoint_event_prologue()
    info = CheckpointCommitInfo(tag=tag, save_dir=save_dir, save_latest=save_latest)
    with _abandoned_on_error(stage):
        engine.checkpoint_engine.create(info)
        with _deferring_write_errors(engine.checkpoint_engine, stage.written), allow_placeholders():
            write(stage.tag)
    if engine._optimizer_has_ckpt_event_epilogue():
        engine.optimizer.checkpoint_event_epilogue()
    engine._uncommitted = stage, info
    # SuperOffload updates the tensors that a decoupled writer reads before step() would commit.
    if not engine.checkpoint_engine.is_decoupled() or engine.super_offload():
        commit(engine)


def commit(engine: Any) -> None:
    """A collective, if a checkpoint is being written."""
    if "_uncommitted" not in vars(engine):
        return
    stage, info = vars(engine).pop("_uncommitted")
    with host_sync.heartbeat():
        with _abandoned_on_error(stage):
            engine.checkpoint_engine.commit(info)
            all_gather_or_raise(_WHAT)
            stage.mark_done()
        with propagate_errors(_WHAT):
            stage.publish()
            if info.save_latest and dist.get_rank() == 0:
                with files.errors_with_path(os.path.join(info.save_dir, "latest"), "write"):
                    engine._write_latest_tag(info.save_dir, info.tag)


def commit_on_shutdown(engine: Any) -> None:
    """When a decoupled writer has been shut down with the engine, at a time of each rank's own."""
    if "_uncommitted" in vars(engine) and engine.checkpoint_engine.get_commit_info() is None:
        stage, _ = vars(engine).pop("_uncommitted")
        stage.mark_done()
        stage.publish_if_last()


@contextmanager
def _abandoned_on_error(stage: StagingDir) -> Iterator[None]:
    try:
        with propagate_errors(_WHAT):
            yield
    except Exception as error:
        # After a lost connection the others may have gone on, and the stage may be the checkpoint.
        if "ds_is_on_every_rank" in vars(error):
            with suppress(OSError):
                stage.abandon()
            host_sync.barrier(_WHAT)
        raise


@contextmanager
def _deferring_write_errors(writer: Any, written: list[str]) -> Iterator[None]:
    """Pipeline and MoE checkpoints have collectives between their files."""
    first, save_file, make_folder = DeferredError(), writer.save, writer.makedirs

    def save(state_dict: Any, path: str) -> None:
        if first.error is None:
            written.append(path)
            with first, files.errors_with_path(path, "write"):
                save_file(state_dict, path)

    def makedirs(path: str, exist_ok: bool = False) -> None:
        with first:
            make_folder(path, exist_ok=exist_ok)

    with mock.patch.multiple(writer, save=save, makedirs=makedirs):
        yield
    first.reraise()
