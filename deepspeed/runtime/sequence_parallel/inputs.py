# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Checks and completes the arguments of one forward on a slice."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals.attention import Pattern

from .layout import Layout, SliceTag, gather_sequence, own_slice, tag_of
from .loss import IGNORE_INDEX
from .small_messages import gather_messages

LABEL_KEYS = ("labels", "shift_labels")
# The engine's loader adds this key and LOSS_WEIGHT, which no model takes.
WINDOW_PLACE = "window_place"
_CHECKED = ("position_ids", "attention_mask", "seq_idx", *LABEL_KEYS)
_ABSENT, _FITS, _MISFITS, _FITS_AS_PAIRS = range(4)
_REMARKS = {_MISFITS: " of another shape", _FITS_AS_PAIRS: " in 4 dimensions"}


class WindowPlace(NamedTuple):
    """The numbers in a batch's WINDOW_PLACE."""
    step: int
    steps: int
    # In this rank's slice. -1 if the batch came without labels.
    labels: int


class _Summary(NamedTuple):
    """What has to be the same on all ranks."""
    rows: int
    length: int
    media_shapes: int
    # -1 if they are not the whole sequence's.
    borders: int
    # The state of each key in _CHECKED, as a digit.
    states: int

    def state_of(self, key: str) -> int:
        return self.states // 10**_CHECKED.index(key) % 10

    def fits(self) -> bool:
        return _MISFITS not in map(self.state_of, _CHECKED)


def tokens_of(inputs: Any) -> Any:
    return inputs["input_ids"] if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")


def tag_in(inputs: Any) -> SliceTag | None:
    return tag_of(inputs.get("position_ids")) or tag_of(inputs.get("input_ids"))


def is_per_token(value: Any, rows: int, length: int) -> bool:
    return torch.is_tensor(value) and value.shape[:2] == (rows, length)


def positions_fit(value: Any, rows: int, length: int) -> bool:
    """One row of positions may serve all rows, and some models have several axes in front."""
    return torch.is_tensor(value) and value.ndim in (2, 3) and value.shape[-2:] in ((rows, length), (1, length))


def complete_inputs(inputs: dict, group: Any, tag: SliceTag | None, media: list[str], *, gaps_split: bool,
                    is_causal: Callable[[], bool]) -> Layout:
    """Give `inputs` global positions and a mask for this slice alone, and work out the whole sequence's layout.

    Args:
        tag: the loader's, if the slice came from one.
        media: the keys of inputs such as images, which every rank must have whole.
        gaps_split: as for Layout, if the batch has no mask of its own.
        is_causal: whether the model is, which a 4-D mask must be too.
    """
    tokens = tokens_of(inputs)
    (rows, length), rank = tokens.shape[:2], dist.get_rank(group)
    given = None
    if torch.is_tensor(inputs.get("attention_mask")) and inputs["attention_mask"].ndim == 4:
        given = Pattern("causal" if is_causal() else "all")
        inputs["attention_mask"] = _as_padding(inputs["attention_mask"], rows, given)
    if is_per_token(inputs.get("attention_mask"), rows, length * dist.get_world_size(group)):
        inputs["attention_mask"] = own_slice(inputs["attention_mask"], group)
    if tag is not None and "attention_mask" in tag.made and inputs.get("attention_mask") is None:
        # The caller cannot know that the loader has padded its batch.
        inputs["attention_mask"] = tag.inputs["attention_mask"]
    summary = _summarize(inputs, group, media, from_loader=tag is not None, has_pairs=given is not None)
    message = torch.tensor(summary, device="cpu")
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = torch.arange(rank * length, (rank + 1) * length, device=tokens.device)[None]
    if summary.fits():
        # A copy, since the tag is for this forward alone.
        inputs["position_ids"] = inputs["position_ids"].to(tokens.device, copy=True)
        message = torch.cat((message, Layout.describe(rows, inputs["position_ids"], inputs)))
    # A host sync, the price of an error on every rank instead of a hang in attention.
    messages = gather_messages(message, group, tokens.device)
    _refuse_misfits([_Summary(*theirs[:len(summary)].tolist()) for theirs in messages])
    positions = inputs["position_ids"]
    unmasked = inputs.get("attention_mask") is None or (tag is not None and "attention_mask" in tag.made)
    layout = Layout.join([theirs[len(summary):] for theirs in messages],
                         group,
                         rows,
                         positions,
                         inputs,
                         gaps_split=gaps_split and unmasked)
    layout.given_pattern = given
    SliceTag(group, {}, layout=layout, model_is_checked=True).put_on(positions)
    return layout


