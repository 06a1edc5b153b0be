# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The cross entropy of lazy logits, in tiles.

Shapes: N labelled tokens in the batch, T tokens in a tile, D the hidden size, V the vocabulary size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models

from ..data.keys import IGNORE_INDEX
from .lazy_logits import LogitsRecipe, recipe_of
from .tiled_call import TiledCall, recomputed, summed


@torch.compiler.disable(recursive=False)
def call_loss_function(loss_function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """What a model's loss_function returns. transformers' own is worked out in tiles."""
    recipe = recipe_of(args[0] if args else kwargs.get("logits"))
    if recipe is None or not models.is_stock_loss(loss_function):
        return loss_function(*args, **kwargs)
    return _cross_entropy(recipe, *models.stock_loss_arguments(*args, **kwargs))


@torch.compiler.disable
def _cross_entropy(recipe: LogitsRecipe, labels_Bs: torch.Tensor, ignore_index: int,
                   divisor: torch.Tensor | int | None) -> torch.Tensor:
    call, tensors, _, count = _on_labelled_tokens(recipe, labels_Bs, ignore_index)
    total = -summed(call, tensors)
    return total / (count or 1 if divisor is None else torch.as_tensor(divisor).to(total.device))


@torch.compiler.disable
def label_log_probs(logits_BsV: torch.Tensor, labels_Bs: torch.Tensor, temperature: float) -> torch.Tensor:
    """In float32, and 0 where there is no label."""

    def tempered(logits: torch.Tensor) -> torch.Tensor:
        return logits if temperature == 1 else logits.float() / temperature

    if (recipe := recipe_of(logits_BsV)) is None:
        return -nn.functional.cross_entropy(tempered(logits_BsV).float().flatten(0, 1),
                                            labels_Bs.flatten().to(logits_BsV.device, torch.long),
                                            reduction="none").view_as(labels_Bs)
    call, tensors, indices_N, _ = _on_labelled_tokens(recipe.then(tempered), labels_Bs, IGNORE_INDEX)
    found_N = recomputed(call, tensors)[0]
    return found_N.new_zeros(labels_Bs.numel()).index_copy(0, indices_N, found_N).view_as(labels_Bs)


def _on_labelled_tokens(recipe: LogitsRecipe, labels_Bs: torch.Tensor,
                        ignore_index: int) -> tuple[TiledCall, list[torch.Tensor], torch.Tensor, int]:
    """The call that gives their log-probabilities, its tensors, the indices that it covers, and the labels' count."""
    hidden_ND = recipe.hidden_BSD.flatten(0, 1)
    labels_N = labels_Bs.flatten().to(hidden_ND.device, torch.long)
    if len(labels_N) != len(hidden_ND):
        raise ValueError(f"There are {len(labels_N)} labels for the logits of {len(hidden_ND)} tokens. Leave out "
                         "logits_to_keep when you pass labels.")
    # One host sync, which spares the head all prompts and padding.
    indices_N = (labels_N != ignore_index).nonzero()[:, 0]
    if (count := len(indices_N)) < 0.9 * len(labels_N):
        hidden_ND, labels_N = hidden_ND.index_select(0, indices_N), labels_N[indices_N]
    else:
        # So few are not worth a copy of the hidden states.
        indices_N = torch.arange(len(labels_N), device=labels_N.device)
    project = recipe.call.function

    def on_tile(hidden_1TD: torch.Tensor, labels_1T: torch.Tensor) -> torch.Tensor:
        return tile_log_probs(project(hidden_1TD), labels_1T, ignore_index)

    return recipe.call.of(on_tile, hidden_ND), [hidden_ND[None], labels_N[None], *recipe.weights], indices_N, count


def tile_log_probs(logits_1TV: torch.Tensor, labels_1T: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """In float32, and 0 where there is no label."""
    ignored_1T = labels_1T == ignore_index
    return _LogProb.apply(logits_1TV, labels_1T.masked_fill(ignored_1T, 0)).masked_fill(ignored_1T, 0)


class _LogProb(torch.autograd.Function):
    """Backward works in the one buffer that forward saved, where cross_entropy needs three. It can run only once."""

    @staticmethod
    def forward(ctx: Any, logits_1TV: torch.Tensor, labels_1T: torch.Tensor) -> torch.Tensor:
        log_probs_1TV = logits_1TV.log_softmax(2, dtype=torch.float32)
        ctx.save_for_backward(log_probs_1TV, labels_1T)
        return log_probs_1TV.gather(2, labels_1T[..., None])[..., 0]

    @staticmethod
    def backward(ctx: Any, grad_1T: torch.Tensor) -> tuple[torch.Tensor, None]:
        log_probs_1TV, labels_1T = ctx.saved_tensors
        grad_1T1 = grad_1T[..., None]
        return log_probs_1TV.exp_().mul_(-grad_1T1).scatter_add_(2, labels_1T[..., None], grad_1T1), None
