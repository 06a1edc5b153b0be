# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What an engine keeps between its saves and loads, and what it does about them after each optimizer step."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from deepspeed import comm as dist
from deepspeed.comm.flags import all_reduce_any
from deepspeed.runtime.config_values import DeepSpeedConfigError
from deepspeed.runtime.saving import by_name, preemption
from deepspeed.runtime.saving.background import BackgroundSave
from deepspeed.runtime.saving.config import read_saving_config
from deepspeed.runtime.saving.host_copy import HostBuffers
from deepspeed.runtime.saving.progress import LoaderProgress
from deepspeed.utils import logger

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class SavingSupport:
    """Methods are passed the engine, so that no cycle keeps it alive.

    Attributes:
        pending: the background save, until all ranks know together that it has ended.
        is_copying: such a save is copying the state, which may therefore stay on its device.
        caller_stops: a trainer has more to save, and acts on `must_stop` before the next optimizer step.
        must_stop: the ranks have agreed that one has had a SIGTERM.
    """

    def __init__(self, config: dict) -> None:
        self.config = read_saving_config(config)
        self.loader: LoaderProgress | None = None
        self.buffers = HostBuffers()
        self.pending: BackgroundSave | None = None
        self.is_copying = self.caller_stops = self.must_stop = False
        self._request: preemption.StopRequest | None = None

    def watch_for_sigterm(self, engine: "DeepSpeedEngine") -> None:
        """Raises DeepSpeedConfigError if the folder cannot be written, which would otherwise show too late."""
        if (folder := self.config.sigterm_dir) is None or not by_name.has_optimizer(engine):
            return
        nearest = next(path for path in (Path(folder), *Path(folder).parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise DeepSpeedConfigError(f"checkpoint.sigterm_dir is {folder}, but {nearest} is no folder that this "
                                       "process can write to.")
        self._request = preemption.StopRequest()

    def after_update(self, engine: "DeepSpeedEngine") -> None:
        """With a background save or `sigterm_dir` it is a small collective, so that all ranks act at the same step.

        Raises:
            SystemExit: after a SIGTERM, once the checkpoint is on disk.
            Exception: that of a background save which has failed on any rank.
        """
        save, request = self.pending, self._request
        if save is None and request is None:
            return
        flags = [
            save is not None and not save.outcome.done(), save is not None and save.has_an_error_to_raise(),
            request is not None and request.has_come
        ]
        is_running, has_failed, stops = all_reduce_any(flags, dist.get_world_group())
        if stops:
            # A trainer with a loop of its own has let the last step pass.
            is_due, self.must_stop = self.must_stop or not self.caller_stops, True
            if is_due:
                self.drop_pending()
                engine.save_checkpoint(self.config.sigterm_dir, async_save=False)
                self.exit(engine)
        elif save is not None and (has_failed or not is_running):
            self.pending = None
            save.wait(again=has_failed)

    def drop_pending(self) -> None:
        """Before the last save, which the failure of an earlier one must not prevent. That has been logged."""
        save, self.pending = self.pending, None
        try:
            if save is not None:
                save.wait()
        except Exception:
            logger.debug("Saving again after a background save has failed.", exc_info=True)

    def exit(self, engine: "DeepSpeedEngine") -> None:
        if engine.global_rank == 0:
            logger.warning(f"Stopping for SIGTERM. Step {engine.global_steps} is saved in {self.config.sigterm_dir}.")
        raise SystemExit(preemption.EXIT_STATUS)

    def remove(self) -> None:
        """With the engine. A background save's error is left for the next save or load, or for the exit."""
        if self._request is not None:
            self._request.remove()
        self._request, self.buffers = None, HostBuffers()
        if self.pending is not None:
            self.pending.join()
