# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The balancing loss of a mixture of experts, which is not a mean over tokens."""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed.runtime.backward_passes import first_order_only
from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.hf_internals.names import is_pretrained_model
from deepspeed.utils.patching import Handle, Handles

from ...context import SequenceContext, gather_sequence, reduce_scatter_sequence
from ...loss.token_mean import mean_over_ranks
from .backbone_inputs import on_the_slice
from .wrapping import wrap_forward


class RouterLoss:
    """The model computes it from the whole sequence's router logits. Its caller still gets the slice's."""

    mixes_tokens = False

    def matches(self, module: nn.Module) -> bool:
        return is_pretrained_model(module) and models.has_router_loss(module)

    def install(self, module: nn.Module) -> Handle:
        call = _Call(module, models.path_to_backbone(module)[-1])
        if call.backbone is module:
            return wrap_forward(module, call.model_forward)
        return Handles(wrap_forward(module, call.model_forward), wrap_forward(call.backbone, call.backbone_forward))


def unsliced_aux_loss(model: nn.Module) -> ValueError:
    return ValueError(
        f"{type(model).__name__} computes an auxiliary loss from its slice alone. Turn that loss off, or "
        "train it without sequence parallelism.")


class _Call:

    def __init__(self, model: nn.Module, backbone: nn.Module) -> None:
        self.model, self.backbone = model, backbone
        self._own_logits: tuple | None = None

    @torch.compiler.disable(recursive=False)
    def model_forward(self, context: SequenceContext, forward: Callable, /, *args: Any, **inputs: Any) -> Any:
        if self.backbone is not self.model and (mask := inputs.get("attention_mask")) is not None:
            inputs["attention_mask"] = context.attention_mask.to(mask)
        output = forward(*args, **inputs)
        if isinstance(output, MutableMapping):
            self._finish(output, context)
        return output

    @torch.compiler.disable(recursive=False)
    def backbone_forward(self, context: SequenceContext, forward: Callable, /, *args: object, **kwargs: object) -> Any:
        output = on_the_slice(self.backbone, context, forward, *args, **kwargs)
        own = getattr(output, "router_logits", None)
        if own and all(map(torch.is_tensor, own)):
            output["last_hidden_state"], *whole = _GatherTokens.apply(context.group, output["last_hidden_state"], *own)
            output["router_logits"], self._own_logits = tuple(whole), own
        return output

    @torch.compiler.disable
    def _finish(self, output: MutableMapping, context: SequenceContext) -> None:
        own, self._own_logits = self._own_logits, None
        if own is not None and output.get("router_logits") is not None:
            output["router_logits"] = own
        if torch.is_tensor(output.get("aux_loss")):
            if own is None:
                raise unsliced_aux_loss(self.model)
            # The same value. This tells the engine that it is no rank's share.
            output["aux_loss"] = mean_over_ranks(output["aux_loss"], context.group)


class _GatherTokens(torch.autograd.Function):
    """Gathers tensors whose batch and tokens are flattened into one dimension, the last but one.

    The hidden states pass through untouched. They make sure that every rank comes here in backward.
    """

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, hidden_BsD: torch.Tensor, *tensors:
                torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.group, ctx.batch_size = group, len(hidden_BsD)
        ctx.flat = [tensor.shape[:2] != hidden_BsD.shape[:2] or tensor.ndim == 2 for tensor in tensors]
        whole = [
            gather_sequence(tensor.unflatten(-2, (ctx.batch_size, -1)), group, -2).flatten(-3, -2)
            if flat else gather_sequence(tensor, group) for tensor, flat in zip(tensors, ctx.flat, strict=True)
        ]
        return hidden_BsD.view_as(hidden_BsD), *whole

    @staticmethod
    @first_order_only("a router's loss over split tokens", "Use a sequence-parallel size of 1.")
    def backward(ctx: Any, hidden_grad: torch.Tensor, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        own = [
            reduce_scatter_sequence(grad.unflatten(-2, (ctx.batch_size, -1)), ctx.group, -2).flatten(-3, -2)
            if flat else reduce_scatter_sequence(grad, ctx.group) for grad, flat in zip(grads, ctx.flat, strict=True)
        ]
        return None, hidden_grad, *own
