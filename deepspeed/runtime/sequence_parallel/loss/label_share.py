# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Counts the tokens that have labels. A step without any has a loss of 0, which looks like no fault."""

import logging
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import log_dist, log_dist_once

from ..context import SequenceContext
from ..data.keys import IGNORE_INDEX, tokens_of

# Steps between two looks, after 1, 2, 4 and so on. Each waits for the device.
_LONGEST_GAP = 64


class LabelShare:
    """Between looks it only adds numbers, on the device where they are."""

    def __init__(self) -> None:
        self._forwards: list[torch.Tensor] = []
        self._steps: list[torch.Tensor] = []
        self._count, self._labelled, self._tokens = 0, 0.0, 0.0

    def count(self, context: SequenceContext | None, inputs: dict, weight: torch.Tensor | float | None) -> None:
        """One training forward, of a slice or a whole batch. Fillers and batches without labels weigh 0."""
        labels = inputs["shift_labels"] if inputs.get("shift_labels") is not None else inputs.get("labels")
        if not torch.is_tensor(labels) or labels.shape != getattr(tokens_of(inputs), "shape", ())[:2]:
            return
        mask: Any = inputs.get("attention_mask") if context is None else context.attention_mask
        slices = 1 if context is None or context.group is None else context.group.size()
        labelled = (labels != IGNORE_INDEX).sum().float()
        is_by_token = torch.is_tensor(mask) and mask.ndim == 2
        tokens = (mask != 0).sum().to(labelled, non_blocking=True) / slices if is_by_token else labels.numel()
        counts = torch.stack((labelled, torch.zeros_like(labelled) + tokens))
        counts = counts if weight is None else counts * (weight != 0)
        self._forwards.append(torch.nn.functional.pad(counts, (0, 1), value=1))

    def after_step(self, step: int, is_report: bool) -> float | None:
        """At a look, which is a collective over all ranks, the share since the last report."""
        zeros = torch.zeros(3, device=get_accelerator().current_device_name())
        self._steps.append(sum((counts.to(zeros, non_blocking=True) for counts in self._forwards), zeros))
        self._forwards, self._count = [], self._count + 1
        if not is_report and self._count & (self._count - 1) and self._count % _LONGEST_GAP:
            return None
        dist.all_reduce(counts := torch.stack(self._steps))
        self._steps, (labelled, tokens, forwards) = [], counts.cpu().unbind(1)
        if not forwards.any():
            return None
        totals = self._labelled + float(labelled.sum()), self._tokens + float(tokens.sum())
        self._labelled, self._tokens = (0.0, 0.0) if is_report else totals
        share = totals[0] / max(totals[1], 1)
        log_dist(f"step={step} {share:.1%} of the tokens have labels.", ranks=[0])
        if ((labelled == 0) & (forwards > 0)).any():
            log_dist_once(
                f"A whole optimizer step had no labels: every one was {IGNORE_INDEX}. Its loss is 0, and it taught "
                "the model nothing. Check the chat template and the masking of prompts, and that truncation leaves "
                "the answers in.",
                ranks=[0],
                level=logging.WARNING)
        return share
