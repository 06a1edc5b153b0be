# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A backbone that makes its masks or positions in a way of its own: each rank runs it on whole documents.

ZeRO-3 needs all ranks to call it equally often, so the N documents that reach a slice go in as one batch, padded on
the right to L tokens. The head and the loss still get only the slice.
"""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.hf_internals.names import warn_once
from deepspeed.utils.patching import Handle

from ...context import SequenceContext, use_context
from ...data.keys import on_the_host
from ...data.segments import in_slice, own_segments
from ..mask import SequenceMask
from .layer_call import LayerCall
from .wrapping import wrap_forward


class GatheredBackbone:

    def __init__(self, backbone: nn.Module) -> None:
        self._backbone = backbone

    def matches(self, module: nn.Module) -> bool:
        return module is self._backbone

    def install(self, module: nn.Module) -> Handle:
        return wrap_forward(module, functools.partial(_on_whole_documents, module))


@torch.compiler.disable
def _on_whole_documents(backbone: Any, context: SequenceContext, forward: Callable, /, *args: object,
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
    layers = models.attention_layers(backbone).values()
    # Some take all padding to be on the left, and these need not be told about any on the right.
    is_causal = bool(layers) and all(getattr(layer, "is_causal", False) for layer in layers)
    if layers and not is_causal and "attention_mask" not in parameters and _has_unequal_documents(context):
        raise ValueError(f"{name} takes no attention_mask, so it cannot keep documents apart from padding. Give it "
                         "samples of one length, each a single document.")
    tokens_NL, valid_NL, own_Bs = (tensor.to(context.position_ids.device)
                                   for tensor in _documents_as_rows(context, hides_filling=not is_causal))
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
    if inputs.get("input_ids") is not None and (padding := getattr(backbone.config, "pad_token_id", None)) is not None:
        inputs["input_ids"] = inputs["input_ids"].masked_fill(~valid_NL & (padding >= 0), padding)
    with use_context(None):
        output = forward(**inputs, attention_mask=valid_NL.long())

    def own_part(tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.shape[:2] == tokens_NL.shape and tensor.ndim == 3:
            return tensor.flatten(0, 1)[own_Bs]
        return tensor[own_Bs.flatten()] if tensor.ndim == 2 and len(tensor) == tokens_NL.numel() else None

    if not isinstance(output, MutableMapping):
        return tree_map_only(torch.Tensor, own_part, output)
    return type(output)(**{key: tree_map_only(torch.Tensor, own_part, value) for key, value in output.items()})


@on_the_host
def _has_unequal_documents(context: SequenceContext) -> bool:
    counts = context.attention_mask.flatten().split(context.cu_seqlens.diff().tolist())
    return len({int(valid.sum()) for valid in counts}) > 1


@on_the_host
def _documents_as_rows(context: SequenceContext, *, hides_filling: bool) -> tuple[torch.Tensor, ...]:
    """(N, L) places among the B * S tokens, which of them are real, and the slice's (B, s) places among the N * L."""
    segments, valid_BS = own_segments(context), context.attention_mask
    documents = [one for one in segments if one.of(valid_BS).any()] or segments[:1]
    first_N1 = torch.tensor([[one.samples.start * valid_BS.shape[1] + one.start] for one in documents])
    lengths_N1 = torch.tensor([[one.stop - one.start] for one in documents])
    index_L = torch.arange(int(lengths_N1.max()))
    tokens_NL = first_N1 + index_L.minimum(lengths_N1 - 1)
    valid_NL = torch.where(index_L < lengths_N1, valid_BS.flatten()[tokens_NL], not hides_filling) | (index_L == 0)
    rows, own = {(one.samples.start, one.start): row for row, one in enumerate(documents)}, []
    for one in segments:
        places = torch.arange(one.stop - one.start)[in_slice(context, one)]
        row = rows.get((one.samples.start, one.start))
        # Padding gets the first token's results, which no label reads.
        own.append(places * 0 if row is None else places + row * len(index_L))
    return tokens_NL, valid_NL, torch.cat(own).view(len(valid_BS), -1)
