# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Any token mixer that has no adapter of its own: each rank runs it on the whole documents that reach its slice."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from deepspeed.runtime.hf_internals import mixers
from deepspeed.runtime.hf_internals.names import warn_once
from deepspeed.utils.patching import Handle

from ...context import SequenceContext, use_context
from ...data.segments import Segment, in_slice, join_own_parts, own_segments
from ..mask import SequenceMask
from .layer_call import LayerCall, counts_of, part_of
from .wrapping import wrap_forward

_gathered: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class GatheredLayer:
    """For `modules`, which take and give tensors of the shape (B, s, ...)."""

    def __init__(self, modules: set[nn.Module]) -> None:
        self._modules = modules

    def matches(self, module: nn.Module) -> bool:
        return module in self._modules

    def install(self, module: nn.Module) -> Handle:
        return wrap_forward(module, functools.partial(on_whole_documents, module))


def is_gathered(module: nn.Module) -> bool:
    """Whether it has run on more than its slice. Some layers are found to need that only in their first forward."""
    return module in _gathered


def on_whole_documents(module: nn.Module, context: SequenceContext, forward: Callable, /, *args: object,
                       **kwargs: object) -> Any:
    """An `on_slice` for `wrap_forward`. Results that are not per token, such as a final state, come back as None."""
    if context.is_plain:
        return forward(*args, **kwargs)
    call, name = LayerCall(context, forward, args, kwargs), type(module).__name__
    arguments = call.arguments()
    if all(dim is None for _, _, dim in arguments):
        raise ValueError(f"{name} mixes tokens, but takes no tensor of the shape (batch size, tokens, ...). Register "
                         "a LayerAdapter for it.")
    if context.layout.size > 1:
        _gathered.add(module)
        warn_once(f"{name} mixes tokens in a way that no adapter slices, so each rank runs it on whole documents. "
                  "That is exact, but its memory does not fall with the sequence-parallel size. To slice it, register "
                  "a LayerAdapter.")
    whole = [(key, value if dim is None else context.gather(value, dim), dim) for key, value, dim in arguments]
    segments, attends = own_segments(context, may_join_samples=True), mixers.holds_attention(module)
    like = max((value for _, value, dim in arguments if dim is not None), key=torch.is_floating_point)
    with use_context(None):
        outputs = [call([_for_segment(context, one, like, attends, *item) for item in whole]) for one in segments]

    def own_part(*results: Any) -> Any:
        if not torch.is_tensor(results[0]):
            return results[0]
        if any(result.shape[:2] != one.of(context.attention_mask).shape
               for result, one in zip(results, segments, strict=True)):
            return None
        return join_own_parts(
            context, [result[:, in_slice(context, one)] for result, one in zip(results, segments, strict=True)])

    return tree_map(own_part, *outputs)


def _for_segment(context: SequenceContext, segment: Segment, like: torch.Tensor, attends: bool, name: str, value: Any,
                 dim: int | None) -> Any:
    if dim is not None:
        part = part_of(value, dim, segment.samples, slice(segment.start, segment.stop))
        # A copy, without the context that position_ids carry.
        return part.clone() if name == "position_ids" else part
    device, length = like.device, segment.stop - segment.start
    if name == "cache_position" and value is not None:
        return torch.arange(length, device=device)
    if "mask" not in name and not isinstance(value, SequenceMask):
        return value
    valid_BS = segment.of(context.attention_mask)
    # Padding that is run by itself has to see something.
    valid_BS = valid_BS | ~valid_BS.any()
    if isinstance(value, SequenceMask):
        return value.of_segment(segment, valid_BS, like) if attends else None
    if torch.is_tensor(value) and value.ndim == 2 and value.shape[1] == context.layout.slice_length + 1:
        return counts_of(valid_BS).to(value)
    # A rank whose slice has no padding is given None, whatever the document has.
    is_for_padding = name.endswith(("attention_mask", "conv_mask", "['conv']")) and (not attends or "conv" in name)
    if (torch.is_tensor(value) and value.ndim == 2) or (value is None and is_for_padding):
        return None if valid_BS.all() else valid_BS.to(device, torch.long)
    return None if torch.is_tensor(value) else value
