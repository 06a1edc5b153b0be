# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Leaves definitions and statements out of a Python file, so that a commit holds only what its topic needs."""

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .hunks import DEFINITIONS
from .names import parse
from .rules import In

IMPORTS = (ast.Import, ast.ImportFrom)


class Line(NamedTuple):
    """`sign` is "+" for our line, "-" for an import of the release that we remove, and " " for its other lines."""
    sign: str
    text: bytes


def joined(lines: list[Line]) -> bytes:
    return b"".join(line.text for line in lines)


def without(path: str, lines: list[Line], waiting: list[In], only: list[In] | None = None) -> list[Line]:
    """`lines` without our parts that match `waiting`. With `only`, also without the top-level parts not in it."""
    return _Cutter(path, lines, waiting).cut(only)


def close_gaps(lines: list[Line], gone: set[int]) -> list[Line]:
    """Remove lines by number. Of the blank lines before and after a gap, the longer run stays."""
    out: list[Line] = []
    runs: list[list[Line]] = [[]]
    for number, line in enumerate(lines, 1):
        if number in gone:
            runs.append([])
        elif not line.text.strip():
            runs[-1].append(line)
        else:
            is_first = not out or out[-1].text.rstrip().endswith(b":")
            out += [*(runs[0] if is_first else max(runs, key=len)), line]
            runs = [[]]
    return out + (runs[0] if len(runs) == 1 else [])


