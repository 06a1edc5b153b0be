# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Per-token log-probabilities of a sequence that is split across ranks, for DPO and RL."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.hf_internals import models

from ..config import MemoryConfig
from ..data.inputs import shift_across_slices
from ..data.keys import IGNORE_INDEX, LABEL_KEYS, LOSS_WEIGHT
from ..data.tags import tag_in
from ..loss.all_reduce import SumOfShares
from ..loss.token_mean import default_group

if TYPE_CHECKING:
    from .model import ModelSettings, SequenceParallelModel


def sequence_parallel_log_probs(model: nn.Module,
                                batch: Mapping[str, Any],
                                *,
                                temperature: float = 1.0,
                                gather: bool = True) -> torch.Tensor:
    """Run `model` on `batch`, and return the log-probability that it gives to each next token.

    Index ``t`` of a sample holds that of the label at ``t + 1``, or 0 if there is none. The result is float32 and
    differentiable, and is worked out in tiles. A loss made from it is the same on every rank of the group, ready for
    ``engine.backward``. It is a collective.

    Args:
        model: an engine, or a transformers language model such as a frozen reference. It needs no set-up.
        batch: this rank's slice, with ``shift_labels`` or ``labels``, as ``engine.shard_loader`` gives it.
        temperature: divides the logits.
        gather: return the whole sequence, with the loader's padding at its end. False returns this rank's slice.

    Returns:
        A tensor of shape (batch size, sequence length), or (batch size, slice length) without ``gather``.

    Raises:
        ValueError: without labels, without a single model that predicts tokens, or for a temperature of 0 or less.
    """
    # These import torch._dynamo, which a job without sequence parallelism should not wait for.
    from deepspeed.utils.method_patching import MethodPatch

    from .attach import attach_to, language_models
    from .model import SequenceParallelModel
    from .refusals import refuse_virtual_tokens

    if not temperature > 0:
        raise ValueError(f"temperature is {temperature!r}. It must be above 0.")
    if all(batch.get(key) is None for key in LABEL_KEYS):
        raise ValueError("The batch has no labels, which say whose log-probabilities you want. Have your loader or "
                         "its collate_fn add them.")
    found = list(filter(models.predicts_next_token, language_models(model)))
    if len(found) != 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} transformers models that predict the next token. "
                         "Pass one, or its engine.")
    refuse_virtual_tokens(model)
    (language_model, ), tag = found, tag_in(batch)
    with ExitStack() as stack:
        if (attached := SequenceParallelModel.of(language_model)) is None:
            (attached, ), undo = attach_to(language_model, _settings_beside(tag.group if tag else default_group()))
            stack.callback(undo.remove)
            is_trained = torch.is_grad_enabled() and any(param.requires_grad for param in language_model.parameters())
            if is_trained and attached.settings.group is not None and attached.recomputes_adapted_layers():
                raise ValueError(
                    f"{type(model).__name__} has no engine, so its LayerAdapters last only for this call, "
                    "but activation checkpointing needs them in backward. Pass its engine, or call this "
                    "under torch.no_grad().")
        group = attached.settings.group
        if group is not None and not attached.is_slice(language_model, batch, weight=batch.get(LOSS_WEIGHT)):
            group = None
        stack.enter_context(attached.guard.guarding())
        # Inside the model's forward, since an engine sets up backward on what that returns.
        score = functools.partial(torch.compiler.disable(_score, recursive=False), attached, _targets(batch, group),
                                  temperature)
        stack.enter_context(MethodPatch(language_model, "forward", score))
        attached.scores_sequences = gather
        stack.callback(setattr, attached, "scores_sequences", False)
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        own_Bs = model(**{**inputs, "return_dict": True})["logits"]
    if not gather:
        return own_Bs
    rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    whole_BS = nn.functional.pad(own_Bs, (rank * own_Bs.shape[1], (size - 1 - rank) * own_Bs.shape[1]))
    return whole_BS if group is None else SumOfShares.apply(whole_BS, group)


def _settings_beside(group: ProcessGroup | None) -> "ModelSettings":
    """For a model beside the one that is trained, so that both take the same inputs for slices."""
    from .model import ModelSettings, SequenceParallelModel

    others = [model.settings for model in SequenceParallelModel.all() if model.settings.group is group]
    latest = others[-1] if others else ModelSettings(group)
    return replace(latest, disable_in_eval=False, memory=MemoryConfig(latest.memory.tiled_loss))


def _targets(batch: Mapping[str, Any], group: ProcessGroup | None) -> torch.Tensor:
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    if group is None:
        return models.next_tokens(batch["labels"], IGNORE_INDEX)
    return shift_across_slices(batch["labels"].to(get_accelerator().current_device_name()), group)


def _score(attached: "SequenceParallelModel", labels_Bs: torch.Tensor, temperature: float, forward: Callable, /, *args:
           Any, **kwargs: object) -> Any:
    from ..memory.tiled_loss import label_log_probs

    with attached.memory.lazy_logits():
        output = forward(*args, **kwargs)
        output["logits"] = label_log_probs(output["logits"], labels_Bs, temperature)
    return output
