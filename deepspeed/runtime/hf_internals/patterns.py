# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Defers the regular expressions of transformers' weight conversions.

It compiles one for each key of the checkpoint, and over a thousand for the other architectures, and uses few.
That takes as long as reading 300 MB.
"""

import re
import sys
from contextlib import nullcontext
from typing import Any
from unittest import mock


class _LazyPattern:

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        return getattr(re.compile(*self._arguments), name)

    def __deepcopy__(self, _memo: dict) -> re.Pattern:
        """transformers hands out only copies of its table's entries, so a model gets real patterns."""
        return re.compile(*self._arguments)

    def __reduce__(self) -> tuple:
        return re.compile, self._arguments


class _LazyRe:
    compile = _LazyPattern

    def __getattr__(self, name: str) -> Any:
        return getattr(re, name)


def compiled_on_use() -> Any:
    core = sys.modules.get("transformers.core_model_loading")
    return mock.patch.object(core, "re", _LazyRe()) if hasattr(core, "re") else nullcontext()


def build_conversion_table() -> None:
    """transformers does so on first use, and keeps it."""
    look_up = getattr(sys.modules.get("transformers.conversion_mapping"), "get_checkpoint_conversion_mapping", None)
    if look_up is not None:
        with compiled_on_use():
            look_up("")
