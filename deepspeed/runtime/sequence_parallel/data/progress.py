# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where training stands in the loaders of engine.shard_loader, for a checkpoint to save and to restore.

It is the last batch that a backward has reached, so loaders for evaluation and batches read ahead do not count.
"""

import itertools
import logging
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from deepspeed.utils import log_dist, logger

OPT_OUT = "To find your place yourself, pass resume=False to shard_loader."
# Of those that have been drawn and not trained on.
_REMEMBERED = 4096
_numbers = itertools.count()


@dataclass
class Epoch:
    """One pass through a loader.

    Attributes:
        identity: what tells a later run that a pass is the same one.
        documents: the keys of those that this rank has read, in their order.
        seen: the keys of all that it leaves out, having been resumed in another shape.
        generators: the states of the loader's own, once it has ended.
        steps: how many have been yielded, those before a resume included.
        drawn: how many of them in this run.
        held: by their count, a tensor of each of those that the script still has.
        ahead: how many the script has had in hand at a backward, at most. 0 before the first.
        gap: how many it has discarded in a row, at most.
        may_discard: after a resume, how many it may discard before the first backward. -1 once the script has turned
            out to find its place itself, so that this pass's batches are the wrong ones.
        has_tried: a checkpoint's position has been used for it, whether or not that made it `is_resumed`.
    """
    identity: dict[str, Any]
    documents: array = field(default_factory=lambda: array("q"))
    seen: torch.Tensor | None = None
    generators: list[torch.Tensor] | None = None
    steps: int = 0
    drawn: int = 0
    held: WeakValueDictionary[int, torch.Tensor] = field(default_factory=WeakValueDictionary)
    ahead: int = 0
    gap: int = 0
    may_discard: int | None = None
    has_ended: bool = False
    is_counted: bool = False
    has_tried: bool = False
    is_resumed: bool = False

    def is_kept_whole(self) -> bool:
        """As by itertools.cycle, which would then repeat only what follows a resume."""
        return len(self.held) == self.drawn > self.ahead + 2


class Mark(NamedTuple):
    """A place between two batches: the loader's position, and the steps and this rank's documents up to there."""
    position: dict
    steps: int
    documents: int


class _Batch(NamedTuple):
    epoch: Epoch
    before_window: Mark
    after: Mark
    is_last: bool
    drawn: int

    def ends_epoch(self) -> bool:
        """Any that follow it have been discarded, unless the script reads ahead."""
        return self.epoch.has_ended and (self.after.steps == self.epoch.steps or self.epoch.ahead == 1)


class TrainingProgress:
    """One engine's. No method communicates.

    Attributes:
        epochs: how many passes have been trained to their end, or left for another.
        saved: a checkpoint's state, until a batch is trained.
    """

    def __init__(self) -> None:
        self.epochs = 0
        self.saved: dict[str, Any] | None = None
        self._drawn: dict[int, _Batch] = {}
        self._trained: _Batch | None = None
        self._is_mixed = False
        # The greatest `ahead` and `gap` of earlier epochs and runs.
        self._habits = 0, 0

    def drawn(self, epoch: Epoch, before_window: Mark, after: Mark, is_last: bool) -> int:
        """A number for the batch to carry to `trained`."""
        epoch.drawn += 1
        self._drawn[number := next(_numbers)] = _Batch(epoch, before_window, after, is_last, epoch.drawn)
        if len(self._drawn) > _REMEMBERED:
            del self._drawn[next(iter(self._drawn))]
        return number

    def ended(self, epoch: Epoch) -> None:
        epoch.has_ended = True
        if self._trained is not None and self._trained.epoch is epoch and self._trained.ends_epoch():
            self._count(epoch)
        elif epoch.is_resumed and not epoch.drawn:
            self._count(epoch)
            self.saved = None
        elif not epoch.ahead and not epoch.is_resumed:
            # It was for evaluation, or the script keeps the batches, and only it can know its place in them.
            self._drawn = {number: batch for number, batch in self._drawn.items() if batch.epoch is not epoch}

    def trained(self, number: int) -> None:
        """Raises RuntimeError if the script does not take the batches after a resume as it did before."""
        saved, earlier, batch = self.saved, self._trained, self._drawn.get(number)
        self.saved, self._trained = None, batch
        if batch is None:
            if earlier and earlier.epoch.is_resumed and earlier.epoch.has_ended and earlier.epoch.is_kept_whole():
                raise RuntimeError(f"This script repeats batches that it has kept of a resumed epoch. {OPT_OUT}")
            return
        epoch = batch.epoch
        if not epoch.ahead and epoch.may_discard is not None and batch.drawn - 1 > epoch.may_discard:
            raise RuntimeError("shard_loader has gone on from the checkpoint's position, but this script skips or "
                               f"keeps batches too. Remove that. {OPT_OUT}")
        if saved is not None and "position" in saved and not (saved["is_last"] or epoch.has_tried):
            log_dist(
                "The checkpoint was saved in the middle of an epoch, and this is another, so the loader has not "
                "gone on from there. Begin the loop at engine.completed_epochs, with gradients enabled.",
                ranks=[0],
                level=logging.WARNING)
        self._drawn = {
            key: other
            for key, other in self._drawn.items() if key >= number or other.epoch is not epoch and other.epoch.ahead
        }
        if earlier is not None and earlier.epoch is not epoch:
            self._is_mixed = bool(epoch.ahead)
            self._count(earlier.epoch)
        elif earlier is not None:
            epoch.gap = max(epoch.gap, batch.drawn - earlier.drawn - 1)
        epoch.ahead = max(epoch.ahead, epoch.drawn - batch.drawn + 1)
        if batch.is_last or batch.ends_epoch():
            self._count(epoch)

    def _count(self, epoch: Epoch) -> None:
        self.epochs += not epoch.is_counted
        epoch.is_counted = True
        self._habits = max(self._habits[0], epoch.ahead), max(self._habits[1], epoch.gap)

    def state(self) -> dict[str, Any]:
        if self.saved is not None or (batch := self._trained) is None:
            return self.saved or dict(epochs=self.epochs)
        if self._is_mixed:
            logger.warning("Batches of several loaders are trained on in turn, so the checkpoint has no position for "
                           "them. Put each one's state_dict() in client_state.")
            return dict(epochs=self.epochs)
        epoch = batch.epoch
        state = dict(epochs=self.epochs, identity=epoch.identity, generators=epoch.generators)
        if batch.ends_epoch() or epoch.is_kept_whole():
            return state
        documents = torch.empty(0, dtype=torch.int64, device="cpu")
        if batch.after.documents:
            documents = torch.frombuffer(epoch.documents[:batch.after.documents], dtype=torch.int64)
        return dict(state,
                    position=tuple(batch.after),
                    before_window=tuple(batch.before_window),
                    documents=documents,
                    seen=epoch.seen,
                    ahead=max(epoch.ahead, self._habits[0]),
                    gap=max(epoch.gap, self._habits[1]),
                    is_last=batch.is_last,
                    is_counted=epoch.is_counted)

    def restore(self, state: dict[str, Any] | None, shared_out: list[dict[str, Any]]) -> None:
        self._drawn, self._trained, self._is_mixed, self.saved = {}, None, False, None
        if state is not None:
            self.epochs, self.saved = state["epochs"], state if "identity" in state else None
        if self.saved is not None and "position" in self.saved:
            self._habits = self.saved["ahead"], self.saved["gap"]
            # In the order of those before the window, and then those in it.
            parts = [(other["documents"], Mark(*other["before_window"]).documents) for other in shared_out
                     if "position" in other]
            before, inside = ([keys[:count] for keys, count in parts], [keys[count:] for keys, count in parts])
            documents = torch.cat([self.saved["documents"][:0], *before, *inside])
            self.saved.update(documents=documents,
                              if_stepped=None,
                              position=tuple(Mark(*self.saved["position"])._replace(documents=len(documents))),
                              before_window=tuple(
                                  Mark(*self.saved["before_window"])._replace(documents=sum(map(len, before)))))

    def begin_window_again(self, unless_stepped: bool) -> None:
        if (saved := self.saved) is not None and "position" in saved:
            self.epochs -= saved["is_counted"]
            mark = Mark(*saved["before_window"])
            self.saved = dict(saved,
                              position=tuple(mark),
                              documents=saved["documents"][:mark.documents],
                              epochs=self.epochs,
                              is_last=False,
                              is_counted=False,
                              if_stepped=saved if unless_stepped else None)

    def stepped(self) -> None:
        """After each optimizer step."""
        if self.saved is not None and (saved := self.saved.get("if_stepped")) is not None:
            self.saved, self.epochs = saved, saved["epochs"]
