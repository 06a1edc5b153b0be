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

from .names import MODELING, is_version_4, need

_INTEGRATION = "transformers.integrations.deepspeed"


def is_model_base_class(cls: type) -> bool:
    """Recognises PreTrainedModel while its module is still being imported."""
    return (cls.__module__, cls.__name__) == (MODELING, "PreTrainedModel")


def is_called_by_from_pretrained() -> bool:
    """Under an HfDeepSpeedConfig it makes a zero.Init, and passes nothing that says so."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("deepspeed."):
        frame = frame.f_back
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) == (MODELING,
                                                                                             "get_init_context")


def wrap_from_pretrained(base_class: type, wrap: Callable[[Callable], Callable]) -> Any:
    """A context in which every model class's from_pretrained goes through `wrap`."""
    return mock.patch.object(base_class, "from_pretrained",
                             classmethod(wrap(vars(base_class)["from_pretrained"].__func__)))


def is_zero3() -> bool:
    return need(_INTEGRATION, "is_deepspeed_zero3_enabled")()


def is_sharded_load(model: Any, is_quantized: bool) -> bool:
    return is_zero3() and not is_quantized and any(map(is_zero_param, model.parameters()))


def size_mismatch(name: str, stored: Any, shape: Sequence[int], wanted: Sequence[int]) -> str:
    return (f"size mismatch for {name}: {stored.key} in {stored.path} gives it the shape {tuple(shape)}, and the "
            f"model's is {tuple(wanted)}.")


def refuse_mismatches(mismatches: list[str]) -> None:
    if mismatches:
        raise ValueError("\n".join([*mismatches, "Pass ignore_mismatched_sizes=True to initialise these anew."]))


def told_of_zero3(enabled: bool = True) -> Any:
    """A context in which transformers acts as if an HfDeepSpeedConfig were alive, or as if none were."""
    if is_zero3() == enabled:
        return nullcontext()
    need(_INTEGRATION, "_hf_deepspeed_config_weak_ref")
    config = SimpleNamespace(config={"zero_optimization": {"stage": 3}}, is_zero3=lambda: True) if enabled else None
    return mock.patch.object(sys.modules[_INTEGRATION], "_hf_deepspeed_config_weak_ref", lambda: config)


@contextmanager
def zero3_route(construct_in: Callable[[], Any]) -> Iterator[None]:
    """`construct_in` makes the context in which the model's constructor runs, in place of a new zero.Init."""
    need(MODELING, "_is_ds_init_called")
    # It is set inside from_config, whose constructor may load a part.
    in_a_block = mock.patch.object(sys.modules[MODELING], "_is_ds_init_called", False)
    with told_of_zero3(), in_a_block, mock.patch("deepspeed.zero.Init", lambda **_: construct_in()):
        yield


def bad_files_left_to_the_loader() -> Any:
    """transformers 4 reads a file's metadata before it builds the model, and fails there without naming the file."""
    if not is_version_4():
        return nullcontext()
    open_file = need(MODELING, "safe_open")

    def open_or_put_off(*args: Any, **kwargs: Any) -> Any:
        try:
            return open_file(*args, **kwargs)
        except need("safetensors", "SafetensorError") as error:
            return nullcontext(_BadFile(error))

    return mock.patch.object(sys.modules[MODELING], "safe_open", open_or_put_off)


class _BadFile:

    def __init__(self, error: Exception) -> None:
        self._error = error

    def metadata(self) -> None:
        return None

    def __getattr__(self, _name: str) -> Any:
        raise self._error


def sharing_errors(share: Callable[[list[str]], list[str]]) -> Any:
    """A context for transformers' own ZeRO-3 loader. `share` maps this rank's errors to those that it should raise."""
    load_into_model = need(MODELING, "_load_state_dict_into_zero3_model")

    def load_and_share_errors(*args: Any, **kwargs: Any) -> Any:
        result = load_into_model(*args, **kwargs)
        errors = result[0] if isinstance(result, tuple) else result
        errors[:] = share(errors)
        return result

    return mock.patch.object(sys.modules[MODELING], "_load_state_dict_into_zero3_model", load_and_share_errors)
