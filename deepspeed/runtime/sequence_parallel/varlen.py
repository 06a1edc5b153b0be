# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All documents of a batch in one call of the variable-length flash kernel that is built into torch.

Shapes: B rows, S tokens in a row, T real tokens in all rows, h heads, D features.
"""

from dataclasses import dataclass

import torch

from deepspeed.utils.torch import required_torch_version

from .sdpa_backends import compute_dtype

_MOST_WASTE = 64


@dataclass(frozen=True)
class VarlenAttention:
    """
    Args:
        real_T: the places of the real tokens among all. None if there is no padding.
        window: how many tokens a query sees on its left and on its right. None if it sees its document to the end.
    """
    cu_seqlens: torch.Tensor
    longest: int
    real_T: torch.Tensor | None
    window: tuple[int | None, int | None]

    @classmethod
    def of(cls, start_BS: torch.Tensor, stop_BS: torch.Tensor, valid_BS: torch.Tensor,
           device: torch.device) -> "VarlenAttention | None":
        """From the arguments of a TiledAttention. None unless documents and one window say the same."""
        rows, length = valid_BS.shape
        real_T = valid_BS.flatten().nonzero()[:, 0]
        if not len(real_T):
            return None
        offset_B1, index_T = length * torch.arange(rows)[:, None], torch.arange(len(real_T))
        first_T, stop_T = (torch.searchsorted(real_T, (end_BS + offset_B1).flatten()[real_T])
                           for end_BS in (start_BS, stop_BS))
        # A document begins where no later query looks back, and no earlier one ahead.
        begins_T = (first_T.flip(0).cummin(0).values.flip(0) == index_T) & (stop_T.cummax(0).values.roll(1) <= index_T)
        begins_T[0] = True
        borders = torch.cat((begins_T.nonzero()[:, 0], torch.tensor([len(real_T)])))
        document_T, longest = begins_T.cumsum(0), int(borders.diff().max())
        # Older kernels keep a number for each head and each document, times the longest.
        if (len(borders) - 1) * longest > _MOST_WASTE * len(real_T) and not required_torch_version(min_version="2.11"):
            return None
        left, right = int((index_T - first_T).max()), int((stop_T - 1 - index_T).max())
        if min(left, right) < 0 or not (torch.equal(first_T, borders[document_T - 1].maximum(index_T - left))
                                        and torch.equal(stop_T, borders[document_T].minimum(index_T + right + 1))):
            return None
        return cls(borders.int().to(device, non_blocking=True), longest,
                   real_T.to(device, non_blocking=True) if len(real_T) < rows * length else None,
                   (None if left == longest - 1 else left, None if right == longest - 1 else right))

    def __call__(self, qkv_BhSD: list[torch.Tensor], dropout: float, scale: float | None) -> torch.Tensor:
        """As B S h D, with zeros for padding. The keys may have fewer heads."""
        (rows, _, length, _), dtype = qkv_BhSD[0].shape, compute_dtype(qkv_BhSD[0])
        qkv_ThD = [tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in qkv_BhSD]
        if self.real_T is not None:
            qkv_ThD = [tensor.index_select(0, self.real_T) for tensor in qkv_ThD]
        left, right = self.window
        # torch.nn.attention.varlen calls the same operator, but has no dropout, and other arguments in each release.
        output_ThD = torch.ops.aten._flash_attention_forward(*(tensor.contiguous() for tensor in qkv_ThD),
                                                             self.cu_seqlens,
                                                             self.cu_seqlens,
                                                             self.longest,
                                                             self.longest,
                                                             dropout,
                                                             right == 0,
                                                             False,
                                                             scale=scale,
                                                             window_size_left=left,
                                                             window_size_right=right)[0]
        if self.real_T is not None:
            output_ThD = output_ThD.new_zeros(rows * length,
                                              *output_ThD.shape[1:]).index_copy(0, self.real_T, output_ThD)
        return output_ThD.unflatten(0, (rows, length))
