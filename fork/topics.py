# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The commits of the upstream pull request, in order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Topic(NamedTuple):
    """One commit: whole files and whole hunks.

    Attributes:
        needs: the earlier topics that it cannot work without.
        files: the starts of paths, apart by spaces. A file, or a file's hunks, go to the topic that names the longest.
            If several name it alike, it comes with the first of them that is sent.
        hunks: exceptions to `files`: for a file of the release, a regular expression for a hunk's old and new lines,
            which follow the line "@@ Class.function". The first topic that matches takes the hunk.
    """
    name: str
    subject: str
    symptom: str
    cause: str
    fix: str
    needs: Sequence[str] = ()
    files: str = ""
    hunks: Mapping[str, str] = {}


R, T = "deepspeed/runtime", "tests/unit/runtime"
ENGINE, ZERO_INIT = f"{R}/engine.py", f"{R}/zero/partition_parameters.py"

# yapf: disable
TOPICS = [
    Topic(
        "all", "Mend ZeRO-3 and sequence parallelism", symptom="See the pages.", cause="See the pages.", fix="All.",
        files="deepspeed/ op_builder/ bin/ setup.py tests/ docs/"),
]
# yapf: enable

# Those that are no test_*.py need no topic: each comes with the first commit that imports it.
TEST_HELPERS = ("tests/", "deepspeed/verify/oracle.py")
# What belongs to the fork alone. Nothing outside the package, tests/unit/ and docs/ is ever sent.
LEFT_OUT = (*(f"tests/unit/{name}.py" for name in ("common", "plugin", "preload", "pristine", "ranks")),
            "docs/quickstart.md", "docs/upstream.md")

# For the text of the pull request.
NOTES = """Each commit can be taken with only those that it needs. Sizes are in lines, and the tests are in
    tests/unit/longseq/. The new modules need Python 3.10 and torch 2.6. The tests need hypothesis, peft and
    bitsandbytes, and were run with torch 2.13.0 and transformers 5.27.1 on CPUs with gloo. The NCCL and CUDA paths
    have not been run. Code that deals with scripts that call torch.distributed directly names it. The benchmarks,
    examples and make targets that the pages mention are in the fork, not in this series."""
