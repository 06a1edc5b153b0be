# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork pr --test: runs each commit's own tests on the files as that commit leaves them."""

import ast
import os
import subprocess
import sys
from collections.abc import Iterator

from . import layout
from .hunks import DEFINITIONS
from .series import Commit
from .tree import Files, Fork, write

# It stands in for upstream's, which the source release lacks.
HARNESS = ("__init__", "common", "plugin", "preload", "pristine", "ranks")


def run_tests(fork: Fork, commits: list[Commit], arguments: list[str]) -> list[str]:
    """Returns the topics that failed. `arguments` are for pytest."""
    # Always the same folder, since ops are compiled again when their sources move.
    tree = fork.root / "build" / "pr-tree"
    fork.copy_release(tree)
    for name in HARNESS:
        write(tree / "tests" / "unit" / f"{name}.py", (fork.root / "tests" / "unit" / f"{name}.py").read_bytes())
    (tree / "pytest.ini").touch()
    environment = dict(os.environ,
                       PYTHONPATH=os.pathsep.join(map(str, [tree, tree / "tests"])),
                       TORCH_EXTENSIONS_DIR=str(tree.with_name("pr-ops")),
                       HF_HUB_OFFLINE="1")
    failed: list[str] = []
    before: Files = {}
    for commit in commits:
        for path in commit.changed:
            write(tree / path, commit.files.get(path))
        files = [path for path in commit.changed if path.startswith(layout.TESTS) and "/test_" in path]
        tests = [test for path in files for test in _tests(path, commit.files) if test not in _tests(path, before)]
        modules = [
            path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in commit.changed
            if path.startswith("deepspeed/") and path.endswith(".py")
        ]
        print(f"==== {commit.topic.name}: {len(modules)} modules, {len(tests)} new test functions", flush=True)
        commands = [["-c", f"import {', '.join(['deepspeed', *modules])}"]]
        commands += [["-m", "pytest", "-p", "unit.plugin", *arguments, *tests]] if tests else []
        # 5 is pytest's status when `arguments` select none of the tests.
        if any(
                subprocess.run([sys.executable, *command], cwd=tree, env=environment).returncode not in (0, 5)
                for command in commands):
            failed.append(commit.topic.name)
        before = commit.files
    return failed


def _tests(path: str, files: Files) -> Iterator[str]:
    for node in ast.parse(files.get(path, b"")).body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            yield from (f"{path}::{node.name}::{name}" for name in _test_names(node.body))
        else:
            yield from (f"{path}::{name}" for name in _test_names([node]))


def _test_names(nodes: list[ast.stmt]) -> list[str]:
    return [node.name for node in nodes if isinstance(node, DEFINITIONS) and node.name.startswith("test")]
