# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Turns the `.loss` of a transformers model on a slice into what its caller expects."""

import inspect
import logging
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import models
from deepspeed.utils import log_dist_once

from ..context import SequenceContext
from ..data.inputs import shift_across_slices
from ..data.keys import IGNORE_INDEX, LABEL_KEYS, tokens_of
from ..loss.stand_in import mark_stand_in
from ..loss.token_mean import mean_over_ranks, weighted, whole_loss
from ..memory.tiled_loss import call_loss_function


class ModelLoss:
    """The loss of one forward. Making it completes the labels in `inputs`.

    Given shift_labels and no weight, the loss stays the slice's own, because Trainer and older scripts weight it
    themselves. Otherwise it becomes the whole sequence's.

    Args:
        shifts: the model predicts the next token.
    """

    def __init__(self, inputs: dict, context: SequenceContext, *, shifts: bool) -> None:
        group, weight = context.group, context.loss_weight
        for key in LABEL_KEYS:
            if inputs.get(key) is not None:
                inputs[key] = inputs[key].to(tokens_of(inputs).device)
        self._group, self._weight = group, weight
        self._given_shifted = inputs.get("shift_labels") is not None
        self._labels: Any = inputs.get("labels")
        self._whole = self._labels is not None and (weight is not None or not self._given_shifted)
        self._pending = shifts and self._labels is not None
        self.used_loss_function = False
        if self._pending and not self._given_shifted:
            inputs["shift_labels"] = shift_across_slices(inputs["labels"], group)
        if self._whole and weight is None:
            log_dist_once(
                "A slice was passed with labels and no shift_labels, so .loss is the loss of the whole sequence, the "
                "same on every rank. Pass it to engine.backward as it is: do not weight it by this rank's tokens.",
                ranks=[0],
                level=logging.WARNING)
        self._counted: Any = inputs.get("shift_labels") if shifts else self._labels
        self._summed = self._whole and shifts and inputs.get("num_items_in_batch") is not None
        if self._summed:
            # The ranks' losses are then averaged, not summed, so that a router loss in each counts once.
            inputs["num_items_in_batch"] = inputs["num_items_in_batch"] / dist.get_world_size(group)

    def complete_arguments(self, labels: object, kwargs: dict) -> None:
        """For the model's loss_function. Some models pass on labels but drop their other arguments."""
        if self._pending and isinstance(labels, torch.Tensor) and labels.shape == self._labels.shape:
            kwargs["shift_labels"] = self._counted
            self._pending = False
            self._summed &= kwargs.get("num_items_in_batch") is not None

    def trust_own_function(self) -> None:
        """A script that shifts its own labels has written its loss_function for them, whatever its signature."""
        self._pending &= self._whole

    def finish(self, output: Any, forward: Callable, name: str) -> Any:
        if self._pending and not self._given_shifted and (results := self._per_token_results(output)):
            raise RuntimeError(
                f"{name} returns {', '.join(results)} for the tokens of its slice alone, and its caller passed no "
                "shift_labels, so it would take them for the whole sequence's, as TRL's DPO and KTO trainers do. "
                "Train without sequence parallelism, or use deepspeed.sequence_parallel_log_probs.")
        if self._pending and not models.may_read_shift_labels(forward,
                                                              written_for_slices=self._given_shifted
                                                              and not self._whole,
                                                              used_loss_function=self.used_loss_function):
            raise RuntimeError(f"{name} did not compute its loss with a loss_function that takes shift_labels, so its "
                               "labels cannot be shifted across slices. Call it without labels, compute the loss from "
                               "its logits, and pass that to deepspeed.sequence_parallel_loss.")
        if not self._whole:
            return output
        if self._summed:
            loss = mean_over_ranks(loss_of(output), self._group)
        else:
            loss = whole_loss(loss_of(output), self._counted, self._group)
        mark_stand_in(loss, output.get("logits") if isinstance(output, Mapping) else None)
        return with_loss(output, weighted(loss, None if self._summed else self._weight))

    def _per_token_results(self, output: object) -> list[str]:
        batch_size, length = self._labels.shape
        return [
            key for key, value in (output.items() if isinstance(output, Mapping) else ())
            if torch.is_tensor(value) and value.is_floating_point() and value.shape in ((batch_size, length),
                                                                                        (batch_size, length - 1))
        ]


def loss_of(output: Any) -> torch.Tensor:
    return output["loss"] if isinstance(output, Mapping) else output if torch.is_tensor(output) else output[0]


def with_loss(output: Any, loss: torch.Tensor) -> Any:
    if isinstance(output, MutableMapping):
        output["loss"] = loss
        return output
    return loss if torch.is_tensor(output) else (loss, *output[1:])


@torch.compiler.disable(recursive=False)
def loss_of_slice(loss_function: Callable, current: ModelLoss | None, args: tuple, kwargs: dict) -> Any:
    """Call a model's loss_function with shift_labels, in tiles if it can be. Without labels it gives 0, not NaN."""
    if current is not None:
        current.used_loss_function = True
    if "shift_labels" not in inspect.signature(loss_function).parameters:
        if current is not None and kwargs.get("shift_labels") is not None:
            current.trust_own_function()
        return loss_function(*args, **kwargs)
    labels = args[1] if len(args) > 1 else kwargs.get("labels")
    if current is not None:
        current.complete_arguments(labels, kwargs)
    loss = call_loss_function(loss_function, *args, **kwargs)
    counted = kwargs.get("shift_labels")
    if counted is None and torch.is_tensor(labels):
        counted = labels[..., 1:]
    if counted is None or not torch.is_tensor(loss):
        return loss
    labelled = (counted != kwargs.get("ignore_index", IGNORE_INDEX)).any()
    return torch.where(labelled.to(loss.device), loss, 0.0)
