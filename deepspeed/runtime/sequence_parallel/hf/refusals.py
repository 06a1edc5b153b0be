# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Names the models that would train wrongly on slices. Each check gives the same answer on every rank."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import nn

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models
from deepspeed.utils import log_dist_once

from ..attention.kernels import VARLEN_ARGUMENTS
from ..attention.heads import head_dim_of
from ..context import SequenceContext
from .adapters.installed import ModelAdapters
from .adapters.router_loss import unsliced_aux_loss

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def refuse_unfit_model(path: list["PreTrainedModel"], adapters: ModelAdapters) -> None:
    """`path` leads from the model to its backbone."""
    model, backbone = path[0], path[-1]
    if model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is an encoder-decoder model, and sequence parallelism has no "
                         "cross-attention. Train it without.")
    if not adapters.sliced_attention:
        return
    if not can_wrap_attention(backbone):
        raise ValueError(
            f"{type(model).__name__} uses the attention implementation "
            f"{hf_attention.implementation(backbone.config)!r}, which sequence parallelism cannot wrap. Load the "
            'model with attn_implementation="sdpa", "eager", "flex_attention" or a flash attention.')
    if "position_ids" not in models.forward_parameters(backbone):
        raise ValueError(f"{type(backbone).__name__} takes no position_ids, so it cannot be told where a slice lies. "
                         "Train it without allow_token_mixing, or without sequence parallelism.")


def can_wrap_attention(backbone: "PreTrainedModel") -> bool:
    implementation = hf_attention.implementation(backbone.config)
    return implementation == "eager" or hf_attention.is_registered(implementation)


def refuse_virtual_tokens(root: nn.Module) -> None:
    if models.adds_virtual_tokens(root):
        raise ValueError("peft's prompt learning would put its virtual tokens before every slice. With sequence "
                         "parallelism, use an adapter such as LoRA.")


def refuse_unfit_batch(model: "PreTrainedModel", backbone: "PreTrainedModel", context: SequenceContext) -> None:
    layout, name = context.layout, type(model).__name__
    if context.mask_override and layout.slice_length <= (models.narrowest_window(backbone.config)
                                                         or 0) < layout.seq_length:
        raise ValueError(f"A slice is no longer than the window of {name}, so its 4-D mask does not show whether that "
                         "window is meant. Pass a 2-D mask. For no window, turn it off in the model's config.")
    left_padded = not bool((context.attention_mask[:, :-1] >= context.attention_mask[:, 1:]).all())
    if not context.has_own_positions and models.numbers_tokens_itself(backbone, padded=left_padded):
        raise ValueError(f"{name} numbers its tokens in a way of its own, which it cannot do on a slice. Put "
                         "position_ids for the whole sequence in the batch.")


def refuse_unfit_output(model: "PreTrainedModel", output: object, *, may_pool_a_slice: bool) -> None:
    """`may_pool_a_slice` is for older scripts, which may read only the result of the rank that has the last token."""
    if not isinstance(output, Mapping):
        return
    if getattr(output.get("logits"), "ndim", None) == 2:
        problem = (f"{type(model).__name__} gives one result for a whole sequence, and takes it from each slice. Pool "
                   "its backbone's hidden states with deepspeed.sequence_parallel_pool, or train it under Trainer.")
        if not may_pool_a_slice:
            raise ValueError(problem)
        log_dist_once(problem, ranks=[0], level=logging.WARNING)
    if torch.is_tensor(output.get("aux_loss")) and not models.has_router_loss(model):
        raise unsliced_aux_loss(model)


class AttentionCheck:
    """Watches a model's first forward. An attention layer that misses the dispatcher has seen only its slice."""

    def __init__(self) -> None:
        self._calls = 0

    def observe(self, function: Callable, module: nn.Module, query_BHsD: torch.Tensor, kwargs: dict) -> None:
        """A tensor that the attention function reads must be given per head: any other covers only the slice."""
        self._calls += 1
        for name in inspect.signature(
                function).parameters.keys() & kwargs.keys() - {"position_ids", "indices", *VARLEN_ARGUMENTS}:
            value = kwargs[name]
            if torch.is_tensor(value) and value.ndim and head_dim_of(value, query_BHsD.shape[1]) is None:
                raise ValueError(f"{type(module).__name__} gives its attention {name}, of shape {tuple(value.shape)}, "
                                 "which sequence parallelism cannot work out for the whole sequence. Train this model "
                                 "without it.")

    @contextmanager
    def watching(self, backbone: nn.Module, adapted: set[nn.Module]) -> Iterator[None]:
        calls_before: dict[nn.Module, int] = {}

        def watch(name: str, layer: nn.Module) -> None:
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: calls_before.update({layer: self._calls})))
            hooks.enter_context(
                layer.register_forward_hook(lambda *_: _refuse_own_attention(f"{name} ({type(layer).__name__})")
                                            if self._calls == calls_before[layer] else None))

        with ExitStack() as hooks:
            for name, layer in models.attention_layers(backbone).items():
                if layer not in adapted:
                    watch(name, layer)
            yield
        if not self._calls and not adapted:
            _refuse_own_attention(type(backbone).__name__)


def _refuse_own_attention(name: str) -> NoReturn:
    raise ValueError(f"{name} computes attention without the function that is registered with transformers, so "
                     "sequence parallelism cannot wrap it. Remove any patch that replaces its attention, or train "
                     "this model without sequence parallelism.")
