# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""DistributedTest itself."""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.engine import SequenceParallelSupport
from deepspeed.utils import groups, log_dist_once, logger
from unit.common import SHARE_GPU_VARIABLE, DistributedTest, choose_backend
from unit.oracle import device, engine_config, tiny_model
from unit.ranks import Ranks
from unit.runtime.sequence_parallel import scripts
from unit.util import logged_warnings

REAL_HOME = str(Path.home())
KEPT = {}


class TestInterface(DistributedTest):
    world_size = [1, 3]

    @pytest.fixture
    def seen(self, tmp_path):
        yield tmp_path
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0 of 1", "0 of 3", "1 of 3", "2 of 3"]

    def test_every_rank_of_every_size_runs(self, seen):
        mine = dist.get_rank() if device().type == "cpu" else device().index
        assert [os.environ[key] for key in ("RANK", "LOCAL_RANK")] == [str(dist.get_rank()), str(mine)]
        (seen / f"{dist.get_rank()} of {os.environ['WORLD_SIZE']}").touch()

    @pytest.mark.world_size(2)
    @pytest.mark.parametrize("value", [3, 4])
    def test_marker_and_parameters(self, value):
        total = torch.tensor(value, device=device())
        dist.all_reduce(total)
        assert total == 2 * value

    @pytest.mark.parametrize("world_size", [2])
    def test_a_parameter_named_world_size(self, world_size):
        assert dist.get_world_size() == world_size


class TestNothingSetUp(DistributedTest):
    init_distributed = set_dist_env = False

    def test_no_group_and_no_variables(self):
        assert not torch.distributed.is_initialized() and "RANK" not in os.environ


class TestGroupWithoutVariables(DistributedTest):
    backend = "gloo"
    set_dist_env = False

    def test_group(self):
        assert (torch.distributed.get_backend(), dist.get_world_size()) == ("gloo", 2) and "RANK" not in os.environ


class TestLeftovers(DistributedTest):

    @pytest.mark.parametrize("turn", [0, 1])
    def test_the_next_test_finds_none(self, turn):
        assert "LEFT_OVER" not in os.environ and groups.mpu is None and not is_deepspeed_zero3_enabled()
        assert SequenceParallelSupport.find_registered is None
        assert torch.equal(torch.get_rng_state(), KEPT.setdefault("random state", torch.get_rng_state()))
        with logged_warnings() as warnings:
            logger.warning_once("once")
            log_dist_once("once", ranks=[-1], level=logging.WARNING)
        assert len(warnings) == 2
        os.environ["LEFT_OVER"] = "1"
        scripts.ulysses_engine(tiny_model(), engine_config(0))
        KEPT["config"] = HfDeepSpeedConfig(engine_config())


@pytest.mark.parametrize("wanted, gpus, backend", [(None, 2, "nccl"), (None, 1, "gloo"), ("gloo", 8, "gloo")])
def test_choice_of_backend(wanted, gpus, backend):
    assert choose_backend(wanted, 2, gpus, require_nccl=False) == backend


def start_a_child(folder):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (folder / str(dist.get_rank())).write_text(f"{os.getpid()} {child.pid}")


def misbehave(how):
    rank = dist.get_rank()
    dist.barrier()
    if rank == 1 and how == "assert":
        answer = 41
        assert answer == 42
    if rank == 1 and how == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(600)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.multigpu
@pytest.mark.parametrize("how, timeout, report", [
    ("assert", 300, "Rank 1 failed.*in misbehave.*assert answer == 42.*answer = 41"),
    ("crash", 300, "Rank 1 died with exit code -11.*in misbehave"),
    ("hang", 3, "Rank 0 did not finish in 3 s.*in misbehave.*Rank 1 did not finish.*in misbehave"),
])
def test_a_bad_rank_fails_the_test_and_leaves_no_process(tmp_path, how, timeout, report):
    ranks = Ranks(2, "gloo")
    ranks.run(start_a_child, dict(folder=tmp_path), timeout=None)
    with pytest.raises(pytest.fail.Exception, match=f"(?s)^{report}"):
        ranks.run(misbehave, dict(how=how), timeout)
    pids = [int(pid) for path in tmp_path.iterdir() for pid in path.read_text().split()]
    # A signal takes a moment to arrive.
    deadline = time.monotonic() + 10
    while not all(map(gone, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 4 and all(map(gone, pids))


INNER_TESTS = """
import os
import pytest
from unit.common import DistributedTest

calls = []

def test_one_process():
    raise AssertionError

class TestReused(DistributedTest):
    backend = "gloo"

    @pytest.mark.parametrize("earlier", [0, 1])
    def test_state_is_kept(self, earlier):
        assert len(calls) == earlier
        calls.append(1)

class TestFresh(DistributedTest):
    backend = "gloo"
    reuse_dist_env = False

    @pytest.mark.parametrize("turn", [0, 1])
    def test_state_is_gone(self, turn):
        assert not calls
        calls.append(1)

    def test_skip(self):
        pytest.skip("in a rank")

class TestTooLarge(DistributedTest):
    world_size = 999

    def test_falls_back(self):
        raise AssertionError
"""


@pytest.mark.multigpu
def test_the_command_line(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    # pytester moves HOME, and the compiled ops with it.
    monkeypatch.setenv("HOME", REAL_HOME)
    pytester.makepyfile(INNER_TESTS)
    result = pytester.runpytest_subprocess("-p", "unit.plugin", "-m", "multigpu", "--require-nccl")
    result.assert_outcomes(passed=4, skipped=1, failed=1, deselected=1)
    result.stdout.fnmatch_lines(["NCCL is required, but 999 ranks need 999 GPUs*", "Distributed runs: 5 on gloo"])


CASES = """
import pytest

@pytest.mark.parametrize("case", [pytest.param(0, marks=pytest.mark.slow), 1, 2])
def test_it(case): pass

@pytest.mark.slow
def test_slow(): pass

class TestOther:
    def test_it(self): pass
"""


def test_fast_runs_the_first_case_of_each_test_that_is_not_slow(pytester, monkeypatch):
    # The inner run sets it too.
    monkeypatch.setenv(SHARE_GPU_VARIABLE, "")
    pytester.makepyfile(CASES)
    passed, _, failed = pytester.inline_run("-p", "unit.plugin", "--fast").listoutcomes()
    assert [report.head_line for report in passed] == ["test_it[1]", "TestOther.test_it"] and not failed
