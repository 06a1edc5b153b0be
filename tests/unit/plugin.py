# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The pytest side of DistributedTest."""

import inspect
import os
from collections import Counter

import pytest

from unit.common import (SHARE_GPU_VARIABLE, DistributedTest, choose_backend, close_kept_ranks, real_gpu_count,
                         run_distributed)
from unit.ranks import SHARING


def pytest_addoption(parser):
    parser.addoption("--require-nccl", action="store_true", help="fail multi-rank tests that would fall back to gloo")
    parser.addoption("--simulated", action="store_true", help="run each DistributedTest on the simulated device")
    parser.addoption("--share-gpu", choices=SHARING, help="with too few GPUs, ranks share them over this back end")
    parser.addoption("--fast", action="store_true", help="only the first case of each test, and none marked slow")


def pytest_configure(config):
    sharing = config.getoption("share_gpu")
    if config.getoption("require_nccl") and (sharing == "gloo" or config.getoption("simulated")):
        raise pytest.UsageError("--require-nccl rules out --simulated and --share-gpu gloo.")
    if sharing and not real_gpu_count():
        raise pytest.UsageError("--share-gpu needs a GPU, and torch sees none.")
    os.environ[SHARE_GPU_VARIABLE] = sharing or ""
    config.addinivalue_line("markers", "multigpu: runs on several ranks, with NCCL if there are enough GPUs")
    config.addinivalue_line("markers", "world_size(n): the number of ranks, or a list, for one DistributedTest method")
    config.addinivalue_line("markers", "slow: takes several seconds for one case, so --fast leaves it out")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        first_cases = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                first_cases.setdefault((item.parent, item.originalname), item)
        kept = set(first_cases.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = first_cases.values()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not isinstance(pyfuncitem.instance, DistributedTest):
        if pyfuncitem.get_closest_marker("multigpu"):
            # It starts two ranks of its own.
            choose_backend(None, 2, real_gpu_count(), pyfuncitem.config.getoption("require_nccl"))
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    run_distributed(pyfuncitem, {name: value for name, value in pyfuncitem.funcargs.items() if name in names})
    return True


@pytest.fixture(scope="class", autouse=True)
def _ranks_end_with_their_class():
    yield
    close_kept_ranks()


def pytest_terminal_summary(terminalreporter):
    reports = [report for group in terminalreporter.stats.values() for report in group]
    runs = Counter(value for report in reports if getattr(report, "when", None) == "call"
                   for name, value in report.user_properties if name == "backend")
    if runs:
        counts = ", ".join(f"{count} on {backend}" for backend, count in sorted(runs.items()))
        terminalreporter.write_line(f"Distributed runs: {counts}")
