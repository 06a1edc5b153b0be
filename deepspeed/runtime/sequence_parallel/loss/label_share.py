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
        self._count = 0

    def count(self, context: SequenceContext | None, inputs: dict) -> None:
        """One training forward, of this rank's slice."""
        labels = inputs["shift_labels"] if inputs.get("shift_labels") is not None else inputs.get("labels")
        if not torch.is_tensor(labels) or labels.shape != tokens_of(inputs).shape[:2]:
            return
        mask: Any = inputs.get("attention_mask") if context is None else context.attention_mask
        slices = 1 if context is None else context.group.size()
        labelled = (labels != IGNORE_INDEX).sum().float()
        is_by_token = torch.is_tensor(mask) and mask.ndim == 2
        tokens = (mask != 0).sum().to(labelled, non_blocking=True) / slices if is_by_token else labels.numel()
        self._forwards.append(torch.stack((labelled, torch.zeros_like(labelled) + tokens)))

    def after_step(self, step: int, must_look: bool) -> float | None:
        """The share since the last look if this is one, which is a collective over all ranks."""
        zeros = torch.zeros(2, device=get_accelerator().current_device_name())
        self._steps.append(sum((counts.to(zeros, non_blocking=True) for counts in self._forwards), zeros))
        self._forwards, self._count = [], self._count + 1
        if not must_look and self._count & (self._count - 1) and self._count % _LONGEST_GAP:
            return None
        dist.all_reduce(counts := torch.stack(self._steps))
        self._steps, (labelled, tokens) = [], counts.cpu().unbind(1)
        if not tokens.any():
            return None
        share = float(labelled.sum() / tokens.sum())
        log_dist(f"step={step} {share:.1%} of the tokens have labels.", ranks=[0])
        if ((labelled == 0) & (tokens > 0)).any():
            log_dist_once(
                f"A whole optimizer step had no labels: every one was {IGNORE_INDEX}. Its loss is 0, and it taught "
                "the model nothing. Check the chat template and the masking of prompts, and that truncation leaves "
                "the answers in.",
                ranks=[0],
                level=logging.WARNING)
        return share
