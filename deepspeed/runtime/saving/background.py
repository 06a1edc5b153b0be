# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finishes a save in a thread, while training goes on. The ranks' threads agree through the process group's store.

torch's distributed checkpoint writes another format and needs a gloo group for this. DeepSpeed's decoupled engine
copies nothing, so the next update must wait for the disk.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch.distributed import Store

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm import host_sync
from deepspeed.comm.store import Arrivals, Channel, own_connection
from deepspeed.comm.store_barrier import describe_rank
from deepspeed.utils import logger

# Waits for all ranks, and raises on all if any passes an error.
Agree = Callable[[Exception | None], object]

# Until they have ended well, or their error has been raised.
_saves: list["BackgroundSave"] = []


class BackgroundSave:
    """Starts `work(agree)` at once. Every rank makes one, in the same order. The process does not exit before it ends.

    Args:
        name: the same on all ranks, and new also to a store that has outlived a restart of the job.

    Attributes:
        outcome: the same on every rank, though they learn it at different times.
    """

    def __init__(self, operation: str, name: str, store: Store, work: Callable[[Agree], None]) -> None:
        # The script may destroy the process group while the thread runs, and this may be the store's server.
        self._server: Store | None = store
        own = torch.distributed.PrefixStore(f"deepspeed/background/{name}", own_connection(store))
        self._channel = Channel(own, dist.get_rank(), threading.Event())
        self._operation, self._ranks, self._place = operation, list(range(dist.get_world_size())), describe_rank()
        self._rounds, self._process = 0, os.getpid()
        self.outcome: Future[None] = Future()
        # Python starts no thread once the main one has ended.
        heartbeat = host_sync.start_heartbeat(self._channel)
        self._thread = threading.Thread(target=self._run,
                                        args=(work, get_accelerator().current_device(), heartbeat),
                                        name="deepspeed-save",
                                        daemon=False)
        _saves.append(self)
        self._thread.start()

    def _run(self, work: Callable[[Agree], None], device: int, stop_heartbeat: Callable[[], None]) -> None:
        try:
            try:
                get_accelerator().set_device(device)
                work(self._agree)
            finally:
                self._leave()
                stop_heartbeat()
                self._server = None
        except Exception as error:
            # The ranks may raise it at different times.
            vars(error).pop("ds_is_on_every_rank", None)
            logger.error(f"{self._operation} has failed in the background: {error}")
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)

    def _agree(self, error: Exception | None) -> None:
        self._rounds += 1
        store, key = self._channel.store, f"{self._rounds}/failure"
        if error is not None:
            store.set(key, f"{self._operation} failed on {self._place}: {type(error).__name__}: {error}")
        self._wait(arrivals := self._arrive(str(self._rounds)))
        arrivals.delete_own_key(self._channel.rank)
        if store.check([key]):
            error = error or RuntimeError(store.get(key).decode())
            vars(error)["ds_is_on_every_rank"] = True
            raise error

    def _leave(self) -> None:
        """The store may live in rank 0's process, which must not exit while another rank still needs it."""
        try:
            arrivals = self._arrive("end")
            if self._channel.rank == 0:
                self._wait(arrivals)
        except RuntimeError:
            logger.debug("The store has gone after the save was decided.", exc_info=True)

    def _arrive(self, name: str) -> Arrivals:
        (arrivals := Arrivals(self._channel.store, name, self._ranks)).arrive(self._channel.rank)
        return arrivals

    def _wait(self, arrivals: Arrivals) -> None:
        host_sync.wait_while_alive(self._operation, arrivals.is_complete, arrivals.absent, self._channel)

    def has_an_error_to_raise(self) -> bool:
        return self.outcome.done() and self.outcome.exception() is not None and self in _saves

    def join(self) -> None:
        self._thread.join()

    def wait(self, again: bool = False) -> None:
        """No collective. Raises the save's error, but only once unless it is asked to `again`."""
        self.join()
        if is_new := self in _saves:
            _saves.remove(self)
        if is_new or again:
            self.outcome.result()


def wait_for_every_save() -> None:
    """Also those of other engines, whose folder may be the one that is about to be read or written."""
    for save in list(_saves):
        save.wait()


@atexit.register
def _fail_if_one_has() -> None:
    """An exception here would leave the exit status at 0. Python has joined the threads by now."""
    for save in _saves:
        if save._process == os.getpid() and save.has_an_error_to_raise():
            print(f"The last checkpoint was not saved: {save.outcome.exception()}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
