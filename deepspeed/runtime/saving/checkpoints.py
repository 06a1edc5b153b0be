# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The course of engine.save_checkpoint, around the engine's own writing of its files."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from deepspeed import comm as dist
from deepspeed.comm import host_sync
from deepspeed.comm.errors import DeferredError, all_gather_or_raise, propagate_errors
from deepspeed.comm.store import get_store
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointCommitInfo
from deepspeed.runtime.saving import background, files, host_copy, progress
from deepspeed.runtime.saving.staging import StagingDir
from deepspeed.runtime.zero.editing.save_guard import allow_placeholders
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

_OPERATION = "save_checkpoint"
_WriteFiles = Callable[[str], None]
_SaveFile = Callable[[object, str], None]


def wait_for_all_ranks(operation: str) -> None:
    """A barrier through the store. Raises RuntimeError if rank 0 is alone in the call `operation`."""
    hint = f"Call {operation} on every rank, not under `if rank == 0`: each one holds a part of the state."
    StoreBarrier(operation).wait(hint, fail_if_alone=True)


def prepare(engine: "DeepSpeedEngine") -> None:
    """Before a save or a load: make a writer if the engine has none yet, and commit() its last save."""
    if engine.checkpoint_engine is None:
        engine._configure_checkpointing()
    commit(engine)


@host_sync.heartbeat()
def save(engine: "DeepSpeedEngine", save_dir: str, tag: object, write: _WriteFiles, *, save_latest: bool,
         client_state: dict, async_save: bool | None) -> None:
    """Write a checkpoint so that a fault leaves the old one or the new one. A collective.

    Args:
        write: writes this rank's files under the tag that it is given. The rest are save_checkpoint's arguments.

    Raises:
        RuntimeError: rank 0 is alone, or another rank has failed. That rank raises its own error.
    """
    wait_for_all_ranks(_OPERATION)
    prepare(engine)
    saving, writer, store = engine._saving, engine.checkpoint_engine, get_store()
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    engine._checkpoint_tag_validation(tag)
    wanted = saving.config.async_save if async_save is None else async_save
    with propagate_errors(_OPERATION):
        saving.pending = None
        background.wait_for_every_save()
        wishes, names = zip(*all_gather_or_raise(_OPERATION, (bool(wanted), uuid.uuid4().hex)), strict=True)
        if len(set(wishes)) > 1:
            raise ValueError("async_save must be the same on all ranks.")
        if (engine.local_rank if engine.use_node_local_storage() else engine.global_rank) == 0:
            writer.makedirs(save_dir, exist_ok=True)
        stage = StagingDir(_OPERATION, save_dir, tag)
    # A decoupled writer has its own way.
    queue = _Queue(saving.buffers) if wanted and store is not None and not writer.is_decoupled() else None
    if engine._optimizer_has_ckpt_event_prologue():
        engine.optimizer.checkpoint_event_prologue()
    info = CheckpointCommitInfo(tag=tag, save_dir=save_dir, save_latest=save_latest)
    with _abandoned_on_error(stage), Patch(saving, is_copying=queue is not None):
        writer.create(info)
        with _deferring_write_errors(writer, stage.written, queue) as write_file, allow_placeholders():
            write(stage.tag)
            state = progress.state(engine, saving.loader, client_state.get("global_steps", engine.global_steps))
            write_file(_save_with_torch, state, progress.path_of(Path(save_dir, stage.tag), dist.get_rank()))
        if queue is not None:
            saving.buffers.finish()
    if engine._optimizer_has_ckpt_event_epilogue():
        engine.optimizer.checkpoint_event_epilogue()
    finish = _Commit(writer, stage, info, _latest_writer(engine, info), queue)
    if queue is not None and store is not None:
        saving.pending = background.BackgroundSave(_OPERATION, names[0], store, finish.run)
        return
    vars(engine)["_uncommitted"] = finish
    # SuperOffload updates the tensors that a decoupled writer reads before step() would commit.
    if not writer.is_decoupled() or engine.super_offload():
        commit(engine)


