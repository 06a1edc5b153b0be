# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The engine's loader, which weights each batch by its share of the labels in one optimizer step."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist

from .batch import BatchSlice
from .keys import ACCUMULATION_STEP, IGNORE_INDEX, LOSS_WEIGHT, AccumulationStep
from .loader import LoadedStep, UlyssesSPDataLoaderAdapter
from .packing import PackingSampler


class ShardLoader(UlyssesSPDataLoaderAdapter):
    """It reads all batches of an optimizer step ahead, to count their labels.

    Args:
        shifts: the model predicts the next token.
        pools: it gives one result for each sample, and each sample counts as one label.
        accumulation_steps: gives their number, which a script may change.
    """

    _keeps_labels = True

    def __init__(self, dl: Iterable, group: ProcessGroup | None, device: torch.device, *, shifts: bool, pools: bool,
                 accumulation_steps: Callable[[], int]) -> None:
        rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        if isinstance(sampler := getattr(dl, "batch_sampler", None), PackingSampler):
            sampler.set_sequence_parallel_size(size, shard=True)
        super().__init__(dl, rank, group, size, device, with_other_replicas=True)
        self._shifts, self._pools, self._accumulation_steps = shifts, pools, accumulation_steps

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

    def _widest_sync_group(self) -> ProcessGroup:
        return dist.get_world_group()

    def _with_weights(self, steps: Iterator[LoadedStep]) -> Iterator[LoadedStep]:
        replicas = dist.get_world_size() // self.sp_world_size
        while batches := list(itertools.islice(steps, self._accumulation_steps())):
            # The engine averages over the replicas and over the accumulation steps.
            per_token = replicas * self._accumulation_steps() / max(sum(loaded.step.all_tokens
                                                                        for loaded in batches), 1)
            for index, loaded in enumerate(batches):
                inputs, made = loaded.step.slice
                counted = inputs.get("shift_labels", inputs.get("labels"))
                labels = -1 if counted is None else int((counted != IGNORE_INDEX).sum())
                added = {
                    LOSS_WEIGHT: torch.tensor(per_token * loaded.step.own_tokens, dtype=torch.float32, device="cpu"),
                    ACCUMULATION_STEP: torch.tensor(AccumulationStep(index, len(batches), labels), device="cpu")
                }
                first, position = batches[0], loaded.position
                if index < len(batches) - 1:
                    # The weights need the whole window, so a resume reads it from its start.
                    position = dict(first.position,
                                    steps=first.position["steps"] - 1,
                                    skip=index + 1,
                                    checksum=position["checksum"])
                yield loaded._replace(step=loaded.step._replace(slice=BatchSlice({
                    **inputs,
                    **added
                }, made)),
                                      position=position,
                                      first_of_window=first)
