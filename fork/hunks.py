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
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import ForkError
from .git import git

SUFFIX = ".hunks"
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? ")
_NO_NEWLINE = b"\\"


class Hunk(NamedTuple):
    """`lines` take the place of the release's lines[start:end]."""
    start: int
    end: int
    lines: list[bytes]


def git_diff(*arguments: str | Path, cwd: Path | None = None) -> bytes:
    """Compare two paths, whatever repository they are in."""
    return git("diff", "--no-index", "--histogram", *arguments, cwd=cwd, may_differ=True, GIT_DIR=os.devnull)


def render(original: Path, edited: Path) -> bytes:
    """The hunks that turn `original` into `edited`."""
    found = scopes(original.read_bytes()) if original.suffix == ".py" else []
    out: list[bytes] = []
    for line in io.BytesIO(git_diff("--unified=0", "--text", original, edited)):
        if header := _HEADER.match(line):
            start, count = int(header[1]), int(header[2] or 1)
            out.append(f"@@ -{start},{count} @@ {scope_at(found, start)}".rstrip().encode() + b"\n")
        elif out and line.startswith(b"+"):
            out.append(line)
        elif out and line.startswith(_NO_NEWLINE) and out[-1].startswith(b"+"):
            out.append(_NO_NEWLINE + b"\n")
    return b"".join(out)


def apply(original: bytes, hunks: bytes, name: str) -> bytes:
    """`original` with `hunks` applied. `name` is for error messages."""
    return replace(original, parse(hunks, len(io.BytesIO(original).readlines()), name))


def replace(original: bytes, hunks: list[Hunk]) -> bytes:
    """`original` with parsed `hunks`, which are in the order of their lines, applied."""
    lines = io.BytesIO(original).readlines()
    for hunk in reversed(hunks):
        lines[hunk.start:hunk.end] = hunk.lines
    return b"".join(lines)


def parse(hunks: bytes, length: int, name: str) -> list[Hunk]:
    """The hunks for a file of `length` lines."""
    out: list[Hunk] = []
    # Windows tools add a BOM and CRLF; the release has neither.
    for number, line in enumerate(io.BytesIO(hunks.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")), 1):
        header = _HEADER.match(line)
        if header:
            count = int(header[2] or 1)
            start = int(header[1]) - bool(count)
        if header and (out[-1].end if out else 0) <= start <= length - count:
            out.append(Hunk(start, start + count, []))
        elif out and line.startswith(b"+"):
            out[-1].lines.append(line[1:].removesuffix(b"\n") + b"\n")
        elif out and out[-1].lines and line.startswith(_NO_NEWLINE):
            out[-1].lines[-1] = out[-1].lines[-1].removesuffix(b"\n")
        elif line.strip():
            raise ForkError(f"{name}:{number} is not a hunk line that fits the release. The file is generated: "
                            "restore it with git, edit the file in build/tree and run `python -m fork export`.")
    return out


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk without the expressions, which are most of its time."""
    for block in ("body", "handlers", "orelse", "finalbody", "cases"):
        for child in getattr(node, block, ()):
            yield child
            yield from statements(child)


def scopes(source: bytes) -> list[tuple[int, int, str]]:
    """First line, last line and name of each class and function, outer ones first."""
    nodes = statements(ast.parse(source))
    return sorted((node.lineno, node.end_lineno or 0, node.name) for node in nodes if isinstance(node, _DEFINITIONS))


def scope_at(found: list[tuple[int, int, str]], line: int) -> str:
    """The dotted name of the classes and functions, out of `scopes`, that enclose `line`."""
    return ".".join(name for first, last, name in found if first <= line <= last)
