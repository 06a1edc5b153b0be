# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Heads that take the hidden states and the weight in one call, as TRL's and Liger's do, on this rank's tokens.

A function that is not known here, or has another name by now, gathers the hidden states, and is exact too.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch

from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils.patching import Patch

from ..data.keys import IGNORE_INDEX
from ..whole.reductions import has_no_head, own_vectors
from ..whole.tensor import rows_of
from ..whole.tokens import Tokens


def on_own_tokens() -> ExitStack:
    """For the rest of one forward. It imports none of these libraries."""
    stand_ins: dict[tuple[str, str], Callable] = {
        ("trl.trainer.utils", "_ChunkedLogProbFunction"):
        lambda function: SimpleNamespace(apply=functools.partial(_per_token, function.apply)),
        ("trl.trainer.sft_trainer", "_chunked_cross_entropy_loss"):
        lambda function: functools.partial(_trl_loss, function),
        ("liger_kernel.transformers.model.loss_utils", "fixed_fused_linear_cross_entropy"):
        lambda function: functools.partial(_liger_loss, function),
    }
    with ExitStack() as stack:
        for (module, name), stand_in in stand_ins.items():
            if (original := getattr(sys.modules.get(module), name, None)) is not None:
                stack.enter_context(Patch(sys.modules[module], **{name: stand_in(original)}))
        return stack.pop_all()


def _own_rows(hidden: Any) -> tuple[Tokens, torch.Tensor, torch.Tensor] | None:
    """The batch's tokens, where this rank's are among the rows of `hidden`, and their hidden states."""
    if (rows := rows_of(hidden)) is None or not has_no_head(rows):
        return None
    places_n, local_n = rows.tokens.own(rows.numbers.flatten())
    return rows.tokens, places_n.to(hidden.device), own_vectors(rows, rows.numbers.flatten()[places_n], local_n)


@torch.compiler.disable
def _per_token(function: Callable, hidden_ND: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest:
               object) -> Any:
    """Each tensor in `rest`, and each result, has a row for each token."""
    if (found := _own_rows(hidden_ND)) is None:
        return function(hidden_ND, weight, bias, *rest)
    tokens, places_n, hidden_nD = found
    for param in (weight, bias):
        # ZeRO-3 notices this use only if it has not prefetched the weight, as it has after a generation.
        if param is not None and is_zero_param(param) and param.requires_grad and FWD_MODULE_STACK:
            register_external_parameter(FWD_MODULE_STACK[-1], param)
    results = function(hidden_nD, weight, bias,
                       *(value[places_n] if torch.is_tensor(value) else value for value in rest))
    return tuple(None if result is None else tokens.join(result, places_n, len(hidden_ND)) for result in results)


@torch.compiler.disable
def _trl_loss(function: Callable, /, *args: object, **kwargs: object) -> Any:
    """It returns the loss, and then sums over the labelled tokens, of which the last is their count."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if (found := _own_rows(given.get("hidden_states"))) is None:
        return function(*args, **kwargs)
    tokens, places_n, hidden_nD = found
    labels = given["shift_labels"] if given.get("shift_labels") is not None else models.next_tokens(
        given["labels"], IGNORE_INDEX)
    own = dict(hidden_states=hidden_nD[None], labels=None, shift_labels=labels.flatten()[places_n][None])
    shares = function(**{**given, **own, "num_items_in_batch": 1})
    total, *sums = (tokens.sum_over_ranks(share.clone()) for share in shares)
    divisor = given.get("num_items_in_batch")
    return total / (sums[-1].clamp(min=1) if divisor is None else divisor), *sums


@torch.compiler.disable
def _liger_loss(function: Callable,
                hidden_ND: torch.Tensor,
                weight: torch.Tensor,
                labels_N: torch.Tensor,
                divisor: torch.Tensor | int | None = None,
                ignore_index: int = IGNORE_INDEX,
                /,
                *args: object,
                **kwargs: object) -> Any:
    """It returns the loss, or a record of that and the share of labels that were predicted."""
    if kwargs.get("return_predicted_tokens") or (found := _own_rows(hidden_ND)) is None:
        return function(hidden_ND, weight, labels_N, divisor, ignore_index, *args, **kwargs)
    tokens, places_n, hidden_nD = found
    labels_n, count = labels_N[places_n], (labels_N != ignore_index).sum().clamp(min=1)
    if not len(labels_n):
        # The kernel needs a token.
        hidden_nD, labels_n = torch.nn.functional.pad(hidden_nD, (0, 0, 0, 1)), labels_N.new_full((1, ), ignore_index)
    own = function(hidden_nD, weight, labels_n, 1, ignore_index, *args, **kwargs)
    loss = tokens.sum_over_ranks(getattr(own, "loss", own).clone()) / (count if divisor is None else divisor)
    if torch.is_tensor(own):
        return loss
    right = own.token_accuracy.nan_to_num() * (labels_n != ignore_index).sum()
    return dataclasses.replace(own, loss=loss, token_accuracy=tokens.sum_over_ranks(right) / count)
