# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork pr --test: runs each commit's own tests on the files as that commit leaves them."""

import os
import subprocess
import sys

from .series import Commit, is_test
from .tree import Fork, write


def run_tests(fork: Fork, commits: list[Commit], arguments: list[str]) -> list[str]:
    """Returns the topics that failed. `arguments` are for pytest."""
    # Always the same folder, since ops are compiled again when their sources move.
    tree = fork.root / "build" / "pr-tree"
    fork.copy_release(tree)
    # Our harness stands in for upstream's, which the source release lacks.
    for source in (fork.root / "tests" / "unit").glob("*.py"):
        write(tree / "tests" / "unit" / source.name, source.read_bytes())
    (tree / "pytest.ini").touch()
    environment = dict(os.environ,
                       PYTHONPATH=os.pathsep.join(map(str, [tree, tree / "tests"])),
                       TORCH_EXTENSIONS_DIR=str(tree.with_name("pr-ops")),
                       HF_HUB_OFFLINE="1")
    failed = []
    for topic, changed in commits:
        for path, content in changed.items():
            write(tree / path, content)
        tests = list(filter(is_test, changed))
        sources = [path for path in changed if path.startswith("deepspeed/") and path.endswith(".py")]
        modules = [path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in sources]
        print(f"==== {topic.name}: {len(modules)} modules, {len(tests)} test files", flush=True)
        commands = [["-c", f"import {', '.join(['deepspeed', *modules])}"]]
        commands += [["-m", "pytest", "-p", "unit.plugin", *arguments, *tests]] if tests else []
        runs = (subprocess.run([sys.executable, *command], cwd=tree, env=environment) for command in commands)
        # 5 is pytest's status when `arguments` select none of the tests.
        if any(run.returncode not in (0, 5) for run in runs):
            failed.append(topic.name)
    return failed