def shift_across_slices(labels_Bs: torch.Tensor, group: Any) -> torch.Tensor:
    """A slice's last token predicts the next slice's first."""
    firsts_BR = gather_sequence(labels_Bs[:, :1].long(), group)
    following_BR = torch.nn.functional.pad(firsts_BR[:, 1:], (0, 1), value=IGNORE_INDEX)
    return torch.cat((labels_Bs[:, 1:], following_BR[:, dist.get_rank(group), None]), dim=1)


def _as_padding(mask_BHQK: torch.Tensor, rows: int, pattern: Pattern) -> torch.Tensor:
    """The 2-D mask that means the same as `pattern` with padding. Any other mask is returned as it is."""
    if mask_BHQK.shape[2] != mask_BHQK.shape[3] or len(mask_BHQK) not in (1, rows):
        return mask_BHQK
    seen_BHQK = mask_BHQK == 0 if mask_BHQK.is_floating_point() else mask_BHQK.bool()
    real_B11K = seen_BHQK[:, :1, -1:]
    wanted_BHQK = real_B11K.expand_as(seen_BHQK)
    fits = torch.equal(seen_BHQK, wanted_BHQK.tril() if pattern.kind == "causal" else wanted_BHQK)
    is_biased = mask_BHQK.is_floating_point() and bool((~seen_BHQK & (mask_BHQK > -1e3)).any())
    return real_B11K[:, 0, 0].expand(rows, -1) if fits and not is_biased else mask_BHQK


def _summarize(inputs: dict, group: Any, media: list[str], *, from_loader: bool, has_pairs: bool) -> _Summary:
    tokens = tokens_of(inputs)
    rows, length = tokens.shape[:2]

    def state(key: str) -> int:
        value = inputs.get(key)
        if value is None:
            return _ABSENT
        if has_pairs and key == "attention_mask" and value.shape == (rows, length):
            return _FITS_AS_PAIRS
        fits = positions_fit(value, rows, length) if key == "position_ids" else is_per_token(value, rows, length)
        return _FITS if fits and (key == "position_ids" or value.ndim == 2) else _MISFITS

    axes = inputs["position_ids"].shape[:-2] if state("position_ids") == _FITS else ()
    shapes = [axes, *(getattr(leaf, "shape", None) for key in media for leaf in tree_leaves(inputs[key]))]
    borders = [] if inputs.get("cu_seq_lens_q") is None else inputs["cu_seq_lens_q"].flatten().tolist()
    spans_all = not borders or (0 if from_loader else rows *
                                length) < borders[-1] <= rows * length * dist.get_world_size(group)
    return _Summary(rows, length, _checksum([tuple(shape or ()) for shape in shapes]),
                    _checksum(borders) if spans_all else -1,
                    sum(state(key) * 10**place for place, key in enumerate(_CHECKED)))


def _refuse_misfits(slices: list[_Summary]) -> None:
    borders_fit = all(row.borders == slices[0].borders >= 0 for row in slices)
    if borders_fit and len(set(slices)) == 1 and slices[0].fits():
        return
    if not borders_fit:
        raise ValueError("cu_seq_lens_q must be the same on every sequence-parallel rank, and hold the borders of the "
                         "whole sequence, not of a slice. Pass those, or leave it out and restart the position_ids.")
    if len({row.media_shapes for row in slices}) > 1 and len({row.states for row in slices}) == 1:
        raise ValueError("Sequence-parallel ranks were given images or other media of different shapes. Give every "
                         "rank those of the whole sequence, as the loader does.")
    described = "; ".join(
        ", ".join([f"rank {rank}: {row.rows} x {row.length} tokens"] +
                  [key + _REMARKS.get(row.state_of(key), "") for key in _CHECKED if row.state_of(key)])
        for rank, row in enumerate(slices))
    raise ValueError(f"Sequence-parallel ranks need slices of one shape, each with the same inputs and one value per "
                     f"token in each ({described}). Pad the sequence to a multiple of {len(slices)} tokens, and its "
                     f"labels with {IGNORE_INDEX}, before slicing both. Mark packed documents with position_ids, not "
                     "with a 4-D mask.")


def _checksum(value: list) -> int:
    return zlib.crc32(repr(value).encode())
