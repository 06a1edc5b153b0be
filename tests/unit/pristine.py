# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets the tests load beside the release, which lacks our modules, so that each can fail there for its own reason.

Only imports in test code are affected. The release sees none of our names.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest

# The folder of the assembled fork. Ranks learn from it that the release is under test.
FORK_VARIABLE = "DS_TEST_PRISTINE_BESIDE"
# The release is measured with our oracle, which is part of our package.
ORACLE = "deepspeed.verify.oracle"

_import = builtins.__import__


def install():
    if FORK_VARIABLE in os.environ and builtins.__import__ is not _import_leniently:
        builtins.__import__ = _import_leniently
        sys.meta_path.append(_OracleFinder)


class Absent:
    """A name that only the fork has. A test file may mention it, and the test that uses it fails."""

    def __init__(self, name):
        vars(self)["_name"] = name

    def __getattr__(self, attribute):
        # pytest looks for marks and fixtures on every object of a file.
        if attribute.startswith(("__", "pytest", "_pytest", "_fixture")):
            raise AttributeError(attribute)
        return self()

    def __call__(self, *_, **__):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        if any(frame.f_code.co_name == "<module>" and _is_test_code(frame.f_globals) for frame in frames):
            return self
        # Not an Exception, so no pytest.raises takes it for the error that it awaits.
        pytest.fail(f"The release has no {self._name}.")

    __setattr__ = __getitem__ = __call__

    def __iter__(self):
        pytest.fail(f"The release has no {self._name}.")

    def __repr__(self):
        return f"<{self._name}, which the release does not have>"


class _OracleFinder:

    @staticmethod
    def find_spec(name, *_):
        if name == ORACLE.rpartition(".")[0]:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        if name == ORACLE:
            return importlib.util.spec_from_file_location(
                name, Path(os.environ[FORK_VARIABLE],
                           name.replace(".", "/") + ".py"))
        return None


def _is_test_code(namespace):
    name = (namespace or {}).get("__name__", "")
    return name.startswith(("unit.", "test_"))


def _import_leniently(name, globals=None, locals=None, fromlist=(), level=0):
    if level or name.partition(".")[0] != "deepspeed" or "*" in (fromlist or ()) or not _is_test_code(globals):
        return _import(name, globals, locals, fromlist, level)
    try:
        module = _import(name, globals, locals, fromlist, level)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}.") or error.name == "deepspeed":
            raise
        module = None if fromlist else sys.modules["deepspeed"]
    if not fromlist:
        return module
    return SimpleNamespace(**{one: getattr(module, one, Absent(f"{name}.{one}")) for one in fromlist})
