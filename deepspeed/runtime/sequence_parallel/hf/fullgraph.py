# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A forward on a slice inside torch.compile(fullgraph=True), where no context can be worked out on the host.

It takes what 0.20.3 got right: one document in each sample, with position_ids, padded only on the right. Anything else
raises on every rank when the graph runs.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models
from deepspeed.sequence.layer import _all_to_all_groups
from deepspeed.utils import log_dist_once

from ..attention.kernels import LayerView, attend_to_one_document
from ..attention.heads import HeadExchange
from ..context import gather_sequence
from ..data.keys import LOSS_WEIGHT, tokens_of
from ..data.messages import gather_messages

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FIX = "Drop fullgraph=True, or compile each layer with it in place of the model."
_PLAIN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "labels", "shift_labels",
                 "num_items_in_batch", "logits_to_keep", "cache_position")


@dataclass
class _Trace:
    """Set only while such a forward is traced."""
    group: ProcessGroup | None = None
    kind: str | None = None
    shift_labels: torch.Tensor | None = None
    # Unlike the rest, this stays: the latest forward had a size of 1 and no packing, so it needs no adapter.
    is_plain: bool = False


TRACE = _Trace()


def forward_on_slice(path: list["PreTrainedModel"], group: ProcessGroup, forward: Callable, inputs: dict,
                     problem: str) -> Any:
    """`problem` is anything that the caller knows to stand in the way."""
    kind, window, unfit = _facts(path[-1])
    tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
    positions: Any = inputs.get("position_ids")
    if inputs.get("labels") is not None and inputs.get("shift_labels") is None and _predicts_next_token(path[0]):
        problem = "labels without shift_labels"
    elif LOSS_WEIGHT in inputs:
        problem = "a batch from engine.shard_loader"
    elif inputs.get("output_router_logits"):
        problem = "a router loss"
    elif any(torch.is_tensor(value) for key, value in inputs.items() if key not in _PLAIN_INPUTS):
        problem = "images, document boundaries or other such inputs"
    elif positions is None or positions.ndim != 2 or (mask is not None and mask.shape != tokens.shape[:2]):
        problem = "a batch without 2-D position_ids, or with a mask that is not the slice's 2-D one"
    if problem or unfit:
        positions, mask = torch.arange(tokens.shape[1], device=tokens.device)[None], None
    real = torch.ones_like(positions) if mask is None else mask
    # Through the tokens, so that nothing runs before the check.
    zero = _check(positions, real, len(tokens), window, problem or unfit, group.group_name)
    key = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
    TRACE.group, TRACE.kind, TRACE.shift_labels = group, kind, inputs.get("shift_labels")
    output = forward(**{**inputs, key: tokens + zero.to(tokens.dtype), "attention_mask": None})
    TRACE.group, TRACE.kind, TRACE.shift_labels = None, None, None
    return output


def attend(function: Callable, module: nn.Module, qkv_BHsD: tuple, args: tuple, kwargs: dict) -> torch.Tensor:
    """Ulysses attention for a sequence that has been found to be a single document, which needs no mask."""
    assert TRACE.group is not None
    heads = HeadExchange(TRACE.group, qkv_BHsD[0].shape[1], qkv_BHsD[1].shape[1])
    kwargs = {name: heads.select(argument) for name, argument in kwargs.items() if name != "position_ids"}
    layer, qkv_BhSD = LayerView(module, heads, heads.queries_per_key), heads.scatter_heads(*qkv_BHsD)
    return heads.gather_heads(attend_to_one_document(function, TRACE.kind, layer, qkv_BhSD, args, kwargs))


def loss(loss_function: Callable, /, *args: object, **kwargs: object) -> Any:
    """Some models pass on labels but drop their other arguments."""
    if TRACE.shift_labels is not None and models.is_stock_loss(loss_function):
        kwargs["shift_labels"] = TRACE.shift_labels
    return loss_function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _predicts_next_token(model: "PreTrainedModel") -> bool:
    return models.predicts_next_token(model)


@torch.compiler.assume_constant_result
def _facts(backbone: "PreTrainedModel") -> tuple[str | None, int, str]:
    """The kind of mask that its attention takes, the longest sequence that needs none or 0, and what is unfit."""
    log_dist_once(
        "With fullgraph=True, sequence parallelism takes only one document in each sample. To pack documents, compile "
        "each layer in place of the model.",
        ranks=[0],
        level=logging.WARNING)
    config, layers = backbone.config, models.attention_layers(backbone).values()
    implementation: Any = hf_attention.implementation(config)
    kind = hf_attention.mask_kind(implementation)
    problems = {
        f"{implementation} attention": kind in ("additive", None) or not hf_attention.is_registered(implementation),
        "attention that bypasses transformers' registry": not layers
        or not all(map(models.keeps_to_the_registry, layers)),
        "attention sinks under sdpa": kind == "sdpa" and any(hasattr(layer, "sinks") for layer in layers),
        "a router loss": getattr(config, "output_router_logits", False),
    }
    # Flash attention is told a sliding window by its layer.
    window = getattr(config, "attention_chunk_size", None) if kind == "flash" else models.narrowest_window(config)
    return kind, window or 0, next((problem for problem, found in problems.items() if found), "")


@torch.library.custom_op("deepspeed::check_one_document", mutates_args=())
def _check(positions_Bs: torch.Tensor, real_Bs: torch.Tensor, batch_size: int, window: int, problem: str,
           group_name: str) -> torch.Tensor:
    """A collective, which waits for the device. Returns a zero."""
    group, length = _all_to_all_groups[group_name], positions_Bs.shape[1]
    reports = gather_messages(torch.tensor([batch_size, length, bool(problem)], device="cpu"), group,
                              positions_Bs.device)
    if not problem and any(not torch.equal(report, reports[0]) for report in reports):
        problem = "slices whose shapes or inputs differ between the ranks"
    if not problem:
        positions_BS, real_BS = (gather_sequence(tensor.expand(batch_size, -1).long(), group)
                                 for tensor in (positions_Bs, real_Bs != 0))
        if (real_BS.diff() > 0).any() or ((positions_BS.diff() != 1) & (real_BS[:, 1:] > 0)).any():
            problem = "packed documents, or padding that is not on the right"
        elif 0 < window < positions_BS.shape[1]:
            problem = "a window that is shorter than the sequence"
    if problem:
        raise ValueError(f"Sequence parallelism cannot take {problem} in one compiled graph. {_FIX}")
    return positions_Bs.new_zeros(())


@_check.register_fake
def _zero(positions_Bs: torch.Tensor, *_: object) -> torch.Tensor:
    return positions_Bs.new_zeros(())
