# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All documents of a batch in one call of the variable-length flash kernel that is built into torch.

T is the number of real tokens in the batch.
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
    max_seqlen: int
    real_T: torch.Tensor | None
    window: tuple[int | None, int | None]

    @classmethod
    def of(cls, start_BS: torch.Tensor, stop_BS: torch.Tensor, valid_BS: torch.Tensor,
           device: torch.device) -> "VarlenAttention | None":
        """From the arguments of a TiledAttention. None unless documents and one window say the same."""
        batch_size, length = valid_BS.shape
        real_T = valid_BS.flatten().nonzero()[:, 0]
        if not len(real_T):
            return None
        offset_B1, index_T = length * torch.arange(batch_size)[:, None], torch.arange(len(real_T))
        first_T, stop_T = (torch.searchsorted(real_T, (end_BS + offset_B1).flatten()[real_T])
                           for end_BS in (start_BS, stop_BS))
        # A document begins where no later query looks back, and no earlier one ahead.
        begins_T = (first_T.flip(0).cummin(0).values.flip(0) == index_T) & (stop_T.cummax(0).values.roll(1) <= index_T)
        begins_T[0] = True
        cu_seqlens = torch.cat((begins_T.nonzero()[:, 0], torch.tensor([len(real_T)])))
        document_T, max_seqlen = begins_T.cumsum(0), int(cu_seqlens.diff().max())
        # Older kernels keep a number for each head and each document, times the longest.
        if (len(cu_seqlens) - 1) * max_seqlen > _MOST_WASTE * len(real_T) and not required_torch_version(
                min_version="2.11"):
            return None
        left, right = int((index_T - first_T).max()), int((stop_T - 1 - index_T).max())
        if min(left, right) < 0 or not (torch.equal(first_T, cu_seqlens[document_T - 1].maximum(index_T - left))
                                        and torch.equal(stop_T, cu_seqlens[document_T].minimum(index_T + right + 1))):
            return None
        return cls(cu_seqlens.int().to(device, non_blocking=True), max_seqlen,
                   real_T.to(device, non_blocking=True) if len(real_T) < batch_size * length else None,
                   (None if left == max_seqlen - 1 else left, None if right == max_seqlen - 1 else right))

    def __call__(self, qkv_BhSD: list[torch.Tensor], dropout: float, scale: float | None) -> torch.Tensor:
        """As B S h D, with zeros for padding. The keys may have fewer heads."""
        qkv_ThD = [unpad(tensor, self.real_T).to(compute_dtype(qkv_BhSD[0])) for tensor in qkv_BhSD]
        left, right = self.window
        # torch.nn.attention.varlen calls the same operator, but has no dropout, and other arguments in each release.
        output_ThD = torch.ops.aten._flash_attention_forward(*(tensor.contiguous() for tensor in qkv_ThD),
                                                             self.cu_seqlens,
                                                             self.cu_seqlens,
                                                             self.max_seqlen,
                                                             self.max_seqlen,
                                                             dropout,
                                                             right == 0,
                                                             False,
                                                             scale=scale,
                                                             window_size_left=left,
                                                             window_size_right=right)[0]
        return repad(output_ThD, self.real_T, qkv_BhSD[0])


def unpad(tensor_BhSD: torch.Tensor, real_T: torch.Tensor | None) -> torch.Tensor:
    """The real tokens of all samples, as T h D."""
    tokens = tensor_BhSD.transpose(1, 2).flatten(0, 1)
    return tokens if real_T is None else tokens.index_select(0, real_T)


def repad(output_ThD: torch.Tensor, real_T: torch.Tensor | None, query_BhSD: torch.Tensor) -> torch.Tensor:
    """As B S h D, with zeros for padding."""
    batch_size, _, length, _ = query_BhSD.shape
    if real_T is not None:
        output_ThD = output_ThD.new_zeros(batch_size * length, *output_ThD.shape[1:]).index_copy(0, real_T, output_ThD)
    return output_ThD.unflatten(0, (batch_size, length))
