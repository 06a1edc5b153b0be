# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What takes the place of each of transformers' convolution and scan kernels while a layer runs on a slice.

They have the arguments of those kernels, which are also those of fla, mamba-ssm and causal-conv1d.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...context import SequenceContext
from ...mixers.convolution import convolve
from ...mixers.scans import scan_by_heads
from .layer_call import aside

# The length of each of the two documents on which a kernel is tried.
_TRIAL = 8


class KernelOnSlice:
    """Its methods are named after the kernels that they stand for.

    Args:
        findings: kept between calls: which of a layer's kernels have been found to take the borders of documents.
            With None, none is given them.
    """

    def __init__(self, context: SequenceContext, kernel: Callable, findings: dict | None) -> None:
        self._context, self._kernel, self._findings = context, kernel, findings

    def causal_conv1d_fn(self, hidden_BCs: torch.Tensor, weight_CW: torch.Tensor, *args: Any,
                         **kwargs: Any) -> torch.Tensor:

        def trial(ones_1TC: torch.Tensor, **borders: torch.Tensor) -> torch.Tensor:
            options = {key: kwargs[key] for key in kwargs.keys() & {"dilation"}}
            return self._kernel(ones_1TC.mT, torch.ones_like(weight_CW), **options, **borders).mT

        return convolve(self._context,
                        lambda hidden, **borders: self._kernel(hidden, weight_CW, *args, **kwargs, **borders),
                        hidden_BCs, (weight_CW.shape[-1] - 1) * kwargs.get("dilation", 1),
                        lambda: self._borders_argument("seq_idx", trial, hidden_BCs.mT) is not None)

    def torch_chunk_gated_delta_rule(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
                                     g: torch.Tensor, beta: torch.Tensor, **kwargs: Any) -> tuple[torch.Tensor, None]:
        # A decay for each head, or in Kimi's rule for each of its channels.
        decay_dims = g.ndim

        def scan(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, g: torch.Tensor, beta: torch.Tensor,
                 **borders: torch.Tensor) -> torch.Tensor:
            return self._kernel(query, key, value, g=g.flatten(decay_dims - 1), beta=beta[..., 0],
                                **kwargs | borders)[0]

        def trial(value: torch.Tensor, **borders: torch.Tensor) -> torch.Tensor:
            query, key, _, g, beta = (_filled(tensor, 1 / 16) for tensor in tensors)
            return scan(query, key, value, -g, beta, **borders)

        tensors = [query, key, value, g.view(*g.shape[:3], -1), beta[..., None]]
        return scan_by_heads(self._context, scan, tensors, [],
                             lambda: self._borders_argument("cu_seqlens", trial, value)), None

    chunk_kimi_delta_attention = torch_chunk_gated_delta_rule

    def mamba2_chunk_scan(self,
                          hidden_BsHD: torch.Tensor,
                          dt: torch.Tensor,
                          A: torch.Tensor,
                          B: torch.Tensor,
                          C: torch.Tensor,
                          *,
                          D: torch.Tensor | None = None,
                          dt_bias: torch.Tensor | None = None,
                          z: None = None,
                          **kwargs: Any) -> torch.Tensor:

        def scan(hidden: torch.Tensor, dt: torch.Tensor, B: torch.Tensor, C: torch.Tensor, A: torch.Tensor,
                 D: torch.Tensor | None, dt_bias: torch.Tensor | None, **borders: torch.Tensor) -> torch.Tensor:
            return self._kernel(hidden, dt[..., 0], A, B, C, D=D, dt_bias=dt_bias, z=z, **kwargs | borders)

        def trial(hidden: torch.Tensor, **borders: torch.Tensor) -> torch.Tensor:
            dt, B, C = (_filled(tensor, 1 / 16) for tensor in tensors[1:])
            return scan(hidden, dt, B, C, torch.full_like(A, -1 / 16), None, None, **borders)

        tensors = [hidden_BsHD, dt[..., None], B, C]
        return scan_by_heads(self._context, scan, tensors, [A, D, dt_bias],
                             lambda: self._borders_argument("seq_idx", trial, hidden_BsHD))

    def mamba_selective_scan(self,
                             hidden_BCs: torch.Tensor,
                             dt: torch.Tensor,
                             A: torch.Tensor,
                             B: torch.Tensor,
                             C: torch.Tensor,
                             *,
                             z: torch.Tensor,
                             D: torch.Tensor | None = None,
                             delta_bias: torch.Tensor | None = None,
                             **kwargs: Any) -> torch.Tensor:
        """Each channel is a head of size 1, and all share B and C. No kernel for it takes borders."""

        def scan(*values: Any) -> torch.Tensor:
            hidden, dt, z, B, C = (tensor.flatten(2).mT for tensor in values[:5])
            A, D, bias = values[5:]
            return self._kernel(hidden, dt, A, B, C, D=D, z=z, delta_bias=bias, **kwargs).mT[..., None]

        tensors = [*(tensor.mT[..., None] for tensor in (hidden_BCs, dt, z)), B.mT[:, :, None], C.mT[:, :, None]]
        return scan_by_heads(self._context, scan, tensors, [A, D, delta_bias], lambda: None)[..., 0].mT

    def _borders_argument(self, name: str, trial: Callable[..., torch.Tensor], like_Bs: torch.Tensor) -> str | None:
        """`name`, if the kernel keeps documents apart by it.

        That has to be tried: transformers' torch kernels raise, its wrapper drops what a library does not know, and a
        hub kernel shows no signature. `trial` is linear in its first argument, so zeros after ones must give zeros.
        """
        if self._findings is None:
            return None
        if (key := (self._kernel, like_Bs.device, like_Bs.dtype)) not in self._findings:
            ones_1T = _filled(like_Bs, 1)
            ones_1T[:, _TRIAL:] = 0
            borders = [0, _TRIAL, 2 * _TRIAL] if name == "cu_seqlens" else [[0] * _TRIAL + [1] * _TRIAL]
            dtype = torch.long if name == "cu_seqlens" else torch.int32
            try:
                with aside():
                    output = trial(ones_1T, **{name: torch.tensor(borders, dtype=dtype, device=like_Bs.device)})
                    self._findings[key] = bool(output[:, :_TRIAL].all() and not output[:, _TRIAL:].any())
            except (ValueError, TypeError, NotImplementedError):
                self._findings[key] = False
        return name if self._findings[key] else None


def _filled(like_Bs: torch.Tensor, value: float) -> torch.Tensor:
    return like_Bs.new_full((1, 2 * _TRIAL, *like_Bs.shape[2:]), value)
