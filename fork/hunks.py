# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The .hunks format: a zero-context diff without its removed lines.

    @@ -120,3 @@ Init.__init__      replaces 3 lines of the release from line 120; with ",0" it inserts after line 120
    +our line
"""

import ast
import io
import os
import re
import subprocess
from pathlib import Path

from . import ForkError

SUFFIX = ".hunks"
_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? ")
_NO_NEWLINE = b"\\"


def git_diff(*arguments: str | Path, cwd: Path | None = None) -> bytes:
    """Compare two paths, with the user's git settings shut out so that everyone exports the same bytes."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", GIT_DIR=os.devnull)
    try:
        git = subprocess.run(["git", "diff", "--no-index", "--histogram", *arguments],
                             cwd=cwd,
                             env=environment,
                             capture_output=True)
    except FileNotFoundError:
        raise ForkError("git does the diffing, and it is not on PATH. Install git.") from None
    if git.returncode > 1 or (git.returncode and not git.stdout):
        raise ForkError(f"git diff failed: {git.stderr.decode().strip()}")
    return git.stdout


def render(original: Path, edited: Path) -> bytes:
    """The hunks that turn `original` into `edited`."""
    scopes = _scopes(original)
    out: list[bytes] = []
    for line in io.BytesIO(git_diff("--unified=0", "--text", original, edited)):
        if header := _HEADER.match(line):
            start, count = int(header[1]), int(header[2] or 1)
            scope = ".".join(name for first, last, name in scopes if first <= start <= last)
            out.append(f"@@ -{start},{count} @@ {scope}".rstrip().encode() + b"\n")
        elif out and line.startswith(b"+"):
            out.append(line)
        elif out and line.startswith(_NO_NEWLINE) and out[-1].startswith(b"+"):
            out.append(_NO_NEWLINE + b"\n")
    return b"".join(out)


def apply(original: bytes, hunks: bytes, name: str) -> bytes:
    """`original` with `hunks` applied. `name` is for error messages."""
    lines = io.BytesIO(original).readlines()
    out: list[bytes] = []
    done = None
    # Windows tools add a BOM and CRLF; the release has neither.
    for number, line in enumerate(io.BytesIO(hunks.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")), 1):
        header = _HEADER.match(line)
        if header:
            count = int(header[2] or 1)
            start = int(header[1]) - bool(count)
        if header and (done or 0) <= start <= len(lines) - count:
            out += lines[done or 0:start]
            done = start + count
        elif done is not None and line.startswith(b"+"):
            out.append(line[1:].removesuffix(b"\n") + b"\n")
        elif out and line.startswith(_NO_NEWLINE):
            out[-1] = out[-1].removesuffix(b"\n")
        elif line.strip():
            raise ForkError(f"{name}:{number} is not a hunk line that fits the release. The file is generated: "
                            "restore it with git, edit the file in build/tree and run `python -m fork export`.")
    return b"".join(out + lines[done or 0:])


def _scopes(path: Path) -> list[tuple[int, int, str]]:
    """First line, last line and name of each class and function, outer ones first."""
    if path.suffix != ".py":
        return []
    kinds = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    nodes = ast.walk(ast.parse(path.read_bytes()))
    return sorted((node.lineno, node.end_lineno or 0, node.name) for node in nodes if isinstance(node, kinds))
