# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""engine.shard_loader's result: it tells the engine of each batch, and goes on where a loaded checkpoint was."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.comm.errors import propagate_errors
from deepspeed.runtime.hf_internals import loaders as hf_loaders
from deepspeed.utils import log_dist

from . import source
from .accumulation import ShardLoader
from .batch import BatchSlice, ShardedBatch
from .exchange import gather
from .keys import ACCUMULATION_STEP, AccumulationStep
from .loader import LoadedStep
from .progress import Epoch, Mark, TrainingProgress, allowing_for_skips
from .seen import Unseen, documents_of

_warn = functools.partial(log_dist, ranks=[0], level=logging.WARNING)


class ResumingLoader(ShardLoader):
    """If the ranks, the loader and its first batch are as they were, it goes to the saved position. Otherwise it
    reads the epoch from its start, and leaves out the documents that were trained on.

    Args:
        is_training: gives the model's flag of that name.
    """

    def __init__(self, dl: Iterable, *args: Any, progress: TrainingProgress, is_training: Callable[[], bool],
                 **kwargs: Any) -> None:
        super().__init__(dl, *args, **kwargs)
        self._progress, self._is_training = progress, is_training
        self._current = Epoch({})
        self._unseen: Unseen | None = None
        self._gather = functools.partial(gather, group=self._sync_group)

    def load_state_dict(self, state: dict) -> None:
        saved = self._progress.saved or {}
        if "position" in saved and saved["identity"]["shape"][:2] != self._shape()[:2]:
            # The script's own state is for the ranks that saved it, and the checkpoint's is for any.
            state = dict(self._epoch_start(), epoch=state["epoch"], size=self.sp_world_size)
            super().load_state_dict(state)
            self._resuming = False
        else:
            super().load_state_dict(state)

    def _shape(self) -> tuple:
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(self.dl)
        return dist.get_world_size(), self.sp_world_size, length, len(source.random_state(self.dl)["own"])

    def _shard(self, batch: object) -> ShardedBatch:
        sharded = super()._shard(batch)
        return sharded._replace(documents=[document.key for document in documents_of(batch, self._pools)])

    def _epoch_steps(self, start: dict) -> Iterator[LoadedStep]:
        self._unseen = None
        identity = dict(shape=self._shape(), mode=(torch.is_grad_enabled(), self._is_training()))
        saved = self._to_resume(identity) if self._progress.saved is not None else None
        self._current = epoch = Epoch(dict(identity, epoch=self._current_epoch(), is_set=self._epoch is not None))
        if saved is None or start:
            if saved is not None and start.get("checksum") == Mark(*saved["position"]).position.get("checksum"):
                self._take_over(saved, start)
            steps = super()._epoch_steps(start)
        else:
            steps = self._resumed(saved)
        total = len(self) if identity["shape"][2] is not None else None
        steps = self._marking_the_last(steps, total)
        if saved is not None and not start:
            first = list(itertools.islice(steps, 1))
            steps = allowing_for_skips(itertools.chain(first, steps), self._steps_done(saved), saved["ahead"], epoch)
        for loaded in steps:
            yield self._numbered(loaded, epoch)
        epoch.generators = source.random_state(self.dl)["own"]
        self._progress.ended(epoch)
        if self._unseen is not None and epoch.seen is not None and 2 * self._unseen.left > len(epoch.seen):
            _warn("This loader does not give the documents that were trained on before the checkpoint, so its epoch "
                  "has begun afresh. If it should have gone on, make its tokens the same in every run.")

    def _to_resume(self, identity: dict) -> dict | None:
        """The checkpoint's state, if this pass is the epoch that it was saved in. A collective."""
        saved: Any = self._progress.saved
        was, is_inside = saved["identity"], "position" in saved
        has_same_mode = was["mode"] == identity["mode"]
        # Without set_epoch, a pass after the last batch is the next epoch, though it looks the same.
        is_over = not is_inside or (saved["is_last"] and not (was["is_set"] or was["epoch"]))
        if has_same_mode and self._epoch is None and hf_loaders.epoch_of(self.dl) == 0 and was["epoch"] is not None:
            # accelerate's loader counts its epochs itself.
            source.set_epoch(self.dl, was["epoch"] + (not is_inside or saved["is_last"]))
        label = self._current_epoch()
        if has_same_mode and None not in (label, was["epoch"]) and label < was["epoch"]:
            _warn(f"The checkpoint is from epoch {was['epoch']}, and this is epoch {label}. To go on where it was "
                  "saved, begin the loop at engine.completed_epochs.")
        if all(self._gather(has_same_mode and not is_over and label == was["epoch"])):
            return saved
        if has_same_mode and saved["generators"] is not None and was["shape"] == identity["shape"]:
            source.set_generators(self.dl, saved["generators"])
        return None

    def _take_over(self, saved: dict, position: dict) -> None:
        epoch = self._current
        epoch.seen, epoch.is_resumed, epoch.is_counted = saved["seen"], True, saved["is_counted"]
        epoch.identity["first"] = saved["identity"].get("first")
        # The rest comes again, as the steps since the source's state are read.
        epoch.documents.extend(saved["documents"][:position.get("before_source", (0, 0))[1]].tolist())

    def _resumed(self, saved: dict) -> Iterator[LoadedStep]:
        position = Mark(*saved["position"]).position
        may_be_same = all(self._gather(saved["identity"]["shape"] == self._current.identity["shape"]))

        def choose(batches: Iterator) -> tuple[dict, Iterator]:
            with propagate_errors("Resuming the loader"):
                first = list(itertools.islice(batches, 1))
                is_same = may_be_same and self._keys_of(first) == saved["identity"].get("first")
            if all(self._gather(is_same)):
                self._take_over(saved, position)
                # Tokens that a collator draws at random may differ, and the samples are the same.
                start = {key: value for key, value in position.items() if key != "checksum"}
                is_stateful = start.get("source") is not None
                return start, self._batches(start) if is_stateful else itertools.chain(first, batches)
            seen = [saved["seen"]] * (saved["seen"] is not None) + self._gather(saved["documents"])
            self._current.seen, self._current.is_counted = torch.cat(seen), saved["is_counted"]
            return {}, itertools.chain(first, batches)

        return self._steps_after(position["random"] if may_be_same else None, {}, choose)

    def _keys_of(self, batches: list) -> list[int]:
        return [document.key for batch in batches for document in documents_of(batch, self._pools)]

    def _steps_done(self, saved: dict) -> int:
        """How many of this job's a script that counts them itself would skip. It needs the first to have been read."""
        epoch, steps = self._current, Mark(*saved["position"]).steps
        if epoch.is_resumed:
            return steps
        epoch.is_resumed = self._unseen is not None and epoch.seen is not None and self._unseen.left < len(epoch.seen)
        world, size = saved["identity"]["shape"][:2]
        return epoch.is_resumed * steps * (world // size) // (dist.get_world_size() // self.sp_world_size)

    def _steps_from(self, start: dict, batches: Iterator) -> Iterator[LoadedStep]:
        epoch, before = self._current, start.get("before_source", (0, 0))
        if "first" not in epoch.identity:
            batches = self._noting_the_first(batches, epoch)
        if epoch.seen is not None:
            batches = self._unseen = Unseen(batches, epoch.seen, self._pools, self._gather, dist.get_rank())
        steps = before[0]
        for loaded in super()._steps_from(start, batches):
            count, position = len(epoch.documents), loaded.position
            if epoch.seen is not None:
                # The source's own state would not say which documents are still to be left out.
                position = dict(position, source=None, steps=steps + 1)
            before = (steps, count) if position["steps"] == 1 else before
            epoch.documents.extend(loaded.step.documents)
            position = dict(position, before_source=before)
            yield loaded._replace(position=position, counts=(steps := steps + 1, count, len(epoch.documents)))

    def _noting_the_first(self, batches: Iterator, epoch: Epoch) -> Iterator:
        for batch in batches:
            if "first" not in epoch.identity:
                epoch.identity["first"] = self._keys_of([batch])
            yield batch

    def _marking_the_last(self, steps: Iterator[LoadedStep], total: int | None) -> Iterator[LoadedStep]:
        """It reads ahead only where the epoch is expected to end, since a batch may depend on the last update."""
        loaded, epoch = next(steps, None), self._current
        while loaded is not None:
            if total is None or (loaded.counts[0] < total and epoch.seen is None):
                yield loaded
                loaded = next(steps, None)
                continue
            if (following := next(steps, None)) is None:
                epoch.generators = source.random_state(self.dl)["own"]
            yield loaded._replace(ends_epoch=following is None)
            loaded = following

    def _numbered(self, loaded: LoadedStep, epoch: Epoch) -> LoadedStep:
        inputs, made = loaded.step.slice
        epoch.steps, _, documents = loaded.counts
        first: Any = loaded.first_of_window
        before = dict(first.position, steps=first.position["steps"] - 1, skip=0)
        del before["checksum"]
        number = self._progress.drawn(epoch, Mark(before, first.counts[0] - 1, first.counts[1]),
                                      Mark(loaded.position, epoch.steps, documents), loaded.ends_epoch)
        step = AccumulationStep(*inputs[ACCUMULATION_STEP].tolist())._replace(number=number)
        inputs = {**inputs, ACCUMULATION_STEP: torch.tensor(step, device="cpu")}
        return loaded._replace(step=loaded.step._replace(slice=BatchSlice(inputs, made)))
