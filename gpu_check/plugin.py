# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The pytest side: picks the tests that use a GPU, puts the most telling first, and shares them out."""

import itertools
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from .jobs import CUT_OFF, FAILED, PASSED, SKIPPED
from .ledger import Entry, Ledger

# Parts of the names of the tests that run first: the main paths, and the kernels that no CPU has.
FIRST = ("/test_device_paths.py::", "/test_varlen.py::", "/test_kernels.py::TestRealKernels")
# These start their own ranks, which are on GPUs only if each can have one.
_OWN_RANKS = ("/verify/", "/test_example.py::")
# Tests that keep their ranks are cheap after the first, so one process takes several.
_TESTS_PER_UNIT = 12


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=Path, required=True, help="the folder that all processes share")
    parser.addoption("--only-first", action="store_true", help="leave the other tests for a later run")
    parser.addoption("--own-gpus", action="store_true", help="also run the tests that start two ranks themselves")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker(Ledger(config.getoption("ledger"))))


def _class_of(item: pytest.Item) -> type | None:
    return getattr(item, "cls", None)


def _is_first(item: pytest.Item) -> bool:
    return any(part in f"/{item.nodeid}" for part in FIRST)


def _is_wanted(item: pytest.Item) -> bool:
    if backend := getattr(_class_of(item), "backend", None):
        return backend == "nccl" or backend == "simulated" and item.config.getoption("simulated") and _is_first(item)
    is_distributed = hasattr(_class_of(item), "world_size")
    has_own_ranks = item.get_closest_marker("multigpu") and any(part in f"/{item.nodeid}" for part in _OWN_RANKS)
    return is_distributed or _is_first(item) or bool(has_own_ranks and item.config.getoption("own_gpus"))


def _work_units(items: list[pytest.Item]) -> list[list[pytest.Item]]:
    """Some of every class come before the rest of any, so that a short run is still broad."""
    by_parent = defaultdict(list)
    for item in items:
        by_parent[item.parent].append(item)
    ranked = []
    for siblings in by_parent.values():
        size = _TESTS_PER_UNIT if getattr(_class_of(siblings[0]), "reuse_dist_env", False) else 1
        for turn, start in enumerate(range(0, len(siblings), size)):
            ranked.append(((not _is_first(siblings[0]), turn, -size), siblings[start:start + size]))
    return [unit for _, unit in sorted(ranked, key=lambda pair: pair[0])]


class _Worker:

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._ledger.write(Entry(report.nodeid, False, FAILED, text=report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        units = _work_units(list(filter(_is_wanted, session.items)))
        self._ledger.write(*(Entry(item.nodeid, _is_first(item)) for unit in units for item in unit))
        for number, unit in enumerate(units):
            is_due = _is_first(unit[0]) or not session.config.getoption("only_first")
            if is_due and self._ledger.claim(number):
                for item, following in itertools.zip_longest(unit, unit[1:]):
                    self._run(item, following)
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> None:
        entry = Entry(item.nodeid, _is_first(item), CUT_OFF)
        self._ledger.write(entry)
        reports: list = runtestprotocol(item, nextitem=following)
        if failed := [report for report in reports if report.failed]:
            entry = entry._replace(result=FAILED, text=failed[0].longreprtext)
        elif skipped := [report for report in reports if report.skipped]:
            reason = getattr(skipped[0], "wasxfail", None)
            entry = entry._replace(result=SKIPPED, text=skipped[0].longrepr[2] if reason is None else reason)
        else:
            entry = entry._replace(result=PASSED)
        backends = sorted({str(value) for name, value in item.user_properties if name == "backend"})
        self._ledger.write(entry._replace(backends=" and ".join(backends)))
