# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Checks and completes the arguments of one forward on a slice, and builds its SequenceContext."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist

from ..context import SequenceContext, gather_sequence, own_slice
from . import documents
from .keys import IGNORE_INDEX, LABEL_KEYS, is_per_token, positions_fit, tokens_of
from .messages import gather_messages
from .tags import BatchTag

_CHECKED = ("position_ids", "attention_mask", "seq_idx", *LABEL_KEYS)
_ABSENT, _FITS, _MISFITS, _FITS_AS_PAIRS = range(4)
_REMARKS = {_MISFITS: " of another shape", _FITS_AS_PAIRS: " in 4 dimensions"}


class _Summary(NamedTuple):
    """What has to be the same on all ranks."""
    batch_size: int
    length: int
    # Of the position_ids, or 0 if they have two dimensions.
    axes: int
    # -1 if they are not the whole sequence's.
    cu_seqlens: int
    # The state of each key in _CHECKED, as a digit.
    states: int
    # A checksum for all tensors among the inputs. This alone may differ.
    shapes: int

    def state_of(self, key: str) -> int:
        return self.states // 10**_CHECKED.index(key) % 10

    def fits(self) -> bool:
        return _MISFITS not in map(self.state_of, _CHECKED)


def build_context(inputs: dict, group: ProcessGroup, tag: BatchTag | None, *, gaps_split: bool,
                  is_causal: Callable[[], bool]) -> SequenceContext:
    """Give `inputs` global positions and a mask for this slice alone, and return the whole sequence's context.

    One small collective.

    Args:
        inputs: a model's arguments, with input_ids (B, s) or inputs_embeds (B, s, hidden size). Changed in place.
        tag: the loader's, if the slice came from one.
        gaps_split: as for `documents.make_context`, if the batch has no mask of its own.
        is_causal: whether the model is, which a 4-D mask must be too.

    Raises:
        ValueError: on every rank, if the ranks' slices do not fit together.
    """
    tokens = tokens_of(inputs)
    (batch_size, length), rank = tokens.shape[:2], dist.get_rank(group)
    has_own_positions = inputs.get("position_ids") is not None and not (tag and "position_ids" in tag.made)
    given = None
    if torch.is_tensor(inputs.get("attention_mask")) and inputs["attention_mask"].ndim == 4:
        given = "causal" if is_causal() else "all"
        inputs["attention_mask"] = as_padding(inputs["attention_mask"], batch_size, given)
    if is_per_token(inputs.get("attention_mask"), batch_size, length * dist.get_world_size(group)):
        inputs["attention_mask"] = own_slice(inputs["attention_mask"], group)
    if tag is not None and "attention_mask" in tag.made and inputs.get("attention_mask") is None:
        # The caller cannot know that the loader has padded its batch.
        inputs["attention_mask"] = tag.inputs["attention_mask"]
    summary = _summarize(inputs, group, from_loader=tag is not None, has_pairs=given is not None)
    message = torch.tensor(summary, device="cpu")
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = torch.arange(rank * length, (rank + 1) * length, device=tokens.device)[None]
    if summary.fits():
        # A copy, since it will carry the context, which is for this forward alone.
        inputs["position_ids"] = inputs["position_ids"].to(tokens.device, copy=True)
        message = torch.cat((message, documents.describe_slice(batch_size, inputs["position_ids"], inputs)))
    # A host sync, the price of an error on every rank instead of a hang in attention.
    messages = gather_messages(message, group, tokens.device)
    summaries = [_Summary(*theirs[:len(summary)].tolist()) for theirs in messages]
    _refuse_misfits([theirs._replace(shapes=0) for theirs in summaries])
    positions = inputs["position_ids"]
    unmasked = inputs.get("attention_mask") is None or (tag is not None and "attention_mask" in tag.made)
    context = documents.join_slices([theirs[len(summary):] for theirs in messages],
                                    group,
                                    batch_size,
                                    positions,
                                    inputs,
                                    gaps_split=gaps_split and unmasked)
    return replace(context,
                   has_own_positions=has_own_positions,
                   has_equal_shapes=len(set(summaries)) == 1,
                   mask_override=given)


