# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Works out the whole sequence's positions, padding and documents from what each rank knows of its slice."""

from dataclasses import replace
from typing import cast

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist

from ..context import SequenceContext, SliceLayout
from .keys import on_the_host, positions_fit, tokens_of
from .messages import gather_messages, pack, unpack


@on_the_host
def describe_slice(batch_size: int, position_ids: torch.Tensor, inputs: dict) -> torch.Tensor:
    """This rank's message for `join_slices`. `inputs` may hold attention_mask and seq_idx."""
    shape = (batch_size, position_ids.shape[-1])
    zeros = position_ids.new_zeros(shape, dtype=torch.long)
    mask, documents = inputs.get("attention_mask"), inputs.get("seq_idx")
    mine = [zeros + 1 if mask is None else mask != 0, zeros if documents is None else documents]
    mine += position_ids.reshape(-1, *position_ids.shape[-2:]).unbind()
    return pack(torch.stack([values.to(zeros).expand(shape) for values in mine]).cpu())


@on_the_host
def join_slices(messages: list[torch.Tensor], group: ProcessGroup | None, batch_size: int, position_ids: torch.Tensor,
                inputs: dict, *, gaps_split: bool) -> SequenceContext:
    """The context for all ranks' messages. `inputs` may hold cu_seq_lens_q. `gaps_split` is as for make_context."""
    shape = torch.Size((2 + position_ids.shape[:-2].numel(), batch_size, position_ids.shape[-1]))
    whole = torch.cat([unpack(message, shape) for message in messages], dim=2)
    valid_BS, documents_BS, positions_BS = whole[:3]
    if position_ids.ndim == 3 and len(position_ids) != 4:
        # Positions on three axes show no order. With four, the first is the text's.
        positions_BS = torch.arange(whole.shape[2]).expand_as(valid_BS)
    marked_BS = documents_BS != documents_BS.roll(1, 1)
    if (cu_seqlens := inputs.get("cu_seq_lens_q")) is not None:
        cu_seqlens = cu_seqlens.long().cpu().flatten()
        marked_BS.view(-1)[cu_seqlens[cu_seqlens < marked_BS.numel()]] = True
    on_device = (whole[2:] if position_ids.ndim == 3 else whole[2]).to(position_ids.device, non_blocking=True)
    return make_context(group, on_device, positions_BS, valid_BS.bool(), marked_BS, gaps_split=gaps_split)


@on_the_host
def gather_context(group: ProcessGroup, batch_size: int, position_ids: torch.Tensor, inputs: dict, *,
                   gaps_split: bool) -> SequenceContext:
    """`describe_slice` and `join_slices`, with the collective between them."""
    messages = gather_messages(describe_slice(batch_size, position_ids, inputs), group, position_ids.device)
    return join_slices(messages, group, batch_size, position_ids, inputs, gaps_split=gaps_split)


def may_mark_documents(inputs: dict) -> bool:
    return any(inputs.get(key) is not None for key in ("position_ids", "seq_idx", "cu_seq_lens_q"))


@on_the_host
def context_of_one_rank(inputs: dict, *, gaps_split: bool) -> SequenceContext:
    """For a sequence-parallel size of 1. A host sync, if `may_mark_documents`. Marks of other shapes are ignored."""
    tokens, positions = tokens_of(inputs), inputs.get("position_ids")
    batch_size, length = tokens.shape[:2]
    has_positions = positions_fit(positions, batch_size, length)
    marks = {
        key: inputs[key]
        for key in ("attention_mask", "seq_idx") if getattr(inputs.get(key), "shape", None) == (batch_size, length)
    }
    marks = dict(marks, cu_seq_lens_q=inputs.get("cu_seq_lens_q")) if may_mark_documents(inputs) else {}
    position_ids = cast(torch.Tensor, positions) if has_positions else torch.arange(length)[None]
    context = join_slices([describe_slice(batch_size, position_ids, marks)],
                          None,
                          batch_size,
                          position_ids,
                          marks,
                          gaps_split=gaps_split and inputs.get("attention_mask") is None)
    return replace(context,
                   position_ids=context.position_ids.to(tokens.device, non_blocking=True),
                   has_own_positions=has_positions,
                   is_plain=len(context.cu_seqlens) == batch_size + 1)


@on_the_host
def make_context(group: ProcessGroup | None, position_ids: torch.Tensor, positions_BS: torch.Tensor,
                 valid_BS: torch.Tensor, marked_BS: torch.Tensor, *, gaps_split: bool) -> SequenceContext:
    """A document starts where the batch marks one, or where the positions start again.

    Args:
        group: None if this rank has the whole sequence.
        position_ids: the whole sequence's, on the device.
        positions_BS: those that show the order of the tokens, on the host.
        valid_BS: False at padding.
        marked_BS: True where the batch itself says that a document starts.
        gaps_split: a jump forward in the positions starts a document, as in transformers when there is no mask.
    """
    index_BS = torch.arange(valid_BS.shape[1]).expand_as(valid_BS)
    # The latest real token before each token, or -1.
    before_BS = torch.where(valid_BS, index_BS, -1).cummax(1).values.roll(1, 1)
    before_BS[:, 0] = -1
    step_BS = positions_BS - positions_BS.gather(1, before_BS.clamp(min=0))
    lowest_B1 = torch.where(valid_BS, positions_BS, positions_BS.max()).amin(1, keepdim=True)
    restarts_BS = step_BS != 1 if gaps_split else (step_BS < 0) | ((step_BS == 0) & (positions_BS == lowest_B1))
    begins_BS = (restarts_BS | marked_BS) & valid_BS & (before_BS >= 0)
    first_BS = torch.where(valid_BS & (begins_BS | (before_BS < 0)), index_BS, 0).cummax(1).values
    starts = (begins_BS | (index_BS == 0)).flatten().nonzero()[:, 0]
    rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    return SequenceContext(cast(ProcessGroup, group),
                           SliceLayout(rank, size, valid_BS.shape[1]),
                           cu_seqlens=torch.cat((starts, starts.new_tensor([valid_BS.numel()]))),
                           attention_mask=valid_BS,
                           position_ids=position_ids,
                           chunk_positions=positions_BS if gaps_split and begins_BS.any() else index_BS - first_BS)
