# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Per-token log-probabilities of a sequence that is split across ranks, for DPO and RL."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.hf_internals import models

from .inputs import LABEL_KEYS, shift_across_slices, tag_in
from .loss import IGNORE_INDEX, LOSS_WEIGHT, SumOfShares, default_group


def sequence_parallel_log_probs(model: nn.Module,
                                batch: Mapping[str, Any],
                                *,
                                temperature: float = 1.0,
                                gather: bool = True) -> torch.Tensor:
    """Run `model` on `batch`, and return the log-probability that it gives to each next token.

    Place ``t`` of a row holds that of the label at ``t + 1``, or 0 if there is none. The result is float32 and
    differentiable, and is worked out in tiles. A loss made from it is the same on every rank of the group, ready for
    ``engine.backward``.

    Args:
        model: an engine, or a transformers language model such as a frozen reference. It needs no set-up.
        batch: this rank's slice, with ``shift_labels`` or ``labels``, as ``engine.shard_loader`` gives it.
        temperature: divides the logits.
        gather: return the whole sequence, with the loader's padding at its end. False returns this rank's slice.
    """
    # These import torch._dynamo, which a job without sequence parallelism should not wait for.
    from .model import SequenceParallelModel
    from .patches import patch_method
    from .refusals import refuse_virtual_tokens
    from .registration import attach_to, language_models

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
            settings = SequenceParallelModel.settings_in(tag.group if tag else default_group())
            (attached, ) = attach_to(language_model, settings)
            stack.callback(attached.detach)
        group = attached.settings.group
        if group is not None and not attached.takes_for_slice(language_model, batch, weight=batch.get(LOSS_WEIGHT)):
            group = None
        stack.enter_context(attached.guard.guarding())
        # Inside the model's forward, since an engine sets up backward on what that returns.
        score = functools.partial(torch.compiler.disable(_score, recursive=False), attached, _targets(batch, group),
                                  temperature)
        stack.callback(patch_method(language_model, "forward", score))
        attached.scores_sequences = gather
        stack.callback(setattr, attached, "scores_sequences", False)
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        own_Bs = model(**{**inputs, "return_dict": True})["logits"]
    if not gather:
        return own_Bs
    rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    whole_BS = nn.functional.pad(own_Bs, (rank * own_Bs.shape[1], (size - 1 - rank) * own_Bs.shape[1]))
    return whole_BS if group is None else SumOfShares.apply(whole_BS, group)


def _targets(batch: Mapping[str, Any], group: Any) -> torch.Tensor:
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    if group is None:
        return models.next_tokens(batch["labels"], IGNORE_INDEX)
    return shift_across_slices(batch["labels"].to(get_accelerator().current_device_name()), group)


def _score(attached: Any, labels_Bs: torch.Tensor, temperature: float, forward: Callable, /, *args: Any,
           **kwargs: Any) -> Any:
    from .tiled_loss import label_log_probs

    with attached.savings.lazy_logits():
        output = forward(*args, **kwargs)
        output["logits"] = label_log_probs(output["logits"], labels_Bs, temperature)
    return output
