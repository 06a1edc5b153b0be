# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Looks up names in transformers, with a clear error when one is gone."""

import functools
import importlib
import inspect
import sys
from typing import Any

from torch import nn

MODELING = "transformers.modeling_utils"
# docs/versions.md says what is run on each.
TESTED_VERSIONS = ("4.51.3", "4.57.6", "5.27.1")


def model_base_class() -> type[nn.Module] | None:
    """PreTrainedModel, if the program has imported it."""
    return getattr(sys.modules.get(MODELING), "PreTrainedModel", None)


def is_pretrained_model(model: Any) -> bool:
    return isinstance(model, model_base_class() or ())


def is_version_4() -> bool:
    return _version().startswith("4.")


def need(module_name: str, path: str, arguments: str = "") -> Any:
    """`path` may have dots. `arguments` names the first parameters of the function that it leads to."""
    try:
        found: Any = functools.reduce(getattr, path.split("."), importlib.import_module(module_name))
    except (ImportError, AttributeError) as error:
        raise gone(f"{module_name}.{path}") from error
    if (wanted := arguments.split()) and list(inspect.signature(found).parameters)[:len(wanted)] != wanted:
        raise gone(f"{module_name}.{path}({', '.join(wanted)})")
    return found


def gone(name: str) -> RuntimeError:
    return RuntimeError(f"DeepSpeed needs {name}, which transformers {_version()} does not have. Install a version "
                        f"that it is tested with ({', '.join(TESTED_VERSIONS)}): "
                        f"pip install transformers=={TESTED_VERSIONS[-1]}")


def _version() -> str:
    return importlib.import_module("transformers").__version__