def shift_across_slices(labels_Bs: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """shift_labels for a slice of labels: its last token predicts the next slice's first. A collective."""
    firsts_BR = gather_sequence(labels_Bs[:, :1].long(), group)
    following_BR = torch.nn.functional.pad(firsts_BR[:, 1:], (0, 1), value=IGNORE_INDEX)
    return torch.cat((labels_Bs[:, 1:], following_BR[:, dist.get_rank(group), None]), dim=1)


def as_padding(mask_BHQK: torch.Tensor, batch_size: int, pattern: str) -> torch.Tensor:
    """The 2-D mask that means the same as `pattern` with padding. Any other mask is returned as it is."""
    if mask_BHQK.shape[2] != mask_BHQK.shape[3] or len(mask_BHQK) not in (1, batch_size):
        return mask_BHQK
    seen_BHQK = mask_BHQK == 0 if mask_BHQK.is_floating_point() else mask_BHQK.bool()
    real_B11K = seen_BHQK[:, :1, -1:]
    wanted_BHQK = real_B11K.expand_as(seen_BHQK)
    fits = torch.equal(seen_BHQK, wanted_BHQK.tril() if pattern == "causal" else wanted_BHQK)
    is_biased = mask_BHQK.is_floating_point() and bool((~seen_BHQK & (mask_BHQK > -1e3)).any())
    return real_B11K[:, 0, 0].expand(batch_size, -1) if fits and not is_biased else mask_BHQK


def _summarize(inputs: dict, group: ProcessGroup, *, from_loader: bool, has_pairs: bool) -> _Summary:
    tokens = tokens_of(inputs)
    batch_size, length = tokens.shape[:2]

    def state(key: str) -> int:
        value = inputs.get(key)
        if value is None:
            return _ABSENT
        if has_pairs and key == "attention_mask" and value.shape == (batch_size, length):
            return _FITS_AS_PAIRS
        fits = positions_fit(value, batch_size, length) if key == "position_ids" else is_per_token(
            value, batch_size, length)
        return _FITS if fits and (key == "position_ids" or value.ndim == 2) else _MISFITS

    axes = inputs["position_ids"].shape[:-2] if state("position_ids") == _FITS else ()
    cu_seqlens = [] if inputs.get("cu_seq_lens_q") is None else inputs["cu_seq_lens_q"].flatten().tolist()
    spans_all = not cu_seqlens or (0 if from_loader else batch_size *
                                   length) < cu_seqlens[-1] <= batch_size * length * dist.get_world_size(group)
    shapes = [(key, leaf.shape) for key in sorted(inputs) for leaf in tree_leaves(inputs[key])
              if torch.is_tensor(leaf)]
    return _Summary(batch_size, length, sum(axes),
                    _checksum(cu_seqlens) if spans_all else -1,
                    sum(state(key) * 10**place for place, key in enumerate(_CHECKED)), _checksum(shapes))


def _refuse_misfits(slices: list[_Summary]) -> None:
    cu_seqlens_fit = all(summary.cu_seqlens == slices[0].cu_seqlens >= 0 for summary in slices)
    if cu_seqlens_fit and len(set(slices)) == 1 and slices[0].fits():
        return
    if not cu_seqlens_fit:
        raise ValueError(
            "cu_seq_lens_q must be the same on every sequence-parallel rank, and hold the boundaries of the "
            "whole sequence, not of a slice. Pass those, or leave it out and restart the position_ids.")
    described = "; ".join(
        ", ".join([f"rank {rank}: {summary.batch_size} x {summary.length} tokens"] +
                  [f"{summary.axes} axes of positions"] * bool(summary.axes) +
                  [key + _REMARKS.get(summary.state_of(key), "") for key in _CHECKED if summary.state_of(key)])
        for rank, summary in enumerate(slices))
    raise ValueError(f"Sequence-parallel ranks need slices of one shape, each with the same inputs and one value per "
                     f"token in each ({described}). Pad the sequence to a multiple of {len(slices)} tokens, and its "
                     f"labels with {IGNORE_INDEX}, before slicing both. Mark packed documents with position_ids, not "
                     "with a 4-D mask.")


def _checksum(value: list) -> int:
    return zlib.crc32(repr(value).encode())
