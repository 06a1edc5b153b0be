# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""`make gpu-check`: the tests and benchmarks that need a GPU, within a time limit and with no network.

Its own process uses the standard library alone, since it must start before the bundle is installed.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class CheckError(Exception):
    """The check cannot go on. The message names the cause."""
