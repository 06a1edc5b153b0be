# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All documents of a batch in one call of the variable-length flash kernel that is built into torch.

T is the number of real tokens in the batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from deepspeed.utils.torch import required_torch_version

from .ranges import KeyRanges
from .sdpa_backends import compute_dtype

_MOST_WASTE = 64


class Packing(NamedTuple):
    """The documents among the queries, or among the keys.

    Args:
        real_T: the places of the real tokens among all. None if there is no padding.
    """
    cu_seqlens: torch.Tensor
    max_seqlen: int
    real_T: torch.Tensor | None


def packings(ranges: KeyRanges, real_T: torch.Tensor, cu_seqlens: torch.Tensor,
             device: torch.device) -> tuple[Packing, Packing]:
    """That of the queries and that of the keys, from the keys' real tokens and documents on the host."""
    (batch_size, length), (low, high) = ranges.valid_BK.shape, ranges.queries

    def packing(cu_seqlens: torch.Tensor, real_T: torch.Tensor, width: int) -> Packing:
        return Packing(cu_seqlens.int().to(device, non_blocking=True), int(cu_seqlens.diff().max()),
                       real_T.to(device, non_blocking=True) if len(real_T) < batch_size * width else None)

    keys = packing(cu_seqlens, real_T, length)
    if ranges.is_square:
        return keys, keys
    is_query_T = (low <= real_T % length) & (real_T % length < high)
    places = (real_T // length * (high - low) + real_T % length - low)[is_query_T]
    return packing(torch.nn.functional.pad(is_query_T.cumsum(0), (1, 0))[cu_seqlens], places, high - low), keys


@dataclass(frozen=True)
class VarlenAttention:
    """
    Args:
        window: how many tokens a query sees on its left and on its right. None if it sees its document to the end.
    """
    queries: Packing
    keys: Packing
    window: tuple[int | None, int | None]

    @classmethod
    def of(cls, ranges: KeyRanges, device: torch.device) -> "VarlenAttention | None":
        """None unless documents and one window say the same as `ranges`."""
        start_BS, stop_BS, valid_BS = ranges.start_BK, ranges.stop_BK, ranges.valid_BK
        batch_size, length = valid_BS.shape
        real_T = valid_BS.flatten().nonzero()[:, 0]
        if not valid_BS[:, slice(*ranges.queries)].any():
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
        window = (None if left == max_seqlen - 1 else left, None if right == max_seqlen - 1 else right)
        # The kernel takes a document's queries to be its last tokens.
        if ranges.queries[1] < length and window != (None, None):
            return None
        return cls(*packings(ranges, real_T, cu_seqlens, device), window)

    def __call__(self, qkv_BhSD: list[torch.Tensor], dropout: float, scale: float | None) -> torch.Tensor:
        """As B S h D, with zeros for padding. The keys may have fewer heads."""
        qkv_ThD = [tensor.to(compute_dtype(qkv_BhSD[0])) for tensor in unpad_all(qkv_BhSD, self.queries, self.keys)]
        left, right = self.window
        # torch.nn.attention.varlen calls the same operator, but has no dropout, and other arguments in each release.
        output_ThD = torch.ops.aten._flash_attention_forward(*(tensor.contiguous() for tensor in qkv_ThD),
                                                             self.queries.cu_seqlens,
                                                             self.keys.cu_seqlens,
                                                             self.queries.max_seqlen,
                                                             self.keys.max_seqlen,
                                                             dropout,
                                                             right == 0,
                                                             False,
                                                             scale=scale,
                                                             window_size_left=left,
                                                             window_size_right=right)[0]
        return repad(output_ThD, self.queries.real_T, qkv_BhSD[0])


def unpad_all(qkv_BhSD: list[torch.Tensor], queries: Packing, keys: Packing) -> list[torch.Tensor]:
    return [unpad(tensor, packing.real_T) for tensor, packing in zip(qkv_BhSD, (queries, keys, keys), strict=True)]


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
