# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A few real kills. benchmarks/kills.py makes a hundred."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from unit.common import build_ops_once


@pytest.mark.parametrize("options", [[], ["--background"]], ids=["blocking", "background"])
def test_what_a_kill_leaves_loads_whole(options):
    build_ops_once("gloo")
    script = Path(__file__).resolve().parent.parent / "benchmarks" / "kills.py"
    table = subprocess.check_output([sys.executable, script, "--kills=3", *options], text=True, timeout=300)
    rows = re.findall(r"\| \w+ \| (\d+) \| (\d+) \| 0 \| 0 \|", table)
    assert len(rows) == 2 and sum(int(count) for row in rows for count in row) == 3
