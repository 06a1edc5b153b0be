# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where training stands in the loaders of engine.shard_loader, for a checkpoint to save and to restore.

It is the last batch that a backward has reached, so loaders for evaluation and batches read ahead do not count.
"""

import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from deepspeed.utils import logger

_Step = TypeVar("_Step")
# How many batches in a row a script may discard for reasons of its own, such as having no label.
_DISCARDED = 8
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
        ahead: how many the script has had in hand at a backward, at most. 0 before the first.
    """
    identity: dict[str, Any]
    documents: array = field(default_factory=lambda: array("q"))
    seen: torch.Tensor | None = None
    generators: list[torch.Tensor] | None = None
    steps: int = 0
    ahead: int = 0
    has_ended: bool = False
    is_counted: bool = False
    is_resumed: bool = False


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

    def drawn(self, epoch: Epoch, before_window: Mark, after: Mark, is_last: bool) -> int:
        """A number for the batch to carry to `trained`."""
        self._drawn[number := next(_numbers)] = _Batch(epoch, before_window, after, is_last)
        return number

    def ended(self, epoch: Epoch) -> None:
        epoch.has_ended = True
        if epoch.ahead or (epoch.is_resumed and not any(batch.epoch is epoch for batch in self._drawn.values())):
            self._count(epoch)
        else:
            # It was for evaluation, or the script keeps the batches, and only it can know its place in them.
            self._drawn = {number: batch for number, batch in self._drawn.items() if batch.epoch is not epoch}
        if epoch.is_resumed:
            self.saved = None

    def trained(self, number: int) -> None:
        self.saved, earlier = None, self._trained
        self._trained = batch = self._drawn.get(number)
        if batch is None:
            return
        epoch = batch.epoch
        self._drawn = {
            key: other
            for key, other in self._drawn.items() if key >= number or other.epoch is not epoch and other.epoch.ahead
        }
        if earlier is not None and earlier.epoch is not epoch:
            self._is_mixed = bool(epoch.ahead)
            self._count(earlier.epoch)
        epoch.ahead = max(epoch.ahead, epoch.steps - batch.after.steps + 1)
        if batch.is_last:
            self._count(epoch)

    def _count(self, epoch: Epoch) -> None:
        self.epochs += not epoch.is_counted
        epoch.is_counted = True

    def state(self) -> dict[str, Any]:
        if self.saved is not None or (batch := self._trained) is None:
            return self.saved or dict(epochs=self.epochs)
        if self._is_mixed:
            logger.warning("Batches of several loaders are trained on in turn, so the checkpoint has no position for "
                           "them. Put each one's state_dict() in client_state.")
            return dict(epochs=self.epochs)
        epoch = batch.epoch
        state = dict(epochs=self.epochs, identity=epoch.identity, generators=epoch.generators)
        if epoch.has_ended and batch.after.steps == epoch.steps:
            return state
        documents = torch.empty(0, dtype=torch.int64, device="cpu")
        if batch.after.documents:
            documents = torch.frombuffer(epoch.documents[:batch.after.documents], dtype=torch.int64)
        return dict(state,
                    position=tuple(batch.after),
                    before_window=tuple(batch.before_window),
                    documents=documents,
                    seen=epoch.seen,
                    ahead=epoch.ahead,
                    is_last=batch.is_last,
                    is_counted=epoch.is_counted)

    def restore(self, state: dict[str, Any] | None, shared_out: list[dict[str, Any]]) -> None:
        self._drawn, self._trained, self._is_mixed, self.saved = {}, None, False, None
        if state is not None:
            self.epochs, self.saved = state["epochs"], state if "identity" in state else None
        if self.saved is not None and "position" in self.saved:
            # In the order of those before the window, and then those in it.
            parts = [(other["documents"], Mark(*other["before_window"]).documents) for other in shared_out]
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


def allowing_for_skips(steps: Iterator[_Step], done: int, ahead: int, epoch: Epoch) -> Iterator[_Step]:
    """`steps` follow the `done` that a resume has passed over. A script may skip that many itself, and lose none.

    Until it trains on one or has drawn `done`, they are kept, and after a few the last is repeated. If it has then
    trained on none, and has drawn more than the `ahead` that it ever held, it gets them again.
    """
    kept: list[_Step] = []
    for drawn in range(done):
        if epoch.ahead:
            break
        kept += itertools.islice(steps, int(len(kept) < ahead + _DISCARDED))
        if len(kept) <= drawn < ahead:
            return
        yield kept[-1]
    if not epoch.ahead and done >= ahead:
        yield from kept
    kept.clear()
    yield from steps
