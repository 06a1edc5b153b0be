# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The processes that train: on GPUs with NCCL if each can have one, and otherwise on CPUs with gloo."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.patching import Patch

# How long the other ranks get to raise the same error.
_GRACE_SECONDS = 10


class RankFailure(NamedTuple):
    """Why the ranks did not finish. It is a refusal if DeepSpeed itself raised the same error on all of them."""
    is_refusal: bool
    reason: str
    trace: str = ""


def backend_for(ranks: int) -> str:
    """The accelerator's back end if each rank can have a device, and otherwise gloo."""
    accelerator = get_accelerator()
    has_devices = accelerator.device_name() not in ("cpu", "mps") and accelerator.device_count() >= ranks
    return accelerator.communication_backend_name() if has_devices else "gloo"


class RankPool:
    """`count` processes in one process group. They start at once, and again after a failure."""

    def __init__(self, count: int, timeout: float = 300, backend: str | None = None) -> None:
        self.count, self.backend, self._timeout = count, backend or backend_for(count), timeout
        self._processes: list[BaseProcess] = []
        self._start()

    @property
    def device(self) -> torch.device:
        """That of rank 0."""
        return torch.device("cpu" if self.backend == "gloo" else get_accelerator().device_name(0))

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, function: Callable[..., object], *args: object) -> RankFailure | None:
        """Call `function(*args)`, which must pickle, on every rank. Returns None if all finish within the timeout."""
        if not self._processes:
            self._start()
        for end in self._pipes:
            # A rank that has died is found below.
            with suppress(OSError):
                end.send((function, args))
        results: dict[int, RankFailure | None] = {}
        deadline = time.monotonic() + self._timeout
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                break
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                results[self._pipes.index(pipe)] = failure = self._receive(pipe)
                deadline = deadline if failure is None else min(deadline, time.monotonic() + _GRACE_SECONDS)
        failures = {rank: failure for rank, failure in results.items() if failure is not None}
        if len(results) == self.count and not failures:
            return None
        if len(failures) == self.count and len({failure[:2]
                                                for failure in failures.values()}) == 1 and failures[0].is_refusal:
            return failures[0]
        self.close()
        # The first to arrive, since the others may only have lost it.
        for rank, failure in failures.items():
            return RankFailure(False, f"Rank {rank}: {failure.reason}", failure.trace)
        return RankFailure(False,
                           f"The ranks did not finish in {self._timeout:g} s. On a slow machine, raise --timeout.")

    def close(self) -> None:
        """Kill the ranks. A later `run` starts new ones."""
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []
        self._folder.cleanup()

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="ds_verify-")
        self._pipes: list[Connection] = []
        context = multiprocessing.get_context("spawn")
        for rank in range(self.count):
            mine, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, Path(self._folder.name), self.backend), daemon=True)
            # Importing deepspeed picks the accelerator, so a rank must be born with these.
            environment = dict(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(self.count), OMP_NUM_THREADS="1")
            environment |= dict(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="") if self.backend == "gloo" else {}
            with Patch(os.environ, **environment):
                process.start()
            theirs.close()
            self._pipes.append(mine)
            self._processes.append(process)

    def _receive(self, pipe: Connection) -> RankFailure | None:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            log = Path(self._folder.name, f"{self._pipes.index(pipe)}.log")
            return RankFailure(False, "Its process died.",
                               log.read_text(errors="replace")[-4000:] if log.exists() else "")


def _serve(pipe: Connection, folder: Path, backend: str) -> None:
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with open(folder / f"{rank}.log", "wb") as log:
        for stream in (sys.__stdout__, sys.__stderr__):
            os.dup2(log.fileno(), stream.fileno())  # type: ignore[union-attr]
    faulthandler.enable()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    get_accelerator().set_device(rank)
    # Some images turn TF32 on, whose rounding would look like a fault.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # Its own lock is a semaphore, which would be reported as leaked.
    tqdm.set_lock(threading.RLock())
    # Only inference uses that op, and it would take minutes to compile. As an attribute, the name is torch's.
    Patch(importlib.import_module("deepspeed.comm.torch"), build_shm_op=lambda: None).install()
    deepspeed.init_distributed(backend,
                               auto_mpi_discovery=False,
                               init_method=(folder / "store").as_uri(),
                               rank=rank,
                               world_size=count)
    while True:
        function, args = pipe.recv()
        # Each engine collects garbage, which need not look at all that has been imported.
        gc.collect()
        gc.freeze()
        try:
            function(*args)
            pipe.send(None)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = Path(last.filename).is_relative_to(Path(deepspeed.__file__).parent)
            is_refusal = is_ours and (last.line or "").startswith("raise")
            text = " ".join(str(error).split())
            pipe.send(
                RankFailure(is_refusal, text if is_refusal else f"{type(error).__name__}: {text}",
                            traceback.format_exc()))


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
