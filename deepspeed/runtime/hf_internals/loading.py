# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How from_pretrained loads under ZeRO-3."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from .names import MODELING, need

_INTEGRATION = "transformers.integrations.deepspeed"

Wrap = Callable[[Callable], Callable]


def is_model_base_class(cls: type) -> bool:
    """Recognises PreTrainedModel while its module is still being imported."""
    return (cls.__module__, cls.__name__) == (MODELING, "PreTrainedModel")


def wrap_from_pretrained(base_class: type, wrap: Wrap) -> Any:
    """A context in which every model class's from_pretrained goes through `wrap`."""
    return mock.patch.object(base_class, "from_pretrained",
                             classmethod(wrap(vars(base_class)["from_pretrained"].__func__)))


@contextmanager
def zero3_loading(*, construct_in: Callable[[], Any], share_errors: Callable[[list[str]], list[str]],
                  wrap_tie_check: Wrap) -> Iterator[None]:
    """Make from_pretrained take its ZeRO-3 route, as an HfDeepSpeedConfig would.

    Args:
        construct_in: makes the context in which the model's constructor runs, in place of a new zero.Init.
        share_errors: maps this rank's load errors to those that it should raise.
        wrap_tie_check: wraps the function that compares two parameters' values before they are tied.
    """
    load_into_model = need(MODELING, "_load_state_dict_into_zero3_model")

    def load_and_share_errors(*args: Any, **kwargs: Any) -> Any:
        result = load_into_model(*args, **kwargs)
        errors = result[0] if isinstance(result, tuple) else result
        errors[:] = share_errors(errors)
        return result

    modeling = sys.modules[MODELING]
    with ExitStack() as undo:
        if not need(_INTEGRATION, "is_deepspeed_zero3_enabled")():
            need(_INTEGRATION, "_hf_deepspeed_config_weak_ref")
            config = SimpleNamespace(config={"zero_optimization": {"stage": 3}}, is_zero3=lambda: True)
            undo.enter_context(
                mock.patch.object(sys.modules[_INTEGRATION], "_hf_deepspeed_config_weak_ref", lambda: config))
        undo.enter_context(mock.patch("deepspeed.zero.Init", lambda **_: construct_in()))
        undo.enter_context(mock.patch.object(modeling, "_load_state_dict_into_zero3_model", load_and_share_errors))
        # Versions without this function tie whatever the values are.
        if tie_check := getattr(modeling, "_tied_params_are_equal", None):
            undo.enter_context(mock.patch.object(modeling, "_tied_params_are_equal", wrap_tie_check(tie_check)))
        yield
