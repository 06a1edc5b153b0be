# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The engine's loader, which weights each batch by its share of an accumulation window's tokens."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from deepspeed import comm as dist

from .batch import Slice
from .inputs import WINDOW_PLACE, WindowPlace
from .loader import Ready, UlyssesSPDataLoaderAdapter
from .loss import IGNORE_INDEX, LOSS_WEIGHT


class ShardLoader(UlyssesSPDataLoaderAdapter):
    """What engine.shard_loader returns. It reads one window ahead, to count the window's tokens.

    Args:
        shifts: the model predicts the next token.
        window: gives the number of accumulation steps, which a script may change.
    """

    _keeps_labels = True

    def __init__(self, dl: Any, group: Any, device: Any, *, shifts: bool, window: Callable[[], int]) -> None:
        rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        super().__init__(dl, rank, group, size, device, with_other_replicas=True)
        self._shifts, self._window = shifts, window

    # The engine reaches these two through its training_dataloader.
    @property
    def data_sampler(self) -> Any:
        return self.dl.data_sampler

    @property
    def post_process_func(self) -> Callable | None:
        return self.dl.post_process_func

    @post_process_func.setter
    def post_process_func(self, function: Callable | None) -> None:
        self.dl.post_process_func = function

    def _find_everyone(self) -> Any:
        return dist.get_world_group()

    def _annotated(self, steps: Iterator[Ready]) -> Iterator[Ready]:
        replicas = dist.get_world_size() // self.sp_world_size
        while window := list(itertools.islice(steps, self._window())):
            # The engine averages over the replicas and over a full window.
            per_token = replicas * self._window() / max(sum(ready.step.all_tokens for ready in window), 1)
            for index, ready in enumerate(window):
                inputs, made = ready.step.slice
                counted = inputs.get("shift_labels", inputs.get("labels"))
                labels = -1 if counted is None else int((counted != IGNORE_INDEX).sum())
                added = {
                    LOSS_WEIGHT: torch.tensor(per_token * ready.step.own_tokens, dtype=torch.float32, device="cpu"),
                    WINDOW_PLACE: torch.tensor(WindowPlace(index, len(window), labels), device="cpu")
                }
                yield ready._replace(step=ready.step._replace(slice=Slice({**inputs, **added}, made)))
