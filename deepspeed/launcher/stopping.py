# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Passes SIGTERM and SIGINT down from the `deepspeed` command to the ranks, and waits until all have ended."""

import itertools
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from types import FrameType

import psutil

from deepspeed.utils import logger

STOP_TIMEOUT_ENV = "DS_STOP_TIMEOUT"
# For processes that have nothing to save.
_SECONDS_TO_EXIT = 30


class Signals:
    """Notes SIGTERM and SIGINT until `restore()`, so that one which comes while children start is not lost."""

    def __init__(self) -> None:
        self.received: list[int] = []
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        self._earlier = {number: signal.signal(number, self._note) for number in numbers}

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.received.append(number)

    def restore(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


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
    with ExitStack() as stack:
        stack.callback((signals := Signals()).restore)
        process, passed_on = subprocess.Popen(command, env=environment), 0
        while process.poll() is None:
            for number in signals.received[passed_on:]:
                passed_on += 1
                if on_all_nodes:
                    # The connections stay open, or the ranks would die at their next print.
                    subprocess.call([*on_all_nodes, _pkill(command, number)], env=environment)
                # mpirun and srun have had the terminal's Ctrl-C, and take a second one for an order to abort.
                if "deepspeed.launcher.launch" in command if number == signal.SIGINT else not on_all_nodes:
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
    """Wait for them. After a signal, or once one has failed, end them all and their children. Returns the status."""
    running = list(ranks)
    while running and not signals.received and not any(rank.returncode for rank in ranks):
        time.sleep(0.05)
        for rank in [rank for rank in running if rank.poll() is not None]:
            running.remove(rank)
            if not rank.returncode:
                logger.info(f"Process {rank.pid} exits successfully.")
    family, seconds = _with_children(running), _SECONDS_TO_EXIT
    if signals.received[:1] == [signal.SIGTERM] and not _let_them_save(running, signals, timeout):
        logger.error(f"The ranks have not exited after SIGTERM. They get {STOP_TIMEOUT_ENV} = {timeout:g} s for that.")
        seconds = 0
    failed = next((rank for rank in ranks if rank.poll()), None)
    if failed is not None and not signals.received:
        logger.error(f"{failed.args!r} exits with return code = {failed.returncode}")
    _end(family | _with_children([rank for rank in running if rank.returncode is None]), seconds)
    if failed is not None:
        return exit_status(failed.returncode) if signals.received else failed.returncode
    return 128 + signals.received[0] if signals.received else 0


def _let_them_save(ranks: Sequence[subprocess.Popen], signals: Signals, timeout: float) -> bool:
    """Send SIGTERM, also to a script that a wrapper has started. Returns False if they do not exit in time."""
    logger.info(f"Passing SIGTERM on to the ranks, which have {timeout:g} s to exit.")
    told = {
        rank: [one for one in _with_children([rank]) if one.pid == rank.pid or not _is_worker(one)]
        for rank in ranks
    }
    for process in itertools.chain.from_iterable(told.values()):
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + timeout
    while told and signal.SIGINT not in signals.received:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        for rank in [rank for rank in told if rank.poll() is not None and not any(map(_is_alive, told[rank]))]:
            del told[rank]
            if rank.returncode:
                # The save is over or cannot be made, and the others are on their way.
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_EXIT)
    return True


def _is_worker(process: psutil.Process) -> bool:
    """Such as a loader's, which a rank needs until it has saved."""
    with suppress(psutil.Error):
        parent, words = process.parent(), process.cmdline()
        return (parent is not None and words == parent.cmdline()) or any("from multiprocessing" in word
                                                                         for word in words)
    return False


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
