# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A killed build holds up no later one, and a live one is never disturbed."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.utils.cpp_extension

from deepspeed.ops.op_builder import build_lock
from deepspeed.ops.op_builder.builder import OpBuilder

QUIET = 0.3
HOLD = "import os, sys; os.open(sys.argv[1], os.O_CREAT | os.O_EXCL); print(flush=True); sys.stdin.read()"


@pytest.fixture(autouse=True)
def short_waits():
    with mock.patch.multiple(build_lock, HEARTBEAT_SECONDS=0.02, QUIET_SECONDS=QUIET):
        yield


def acquire_in_the_background(path):
    acquired = threading.Event()
    threading.Thread(target=lambda: build_lock.BuildLock(path).try_acquire() and acquired.set(), daemon=True).start()
    return acquired


@contextlib.contextmanager
def held_as_torch_does(path):
    with subprocess.Popen([sys.executable, "-c", HOLD, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
        holder.kill()


def test_waits_for_a_live_holder_and_outlives_its_death(tmp_path):
    with mock.patch.object(build_lock, "_is_on_a_network", return_value=False):
        with held_as_torch_does(tmp_path / "lock"):
            acquired = acquire_in_the_background(tmp_path / "lock")
            assert not acquired.wait(5 * QUIET)
        assert acquired.wait(30)


def test_on_another_node_only_a_heartbeat_shows_life(tmp_path):
    holder = build_lock.BuildLock(tmp_path / "lock")
    holder.try_acquire()
    with mock.patch.object(build_lock, "_is_on_a_network", return_value=True):
        acquired = acquire_in_the_background(tmp_path / "lock")
        assert not acquired.wait(5 * QUIET)
        holder._released.set()
        assert acquired.wait(30)
        (tmp_path / "other").touch()
        assert not acquire_in_the_background(tmp_path / "other").wait(5 * QUIET)
        (tmp_path / "other").unlink()


def test_many_ranks_break_a_lock_and_then_take_turns(tmp_path):
    (tmp_path / "lock").write_text("gone 1")
    inside = threading.Lock()

    def build(_):
        lock = build_lock.BuildLock(tmp_path / "lock")
        lock.try_acquire()
        assert inside.acquire(blocking=False)
        threading.Event().wait(0.05)
        inside.release()
        lock.release()

    with ThreadPoolExecutor(6) as ranks:
        list(ranks.map(build, range(6), timeout=60))


def test_an_op_builds_over_a_stale_lock(tmp_path, monkeypatch):
    source = tmp_path / "tiny.cpp"
    source.write_text('#include <Python.h>\nstatic PyModuleDef def = {PyModuleDef_HEAD_INIT, "tiny_op"};\n'
                      'PyMODINIT_FUNC PyInit_tiny_op() { return PyModule_Create(&def); }\n')

    class Tiny(OpBuilder):

        def absolute_name(self):
            return "tiny_op"

        def sources(self):
            return [str(source)]

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    lock = torch.utils.cpp_extension._get_build_directory("tiny_op", False) + "/lock"
    with open(lock, "w") as file:
        file.write("gone 1")
    with ThreadPoolExecutor(1) as pool:
        try:
            assert pool.submit(Tiny("tiny_op").jit_load, False).result(timeout=90).__name__ == "tiny_op"
        finally:
            subprocess.run(["rm", "-f", lock], check=True)
