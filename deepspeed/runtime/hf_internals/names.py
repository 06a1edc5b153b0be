# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Looks up names in transformers, with a clear error when one is gone."""

import importlib
import sys
from typing import Any

from torch import nn

MODELING = "transformers.modeling_utils"


def model_base_class() -> type[nn.Module] | None:
    """PreTrainedModel, if the program has imported it."""
    return getattr(sys.modules.get(MODELING), "PreTrainedModel", None)


def need(module_name: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module_name), name)
    except (ImportError, AttributeError) as error:
        raise gone(f"{module_name}.{name}") from error


def gone(name: str) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(f"DeepSpeed needs {name}, which transformers {version} does not have. "
                        "Install a version that it is tested with: pip install transformers==5.27.1")
