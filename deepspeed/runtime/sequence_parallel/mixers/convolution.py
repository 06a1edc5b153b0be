# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A short causal convolution on a slice, which needs only the last few tokens before it.

C is the channels, and T the tokens of the slice together with those before it.
"""

from collections.abc import Callable

import torch

from ..context import SequenceContext
from ..data.segments import segment_starts


def convolve(context: SequenceContext, kernel: Callable[..., torch.Tensor], hidden_BCs: torch.Tensor, reach: int,
             takes_seq_idx: Callable[[], bool]) -> torch.Tensor:
    """This rank's part of the convolution of each document. A differentiable collective.

    Args:
        kernel: from (B, C, T) to the same, taking the tokens before the first for zeros.
        reach: how far back a token looks.
        takes_seq_idx: whether the kernel keeps documents apart, given each token's document as `seq_idx`.
    """
    layout, hidden_BTC = context.layout, hidden_BCs.mT
    before = min(reach, layout.start)
    if layout.size > 1 and reach:
        # A slice that is shorter than the reach comes whole.
        count = min(reach, layout.slice_length)
        tails_BNC = context.gather(hidden_BTC[:, -count:])[:, :layout.rank * count]
        hidden_BTC = torch.cat((tails_BNC[:, tails_BNC.shape[1] - before:], hidden_BTC), dim=1)
    starts_BT = segment_starts(context)[:, layout.start - before:layout.start + layout.slice_length].clone()
    starts_BT[:, 0] = True
    if not starts_BT[:, 1:].any():
        output_BCT = kernel(hidden_BTC.mT)
    elif takes_seq_idx():
        seq_idx_BT = (starts_BT.cumsum(1) - 1).to(hidden_BTC.device, torch.int32, non_blocking=True)
        # The CUDA kernel takes seq_idx only with the channels last in memory.
        output_BCT = kernel(hidden_BTC.contiguous().mT, seq_idx=seq_idx_BT)
    else:
        output_BCT = _with_zeros_between(kernel, hidden_BTC, starts_BT, reach)
    return output_BCT[:, :, before:]


def _with_zeros_between(kernel: Callable[..., torch.Tensor], hidden_BTC: torch.Tensor, starts_BT: torch.Tensor,
                        reach: int) -> torch.Tensor:
    """One call for any number of documents, with enough zeros before each that it sees no other."""
    places_N = torch.arange(starts_BT.numel(), device="cpu") + reach * (starts_BT.flatten().cumsum(0) - 1)
    spread_MC = hidden_BTC.new_zeros(int(places_N[-1]) + 1, hidden_BTC.shape[2])
    places_N = places_N.to(hidden_BTC.device, non_blocking=True)
    # Unlike index_copy, this keeps no copy of its input for backward.
    output_MC = kernel(spread_MC.index_put_((places_N, ), hidden_BTC.flatten(0, 1)).T[None])[0].T
    return output_MC[places_N].view(hidden_BTC.shape).mT
