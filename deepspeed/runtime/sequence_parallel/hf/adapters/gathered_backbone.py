# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A backbone that makes its masks or positions in a way of its own: each rank runs it on whole documents.

ZeRO-3 needs all ranks to call it equally often, so the N documents that reach a slice go in as one batch, padded on
the right to L tokens. The head and the loss still get only the slice.
"""

import functools
import logging
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed.runtime.hf_internals import mixers, models
from deepspeed.runtime.hf_internals.names import warn_once
from deepspeed.utils import log_dist_once
from deepspeed.utils.patching import Handle

from ...context import SequenceContext, use_context
from ...data.keys import on_the_host
from ...data.segments import in_slice, length_before_slicing, own_segments
from ..mask import SequenceMask
from .layer_call import LayerCall
from .wrapping import wrap_forward

# A warning names a greater ratio of the tokens that are run to those of the documents.
_MOST_PADDING = 4


class GatheredBackbone:
    """Unless its model `generates`, a batch without packing runs as it is: a head may read any place in it."""

    def __init__(self, backbone: nn.Module, *, generates: bool) -> None:
        self._backbone, self._generates = backbone, generates

    def matches(self, module: nn.Module) -> bool:
        return module is self._backbone

    def install(self, module: nn.Module) -> Handle:
        return wrap_forward(module, functools.partial(_on_whole_documents, module, self._generates))


@torch.compiler.disable
def _on_whole_documents(backbone: Any, generates: bool, context: SequenceContext, forward: Callable, /, *args: object,
                        **kwargs: object) -> Any:
    name, parameters = type(backbone).__name__, models.forward_parameters(backbone)
    inputs: dict = {**dict(zip(parameters, args, strict=False)), **kwargs}
    if any(isinstance(mask, SequenceMask) and mask.looks_ahead for mask in tree_leaves(inputs.get("attention_mask"))):
        raise ValueError(
            f"{name} makes its own masks, but is given one in which image tokens see later ones. Train it "
            "on text, or without sequence parallelism.")
    if context.layout.size > 1:
        warn_once(f"{name} makes its masks or positions in a way that cannot be sliced, so each rank runs its layers "
                  "on whole documents. That is exact, but only the memory of the head and the loss falls with the "
                  "sequence-parallel size, unless the documents are shorter than a slice.")
    # Some take all padding to be on the left, and these need not be told about any on the right.
    is_causal = models.is_known_to_be_causal(backbone) or (generates and not models.attention_layers(backbone))
    as_given = not generates and len(context.cu_seqlens) == len(context.attention_mask) + 1
    sees_filling = "attention_mask" not in parameters or (not generates and mixers.convolutions_and_rnns(backbone))
    if sees_filling and not (is_causal or as_given) and _has_unequal_documents(context):
        raise ValueError(f"{name} lets its tokens see the padding after them, so it cannot run documents of different "
                         "lengths together. Give it samples of one length, each a single document.")
    rows = _samples_as_rows(context) if as_given else _documents_as_rows(context, name, hides_filling=not is_causal)
    tokens_NL, valid_NL, own_Bs = (tensor.to(context.position_ids.device) for tensor in rows)
    batch_size, call = len(own_Bs), LayerCall(context, forward, (), {})
    for key in inputs.keys() & {"attention_mask", "position_ids", "shift_labels"}:
        del inputs[key]
    if "position_ids" in parameters and context.has_own_positions:
        positions = context.position_ids
        inputs["position_ids"] = positions.expand(*positions.shape[:-2], batch_size, -1).flatten(-2)[..., tokens_NL]
    for key, value in inputs.items():
        if key != "position_ids" and call.token_dim(key, value) is not None:
            inputs[key] = context.gather(value).expand(batch_size, *[-1] * (value.ndim - 1)).flatten(0, 1)[tokens_NL]
        elif key != "position_ids" and torch.is_tensor(value) and value.ndim > 1:
            raise ValueError(f"{name} runs on whole documents, and {key} does not say to which of them it belongs. "
                             "Train without it, or without sequence parallelism.")
    padding = getattr(backbone.config, "pad_token_id", None)
    if inputs.get("input_ids") is not None and padding is not None and not as_given:
        inputs["input_ids"] = inputs["input_ids"].masked_fill(~valid_NL & (padding >= 0), padding)
    with use_context(None):
        output = forward(**inputs, attention_mask=valid_NL.long())

    def own_part(tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.shape[:2] == tokens_NL.shape and tensor.ndim == 3:
            return tensor.flatten(0, 1)[own_Bs]
        return tensor[own_Bs.flatten()] if tensor.ndim == 2 and len(tensor) == tokens_NL.numel() else None

    if not isinstance(output, MutableMapping):
        return tree_map_only(torch.Tensor, own_part, output)
    results = {key: tree_map_only(torch.Tensor, own_part, value) for key, value in output.items()}
    if "pooler_output" in results:
        results["pooler_output"] = output["pooler_output"] if as_given else None
    if lost := [
            key for key in results.keys() - {"pooler_output"} if torch.is_tensor(output[key]) and results[key] is None
    ]:
        raise ValueError(f"{name} returns {lost[0]}, which is not one vector for each token. Train it without packing "
                         "and sequence parallelism.")
    return type(output)(**results)


@on_the_host
def _has_unequal_documents(context: SequenceContext) -> bool:
    counts = context.attention_mask.flatten().split(context.cu_seqlens.diff().tolist())
    return len({int(valid.sum()) for valid in counts}) > 1


@on_the_host
def _samples_as_rows(context: SequenceContext) -> tuple[torch.Tensor, ...]:
    """As `_documents_as_rows`."""
    (batch_size, padded), length = context.attention_mask.shape, length_before_slicing(context)
    samples_B1, own_s = torch.arange(batch_size)[:, None], context.slice(torch.arange(padded), 0).clamp(max=length - 1)
    return samples_B1 * padded + torch.arange(length), context.attention_mask[:, :length], samples_B1 * length + own_s


@on_the_host
def _documents_as_rows(context: SequenceContext, name: str, *, hides_filling: bool) -> tuple[torch.Tensor, ...]:
    """(N, L) places among the B * S tokens, which of them are real, and the slice's (B, s) places among the N * L."""
    segments, valid_BS = own_segments(context), context.attention_mask
    documents = [one for one in segments if one.of(valid_BS).any()] or segments[:1]
    first_N1 = torch.tensor([[one.samples.start * valid_BS.shape[1] + one.start] for one in documents])
    lengths_N1 = torch.tensor([[one.stop - one.start] for one in documents])
    index_L = torch.arange(int(lengths_N1.max()))
    if len(documents) * len(index_L) > _MOST_PADDING * lengths_N1.sum():
        log_dist_once(
            f"{name} runs each document padded to the longest, here with over {_MOST_PADDING} times the tokens. "
            "To save memory and time, pack documents of similar length together.",
            ranks=[-1],
            level=logging.WARNING)
    tokens_NL = first_N1 + index_L.minimum(lengths_N1 - 1)
    valid_NL = torch.where(index_L < lengths_N1, valid_BS.flatten()[tokens_NL], not hides_filling) | (index_L == 0)
    rows, own = {(one.samples.start, one.start): row for row, one in enumerate(documents)}, []
    for one in segments:
        places = torch.arange(one.stop - one.start)[in_slice(context, one)]
        row = rows.get((one.samples.start, one.start))
        # Padding gets the first token's results, which no label reads.
        own.append(places * 0 if row is None else places + row * len(index_L))
    return tokens_NL, valid_NL, torch.cat(own).view(len(valid_BS), -1)
