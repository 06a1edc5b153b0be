# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The oracle: one process of plain PyTorch on the whole sequence, and how far an engine's step is from it.

Steps use SGD, because Adam hides a wrong gradient scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

import deepspeed

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

# In fp32. Right runs give about 1e-6.
TOLERANCE = 1e-4
# For ds_verify. A large step keeps the rounding of the weights out of the update. See relative_errors for the floor.
LEARNING_RATE, FLOOR = 1024.0, 1e-2

Weights = dict[str, torch.Tensor]
Batch = dict[str, torch.Tensor]
# Takes a model or an engine, and a batch.
LossFunction = Callable[..., torch.Tensor]


@dataclass
class Step:
    """What one optimizer step did: each micro-batch's loss, and how far each parameter moved."""
    losses: list[float]
    update: Weights
    grad_norm: float | None


def whole_weights(model: nn.Module) -> Weights:
    """A float32 copy of every parameter, on the CPU. Collective if the model is sharded."""
    weights = {}
    for name, param in model.named_parameters():
        with deepspeed.zero.GatheredParameters(param):
            weights[name] = param.detach().to("cpu", torch.float32, copy=True)
    return weights


def model_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    """The loss that a transformers model, or an engine around one, computes from the batch's labels."""
    return model(**batch).loss


def labelled_tokens(batch: Batch) -> int:
    """How many of the [batch_size, length] labels count after the causal shift. One for each sample needs none."""
    labels = batch["labels"]
    return int(((labels[:, 1:] if labels.ndim > 1 else labels) != -100).sum())


def token_mean(model: nn.Module, batches: list[Batch]) -> torch.Tensor:
    """The loss in which every labelled token of `batches` weighs the same."""
    counts = list(map(labelled_tokens, batches))
    terms = [model(**batch).loss * count for batch, count in zip(batches, counts, strict=True) if count]
    return sum(terms[1:], terms[0]) / sum(counts)


def plain_step(model: nn.Module,
               batches: list,
               loss_of: LossFunction = model_loss,
               *,
               clip: float = 0.0,
               lr: float = 1.0,
               weights: list[int] | None = None) -> Step:
    """One SGD step of plain PyTorch on the mean of the batches' losses. It changes `model`.

    Args:
        clip: the largest gradient norm, or 0 for no clipping.
        weights: of each batch in the mean. By default they weigh the same.
    """
    before, weights = whole_weights(model), weights or [1] * len(batches)
    losses = [loss_of(model, batch) for batch in batches]
    terms = [loss * weight for loss, weight in zip(losses, weights, strict=True)]
    (sum(terms[1:], terms[0]) / sum(weights)).backward()
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
    torch.optim.SGD(model.parameters(), lr=lr).step()
    model.zero_grad()
    return Step([loss.item() for loss in losses], _moved(before, model), grad_norm.item())


def engine_step(engine: DeepSpeedEngine,
                batches: Iterable,
                loss_of: LossFunction = model_loss,
                backward: Callable[[torch.Tensor], object] | None = None) -> Step:
    """One optimizer step of `engine`, with a micro-step for each batch. Collective.

    Args:
        backward: takes the place of engine.backward.
    """
    before = whole_weights(engine.module)
    losses = []
    for batch in batches:
        loss = loss_of(engine, batch)
        (backward or engine.backward)(loss)
        engine.step()
        losses.append(loss.item())
    grad_norm = engine.get_global_grad_norm()
    return Step(losses, _moved(before, engine.module), None if grad_norm is None else float(grad_norm))


def relative_errors(got: Weights, want: Weights, *, floor: float = 0.0) -> dict[str, float]:
    """For each name in either. It is infinite for a tensor that is missing, misshapen or NaN.

    Args:
        floor: a tensor counts as at least this share of the usual size. Some gradients, such as that of a key's bias,
            are zero but for rounding.
    """
    usual = math.sqrt(
        sum(float(tensor.double().square().sum())
            for tensor in want.values()) / max(1, sum(map(torch.numel, want.values()))))

    def error(name: str) -> float:
        if name not in got or name not in want or got[name].shape != want[name].shape:
            return math.inf
        distance = float((got[name] - want[name]).norm())
        size = max(float(want[name].norm()), floor * usual * math.sqrt(want[name].numel()))
        return 0.0 if distance == 0 else distance / size if size > 0 and math.isfinite(distance) else math.inf

    return {name: error(name) for name in {**want, **got}}


def _moved(before: Weights, model: nn.Module) -> Weights:
    return {name: before[name] - after for name, after in whole_weights(model).items()}
