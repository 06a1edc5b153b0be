# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Times `import deepspeed` after torch, for the fork and the release in turns. Run it in the repository's root."""

import os
import statistics
import subprocess
import sys

TREES = {"fork": "build/tree", "release": "build/upstream"}
SCRIPT = "import time, torch; start = time.perf_counter(); import deepspeed; print(time.perf_counter() - start)"
RUNS = 11


def seconds(tree: str) -> float:
    """The time of one import from `tree`, in a new process."""
    environment = dict(os.environ, PYTHONPATH=os.path.abspath(tree), PYTHONDONTWRITEBYTECODE="")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tree, env=environment, text=True)
    return float(output.split()[-1])


if __name__ == "__main__":
    # The first round compiles the bytecode.
    _, *rounds = ([seconds(tree) for tree in TREES.values()] for _ in range(1 + RUNS))
    fork, release = map(statistics.median, zip(*rounds, strict=True))
    print(f"fork {fork:.2f} s, release {release:.2f} s, ratio {fork / release:.2f} (medians of {RUNS})")