def commit(engine: "DeepSpeedEngine") -> None:
    """Finish the checkpoint that the engine's writer has been given, if there is one. It is then a collective."""
    if "_uncommitted" in vars(engine):
        with host_sync.heartbeat():
            vars(engine).pop("_uncommitted").run(lambda error: all_gather_or_raise(_OPERATION, error=error))


class _Queue:
    """Files to be written later, from copies of their state."""

    def __init__(self, buffers: host_copy.HostBuffers) -> None:
        self._buffers, self._files = buffers, list[tuple[_SaveFile, Callable[[], object], str]]()
        buffers.begin()

    def add(self, save_file: _SaveFile, state: object, path: str) -> None:
        self._files.append((save_file, host_copy.capture(state, self._buffers.copy), os.path.abspath(path)))

    def write(self) -> None:
        while self._files:
            save_file, state, path = self._files.pop(0)
            with files.errors_with_path(path, "write"):
                save_file(state(), path)


class _Commit(NamedTuple):
    """The rest of a save. It holds neither the engine nor the process group, since it may run in the background."""
    writer: "CheckpointEngine"
    stage: StagingDir
    info: CheckpointCommitInfo
    write_latest: Callable[[], None]
    queue: _Queue | None

    def run(self, agree: background.Agree) -> None:

        def on_all_ranks(*steps: Callable[[], object]) -> None:
            try:
                for step in steps:
                    step()
            except Exception as error:
                if "ds_is_on_every_rank" not in vars(error):
                    agree(error)
                raise
            agree(None)

        with _abandoned_if_all_know(self.stage, lambda: agree(None)):
            on_all_ranks(*[self.queue.write] if self.queue else [], lambda: self.writer.commit(self.info))
            on_all_ranks(self.stage.mark_done)
        on_all_ranks(self.stage.publish)
        on_all_ranks(self.stage.remove, self.write_latest)


def _latest_writer(engine: "DeepSpeedEngine", info: CheckpointCommitInfo) -> Callable[[], None]:
    if not info.save_latest or dist.get_rank() != 0:
        return lambda: None
    folder, write = os.path.abspath(info.save_dir), engine._write_latest_tag

    def write_latest() -> None:
        with files.errors_with_path(os.path.join(folder, "latest"), "write"):
            write(folder, info.tag)

    return write_latest


def _save_with_torch(state: object, path: str) -> None:
    """Not every rank has a checkpoint engine that writes, and some split each file among the ranks."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    torch.save(state, path)


def commit_on_shutdown(engine: "DeepSpeedEngine") -> None:
    """When a decoupled writer has been shut down with the engine, at a time of each rank's own."""
    if "_uncommitted" in vars(engine) and engine.checkpoint_engine.get_commit_info() is None:
        stage = vars(engine).pop("_uncommitted").stage
        stage.mark_done()
        stage.publish_if_last()


@contextmanager
def _abandoned_on_error(stage: StagingDir) -> Iterator[None]:
    with _abandoned_if_all_know(stage, lambda: host_sync.barrier(_OPERATION)), propagate_errors(_OPERATION):
        yield


@contextmanager
def _abandoned_if_all_know(stage: StagingDir, barrier: Callable[[], object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # After a lost connection the others may have gone on, and the stage may be the checkpoint.
        if "ds_is_on_every_rank" in vars(error):
            with suppress(OSError):
                stage.abandon()
            barrier()
        raise


@contextmanager
def _deferring_write_errors(writer: "CheckpointEngine", written: list[str],
                            queue: _Queue | None) -> Iterator[Callable]:
    """Pipeline and MoE checkpoints have collectives between their files. It yields a function for further files."""
    first, writers_save, make_folder = DeferredError(), writer.save, writer.makedirs

    def write_file(save_file: _SaveFile, state: object, path: str | Path) -> None:
        if first.error is None:
            written.append(os.path.abspath(path))
            with first, files.errors_with_path(path, "write"):
                queue.add(save_file, state, os.fspath(path)) if queue else save_file(state, os.fspath(path))

    def save(state_dict: object, path: str) -> None:
        write_file(writers_save, state_dict, path)

    def makedirs(path: str, exist_ok: bool = False) -> None:
        with first:
            make_folder(path, exist_ok=exist_ok)

    with Patch(writer, save=save, makedirs=makedirs):
        yield write_file
    first.reraise()
