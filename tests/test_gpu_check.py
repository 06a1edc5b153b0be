# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""make gpu-check: its choice of back end, its time limit, its sharing out of tests, and its report."""

import os
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpu_check import ROOT, CheckError, bundle, jobs, plugin
from gpu_check.check import choose_backends
from gpu_check.jobs import CUT_OFF, FAILED, NOT_RUN, PASSED, SKIPPED, Outcome
from gpu_check.ledger import Entry, Ledger
from gpu_check.report import Report, Step
from unit import common
from unit.ranks import placement

NCCL, GLOO = "nccl-shared-gpu", "gloo-shared-gpu"


@pytest.mark.parametrize("gpus, working, chosen", [
    (1, {(NCCL, 2), (GLOO, 2)}, (NCCL, NCCL)),
    (1, {(GLOO, 2)}, (GLOO, GLOO)),
    (2, {("nccl", 2), (NCCL, 3)}, ("nccl", NCCL)),
    (2, {("nccl", 2)}, ("nccl", None)),
    (8, {("nccl", 2), (NCCL, 9)}, ("nccl", None)),
])
def test_the_best_back_end_that_works(gpus, working, chosen):
    assert choose_backends(gpus, lambda *tried: tried in working) == chosen


@pytest.mark.parametrize("gpus, message", [(1, "cannot share"), (2, "NCCL does not work")])
def test_no_back_end(gpus, message):
    with pytest.raises(CheckError, match=message):
        choose_backends(gpus, lambda backend, _: gpus == 2 and backend == GLOO)


def test_ranks_that_share_a_gpu_pose_as_hosts():
    devices, variables = zip(*(placement(NCCL, rank, gpus=2) for rank in range(3)), strict=True)
    assert devices == (0, 1, 0) and len({one["NCCL_HOSTID"] for one in variables}) == 3
    assert placement(GLOO, 1, gpus=1) == (0, {}) and placement("nccl", 1, gpus=2) == (1, {})


def test_sharing_lets_tests_of_gpus_run(monkeypatch):
    monkeypatch.setattr(common, "real_gpu_count", lambda: 1)
    monkeypatch.setenv(common.SHARE_GPU_VARIABLE, "")
    assert common.gpu_count() == 1
    monkeypatch.setenv(common.SHARE_GPU_VARIABLE, "nccl")
    assert common.gpu_count() >= 4


def test_a_job_and_its_children_end_at_the_deadline():
    commands = [["sh", "-c", text] for text in ("sleep 600 & echo $!; wait", "echo fine", "exit 3")]
    hung, fine, failed = jobs.run(commands, dict(os.environ), time.monotonic() + 2)
    assert (hung.result, fine.result, fine.output, failed.result) == (CUT_OFF, PASSED, "fine\n", FAILED)
    child, deadline = int(hung.output), time.monotonic() + 10
    while (alive := any(one.pid == child and one.info["status"] != psutil.STATUS_ZOMBIE
                        for one in psutil.process_iter(["status"]))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive
    assert jobs.run(commands[1:2], {}, time.monotonic()) == [Outcome(NOT_RUN)]


OTHERS = """
import os, pytest

def test_with_no_ranks(): pass

class TestOnCpus:
    world_size, backend = 2, "gloo"
    def test_it(self): pass

class TestA:
    world_size = 2
    def test_passes(self): pass
    def test_is_killed(self): os._exit(9)
    def test_comes_too_late(self): pass

class TestB:
    world_size = 2
    def test_fails(self): assert 1 == 2
"""
FIRST = """
import pathlib, pytest

@pytest.mark.parametrize("number", range(6))
def test_once(number): pathlib.Path(__file__).with_name(str(number)).touch(exist_ok=False)

def test_skips(): pytest.skip("no flash_attn")
"""


def test_workers_share_out_the_tests_and_the_report_names_what_is_left(tmp_path):
    for name, text in dict(test_a=OTHERS, test_varlen=FIRST, test_broken="import no_such_module").items():
        (tmp_path / f"{name}.py").write_text(text)
    ledger = Ledger(tmp_path / "ledger")
    command = [sys.executable, "-m", "pytest", "-p", "gpu_check.plugin", f"--ledger={ledger.folder}", tmp_path]
    environment = dict(os.environ, PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")

    def results():
        return {entry.name.rpartition("::")[2]: entry.result for entry in ledger.read()}

    outcomes = jobs.run([[*command, f"--rootdir={tmp_path}", "--only-first"]] * 2, environment, time.monotonic() + 120)
    assert [outcome.result for outcome in outcomes] == [PASSED] * 2, outcomes
    first = {f"test_once[{number}]": PASSED for number in range(6)} | {"test_skips": SKIPPED, "test_broken.py": FAILED}
    later = dict(test_passes=PASSED, test_fails=FAILED, test_is_killed=CUT_OFF, test_comes_too_late=NOT_RUN)
    assert results() == first | dict.fromkeys(later, NOT_RUN)
    jobs.run([[*command, f"--rootdir={tmp_path}"]], environment, time.monotonic() + 120)
    assert results() == first | later

    text = Report(tests=ledger.read()).as_text()
    assert text.startswith("# GPU check: failed") and "assert 1 == 2" in text and "no_such_module" in text
    assert "(no flash_attn): test_skips" in text and text.endswith("`test_a.py::TestA`: test_comes_too_late\n")


@pytest.mark.parametrize("first, other, step, result", [
    (PASSED, NOT_RUN, PASSED, "passed"),
    (PASSED, FAILED, PASSED, "failed"),
    (PASSED, PASSED, FAILED, "failed"),
    (CUT_OFF, PASSED, PASSED, "incomplete"),
    (PASSED, PASSED, NOT_RUN, "incomplete"),
    (SKIPPED, SKIPPED, PASSED, "incomplete"),
])
def test_the_verdict(first, other, step, result):
    steps = [Step("a probe", Outcome(FAILED), required=False), Step("a benchmark", Outcome(step))]
    assert Report(steps=steps, tests=[Entry("a", True, first), Entry("b", False, other)]).result == result


def test_a_bundle_of_other_source_is_refused(tmp_path):
    (source := tmp_path / "deepspeed" / "ours.py").parent.mkdir()
    source.write_text("old = 1")
    (tmp_path / "source.sha256").write_text(bundle.source_digest(tmp_path))
    assert "--no-index" in bundle.install_command(tmp_path, Path("site"), tmp_path)
    source.write_text("new = 1")
    with pytest.raises(CheckError, match="make gpu-bundle"):
        bundle.install_command(tmp_path, Path("site"), tmp_path)


@pytest.mark.parametrize("part", [*plugin.FIRST, *plugin._OWN_RANKS])
def test_the_tests_that_it_picks_by_name_exist(part):
    path, _, name = part.strip("/").partition("::")
    (found, ) = (ROOT / "tests").rglob(path)
    assert not name or f"class {name}(" in found.read_text()
