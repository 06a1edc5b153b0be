# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Multimodal models, which put the features of images and other media among the text's embeddings."""

import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.hf_internals.names import is_pretrained_model
from deepspeed.utils.patching import Handle, Handles

from ...context import SequenceContext, gather_sequence
from ...data.keys import LABEL_KEYS, is_per_token, tokens_of
from ...data.messages import gather_messages
from .backbone_inputs import on_the_slice
from .wrapping import wrap_forward

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Images:
    """Images lie anywhere in the sequence, so every rank embeds all of it, and the backbone takes the slice."""

    mixes_tokens = False

    def matches(self, module: nn.Module) -> bool:
        return is_pretrained_model(module) and module.config is not models.path_to_backbone(module)[-1].config

    def install(self, module: nn.Module) -> Handle:
        path = models.path_to_backbone(module)
        return Handles(wrap_forward(module, functools.partial(_model_forward, path)),
                       wrap_forward(path[-1], functools.partial(_backbone_forward, path)))


@torch.compiler.disable(recursive=False)
def _model_forward(path: list["PreTrainedModel"], context: SequenceContext, forward: Callable, /, *args: object,
                   **inputs: object) -> Any:
    return forward(*args, **_whole_inputs(path, context, inputs))


@torch.compiler.disable
def _whole_inputs(path: list["PreTrainedModel"], context: SequenceContext, inputs: dict) -> dict:
    text_keys = (*models.forward_parameters(path[-1]), *LABEL_KEYS)
    media = [
        key for key in models.forward_parameters(path[0])
        if key not in text_keys and any(map(torch.is_tensor, tree_leaves(inputs.get(key))))
    ]
    if not context.has_equal_shapes:
        _refuse_unequal_shapes([inputs[key] for key in media], context)
    if not media:
        return inputs
    if inputs.get("inputs_embeds") is not None:
        raise ValueError(f"With {', '.join(media)}, pass input_ids, not inputs_embeds.")
    batch_size, length = tokens_of(inputs).shape[:2]
    whole = {
        key: gather_sequence(value, context.group)
        for key, value in inputs.items()
        if key not in (*LABEL_KEYS, "position_ids") and is_per_token(value, batch_size, length)
    }
    is_numbered = context.has_own_positions or not models.numbers_image_tokens_itself(path)
    return {**inputs, **whole, "position_ids": context.position_ids if is_numbered else None}


def _refuse_unequal_shapes(media: list, context: SequenceContext) -> None:
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in tree_leaves(media)]
    checksum = torch.tensor([zlib.crc32(repr(shapes).encode())], device="cpu")
    if len({int(theirs) for theirs in gather_messages(checksum, context.group, context.position_ids.device)}) > 1:
        raise ValueError("Sequence-parallel ranks were given images or other media of different shapes. Give every "
                         "rank those of the whole sequence, as the loader does.")


@torch.compiler.disable(recursive=False)
def _backbone_forward(path: list["PreTrainedModel"], context: SequenceContext, forward: Callable, /, *args: object,
                      **kwargs: object) -> Any:
    if kwargs.get("visual_pos_masks") is not None:
        raise ValueError(f"{type(path[0]).__name__} adds image features in several layers, which sequence "
                         "parallelism cannot slice. Train it on text, or without sequence parallelism.")
    return on_the_slice(path[-1], context, forward, *args, **kwargs)
