# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Turns a mask's pattern into the range of keys that each query of the whole sequence sees."""

import torch

from deepspeed.runtime.hf_internals.attention import Pattern

from ..context import SequenceContext, gather_sequence


def key_ranges(context: SequenceContext, pattern: Pattern) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query sees the real tokens from the first result up to, but not including, the second. Both are (B, S)."""
    (start_BS, stop_BS), (first_BS, end_BS) = _ranges(context, pattern), _runs(context.document_starts)
    return start_BS.maximum(first_BS), stop_BS.minimum(end_BS)


def _ranges(context: SequenceContext, pattern: Pattern) -> tuple[torch.Tensor, torch.Tensor]:
    (kind, value), length = pattern, context.layout.seq_length
    index_BS = torch.arange(length).expand_as(context.attention_mask)
    if kind in ("and", "or"):
        # Every range holds its own query, so a union is a range too.
        starts, stops = (torch.stack(ends) for ends in zip(*(_ranges(context, part) for part in value), strict=True))
        return (starts.amax(0), stops.amin(0)) if kind == "and" else (starts.amin(0), stops.amax(0))
    if kind == "block":
        blocks_BS = (value if value.shape[1] == length else gather_sequence(value, context.group)).cpu()
        begins_BS = (blocks_BS != blocks_BS.roll(1, 1)) | (blocks_BS < 0)
        _refuse_split_blocks(context, blocks_BS, begins_BS)
        return _runs(begins_BS)
    if kind == "chunk":
        start_BS = index_BS - context.chunk_positions % value
        return start_BS, start_BS + value
    if kind == "around":
        return index_BS - value, index_BS + value + 1
    start_BS = index_BS - value + 1 if kind == "behind" else torch.zeros_like(index_BS)
    return start_BS, index_BS + 1 if kind == "causal" else torch.full_like(index_BS, length)


def _refuse_split_blocks(context: SequenceContext, blocks_BS: torch.Tensor, begins_BS: torch.Tensor) -> None:
    """Their tokens would see each other across the gap, which no range of keys can say."""
    used_BS = (blocks_BS >= 0) & context.attention_mask
    documents_N, runs_N = (marks.flatten().cumsum(0)[used_BS.flatten()]
                           for marks in (context.document_starts, begins_BS | context.document_starts))
    if used_BS.any() and len(runs_N.unique()) > len(
        (documents_N * (blocks_BS.max() + 1) + blocks_BS[used_BS]).unique()):
        raise ValueError(
            "Tokens that all see each other, such as a prefix, must lie next to each other under sequence "
            "parallelism. Check the batch's token_type_ids.")


def _runs(begins_BS: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token, where its run starts and stops."""
    length = begins_BS.shape[1]
    index = torch.arange(length)
    following_BS = torch.where(begins_BS, index, length).roll(-1, 1)
    following_BS[:, -1] = length
    return torch.where(begins_BS, index, 0).cummax(1).values, following_BS.flip(1).cummin(1).values.flip(1)
