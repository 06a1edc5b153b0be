# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""engine.shard_loader's result: it tells the engine of each batch, and goes on where a loaded checkpoint was."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy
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
from .progress import OPT_OUT, Epoch, Mark, TrainingProgress
from .seen import Unseen, documents_of

# The steps after which a resume that has met no known document says so.
_PATIENCE = 16
_DISCARDED = 8
_warn = functools.partial(log_dist, ranks=[0], level=logging.WARNING)


class ResumingLoader(ShardLoader):
    """If the ranks, the loader and its first batch are as they were, it goes to the saved position. Otherwise it
    reads the epoch from its start, and leaves out the documents that were trained on.

    Args:
        resumes: whether it does.
        is_training: gives the model's flag of that name.
    """

    def __init__(self, dl: Iterable, *args: Any, progress: TrainingProgress, resumes: bool,
                 is_training: Callable[[], bool], **kwargs: Any) -> None:
        super().__init__(dl, *args, **kwargs)
        self._progress, self._resumes, self._is_training = progress, resumes, is_training
        self._current = Epoch({})
        self._unseen: Unseen | None = None
        self._gather = functools.partial(gather, group=self._sync_group)

    def load_state_dict(self, state: dict) -> None:
        saved = self._progress.saved or {}
        if self._resumes and "position" in saved and saved["identity"]["shape"][:2] != self._shape()[:2]:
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
        identity = dict(shape=self._shape(), has_grad=torch.is_grad_enabled(), is_training=self._is_training())
        saved = self._to_resume(identity) if self._progress.saved is not None and self._resumes else None
        identity.update(epoch=self._current_epoch(), is_set=self._epoch is not None)
        self._begin(identity, has_tried=saved is not None or bool(start) or not self._resumes)
        if saved is not None and start and start.get("checksum") == Mark(*saved["position"]).position.get("checksum"):
            self._take_over(saved, start)
        steps = self._resumed(saved, identity) if saved is not None and not start else self._marking_the_last(
            super()._epoch_steps(start))
        for loaded in steps:
            yield self._numbered(loaded, self._current)
            if self._current.drawn == _PATIENCE:
                self._warn_unless_known()
        if self._current.drawn < _PATIENCE:
            self._warn_unless_known()
        self._current.generators = source.random_state(self.dl)["own"]
        self._progress.ended(self._current)

    def _begin(self, identity: dict, has_tried: bool = True) -> None:
        self._current, self._unseen = Epoch(dict(identity), has_tried=has_tried), None

    def _has_left_out_any(self) -> bool:
        return self._unseen is not None and self._current.seen is not None and self._unseen.left < len(
            self._current.seen)

    def _warn_unless_known(self) -> None:
        if self._unseen is not None and self._unseen.left and self._current.ahead and not self._has_left_out_any():
            _warn("This loader has given none of the documents that were trained on before the checkpoint, so its "
                  "epoch has begun afresh. If it should have gone on, make a document's tokens the same in every run.")

    def _to_resume(self, identity: dict) -> dict | None:
        """The checkpoint's state, if this pass is the epoch that it was saved in. A collective."""
        saved: Any = self._progress.saved
        was, is_inside = saved["identity"], "position" in saved
        is_other_data = was["shape"][:2] == identity["shape"][:2] and was["shape"] != identity["shape"]
        evaluates = (was["has_grad"] > identity["has_grad"]) or (is_other_data
                                                                 and was["is_training"] > identity["is_training"])
        # Without set_epoch, a pass after the last batch is the next epoch, though it looks the same.
        is_over = not is_inside or (saved["is_last"] and not (was["is_set"] or was["epoch"]))
        if not evaluates and self._epoch is None and hf_loaders.epoch_of(self.dl) == 0 and was["epoch"] is not None:
            # accelerate's loader counts its epochs itself.
            source.set_epoch(self.dl, was["epoch"] + (not is_inside or saved["is_last"]))
        if all(self._gather(not (evaluates or is_over) and self._current_epoch() == was["epoch"])):
            return saved
        if not evaluates and saved["generators"] is not None and was["shape"] == identity["shape"]:
            source.set_generators(self.dl, saved["generators"])
        return None

    def _take_over(self, saved: dict, position: dict) -> None:
        epoch = self._current
        epoch.seen, epoch.is_resumed, epoch.is_counted = saved["seen"], True, saved["is_counted"]
        epoch.identity["first"] = saved["identity"].get("first")
        # The rest comes again, as the steps since the source's state are read.
        epoch.documents.extend(saved["documents"][:position.get("before_source", (0, 0))[1]].tolist())

    def _resumed(self, saved: dict, identity: dict) -> Iterator[LoadedStep]:
        """A script that draws many more batches without training than it ever has is skipping to its place. It then
        gets the epoch's own batches, as if nothing had been resumed."""
        position = Mark(*saved["position"]).position
        may_be_same = all(self._gather(saved["identity"]["shape"] == identity["shape"]))
        random = position["random"] if may_be_same else None
        fresh = self.dl.state_dict() if hf_loaders.keeps_state(self.dl) else None
        is_one_shot = any(self._gather(isinstance(self.dl, Iterator) and fresh is None))

        def read(choose: Callable[[Iterator], tuple[dict, Iterator]], again: bool) -> Iterator[LoadedStep]:
            if again:
                self._begin(identity)
                if identity["epoch"] is not None:
                    source.set_epoch(self.dl, identity["epoch"])
            steps = self._marking_the_last(self._steps_after(random, dict(source=fresh if again else None), choose))
            first = list(itertools.islice(steps, 1))
            return itertools.chain(first, steps)

        steps = read(functools.partial(self._choose, saved, may_be_same), again=False)
        if self._current.is_resumed and any(self._gather(self._is_reordered(saved))):
            if is_one_shot:
                raise ValueError("The batches come in another order than before the checkpoint, from an iterator that "
                                 f"cannot be read again. Pass a loader that can. {OPT_OUT}")
            steps = read(functools.partial(self._choose, saved, False), again=True)
        epoch, (world, size) = self._current, saved["identity"]["shape"][:2]
        epoch.is_resumed |= self._has_left_out_any()
        done = Mark(*saved["position"]).steps * (world // size) // (dist.get_world_size() // self.sp_world_size)
        kept: list[LoadedStep] = []
        usual = saved["ahead"] + saved["gap"]
        # Far fewer than `done` are discarded for another reason. A count of the script's own may be a window short.
        limit = max(usual, min(usual + _DISCARDED, done - self._accumulation_steps() - 1))
        epoch.may_discard = limit - saved["ahead"] if epoch.is_resumed else None
        while epoch.is_resumed and not epoch.ahead and len(kept) < limit:
            if (loaded := next(steps, None)) is None:
                if len(kept) < usual:
                    return
                break
            kept.append(loaded)
            yield loaded
        if kept and not epoch.ahead:
            epoch.may_discard = -1
            _warn(f"This script skips batches after a resume, so the loader counts from the epoch's start. {OPT_OUT}")
            if is_one_shot:
                yield from itertools.repeat(kept[-1], max(done - len(kept), 0))
                self._current = dataclasses.replace(epoch, may_discard=None, is_resumed=False)
                yield from kept[max(len(kept) - done, 0):]
            else:
                steps = itertools.islice(read(lambda batches: ({}, batches), again=True), len(kept), None)
        kept.clear()
        yield from steps

    def _choose(self, saved: dict, may_be_same: bool, batches: Iterator) -> tuple[dict, Iterator]:
        with propagate_errors("Resuming the loader"):
            first = list(itertools.islice(batches, 1))
            is_same = may_be_same and self._keys_of(first) == saved["identity"].get("first")
        if all(self._gather(is_same)):
            self._take_over(saved, position := Mark(*saved["position"]).position)
            start = {key: value for key, value in position.items() if key != "checksum"}
            return start, itertools.chain(first, batches) if start.get("source") is None else self._batches(start)
        seen = [saved["seen"]] * (saved["seen"] is not None) + self._gather(saved["documents"])
        self._current.seen, self._current.is_counted = torch.cat(seen), saved["is_counted"]
        return {}, itertools.chain(first, batches)

    def _is_reordered(self, saved: dict) -> bool:
        """Of the documents that have been read again. Tokens that a collator draws at random just differ."""
        was = saved["documents"].numpy()
        now = numpy.array(self._current.documents[:len(was)], dtype=numpy.int64)
        return len(now) < len(was) or bool(numpy.isin(now[now != was], was[now != was]).any())

    def _keys_of(self, batches: list) -> list[int]:
        return [document.key for batch in batches for document in documents_of(batch, self._pools)]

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

    def _marking_the_last(self, steps: Iterator[LoadedStep]) -> Iterator[LoadedStep]:
        """It reads ahead only where the epoch is expected to end, since a batch may depend on the last update."""
        loaded, epoch = next(steps, None), self._current
        total = None if epoch.identity["shape"][2] is None else len(self)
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
        epoch.held[epoch.drawn] = carried = torch.tensor(step, device="cpu")
        inputs = {**inputs, ACCUMULATION_STEP: carried}
        return loaded._replace(step=loaded.step._replace(slice=BatchSlice(inputs, made)))
