# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the names that a module uses and a set of files does not define, without running anything."""

import ast
import builtins
import functools
import symtable
from collections.abc import Iterator
from typing import NamedTuple

from . import ForkError
from .tree import LINKS, Files

_PACKAGES = {"deepspeed": "", "op_builder": "", "accelerator": "", "unit": "tests/"}


class Names(NamedTuple):
    """The global names that a module binds and reads."""
    bound: frozenset[str]
    used: frozenset[str]


def parse(path: str, source: bytes) -> ast.Module:
    try:
        return ast.parse(source, path)
    except SyntaxError as error:
        raise _invalid(path, error) from None


@functools.cache
def names_in(path: str, source: bytes) -> Names:
    try:
        top = symtable.symtable(source.decode(), path, "exec")
    except SyntaxError as error:
        raise _invalid(path, error) from None
    tables, used = [top], set()
    for table in tables:
        tables += table.get_children()
        used |= {one.get_name() for one in table.get_symbols() if one.is_referenced() and one.is_global()}
    return Names(frozenset(one.get_name() for one in top.get_symbols() if one.is_local()), frozenset(used))


@functools.cache
def imported_by(path: str, source: bytes) -> frozenset[str]:
    """The dotted names that a module takes from others."""
    nodes = list(ast.walk(parse(path, source)))
    imports = [pair for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for pair in targets(path, node)]
    aliases = {name: target for name, target in imports if target.rpartition(".")[2] == name}
    attributes = {
        f"{aliases[node.value.id]}.{node.attr}"
        for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        and isinstance(node.ctx, ast.Load) and node.value.id in aliases
    }
    return frozenset({target for _, target in imports} | attributes)


def targets(path: str, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Each name that the statement binds, and the dotted name of what it stands for."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield alias.asname or alias.name.partition(".")[0], alias.name
        else:
            package = path.removeprefix("tests/").split("/")[:-node.level] if node.level else []
            yield alias.asname or alias.name, ".".join(filter(None, [*package, node.module, alias.name]))


def file_of(files: Files, module: str) -> str | None:
    stem = _PACKAGES.get(module.partition(".")[0], "") + module.replace(".", "/")
    for link, target in LINKS.items():
        if f"{stem}/".startswith(f"{link}/"):
            stem = target + stem.removeprefix(link)
    return next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in files), None)


def exists(files: Files, dotted: str) -> bool:
    """Other packages' names, and attributes of anything but a module, are taken on trust."""
    module, _, name = dotted.rpartition(".")
    if dotted.partition(".")[0] not in _PACKAGES or not module or file_of(files, dotted):
        return True
    if file_of(files, module):
        return name == "*" or _is_bound(files, dotted)
    return _is_bound(files, module)


def missing(files: Files, path: str) -> set[str]:
    """It includes what comes from `import *`, so compare it with the result for files that are known to work."""
    if path not in files or not path.endswith(".py"):
        return set()
    names = names_in(path, files[path])
    undefined = names.used - names.bound - set(dir(builtins))
    return {*undefined, *(dotted for dotted in imported_by(path, files[path]) if not exists(files, dotted))}


def _invalid(path: str, error: SyntaxError) -> ForkError:
    return ForkError(f"{path} is not valid Python, at line {error.lineno}: {error.msg}.")


def _is_bound(files: Files, dotted: str) -> bool:
    module, _, name = dotted.rpartition(".")
    path = file_of(files, module)
    return path is not None and name in names_in(path, files[path]).bound
