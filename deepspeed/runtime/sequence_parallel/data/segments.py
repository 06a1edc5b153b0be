# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The stretches of a sequence that a token mixer must keep apart: documents, and the padding around them."""

from typing import NamedTuple

import torch

from ..context import SequenceContext
from .keys import on_the_host


class Segment(NamedTuple):
    """The tokens from `start` up to `stop` in some samples."""
    samples: slice
    start: int
    stop: int

    def of(self, tensor_BS: torch.Tensor) -> torch.Tensor:
        return tensor_BS[self.samples, self.start:self.stop]


@on_the_host
def segment_starts(context: SequenceContext) -> torch.Tensor:
    """(B, S) on the host: where a document starts, or the padding before a sample's first document ends."""
    if "segment_starts" not in context.cache:
        valid_BS = context.attention_mask
        context.cache["segment_starts"] = context.document_starts | (valid_BS & (valid_BS.cumsum(1) == 1))
    return context.cache["segment_starts"]


@on_the_host
def own_segments(context: SequenceContext, *, may_join_samples: bool = False) -> list[Segment]:
    """Those that reach into this rank's slice, in order. The padding after a document is a segment too.

    Args:
        may_join_samples: give a single segment if every sample is one.
    """
    valid_BS, layout = context.attention_mask, context.layout
    starts = segment_starts(context).flatten()
    numbers, index = starts.cumsum(0) - 1, torch.arange(len(starts))
    ends = torch.zeros(int(numbers[-1]) + 1, dtype=torch.long).scatter_reduce(0, numbers,
                                                                              (index + 1) * valid_BS.flatten(), "amax")
    bounds = torch.cat((index[starts], ends, index[-1:] + 1)).unique().tolist()
    if may_join_samples and len(bounds) == len(valid_BS) + 1:
        return [Segment(slice(None), 0, layout.seq_length)]
    segments = []
    for begin, end in zip(bounds, bounds[1:], strict=False):
        sample, start = divmod(begin, layout.seq_length)
        if start < layout.start + layout.slice_length and start + end - begin > layout.start:
            segments.append(Segment(slice(sample, sample + 1), start, start + end - begin))
    return segments


def length_before_slicing(context: SequenceContext) -> int:
    """Without the last few places, if no sample has a token there. They were probably added to make equal slices."""
    length = context.layout.seq_length
    while length > context.layout.seq_length - context.layout.size + 1 and not context.attention_mask[:, length -
                                                                                                      1].any():
        length -= 1
    return length


def in_slice(context: SequenceContext, segment: Segment) -> slice:
    """Those of a segment's tokens that this rank holds, counted from the segment's start."""
    first = context.layout.start - segment.start
    return slice(max(first, 0), min(first + context.layout.slice_length, segment.stop - segment.start))


def join_own_parts(context: SequenceContext, parts: list[torch.Tensor]) -> torch.Tensor:
    """(B, s, ...), from the `in_slice` part of each of `own_segments`."""
    return torch.cat([part.flatten(0, 1) for part in parts]).unflatten(0, (-1, context.layout.slice_length))
