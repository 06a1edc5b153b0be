# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The keys of a batch, and what their values look like."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

IGNORE_INDEX = -100
LABEL_KEYS = ("labels", "shift_labels")
# engine.shard_loader adds these two, which no model takes. Scripts see the keys, so those keep their names.
LOSS_WEIGHT = "loss_weight"
ACCUMULATION_STEP = "window_place"
# Never cut, even if a dimension happens to equal the length.
_WHOLE = ("pixel_values", "input_features", "image_sizes", "image_grid_thw", "video_grid_thw", "image_pixel_values",
          "audio_input_features")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class AccumulationStep(NamedTuple):
    """Where a batch lies among those of one optimizer step. A batch holds these numbers as a tensor."""
    step: int
    steps: int
    # In this rank's slice. -1 if the batch came without labels.
    labels: int
    # By which the engine finds its place in the epoch.
    number: int = -1


def tokens_of(inputs: Mapping[str, Any]) -> Any:
    """input_ids, or else inputs_embeds, or else None."""
    return inputs["input_ids"] if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")


def is_per_token(value: object, batch_size: int, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == (batch_size, length)


def is_whole_media(key: object) -> bool:
    return str(key).startswith(_WHOLE)


def positions_fit(value: object, batch_size: int, length: int) -> bool:
    """One sample's positions may serve all, and some models have several axes in front."""
    shapes = ((batch_size, length), (1, length))
    return isinstance(value, torch.Tensor) and value.ndim in (2, 3) and value.shape[-2:] in shapes


def on_the_host(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Tensors that name no device go to the CPU, also after torch.set_default_device."""

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return run
