# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Stand-ins for a GPU's fused kernels, with the memory that those keep and allocate but none of their arithmetic."""

from typing import Any

import torch

FLASH = "ds_plan"
# An assumption: the states between a scan's chunks and their gradients, in tensors of the size of its output.
_SCAN_SCRATCH = 6


def register_flash() -> None:
    import transformers
    from transformers.masking_utils import flash_attention_mask

    transformers.AttentionInterface.register(FLASH, _attention)
    transformers.AttentionMaskInterface.register(FLASH, flash_attention_mask)


def _attention(_: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *__: object,
               **___: object) -> tuple[torch.Tensor, None]:
    return _Flash.apply(*(tensor.transpose(1, 2) for tensor in (query, key, value))), None


def scan(_context: object, _kernel: object, tensors_BShD: list[torch.Tensor], *_: object) -> torch.Tensor:
    return _Scan.apply(*tensors_BShD)


class _Scan(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.zeros_like(max(tensors, key=torch.numel))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _scratch = grad.new_empty((_SCAN_SCRATCH, *grad.shape))
        return tuple(map(torch.empty_like, ctx.saved_tensors))


class _Flash(torch.autograd.Function):
    """Its tensors are B S h D."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output = value.new_empty((*query.shape[:3], value.shape[3]))
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        query, key, value, output, _ = ctx.saved_tensors
        # It sums the queries' gradient in fp32, and first gives each query head its own key and value gradients.
        _scratch = [torch.empty_like(query, dtype=torch.float32)]
        _scratch += [torch.empty_like(query), torch.empty_like(output)] if key.shape[2] < query.shape[2] else []
        return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))
