# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the names that a module uses and a set of files does not define, without running anything."""

import ast
import builtins
import functools
import re
import symtable

from . import ForkError
from .hunks import statements
from .tree import Files

_PACKAGES = ("deepspeed", "op_builder", "accelerator", "unit")


def parse(path: str, source: bytes) -> ast.Module:
    """The syntax tree. Raises ForkError, with the line, if there is none."""
    try:
        return ast.parse(source, path)
    except SyntaxError as error:
        raise ForkError(f"{path} is not valid Python, at line {error.lineno}: {error.msg}.") from None


@functools.cache
def imports(path: str, source: bytes) -> frozenset[str]:
    """The dotted names that a module takes from our packages, by an import or as `imported_module.name`."""
    package = path.removeprefix("tests/").split("/")
    bound = set()
    for node in statements(parse(path, source)):
        if isinstance(node, ast.Import):
            bound |= {(alias.asname or alias.name, alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, [*package[:-node.level], node.module]))
            bound |= {(alias.asname or alias.name, f"{module}.{alias.name}") for alias in node.names}
    targets = dict(sorted(bound))
    attributes = re.findall(r"(?<![\w./])(\w+)\.(?!py\b)(\w+)", source.decode())
    found = {target for _, target in bound} | {f"{targets[one]}.{name}" for one, name in attributes if one in targets}
    return frozenset(dotted for dotted in found if dotted.partition(".")[0] in _PACKAGES and "." in dotted)


def file_of(files: Files, module: str) -> str | None:
    """The path among `files` that holds this module or package."""
    stem = module.replace(".", "/").replace("deepspeed/ops/op_builder", "op_builder")
    stem = "tests/" * stem.startswith("unit") + stem.replace("deepspeed/accelerator", "accelerator")
    return next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in files), None)


def missing(files: Files, path: str) -> set[str]:
    """It includes what comes from `import *`, so compare it with the result for files that are known to work."""
    if path not in files or not path.endswith(".py"):
        return set()
    absent = {dotted for dotted in imports(path, files[path]) if not _exists(files, dotted)}
    bound, used = _globals(path, files[path])
    return absent | (used - bound - set(dir(builtins)))


def _exists(files: Files, dotted: str) -> bool:
    """Attributes of anything but a module are taken on trust."""
    module, _, name = dotted.rpartition(".")
    if path := file_of(files, module):
        return name == "*" or bool(file_of(files, dotted)) or name in _globals(path, files[path])[0]
    parent, _, name = module.rpartition(".")
    path = file_of(files, parent)
    return path is not None and name in _globals(path, files[path])[0]


@functools.cache
def _globals(path: str, source: bytes) -> tuple[set[str], set[str]]:
    """The global names that a module binds, and those that it reads."""
    tables, used = [symtable.symtable(source.decode(), path, "exec")], set()
    for table in tables:
        tables += table.get_children()
        used |= {one.get_name() for one in table.get_symbols() if one.is_referenced() and one.is_global()}
    return {one.get_name() for one in tables[0].get_symbols() if one.is_local()}, used
