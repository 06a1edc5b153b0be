# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Commands that run side by side and end by a deadline."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from typing import NamedTuple

from . import ROOT

PASSED, FAILED, SKIPPED, CUT_OFF, NOT_RUN = "passed", "failed", "skipped", "cut off", "not run"


class Outcome(NamedTuple):
    """How a command ended. `output` has both of its streams."""
    result: str
    seconds: float = 0.0
    output: str = ""


def run(commands: list[list], environment: dict[str, str], deadline: float) -> list[Outcome]:
    """`deadline` is a time.monotonic(). Nothing that a command has started in its process group outlives the call."""
    began = time.monotonic()
    if began >= deadline:
        return [Outcome(NOT_RUN)] * len(commands)
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
        processes = []
        for command, log in zip(commands, logs, strict=True):
            processes.append(
                subprocess.Popen(list(map(str, command)),
                                 cwd=ROOT,
                                 env=environment,
                                 stdin=subprocess.DEVNULL,
                                 stdout=log,
                                 stderr=log,
                                 start_new_session=True))
            stack.callback(_end, processes[-1])
        ended: dict[int, float] = {}
        while len(ended) < len(processes) and time.monotonic() < deadline:
            time.sleep(0.05)
            for process in processes:
                if process.poll() is not None:
                    ended.setdefault(process.pid, time.monotonic())
        outcomes = []
        for process, log in zip(processes, logs, strict=True):
            result = CUT_OFF if process.pid not in ended else FAILED if process.returncode else PASSED
            _end(process)
            log.seek(0)
            outcomes.append(Outcome(result, ended.get(process.pid, deadline) - began, log.read()))
        return outcomes


def _end(process: subprocess.Popen) -> None:
    # Ranks have groups of their own, and end when their parent does.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in a GPU's driver must not hold up the report.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)
