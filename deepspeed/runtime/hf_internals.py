# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All that DeepSpeed's loading and sequence parallelism know about the inside of transformers.

transformers is optional, so nothing here imports it before the program has.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch import nn

_MODELING = "transformers.modeling_utils"
_INTEGRATION = "transformers.integrations.deepspeed"

Wrap = Callable[[Callable], Callable]


def model_base_class() -> type[nn.Module] | None:
    """PreTrainedModel, if the program has imported it."""
    return getattr(sys.modules.get(_MODELING), "PreTrainedModel", None)


def is_model_base_class(cls: type) -> bool:
    """Recognises PreTrainedModel while its module is still being imported."""
    return (cls.__module__, cls.__name__) == (_MODELING, "PreTrainedModel")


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
    load_into_model = _need(_MODELING, "_load_state_dict_into_zero3_model")

    def load_and_share_errors(*args: Any, **kwargs: Any) -> Any:
        result = load_into_model(*args, **kwargs)
        errors = result[0] if isinstance(result, tuple) else result
        errors[:] = share_errors(errors)
        return result

    modeling = sys.modules[_MODELING]
    with ExitStack() as undo:
        if not _need(_INTEGRATION, "is_deepspeed_zero3_enabled")():
            _need(_INTEGRATION, "_hf_deepspeed_config_weak_ref")
            config = SimpleNamespace(config={"zero_optimization": {"stage": 3}}, is_zero3=lambda: True)
            undo.enter_context(
                mock.patch.object(sys.modules[_INTEGRATION], "_hf_deepspeed_config_weak_ref", lambda: config))
        undo.enter_context(mock.patch("deepspeed.zero.Init", lambda **_: construct_in()))
        undo.enter_context(mock.patch.object(modeling, "_load_state_dict_into_zero3_model", load_and_share_errors))
        # Versions without this function tie whatever the values are.
        if tie_check := getattr(modeling, "_tied_params_are_equal", None):
            undo.enter_context(mock.patch.object(modeling, "_tied_params_are_equal", wrap_tie_check(tie_check)))
        yield


def outermost_models(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each outermost transformers model in `module`, as (the module that callers call, the model).

    The two differ under peft, which calls its model's forward directly, past any hook.
    """
    base_class = model_base_class()
    if base_class is None:
        return
    if isinstance(module, base_class):
        yield module, module
    elif hasattr(type(module), "get_base_model"):
        yield from (
            (module, model) for _, model in outermost_models(module.get_base_model()))  # type: ignore[operator]
    else:
        for child in module.children():
            yield from outermost_models(child)


def attention_function(model: Any) -> Callable | None:
    """The registered function through which `model` computes attention."""
    name = getattr(model.config.get_text_config(), "_attn_implementation", None)
    functions = _need(_MODELING, "ALL_ATTENTION_FUNCTIONS")
    return functions[name] if name in functions else None


def predicts_next_token(model: Any) -> bool:
    """Whether `model` shifts its labels by one token."""
    return model.can_generate() and not model.config.is_encoder_decoder


def wrap_loss_function(model: Any, wrap: Wrap) -> Callable[[], None]:
    """Send this one model's loss_function through `wrap`. Returns the function that undoes it."""
    attribute = getattr(type(model), "loss_function", None)
    if not isinstance(attribute, property) or attribute.fset is None:
        raise _gone("a settable PreTrainedModel.loss_function")
    had_its_own, original = "_loss_function" in vars(model), model.loss_function
    model.loss_function = wrapped = wrap(original)

    def undo() -> None:
        if model.loss_function is wrapped:
            model.loss_function = original
            if not had_its_own:
                del model._loss_function

    return undo


def _need(module_name: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module_name), name)
    except (ImportError, AttributeError) as error:
        raise _gone(f"{module_name}.{name}") from error


def _gone(name: str) -> RuntimeError:
    version = sys.modules["transformers"].__version__
    return RuntimeError(f"DeepSpeed needs {name}, which transformers {version} does not have. "
                        "Install a version that it is tested with: pip install transformers==5.27.1")
