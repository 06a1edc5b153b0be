# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How a multimodal transformers model turns images and video into features, and where it puts them."""

import inspect
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FEATURES = re.compile(r"get_(image|video|audio)_features")
# Of what such a method returns, the parts that go on to the language model.
_USED_FEATURES = ("pooler_output", "deepstack_features")
# A backbone's arguments for features that enter in several layers: a (B, S) mask, and a row for each of its tokens.
DEEP_MASK, DEEP_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"


class GridMedia(NamedTuple):
    """Images or videos of any size, as one list of patches with each item's frames, height and width."""
    method: str
    patches: str
    grid: str
    token: str


GRID_MEDIA = (GridMedia("get_image_features", "pixel_values", "image_grid_thw", "image_token_id"),
              GridMedia("get_video_features", "pixel_values_videos", "video_grid_thw", "video_token_id"))
# All arguments about media that such a model needs for nothing but its features and positions.
GRID_ARGUMENTS = {"mm_token_type_ids", "second_per_grid_ts", *(key for kind in GRID_MEDIA for key in kind[1:3])}


def feature_methods(path: list["PreTrainedModel"]) -> tuple[nn.Module, list[str]]:
    """The innermost model above the backbone that has methods which run its towers, and their names."""
    for part in reversed(path[:-1]):
        if names := sorted(filter(_FEATURES.fullmatch, dir(type(part)))):
            return part, names
    return path[0], []


def used_features(output: Any) -> Any:
    return [output.get(key) for key in _USED_FEATURES] if isinstance(output, Mapping) else output


def set_used_features(output: Any, features: Any) -> Any:
    """The reverse of `used_features`."""
    if not isinstance(output, Mapping):
        return features
    for key, value in zip(_USED_FEATURES, features, strict=True):
        if value is not None:
            setattr(output, key, value)
    return output


def smallest_item(model: nn.Module, patches_PF: torch.Tensor,
                  grid_N3: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Patches and a grid that make a single token."""
    side = merged_side(model)
    return patches_PF[:side * side].clone(), grid_N3.new_tensor([[1, side, side]])


def merged_side(model: Any) -> int:
    """A token is made from this many patches in height and in width. 0 if the model does not say."""
    return getattr(getattr(model.config, "vision_config", None), "spatial_merge_size", 0)


def is_grid_call(model: nn.Module, args: tuple) -> bool:
    """Whether a method of `feature_methods` was given patches and their grid."""
    if len(args) != 2 or not all(map(torch.is_tensor, args)) or not merged_side(model):
        return False
    return args[0].ndim == 2 and args[1].shape[1:] == (3, ) and len(args[0]) == int(args[1].prod(1).sum())


def positions_on_axes(path: list["PreTrainedModel"], whole_inputs: dict) -> torch.Tensor:
    """(axes, B, S), as a model with `get_rope_index` numbers text and media."""
    model: Any = next(part for part in reversed(path) if hasattr(part, "get_rope_index"))
    parameters = inspect.signature(model.get_rope_index).parameters
    given = {key: whole_inputs[key] for key in parameters if whole_inputs.get(key) is not None}
    if "mm_token_type_ids" in parameters.keys() - given.keys():
        raise ValueError(f"{type(path[0]).__name__} needs mm_token_type_ids to number the tokens of images and video. "
                         "Keep them in the batch, as its processor returns them.")
    return model.get_rope_index(**given)[0]


def without_tensors(kwargs: dict) -> dict:
    """For a call on other items than the batch's. The tower works out for itself what a collator has prepared."""
    return {key: value for key, value in kwargs.items() if not torch.is_tensor(value) and "seqlen" not in key}


def image_token(config: Any) -> Any:
    return getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)


@torch.no_grad()
def made_up_images(path: list["PreTrainedModel"], generator: torch.Generator) -> tuple[dict, list[int]]:
    """A model's arguments for two random images, and the number of tokens that each becomes."""
    model: Any = feature_methods(path)[0]
    vision = model.config.vision_config
    if "image_grid_thw" in inspect.signature(model.get_image_features).parameters:
        side, channels = merged_side(model), getattr(vision, "in_channels", 3)
        grid_N3 = torch.tensor([[1, 2 * side, 2 * side], [1, 2 * side, 3 * side]])
        width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        patches_PF = torch.randn(int(grid_N3.prod(1).sum()), width, generator=generator)
        features = used_features(model.get_image_features(patches_PF, grid_N3))[0]
        return dict(pixel_values=patches_PF, image_grid_thw=grid_N3), list(map(len, features))
    size = vision.image_size if isinstance(vision.image_size, (list, tuple)) else [vision.image_size] * 2
    pixels = torch.randn(2, 3, *size, generator=generator)
    parameters = inspect.signature(model.get_image_features).parameters
    images = dict(pixel_values=pixels)
    if "pixel_attention_mask" in parameters:
        # Each sample has a list of images.
        images = dict(pixel_values=pixels[None], pixel_attention_mask=torch.ones(1, 2, *size, dtype=torch.bool))
    elif "image_sizes" in parameters and parameters["image_sizes"].default is inspect.Parameter.empty:
        images["image_sizes"] = torch.tensor([size] * 2)
    features = tree_leaves(used_features(model.get_image_features(**images)))
    tokens = sum(part.shape[:-1].numel() for part in features if torch.is_tensor(part))
    return images, [tokens // 2] * 2
