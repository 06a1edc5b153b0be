# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How from_pretrained is sent down its ZeRO-3 path."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

import deepspeed
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils.patching import Patch

from .names import MODELING, Hooks, find, first_missing, is_version_4

if TYPE_CHECKING:
    from deepspeed.runtime.zero.loading.shared_checkpoint import CheckpointTensor

_INTEGRATION = "transformers.integrations.deepspeed"
# What override_zero3_flag needs, and what force_zero3_path does.
ZERO3_FLAG_HOOKS: Hooks = {
    (_INTEGRATION, "is_deepspeed_zero3_enabled"): "",
    (_INTEGRATION, "_hf_deepspeed_config_weak_ref"): "",
}
ZERO3_PATH_HOOKS: Hooks = {**ZERO3_FLAG_HOOKS, (MODELING, "_is_ds_init_called"): ""}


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


def wrap_from_pretrained(base_class: type, wrap: Callable[[Callable], Callable]) -> Patch:
    """A context in which every model class's from_pretrained goes through `wrap`."""
    return Patch(base_class, from_pretrained=classmethod(wrap(vars(base_class)["from_pretrained"].__func__)))


def is_zero3() -> bool:
    """Whether transformers sees a live HfDeepSpeedConfig at stage 3."""
    is_enabled = find(_INTEGRATION, "is_deepspeed_zero3_enabled")
    return is_enabled is not None and is_enabled()


def live_config() -> dict:
    """The DeepSpeed config of the live HfDeepSpeedConfig."""
    return sys.modules[_INTEGRATION].deepspeed_config()


def is_sharded_load(model: nn.Module) -> bool:
    """Whether from_pretrained is on its ZeRO-3 path, and has built `model` in shards."""
    return is_zero3() and any(map(is_zero_param, model.parameters()))


def size_mismatch(name: str, stored: "CheckpointTensor", shape: Sequence[int], wanted: Sequence[int]) -> str:
    """The message for the model's tensor `name`, to which `stored` gives `shape` in place of `wanted`."""
    return (f"size mismatch for {name}: {stored.key} in {stored.path} gives it the shape {tuple(shape)}, and the "
            f"model's is {tuple(wanted)}.")


def raise_on_mismatches(mismatches: list[str]) -> None:
    """Raise ValueError with these messages from size_mismatch, if there are any."""
    if mismatches:
        raise ValueError("\n".join([*mismatches, "Pass ignore_mismatched_sizes=True to initialise these anew."]))


def override_zero3_flag(enabled: bool = True) -> AbstractContextManager:
    """A context in which transformers acts as if an HfDeepSpeedConfig were alive, or as if none were, if it can."""
    if is_zero3() == enabled or first_missing(ZERO3_FLAG_HOOKS):
        return nullcontext()
    config = SimpleNamespace(config={"zero_optimization": {"stage": 3}}, is_zero3=lambda: True) if enabled else None
    return Patch(sys.modules[_INTEGRATION], _hf_deepspeed_config_weak_ref=lambda: config)


@contextmanager
def force_zero3_path(construct_in: Callable[[], AbstractContextManager]) -> Iterator[None]:
    """`construct_in` makes the context in which the model's constructor runs, in place of a new zero.Init."""
    # It is set inside from_config, whose constructor may load a part.
    outside_init = Patch(sys.modules[MODELING], _is_ds_init_called=False)
    with override_zero3_flag(), outside_init, Patch(deepspeed.zero, Init=lambda **_: construct_in()):
        yield


def defer_file_errors() -> AbstractContextManager:
    """transformers 4 reads a file's metadata before it builds the model, and fails there without naming the file."""
    if not is_version_4() or (open_file := find(MODELING, "safe_open")) is None:
        return nullcontext()

    def open_or_defer(*args: object, **kwargs: object) -> Any:
        try:
            return open_file(*args, **kwargs)
        except sys.modules["safetensors"].SafetensorError as error:
            return nullcontext(_BadFile(error))

    return Patch(sys.modules[MODELING], safe_open=open_or_defer)


class _BadFile:

    def __init__(self, error: Exception) -> None:
        self._error = error

    def metadata(self) -> None:
        return None

    def __getattr__(self, _name: str) -> NoReturn:
        raise self._error
