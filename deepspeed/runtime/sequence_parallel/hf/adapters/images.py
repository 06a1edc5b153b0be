# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Multimodal models, which put the features of images and other media among the text's embeddings."""

import functools
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed.runtime.hf_internals import media, models
from deepspeed.runtime.hf_internals.names import is_pretrained_model
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Handle, Handles

from ...context import SequenceContext, gather_sequence
from ...data.keys import LABEL_KEYS, is_per_token, is_whole_media, tokens_of
from ...data.messages import gather_messages
from .backbone_inputs import on_the_slice
from .image_shares import ImageShares
from .wrapping import wrap_forward

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Images:
    """Images that come as patches with a grid are shared out, and each rank embeds its slice.

    Of any other media it is not known where they lie. Every rank then embeds the whole sequence, and the backbone
    takes the slice.
    """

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
    inputs, patches = _prepared(path, context, inputs)
    with patches:
        return forward(*args, **inputs)


@torch.compiler.disable
def _prepared(path: list["PreTrainedModel"], context: SequenceContext, inputs: dict) -> tuple[dict, ExitStack]:
    text_keys = (*models.forward_parameters(path[-1]), *LABEL_KEYS)
    given = [
        key for key in models.forward_parameters(path[0])
        if key not in text_keys and any(map(torch.is_tensor, tree_leaves(inputs.get(key))))
    ]
    if not context.has_equal_shapes:
        _refuse_unequal_shapes([inputs[key] for key in given], context)
    numbers_itself = models.numbers_image_tokens_itself(path)
    if not given or (numbers_itself and given == ["mm_token_type_ids"]):
        return inputs, ExitStack()
    if inputs.get("inputs_embeds") is not None:
        raise ValueError(f"With {', '.join(given)}, pass input_ids, not inputs_embeds.")
    batch_size, length = tokens_of(inputs).shape[:2]
    whole = inputs | {
        key: gather_sequence(value, context.group)
        for key, value in inputs.items() if key not in
        (*LABEL_KEYS, "position_ids") and not is_whole_media(key) and is_per_token(value, batch_size, length)
    }
    needs_positions = numbers_itself and not context.has_own_positions
    if not (numbers_itself and media.GRID_ARGUMENTS.issuperset(given) and
            (patches := _shared_out(path, context, whole))):
        return whole | {"position_ids": None if needs_positions else context.position_ids}, ExitStack()
    if needs_positions:
        inputs = inputs | {"position_ids": context.slice(media.positions_on_axes(path, whole), -1)}
        context.attach_to(inputs["position_ids"])
    return inputs, patches


def _shared_out(path: list["PreTrainedModel"], context: SequenceContext, whole: dict) -> ExitStack | None:
    """The block in which the model's towers run on this rank's share of the media, if they can."""
    (model, methods), shares = media.feature_methods(path), {}
    for kind in (kind for kind in media.GRID_MEDIA if whole.get(kind.patches) is not None):
        token = getattr(model.config, kind.token, None)
        if kind.method not in methods or not media.is_grid_call(model, (whole[kind.patches], whole.get(kind.grid))):
            return None
        shares[kind.method] = ImageShares(model, context, whole[kind.grid], whole["input_ids"] == (token or -1))
    if not all(share.is_consistent for share in shares.values()):
        return None
    patches = ExitStack()
    for method, share in shares.items():
        patches.enter_context(MethodPatch(model, method, share.features))
    return patches


def _refuse_unequal_shapes(values: list, context: SequenceContext) -> None:
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in tree_leaves(values)]
    checksum = torch.tensor([zlib.crc32(repr(shapes).encode())], device="cpu")
    if len({int(theirs) for theirs in gather_messages(checksum, context.group, context.position_ids.device)}) > 1:
        raise ValueError("Sequence-parallel ranks were given images or other media of different shapes. Give every "
                         "rank those of the whole sequence, as the loader does.")


@torch.compiler.disable(recursive=False)
def _backbone_forward(path: list["PreTrainedModel"], context: SequenceContext, forward: Callable, /, *args: object,
                      **kwargs: object) -> Any:
    mask_BS: Any = kwargs.get(media.DEEP_MASK)
    if mask_BS is not None and mask_BS.shape[1] > context.layout.slice_length:
        rows_n = context.slice(mask_BS.flatten().cumsum(0).view_as(mask_BS) - 1)[context.slice(mask_BS)]
        kwargs[media.DEEP_FEATURES] = tree_map_only(torch.Tensor, lambda rows: rows[rows_n],
                                                    kwargs[media.DEEP_FEATURES])
    return on_the_slice(path[-1], context, forward, *args, **kwargs)
