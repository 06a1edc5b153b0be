# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The processes behind a distributed test: start them, hand them work, watch them and end them.

This module must not import deepspeed at the top: a rank picks its accelerator from the environment it is given.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import reprlib
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch

from unit import pristine

# Beside "gloo" on CPUs and "nccl" with a GPU for each rank.
SIMULATED = "simulated"
SHARING = {"nccl": "nccl-shared-gpu", "gloo": "gloo-shared-gpu"}

_context = multiprocessing.get_context("forkserver")
_OUTCOMES = {"failed": pytest.fail, "skipped": pytest.skip, "xfailed": pytest.xfail}
_PORTS_HELD = 16
_port_holders = []


class Ranks:
    """`world_size` processes that run one function after another, all ranks the same one."""

    def __init__(self,
                 world_size,
                 backend,
                 init_distributed=True,
                 set_dist_env=True,
                 set_device=True,
                 interrupt_first=False):
        _start_server()
        self._interrupt_first = interrupt_first
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._logs = [Path(self._folder.name, f"{rank}.log") for rank in range(world_size)]
        self._log_offsets = [0] * world_size
        self._processes, self._pipes = [], []
        shared = dict(os.environ, OMP_NUM_THREADS="1")
        if backend in ("gloo", SIMULATED):
            shared.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
        for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            shared.pop(key, None)
        if set_dist_env:
            shared.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(world_size))
        for rank, log in enumerate(self._logs):
            log.touch()
            device, variables = placement(backend, rank, torch.cuda.device_count())
            environment = shared | variables | (dict(RANK=str(rank), LOCAL_RANK=str(device)) if set_dist_env else {})
            group = dict(dist_backend=backend.partition("-")[0],
                         init_method=f"file://{self._folder.name}/store",
                         rank=rank,
                         world_size=world_size,
                         device=device if set_device else None)
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve,
                                       args=(theirs, rank, backend, environment, log,
                                             group if init_distributed else None))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, kwargs, timeout):
        """Call `function(**kwargs)` on every rank. Anything but a return on all of them ends the ranks."""
        try:
            work = pickle.dumps((function, kwargs))
            for pipe in self._pipes:
                # A rank that has died is reported by _collect.
                with contextlib.suppress(OSError):
                    pipe.send_bytes(work)
            outcome, text = self._collect(timeout)
        except BaseException:
            if self._interrupt_first:
                self._interrupt()
            self.close()
            raise
        for rank in range(len(self._logs)):
            if output := self._new_output(rank):
                print(f"---- rank {rank} ----\n{output}")
        if outcome != "passed":
            self.close()
            _OUTCOMES[outcome](text, **({"pytrace": False} if outcome == "failed" else {}))

    def close(self):
        for process in self._processes:
            # Each rank leads a process group, so this also ends whatever it started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
        self._folder.cleanup()

    def _interrupt(self):
        """Pass Ctrl-C on, so that a build can release its lock."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
        for pipe in self._pipes:
            pipe.poll(10)

    def _collect(self, timeout):
        deadline = None if timeout is None else time.monotonic() + timeout
        pending = set(range(len(self._pipes)))
        verdict = ("passed", "")
        while pending:
            handles = [handle for rank in pending for handle in (self._pipes[rank], self._processes[rank].sentinel)]
            if not wait(handles, None if deadline is None else max(0, deadline - time.monotonic())):
                return "failed", self._hang_report(sorted(pending), timeout)
            results = {rank: result for rank in sorted(pending) if (result := self._result(rank))}
            pending -= results.keys()
            if failures := [text for outcome, text in results.values() if outcome == "failed"]:
                return "failed", "\n".join(failures)
            # A skip waits for the other ranks, so that it cannot hide their failure.
            verdict = next((result for result in results.values() if result[0] != "passed"), verdict)
        return verdict

    def _result(self, rank):
        process, pipe = self._processes[rank], self._pipes[rank]
        if pipe.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                return pipe.recv()
        elif process.is_alive():
            return None
        process.join(5)
        return "failed", f"Rank {rank} died with exit code {process.exitcode}:\n{self._new_output(rank)}"

    def _hang_report(self, ranks, timeout):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5)
        return "\n".join(f"Rank {rank} did not finish in {timeout} s:\n{self._new_output(rank)}" for rank in ranks)

    def _new_output(self, rank):
        data = self._logs[rank].read_bytes()[self._log_offsets[rank]:]
        self._log_offsets[rank] += len(data)
        return data.decode(errors="replace")


def placement(backend, rank, gpus):
    """The index of the rank's device, and the variables that it needs there."""
    if backend not in SHARING.values():
        return rank, {}
    # NCCL refuses two ranks on one GPU of one host, so each poses as a host, and they talk over sockets.
    as_a_host = dict(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return rank % gpus, as_a_host if backend == SHARING["nccl"] else {}


def free_port():
    """A port that the system gives to no other socket for now, such as one of the tests that run beside this one."""
    holder = socket.socket()
    # It does not listen, so a server that asks for the port by number still gets it.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _port_holders.append(holder)
    if len(_port_holders) > _PORTS_HELD:
        _port_holders.pop(0).close()
    return holder.getsockname()[1]


def _start_server():
    # With GPUs, each test decides between them and the CPU, and importing deepspeed would decide for it.
    # The variable is for a run that has only tests of GPUs.
    default = "torch" if torch.cuda.device_count() else "unit.preload"
    _context.set_forkserver_preload(os.environ.get("DS_TEST_PRELOAD", default).split(","))
    # The server preloads before it adopts our sys.path, and hides import errors.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


def _serve(pipe, rank, backend, environment, log, group):
    # Not a session, which Linux would schedule as a job of its own whatever `nice` says.
    os.setpgid(0, 0)
    if hasattr(os, "SCHED_BATCH"):
        # gloo's thread would otherwise take the core from the thread whose lock it needs, and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=_end_with_pytest, daemon=True).start()
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ.clear()
    os.environ.update(environment)
    # As under a launcher. A DataLoader's workers would otherwise start a server of their own and import torch anew.
    multiprocessing.set_start_method(None, force=True)
    pristine.install()
    torch.set_num_threads(1)
    # ZeRO-3 formats every parameter for a line that it does not print, and tiny ones in full.
    torch.set_printoptions(threshold=16, edgeitems=1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if backend == SIMULATED:
        importlib.import_module("simulated").install()
    while True:
        work = pipe.recv_bytes()
        # An engine that was not destroyed stays alive, and each later one's collections would walk through it.
        gc.collect()
        gc.freeze()
        try:
            if group:
                _join_group(**group)
                group = None
            function, kwargs = pickle.loads(work)
            function(**kwargs)
            result = ("passed", "")
        except pytest.skip.Exception as skip:
            result = ("skipped", skip.msg)
        except pytest.xfail.Exception as xfail:
            result = ("xfailed", xfail.msg)
        except BaseException as error:
            result = ("failed", f"Rank {rank} failed:\n{traceback.format_exc()}{_locals_of_bare_assert(error)}")
        # The rank stays up, so that its peers wait instead of burying the cause under connection errors.
        pipe.send(result)


def _join_group(device, **group):
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    if device is not None:
        get_accelerator().set_device(device)
    deepspeed.init_distributed(auto_mpi_discovery=False, **group)


def _locals_of_bare_assert(error):
    """pytest does not rewrite asserts in a rank, so show the values another way."""
    if not isinstance(error, AssertionError) or error.args:
        return ""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return "".join(f"  {name} = {reprlib.repr(value)}\n" for name, value in frame.f_locals.items())


def _end_with_pytest():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
