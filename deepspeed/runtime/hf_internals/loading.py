# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How from_pretrained is sent down its ZeRO-3 route."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

from deepspeed.runtime.zero.utils import is_zero_param

from .names import MODELING, Hooks, find, first_missing, is_version_4

_INTEGRATION = "transformers.integrations.deepspeed"
# What told_of_zero3 needs, and what zero3_route does.
SWITCH_HOOKS: Hooks = {
    (_INTEGRATION, "is_deepspeed_zero3_enabled"): "",
    (_INTEGRATION, "_hf_deepspeed_config_weak_ref"): "",
}
ROUTE_HOOKS: Hooks = {**SWITCH_HOOKS, (MODELING, "_is_ds_init_called"): ""}


def is_model_base_class(cls: type) -> bool:
    """Recognises PreTrainedModel while its module is still being imported."""
    return (cls.__module__, cls.__name__) == (MODELING, "PreTrainedModel")


def is_called_by_from_pretrained() -> bool:
    """Under an HfDeepSpeedConfig it makes a zero.Init, and passes nothing that says so."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("deepspeed."):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != MODELING:
        return False
    callers = [caller.f_code.co_name for caller in (frame, frame.f_back) if caller]
    return "get_init_context" in callers or "from_pretrained" in callers


def wrap_from_pretrained(base_class: type, wrap: Callable[[Callable], Callable]) -> Any:
    """A context in which every model class's from_pretrained goes through `wrap`."""
    return mock.patch.object(base_class, "from_pretrained",
                             classmethod(wrap(vars(base_class)["from_pretrained"].__func__)))


def is_zero3() -> bool:
    is_enabled = find(_INTEGRATION, "is_deepspeed_zero3_enabled")
    return is_enabled is not None and is_enabled()


def live_config() -> dict:
    """That of the HfDeepSpeedConfig."""
    return sys.modules[_INTEGRATION].deepspeed_config()


def is_sharded_load(model: Any) -> bool:
    return is_zero3() and any(map(is_zero_param, model.parameters()))


def size_mismatch(name: str, stored: Any, shape: Sequence[int], wanted: Sequence[int]) -> str:
    return (f"size mismatch for {name}: {stored.key} in {stored.path} gives it the shape {tuple(shape)}, and the "
            f"model's is {tuple(wanted)}.")


def refuse_mismatches(mismatches: list[str]) -> None:
    if mismatches:
        raise ValueError("\n".join([*mismatches, "Pass ignore_mismatched_sizes=True to initialise these anew."]))


def override_zero3_flag(enabled: bool = True) -> Any:
    """A context in which transformers acts as if an HfDeepSpeedConfig were alive, or as if none were, if it can."""
    if is_zero3() == enabled or first_missing(SWITCH_HOOKS):
        return nullcontext()
    config = SimpleNamespace(config={"zero_optimization": {"stage": 3}}, is_zero3=lambda: True) if enabled else None
    return mock.patch.object(sys.modules[_INTEGRATION], "_hf_deepspeed_config_weak_ref", lambda: config)


@contextmanager
def force_zero3_path(construct_in: Callable[[], Any]) -> Iterator[None]:
    """`construct_in` makes the context in which the model's constructor runs, in place of a new zero.Init."""
    # It is set inside from_config, whose constructor may load a part.
    in_a_block = mock.patch.object(sys.modules[MODELING], "_is_ds_init_called", False)
    with override_zero3_flag(), in_a_block, mock.patch("deepspeed.zero.Init", lambda **_: construct_in()):
        yield


def defer_file_errors() -> Any:
    """transformers 4 reads a file's metadata before it builds the model, and fails there without naming the file."""
    if not is_version_4() or (open_file := find(MODELING, "safe_open")) is None:
        return nullcontext()

    def open_or_put_off(*args: Any, **kwargs: Any) -> Any:
        try:
            return open_file(*args, **kwargs)
        except sys.modules["safetensors"].SafetensorError as error:
            return nullcontext(_BadFile(error))

    return mock.patch.object(sys.modules[MODELING], "safe_open", open_or_put_off)


class _BadFile:

    def __init__(self, error: Exception) -> None:
        self._error = error

    def metadata(self) -> None:
        return None

    def __getattr__(self, _name: str) -> Any:
        raise self._error
