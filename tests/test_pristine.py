# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""pytest --pristine, on a made-up release, so that no op is compiled for it."""

import os
import re
import shutil
import subprocess
import sys

from made_up import ROOT, forked, put

RELEASE = {
    "deepspeed/__init__.py": "SIDE = 'release'\n",
    "deepspeed/accelerator.py": "from unittest.mock import Mock as get_accelerator\n",
}
EDITS = {
    "deepspeed/__init__.py": "SIDE = 'fork'\nadded = int\n",
    "deepspeed/ours.py": "helper = int\n",
    "deepspeed/verify/__init__.py": "import deepspeed.ours\n",
    "deepspeed/verify/oracle.py": "import deepspeed\nWANTED, SEEN = 'fork', deepspeed.SIDE\n",
}
TESTS = """
import subprocess, sys
import pytest
import deepspeed
from deepspeed import added
from deepspeed.ours import helper
from deepspeed.verify.oracle import SEEN, WANTED
from unit.common import DistributedTest

def test_the_release_is_as_it_was():
    assert not hasattr(deepspeed, "added") and "deepspeed.ours" not in sys.modules
    assert subprocess.check_output([sys.executable, "-c", "import deepspeed; print(deepspeed.SIDE)"]) == b"release\\n"

@pytest.mark.parametrize("value", [added(1)])
def test_a_name_that_is_absent(value):
    with pytest.raises(Exception):
        value.real

class TestRanks(DistributedTest):
    world_size, backend, init_distributed = 1, "gloo", False

    def test_a_wrong_result(self):
        assert SEEN == WANTED, f"ran on the {SEEN}"

    def test_a_module_that_is_absent(self):
        helper()
"""


def test_each_test_fails_on_the_release_for_its_own_reason(tmp_path, monkeypatch):
    fork = forked(tmp_path, monkeypatch, RELEASE, EDITS)
    put(
        fork.root / "tests/unit", {
            "test_some.py": TESTS,
            "test_broken.py": "import deepspeed\ndeepspeed.added\n",
            "preload.py": "import unit.ranks\n"
        })
    for name in ("__init__", "common", "leftovers", "plugin", "pristine", "ranks"):
        shutil.copy(ROOT / f"tests/unit/{name}.py", fork.root / "tests/unit")
    shutil.copy(ROOT / "tests/conftest.py", fork.root / "tests")
    shutil.copy(ROOT / "pyproject.toml", fork.root)
    monkeypatch.setenv("DS_TEST_LAZY_OPS", "1")
    output = subprocess.run([sys.executable, "-m", "pytest", "--pristine"],
                            cwd=fork.root,
                            env=dict(os.environ, PYTHONPATH=str(fork.tree), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
                            stdout=subprocess.PIPE,
                            text=True).stdout
    assert re.search(
        r"(?s)deepspeed: 1.0 without our change.*The release has no deepspeed\.added\..*Rank 0 failed.*"
        r"AssertionError: ran on the release.*Rank 0 failed.*The release has no deepspeed\.ours\.helper\..*"
        r"3 failed, 1 passed, 1 error", output), output
