# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Looks up names in transformers, and says so when one is gone."""

import functools
import importlib
import inspect
import sys
from typing import Any

from torch import nn

from deepspeed.comm.world import find_world
from deepspeed.utils import logger

MODELING = "transformers.modeling_utils"
# docs/models.md says what is run on each.
TESTED_VERSIONS = ("4.51.3", "4.57.6", "5.0.0", "5.17.0", "5.27.1")

# For each (module, path), the arguments that `find` takes.
Hooks = dict[tuple[str, str], str]


def model_base_class() -> type[nn.Module] | None:
    """PreTrainedModel, if the program has imported it."""
    return getattr(sys.modules.get(MODELING), "PreTrainedModel", None)


def is_pretrained_model(model: object) -> bool:
    """Whether it is a transformers model. This does not import transformers."""
    return isinstance(model, model_base_class() or ())


def is_version_4() -> bool:
    """Whether transformers, which this imports, is older than 5."""
    return _version().startswith("4.")


def find(module_name: str, path: str, arguments: str = "") -> Any:
    """None if it is gone. `path` may have dots. `arguments` names the first parameters of its function."""
    return None if first_missing({(module_name, path): arguments}) else _look_up(module_name, path)


def first_missing(hooks: Hooks) -> str | None:
    """The name of the first of `hooks` that is gone or takes other arguments, or None if all are there."""
    for (module_name, path), arguments in hooks.items():
        try:
            found = _look_up(module_name, path)
        except (ImportError, AttributeError):
            return f"{module_name}.{path}"
        if (wanted := arguments.split()) and list(inspect.signature(found).parameters)[:len(wanted)] != wanted:
            return f"{module_name}.{path}({', '.join(wanted)})"
    return None


def _look_up(module_name: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module_name))


def warn_fallback(name: str, consequence: str) -> None:
    """Warn once that transformers lacks `name`. `consequence` follows the word "so"."""
    warn_once(f"transformers {_version()} has no {name}, so {consequence}. DeepSpeed is tested with transformers "
              f"{', '.join(TESTED_VERSIONS)}.")


@functools.cache
def warn_once(message: str) -> None:
    """Once in the job, for what all ranks find alike."""
    if (world := find_world()) is None or world.rank == 0:
        logger.warning(message)


def missing_name_error(name: str) -> RuntimeError:
    """For a name without which the result would be wrong."""
    return RuntimeError(f"DeepSpeed needs {name}, which transformers {_version()} does not have. Install a version "
                        f"that it is tested with ({', '.join(TESTED_VERSIONS)}): "
                        f"pip install transformers=={TESTED_VERSIONS[-1]}")


def _version() -> str:
    return importlib.import_module("transformers").__version__
