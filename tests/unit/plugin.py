# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The pytest side of DistributedTest."""

import inspect
from collections import Counter

import pytest

from unit.common import DistributedTest, choose_backend, close_kept_ranks, gpu_count, run_distributed


def pytest_addoption(parser):
    parser.addoption("--require-nccl", action="store_true", help="fail multi-rank tests that would fall back to gloo")


def pytest_configure(config):
    config.addinivalue_line("markers", "multigpu: runs on several ranks, with NCCL if there are enough GPUs")
    config.addinivalue_line("markers", "world_size(n): the number of ranks, or a list, for one DistributedTest method")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not isinstance(pyfuncitem.instance, DistributedTest):
        if pyfuncitem.get_closest_marker("multigpu"):
            # It starts two ranks of its own.
            choose_backend(None, 2, gpu_count(), pyfuncitem.config.getoption("require_nccl"))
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
