# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""SIGTERM to the `deepspeed` command alone ends every process, after a save if the config asks for one."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from deepspeed.launcher import stopping
from deepspeed.launcher.multinode_runner import PDSHRunner
from deepspeed.launcher.runner import parse_args
from unit.common import build_ops_once
from unit.ranks import free_port

JOB = Path(__file__).with_name("stopped_job.py")


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def launch(folder, moment, signal_number=None):
    """Returns the exit status and the output."""
    build_ops_once("gloo")
    folder.mkdir(exist_ok=True)
    port, family = free_port(), []
    command = [
        sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={port}", JOB, folder, moment
    ]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command,
                                   stdout=log,
                                   stderr=log,
                                   env=dict(os.environ, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1"))
    try:
        if signal_number is not None:
            wait_until(lambda: len(list(folder.glob("ready*"))) == 2, process)
            family = psutil.Process(process.pid).children(recursive=True)
            # launch.py, and two ranks with a worker each.
            assert len(family) >= 5
            # So not even SIGKILL could leave one.
            assert not list(Path("/dev/shm").glob(f"deepspeed_*_{port}_*"))
            # As torchrun and Slurm do it.
            for member in family[::-1] if moment == "save" else ():
                member.send_signal(signal_number)
            process.send_signal(signal_number)
            time.sleep(0.5)
            (folder / "sent").touch()
        status = process.wait(200)
        assert not list(filter(stopping._is_alive, family))
        return status, (folder / "log").read_text()
    finally:
        for member in (*family, process):
            with contextlib.suppress(psutil.Error):
                member.kill()


def weights(folder):
    return [torch.load(folder / f"weights{rank}") for rank in range(2)]


@pytest.fixture(scope="module")
def never_stopped(tmp_path_factory):
    assert launch(folder := tmp_path_factory.mktemp("whole"), "exit")[0] == 0
    return folder


@pytest.mark.slow
class TestTheCommand:

    def test_without_the_key_all_end_at_once(self, tmp_path):
        assert launch(tmp_path, "plain", signal.SIGTERM)[0] == 143
        assert not (tmp_path / "run").exists()

    @pytest.mark.parametrize("moment", ["step", "save", "background"])
    def test_it_saves_at_the_next_step_and_the_next_start_goes_on(self, tmp_path, never_stopped, moment):
        status, output = launch(tmp_path, moment, signal.SIGTERM)
        assert status == 143 and "Step 2 is saved" in output and "Traceback" not in output, output
        assert (tmp_path / "run" / "latest").read_text() == "global_step2"
        if moment == "step":
            status, output = launch(tmp_path, moment)
            assert status == 0 and "rank 1 starts at step 2" in output, output
            torch.testing.assert_close(weights(tmp_path), weights(never_stopped), rtol=0, atol=0)

    def test_exit_waits_for_a_background_save(self, never_stopped):
        assert (never_stopped / "run" / "latest").read_text() == "global_step4"

    def test_and_fails_if_that_does(self, tmp_path):
        status, output = launch(tmp_path, "failing exit")
        assert status == 1 and re.search("The last checkpoint was not saved: .*No space left", output), output
        assert not (tmp_path / "run" / "latest").exists()


@contextlib.contextmanager
def ranks(*programs):
    """Each has its handlers in place. Signals are only noted."""
    started = [
        subprocess.Popen(
            [sys.executable, "-c", f"import signal, sys, time\n{program}\nprint(flush=True)\ntime.sleep(100)"],
            stdout=subprocess.PIPE) for program in programs
    ]
    try:
        for process in started:
            process.stdout.readline()
        with mock.patch("signal.signal"):
            yield started, stopping.Signals()
    finally:
        for process in started:
            process.kill()
            process.communicate()


DEAF = "signal.signal(15, signal.SIG_IGN)"
SAVES = "signal.signal(15, lambda *_: (time.sleep(1), sys.exit(143)))"


@pytest.mark.parametrize("programs, number, timeout, status, codes", [
    ([SAVES, SAVES], signal.SIGTERM, 60, 143, [143, 143]),
    ([DEAF, DEAF], signal.SIGTERM, 0.2, 143, [-9, -9]),
    ([DEAF, ""], signal.SIGINT, 60, 130, [-9, -15]),
    ([DEAF, "sys.exit(3)"], None, 60, 3, [-9, 3]),
])
def test_how_ranks_end(programs, number, timeout, status, codes):
    with ranks(*programs) as (started, signals), mock.patch.object(stopping, "_SECONDS_TO_EXIT",
                                                                   0.5 if DEAF in programs else 30):
        signals.received += [number] if number else []
        assert stopping.watch_ranks(started, signals, timeout) == status
        assert [process.wait(5) for process in started] == codes


def test_a_script_behind_a_wrapper_gets_its_time(tmp_path):
    program = ("import pathlib, signal, sys, time\n"
               "signal.signal(15, lambda *_: (time.sleep(1), pathlib.Path(sys.argv[1]).touch(), sys.exit(143)))\n"
               "print(flush=True)\ntime.sleep(100)")
    with subprocess.Popen(["bash", "-c", '"$@"; exit', "bash", sys.executable, "-c", program, tmp_path / "saved"],
                          stdout=subprocess.PIPE) as wrapper:
        wrapper.stdout.readline()
        (signals := stopping.Signals()).restore()
        signals.received.append(signal.SIGTERM)
        with mock.patch.object(stopping, "_SECONDS_TO_EXIT", 0.1):
            assert stopping.watch_ranks([wrapper], signals, 60) == 143
    assert (tmp_path / "saved").exists()


def test_a_caller_keeps_its_handlers():
    before = signal.getsignal(signal.SIGINT)
    assert stopping.run_launcher(["bash", "-c", "kill -9 $$"], dict(os.environ)) == 137
    assert signal.getsignal(signal.SIGINT) is before


def test_a_timeout_that_is_no_number():
    with mock.patch.dict(os.environ, DS_STOP_TIMEOUT="10m"), pytest.raises(ValueError, match="number of seconds"):
        stopping.stop_timeout()


def test_under_pdsh_only_this_jobs_launch_py_is_named():
    runner = PDSHRunner(parse_args(["--master_addr=10.0.0.1", "--master_port=29500", "train.py"]), "eyJhIjogWzBdfQ==")
    command = runner.get_cmd({}, dict(a=[0]))[0]
    pattern = shlex.split(stopping._pkill(command, signal.SIGTERM))[-1]
    own = " ".join(command[command.index(sys.executable):]).replace("%n", "0")
    lines = [own, own.replace("29500", "29501"), " ".join(command), f"bash -c cd /; {own}"]
    assert subprocess.run(["grep", "-E", pattern], input="\n".join(lines), text=True,
                          capture_output=True).stdout == f"{own}\n"
