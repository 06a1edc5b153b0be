# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Causal attention on a CPU for the last queries of a document, which sdpa would need a dense mask for."""

from typing import Any

import torch

from deepspeed.runtime.backward_passes import first_order_only

from .sdpa_backends import compute_dtype


def lower_right_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *,
                          scale: float | None) -> torch.Tensor:
    """From B h Q D and B h K D to B Q h D. The last query sees all keys, and each before it one fewer."""
    return _LowerRight.apply(*(tensor.to(compute_dtype(query)) for tensor in (query, key, value)),
                             scale).transpose(1, 2)


def _halves(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[tuple]:
    """The keys that all queries see, if there are any, and the causal square after them."""
    cut = key.shape[2] - query.shape[2]
    parts = ((slice(cut), False), (slice(cut, None), True))
    return [(key[:, :, keys], value[:, :, keys], is_causal) for keys, is_causal in parts if cut or is_causal]


class _LowerRight(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
                scale: float | None) -> torch.Tensor:
        results = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, keys, values, 0.0, causal, scale=scale)
            for keys, values, causal in _halves(query, key, value)
        ]
        log_sum = torch.stack([own for _, own in results]).logsumexp(0)
        output = torch.stack([part * (own - log_sum).exp()[..., None] for part, own in results]).sum(0).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.scale = scale
        return output

    @staticmethod
    @first_order_only("sdpa on gathered keys", "Use eager attention.")
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, log_sum = ctx.saved_tensors
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        # Given the whole row's output and sum, each half yields its share of the gradients.
        queries, keys, values = zip(*(backward(grad,
                                               query,
                                               keys,
                                               values,
                                               output,
                                               log_sum,
                                               0.0,
                                               causal,
                                               scale=ctx.scale)
                                      for keys, values, causal in _halves(query, key, value)),
                                    strict=True)
        return sum(queries[1:], queries[0]), torch.cat(keys, 2), torch.cat(values, 2), None
