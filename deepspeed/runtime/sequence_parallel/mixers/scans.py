# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A recurrence that is independent for each head: an all-to-all to some heads of the whole sequence, and one back.

Shapes are as in `attention`. G is the groups of heads that share a tensor, as queries share a key.
"""

from collections.abc import Callable

import torch

from ..attention.heads import HeadExchange
from ..context import SequenceContext
from ..data.segments import segment_starts

# Takes the tensors that are per token, as (B, S, h or g, D), and those per head. Returns (B, S, h, D).
Scan = Callable[..., torch.Tensor]


def scan_by_heads(context: SequenceContext, scan: Scan, tensors_BsHD: list[torch.Tensor],
                  per_head: list[torch.Tensor | None], borders_argument: Callable[[], str | None]) -> torch.Tensor:
    """This rank's tokens of the scan of each document, as (B, s, H, D). A differentiable collective.

    Args:
        tensors_BsHD: each has H heads or G.
        per_head: each has H rows, or is None.
        borders_argument: "cu_seqlens" or "seq_idx", if `scan` keeps documents apart by that keyword.
    """
    if context.layout.size == 1:
        return _each_document(context, scan, tensors_BsHD, per_head, borders_argument)
    counts = [tensor.shape[2] for tensor in tensors_BsHD]
    heads = HeadExchange(context.group, max(counts), min(counts), context.timer)
    whole: dict[int, torch.Tensor] = {}
    # Decays are in fp32, and in the same all-to-all would make the rest so too.
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors_BsHD):
        alike = {index: tensor.transpose(1, 2) for index, tensor in enumerate(tensors_BsHD) if tensor.dtype == dtype}
        whole.update(zip(alike, heads.scatter_heads(*alike.values()), strict=True))
    tensors_BShD = [whole.pop(index).transpose(1, 2).contiguous() for index in range(len(counts))]
    own = [None if tensor is None else heads.own_heads(tensor, 0) for tensor in per_head]
    return heads.gather_heads(_each_document(context, scan, tensors_BShD, own, borders_argument))


def _each_document(context: SequenceContext, scan: Scan, tensors_BShD: list[torch.Tensor], per_head: list,
                   borders_argument: Callable[[], str | None]) -> torch.Tensor:
    starts_BS, device = segment_starts(context), tensors_BShD[0].device
    if not starts_BS[:, 1:].any():
        return scan(*tensors_BShD, *per_head)
    if (argument := borders_argument()) == "seq_idx":
        seq_idx_BS = (starts_BS.cumsum(1) - 1).to(device, torch.int32, non_blocking=True)
        return scan(*tensors_BShD, *per_head, seq_idx=seq_idx_BS)
    bounds = torch.nn.functional.pad(starts_BS.flatten().nonzero()[:, 0], (0, 1), value=starts_BS.numel())
    tensors_1ThD = [tensor.flatten(0, 1)[None] for tensor in tensors_BShD]
    if argument == "cu_seqlens":
        # fla keeps what it derives from the last few tensors that it has seen, so all layers pass the same.
        if "segment_bounds" not in context.cache:
            context.cache["segment_bounds"] = bounds.to(device, non_blocking=True)
        output_1ThD = scan(*tensors_1ThD, *per_head, cu_seqlens=context.cache["segment_bounds"])
    else:
        documents = zip(*(tensor.split(bounds.diff().tolist(), 1) for tensor in tensors_1ThD), strict=True)
        output_1ThD = torch.cat([scan(*document, *per_head) for document in documents], dim=1)
    return output_1ThD.squeeze(0).unflatten(0, starts_BS.shape)
