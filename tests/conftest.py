# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import os
import sys
from pathlib import Path

import pytest

from fork import ForkError
from fork.tree import Fork
from unit import pristine

pytest_plugins = ["unit.plugin", "pytester"]

# Tests download no model, and TRL reports none of them.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

FORK = Fork(Path(__file__).resolve().parent.parent)


def pytest_addoption(parser):
    parser.addoption("--pristine", action="store_true", help="test the release without our change, to see it fail")
    parser.addoption("--no-assemble", action="store_true", help="leave build/tree alone, for runs side by side")


def pytest_configure(config):
    # The workers of pytest-xdist come after the process that starts them has assembled.
    is_first = not hasattr(config, "workerinput")
    try:
        # An editable install runs build/tree, which would otherwise lag behind the repository.
        if is_first and (FORK.tree.exists() and not config.getoption("no_assemble") or config.getoption("pristine")):
            FORK.assemble()
    except ForkError as error:
        raise pytest.UsageError(str(error)) from None
    if config.getoption("pristine"):
        _use_the_release(config)


def pytest_report_header(config):
    return f"deepspeed: {FORK.release.version} without our change" if config.getoption("pristine") else None


def _use_the_release(config):
    if "deepspeed" in sys.modules:
        raise pytest.UsageError("--pristine comes too late: a plugin has imported deepspeed. Turn it off with -p no:.")
    sys.path.insert(0, str(FORK.upstream))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FORK.upstream), os.environ.get("PYTHONPATH")]))
    # Its ops would replace ours in a shared folder.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(FORK.upstream.with_name("upstream_ops"))
    os.environ[pristine.FORK_VARIABLE] = str(FORK.tree)
    pristine.install()
    config.option.continue_on_collection_errors = True