class _Cutter:

    def __init__(self, path: str, lines: list[Line], waiting: list[In]) -> None:
        self._lines, self._waiting = list(lines), waiting
        self._module = parse(path, joined(lines))
        self._is_test = path.startswith("tests/")
        self._gone: set[int] = set()
        self._dedent = [0] * len(lines)
        self._gone_names: set[str] = set()

    def cut(self, only: list[In] | None) -> list[Line]:
        code = [node for node in self._module.body if not isinstance(node, IMPORTS) and not _is_docstring(node)]
        for node in code if only is not None else ():
            if not any(rule.matches(_name(node), self._text(_span(node))) for rule in only or ()):
                self._drop(_span(node))
        # A test waits for the helpers and fixtures of its file, and they for each other.
        while (gone := {_name(node) for node in code if self._visit(node, "")}) != self._gone_names and self._is_test:
            self._gone_names = gone
        if code and all(node.lineno in self._gone for node in code) and only is not None:
            return []
        lines = [
            Line(sign, text[count:] if text.strip() else text)
            for (sign, text), count in zip(self._lines, self._dedent, strict=True)
        ]
        return close_gaps(lines, self._gone)

    def _visit(self, node: Any, scope: str) -> bool:
        """Returns whether the whole statement is gone."""
        span, blocks = _span(node), list(_blocks(node))
        if self._gone.issuperset(span):
            return True
        if isinstance(node, IMPORTS) or _is_docstring(node) or all(self._lines[n - 1].sign != "+" for n in span):
            return False
        is_ours = all(self._lines[number - 1].sign == "+" for number in span)
        is_named = isinstance(node, DEFINITIONS) or (not scope and bool(_name(node)))
        name = f"{scope}.{_name(node)}".lstrip(".") if is_named else scope
        if self._is_test and not isinstance(node, ast.ClassDef):
            uses = {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}
            return bool(self._waits(name, self._text(span), is_named) or uses & self._gone_names) and self._drop(span)

        items = list(_items(node)) if not blocks else []
        header = range(span.start, _span(node.body[0]).start) if blocks else span
        text = self._text([number for number in header if not any(number in item for item in items)])
        if is_ours and self._waits(name, text, is_named) and not self._trim(node, name):
            return self._unwrap(node, name) if isinstance(node, ast.With | ast.If) else self._drop(span)
        for item in items if is_ours else ():
            if self._waits(name, self._text(item), False):
                self._drop(item)
        gone = {child: self._visit(child, name) for block in blocks for child in block if not _is_docstring(child)}
        if is_ours and isinstance(node, ast.Try) and not node.handlers and all(map(gone.get, node.finalbody)):
            self._drop(range((node.body[-1].end_lineno or 0) + 1, span.stop))
            self._lift(node, node.body)
        methods = [is_gone for child, is_gone in gone.items() if isinstance(child, DEFINITIONS)]
        is_empty = all(methods if self._is_test and methods else gone.values())
        return is_ours and bool(gone) and is_empty and self._drop(span)

    def _waits(self, scope: str, text: str, is_named: bool) -> bool:
        return any(rule.matches(scope, text) for rule in self._waiting if rule.using or is_named)

    def _trim(self, node: Any, scope: str) -> bool:
        """Of `with a, b:` or `if a or b:` on one line, keep the terms that do not wait. Returns whether any do not."""
        if isinstance(node, ast.With):
            terms, separator = [(item.context_expr, item.optional_vars or item.context_expr)
                                for item in node.items], b", "
        elif isinstance(node, ast.If) and isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or):
            terms, separator = [(value, value) for value in node.test.values], b" or "
        else:
            return False
        if terms[-1][1].end_lineno != node.lineno:
            return False
        text = self._lines[node.lineno - 1].text
        kept = [text[first.col_offset:last.end_col_offset] for first, last in terms]
        kept = [term for term in kept if not self._waits(scope, term.decode(), False)]
        if kept:
            text = text[:terms[0][0].col_offset] + separator.join(kept) + text[terms[-1][1].end_col_offset:]
            self._lines[node.lineno - 1] = Line("+", text)
        return bool(kept)

    def _unwrap(self, node: Any, scope: str) -> bool:
        """Without its `with`, a block still runs. Without its `if`, the `else` does."""
        rest = node.body if isinstance(node, ast.With) else node.orelse
        if not rest:
            return self._drop(_span(node))
        first = _span(rest[0]).start
        if self._is_elif(node):
            self._drop(range(node.lineno, node.body[-1].end_lineno + 1))
        elif self._is_elif(rest[0]):
            self._drop(range(node.lineno, first))
            self._lines[first - 1] = Line("+", self._lines[first - 1].text.replace(b"elif", b"if", 1))
        else:
            self._lift(node, rest)
        return all([self._visit(child, scope) for child in rest])

    def _lift(self, node: Any, block: list[ast.stmt]) -> None:
        """Put `block` in the place of the statement that holds it."""
        self._drop(range(node.lineno, self._with_comments(_span(block[0]).start)))
        for index in range(node.lineno, node.end_lineno):
            self._dedent[index] += block[0].col_offset - node.col_offset

    def _is_elif(self, node: ast.stmt) -> bool:
        return bool(re.match(rb"\s*elif\b", self._lines[node.lineno - 1].text))

    def _drop(self, span: range) -> bool:
        self._gone.update(range(self._with_comments(span.start), span.stop))
        return True

    def _with_comments(self, first: int) -> int:
        while first > 1 and self._lines[first - 2].sign == "+" and self._lines[first - 2].text.lstrip()[:1] == b"#":
            first -= 1
        return first

    def _text(self, numbers: Any) -> str:
        lines = (self._lines[number - 1].text for number in numbers)
        return b"".join(line for line in lines if not line.lstrip().startswith(b"#")).decode()


def _span(node: Any) -> range:
    return range(min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))), node.end_lineno + 1)


def _name(node: Any) -> str:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return getattr(node.targets[0] if isinstance(node, ast.Assign) else node.target, "id", "")
    return getattr(node, "name", "")


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _blocks(node: Any) -> Iterator[list[ast.stmt]]:
    for holder in (node, *getattr(node, "handlers", ())):
        yield from filter(None, (getattr(holder, field, None) for field in ("body", "orelse", "finalbody")))


def _items(node: ast.stmt) -> Iterator[range]:
    """The entries of a dict that has one on each line."""
    value = getattr(node, "value", None)
    if isinstance(value, ast.Dict):
        numbers = [entry.lineno for entry in value.values]
        if numbers == list(range(value.lineno + 1, value.end_lineno or 0)):
            yield from (range(number, number + 1) for number in numbers)
