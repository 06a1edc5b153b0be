# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Passes SIGTERM and SIGINT down from the `deepspeed` command to the ranks, and waits until all have ended."""

import math
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

import psutil

from deepspeed.utils import logger

STOP_TIMEOUT_ENV = "DS_STOP_TIMEOUT"
# For processes that have nothing to save.
_SECONDS_TO_EXIT = 30


class Signals:
    """Notes SIGTERM and SIGINT from when it is made, so that one which comes while children start is not lost."""

    def __init__(self) -> None:
        self.received: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.received.append(number)


def stop_timeout() -> float:
    """The seconds that ranks get after a SIGTERM, to finish their step and save. Raises ValueError for no number."""
    text = os.environ.get(STOP_TIMEOUT_ENV) or "600"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ValueError(f"{STOP_TIMEOUT_ENV} is {text!r}. It must be a number of seconds.")


def exit_status(return_code: int) -> int:
    """As a shell reports it. Popen has a negative code for a process that a signal has ended."""
    return 128 - return_code if return_code < 0 else return_code


def run_launcher(command: Sequence[str], environment: dict[str, str], on_all_nodes: Sequence[str] = ()) -> int:
    """Run launch.py, or a program that starts it on other nodes, and pass signals on to it. Returns its exit status.

    Args:
        on_all_nodes: pdsh's command up to what it is to run. pdsh passes no signal on.
    """
    signals, process, passed_on = Signals(), subprocess.Popen(command, env=environment), 0
    while process.poll() is None:
        for number in signals.received[passed_on:]:
            passed_on += 1
            if on_all_nodes:
                # The connections stay open, or the ranks would die at their next print.
                subprocess.call([*on_all_nodes, _pkill(command, number)], env=environment)
            if not on_all_nodes or number == signal.SIGINT:
                process.send_signal(number)
        time.sleep(0.05)
    return exit_status(process.returncode)


def _pkill(command: Sequence[str], number: int) -> str:
    """For this job's launch.py alone: neither pdsh nor the shell, whose arguments contain the same words."""
    world, address, port = (re.escape(
        next(word for word in command if word.startswith(f"--{name}=")).partition("=")[2])
                            for name in ("world_info", "master_addr", "master_port"))
    pattern = (f"^[^ ]+ -u -m deepspeed[.]launcher[.]launch --world_info={world} --node_rank=[0-9]+ "
               f"--master_addr={address} --master_port={port} ")
    return shlex.join(["pkill", f"-{int(number)}", "-f", pattern])


def watch_ranks(ranks: Sequence[subprocess.Popen], signals: Signals, timeout: float) -> int:
    """Wait for them. After a signal, or once one has failed, end them all and their children. Returns the exit status.

    SIGTERM goes to the ranks alone at first, since a rank that saves still needs its loader's workers.
    """
    running, family, deadline = list(ranks), set[psutil.Process](), math.inf
    while running and not any(rank.returncode for rank in ranks):
        if signal.SIGINT in signals.received or time.monotonic() > deadline:
            break
        if signals.received and deadline == math.inf:
            logger.info(f"Passing SIGTERM on to the ranks, which have {timeout:g} s to exit.")
            family, deadline = _with_children(running), time.monotonic() + timeout
            for rank in running:
                rank.terminate()
        time.sleep(0.05)
        for rank in [rank for rank in running if rank.poll() is not None]:
            running.remove(rank)
            if not rank.returncode:
                logger.info(f"Process {rank.pid} exits successfully.")
    failed = next((rank for rank in ranks if rank.returncode), None)
    if failed is not None and not signals.received:
        logger.error(f"{failed.args!r} exits with return code = {failed.returncode}")
    is_overdue = time.monotonic() > deadline
    if is_overdue and running:
        logger.error(
            f"The ranks have not exited {timeout:g} s after SIGTERM. Raise {STOP_TIMEOUT_ENV} to wait longer.")
    if deadline < math.inf and not is_overdue and signal.SIGINT not in signals.received:
        # One has exited, and the others are on their way.
        psutil.wait_procs([process for process in family if process.pid in {rank.pid
                                                                            for rank in running}],
                          timeout=_SECONDS_TO_EXIT)
    _end(family | _with_children(running), 0 if is_overdue else _SECONDS_TO_EXIT)
    if failed is not None:
        return exit_status(failed.returncode) if signals.received else failed.returncode
    return 128 + signals.received[0] if signals.received else 0


def _with_children(ranks: Sequence[subprocess.Popen]) -> set[psutil.Process]:
    found = set()
    for rank in ranks:
        with suppress(psutil.Error):
            found |= {process := psutil.Process(rank.pid), *process.children(recursive=True)}
    return found


def _end(processes: set[psutil.Process], seconds: float) -> None:
    for method, patience in ((psutil.Process.terminate, seconds), (psutil.Process.kill, _SECONDS_TO_EXIT)):
        for process in processes:
            with suppress(psutil.Error):
                method(process)
        deadline = time.monotonic() + patience
        while (processes := set(filter(_is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    """In a container nothing may reap an orphan."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
