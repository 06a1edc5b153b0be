# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives a file in the middle of the series the imports that it needs there, so that no rule has to name one."""

import ast
import functools

from . import ForkError
from .names import names_in, parse, targets
from .parts import IMPORTS, Line, close_gaps, joined

COLUMNS = 119


def only_imports(text: bytes) -> bool:
    try:
        return all(isinstance(node, IMPORTS) for node in ast.parse(text).body) and not text.lstrip().startswith(b"#")
    except SyntaxError:
        return False


@functools.cache
def settled(path: str, draft: tuple[Line, ...], final: bytes, there: frozenset[str], due: frozenset[str]) -> bytes:
    """`draft` with each of our imports once it is used, and each that we remove for as long as it is.

    Args:
        final: the file at the end of the series. What it imports and never uses, it offers to others.
        there: the dotted names that can be imported by now.
        due: those of them whose time has come to be offered.
    """
    lines = list(draft)
    statements = [node for node in parse(path, joined(lines)).body if isinstance(node, IMPORTS)]
    changed = [node for node in statements if lines[node.lineno - 1].sign != " "]
    spans = {node: range(node.lineno, (node.end_lineno or 0) + 1) for node in changed}
    rest = names_in(path, joined(close_gaps(lines, {number for span in spans.values() for number in span})))
    at_the_end = names_in(path, final)

    def is_wanted(name: str, target: str) -> bool:
        return name in rest.used or (name not in at_the_end.used and target in due)

    ours = [node for node in changed if lines[node.lineno - 1].sign == "+"]
    offered = {name for node in ours for name, target in targets(path, node) if target in there}
    lacking = rest.used - rest.bound - offered
    staying = [node for node in changed if node not in ours and lacking & dict(targets(path, node)).keys()]
    taken = rest.bound | {name for node in staying for name, _ in targets(path, node)}

    gone: set[int] = set()
    for node in (node for node in changed if node not in staying):
        pairs = zip(node.names, targets(path, node), strict=True) if node in ours else ()
        # `import a.b` may stand beside `import a`.
        names = [
            alias for alias, (name, target) in pairs
            if is_wanted(name, target) and (name not in taken or (isinstance(node, ast.Import) and name != target))
        ]
        old = [lines[number - 1].text for number in spans[node]]
        if names != node.names or (path.startswith("tests/") and _is_misshapen(old)):
            gone.update(spans[node][bool(names):])
            node.names = names
            if names:
                comment = b"  # noqa: F401" if b"noqa" in old[0] else b""
                lines[node.lineno - 1] = Line("+", _formatted(ast.unparse(node)).rstrip() + comment + b"\n")
    return joined(close_gaps(lines, gone))


def _is_misshapen(statement: list[bytes]) -> bool:
    """A test's imports have grown by the name of the folder that it has upstream."""
    return len(statement) > 1 or len(statement[0].rstrip()) > COLUMNS


@functools.cache
def _formatted(text: str) -> bytes:
    if len(text) <= COLUMNS:
        return text.encode()
    try:
        from yapf.yapflib.yapf_api import FormatCode
    except ImportError:
        raise ForkError("yapf wraps long imports as upstream wants them, and is missing. Run `make setup`.") from None
    wrapped = text.replace(" import ", " import (", 1) + ")\n"
    return FormatCode(wrapped, style_config=f"{{based_on_style: pep8, column_limit: {COLUMNS}}}")[0].encode()
