# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The direction of imports that docs/architecture.md draws."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = "deepspeed.runtime.sequence_parallel."
# Each imports only from itself and from those after it.
LAYERS = [
    "compat", "engine", "hf", "whole", "memory", "loss", "mixers", "attention", "data", "context", "config", "timing",
    "parallel_state_sp"
]


def imports_of(path):
    """Those that run, at any depth."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    pending = [ast.parse(path.read_text(encoding="utf-8"))]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in PATHS or not node.module else module
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "deepspeed").rglob("*.py")
}
IMPORTS = {module: set(imports_of(path)) for module, path in PATHS.items()}
PAIRS = [(module, other) for module, others in IMPORTS.items() for other in others]


def depth(module):
    return LAYERS.index(module.removeprefix(PACKAGE).split(".")[0])


def test_sequence_parallelism_imports_downwards():
    inside = [pair for pair in PAIRS if all(module.startswith(PACKAGE) for module in pair)]
    assert inside and not [(module, other) for module, other in inside if depth(other) < depth(module)]


def test_no_module_of_ours_imports_compat():
    users = {module for module, other in PAIRS if other.startswith(f"{PACKAGE}compat")}
    assert users and all(module.startswith(f"{PACKAGE}compat") for module in users)


def test_our_modules_have_no_import_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= PATHS.keys()


def test_the_package_patches_without_mock():
    assert not [module for module, other in PAIRS if other.split(".")[0] == "unittest"]
