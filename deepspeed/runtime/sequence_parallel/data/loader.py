# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The loader that turns each rank's own batches into slices of its group's batches."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.rendezvous import Rendezvous, call_site
from deepspeed.runtime.hf_internals import loaders as hf_loaders
from deepspeed.utils import groups, log_dist_once

from .. import parallel_state_sp
from . import source
from .batch import ShardedBatch, shard_batch
from .exchange import BatchExchange, MicroStep, count_uneven_steps
from .facade import LoaderFacade
from .keys import ACCUMULATION_STEP, LABEL_KEYS
from .tags import BatchTag

_APART = ("Not all replicas use this sequence-parallel loader, so each group goes through it by itself. Pass "
          "with_other_replicas=False to spare the wait.")
# Called as any loader starts an epoch.
epoch_start_hooks: list[Callable[[], None]] = []


def _choose_device(device: torch.device | str | int | None) -> None:
    """The engine does this later. Until then every rank would send its objects through the first GPU."""
    accelerator = get_accelerator()
    current = torch.device(accelerator.current_device_name())
    if current.type == "cpu" or current.index or not dist.is_initialized():
        return
    wanted = torch.device("cpu" if device is None else device)
    is_named = wanted.type == current.type and wanted.index is not None
    accelerator.set_device(wanted.index if is_named else dist.get_local_rank() % accelerator.device_count())


def _has_begun(position: dict) -> bool:
    return bool(position["steps"] or position.get("skip"))


class LoadedStep(NamedTuple):
    """A step, and where to go on once it has been yielded. The rest is for the engine's loader.

    Attributes:
        counts: the epoch's steps with this one, and this rank's documents without and with it.
    """
    step: MicroStep
    position: dict
    counts: tuple[int, int, int] = (0, 0, 0)
    first_of_window: "LoadedStep | None" = None
    ends_epoch: bool = False


class UlyssesSPDataLoaderAdapter(LoaderFacade):
    """Yields this rank's slice of each batch that any rank of its sequence-parallel group loads.

    Each rank passes its own loader, with its own samples, so an epoch has `sp_world_size` times as many steps as `dl`.
    A batch is a dict with input_ids of shape (batch size, tokens). It is padded to a multiple of the group's size,
    given position_ids if it has none, and its labels are replaced by shift_labels. Tensors with a value per token are
    sliced, and every rank gets the rest whole. All ranks must iterate together.

    Args:
        dl: any iterable of batches.
        sp_rank, sp_group, sp_world_size: the sequence-parallel group.
        device: where the yielded tensors are put.
        with_other_replicas: take as many steps as the other groups, which training needs. False is for a loader
            that only some groups iterate. By default a group that waits for the others in vain goes on alone.
    """

    _shifts, _keeps_labels, _pools = True, False, False

    def __init__(self,
                 dl: Iterable,
                 sp_rank: int,
                 sp_group: ProcessGroup | None,
                 sp_world_size: int,
                 device: torch.device | str | int | None,
                 *,
                 with_other_replicas: bool | None = None) -> None:
        self.dl, self.device = dl, device
        self.sp_rank, self.sp_group, self.sp_world_size = sp_rank, sp_group, sp_world_size
        self._group = None if sp_world_size == 1 else dist.get_world_group() if sp_group is None else sp_group
        if self._group is not None and (sp_rank, sp_world_size) != (dist.get_rank(
                self._group), dist.get_world_size(self._group)):
            raise ValueError(f"sp_rank and sp_world_size are {sp_rank} and {sp_world_size}, but this is rank "
                             f"{dist.get_rank(self._group)} of {dist.get_world_size(self._group)} in sp_group.")
        if hf_loaders.is_saved_by_accelerate(dl):
            log_dist_once(
                "Accelerator.save_state saves the loader inside the sequence-parallel one, which has read ahead. For "
                "an exact resume, pass the outer one to Accelerator.register_for_checkpointing.",
                ranks=[0],
                level=logging.WARNING)
        _choose_device(device)
        self._widest_group = self._group if with_other_replicas is False else self._widest_sync_group()
        has_others = self._widest_group is not None and dist.get_world_size(self._widest_group) > sp_world_size
        self._site = call_site() if has_others and with_other_replicas is None else None
        self._shared_site: str | None = None
        self._choose_sync_group("loader")
        self.iter: Iterator[dict] | None = None
        self.micro_batches: deque[dict] = deque()
        self._epoch: int | None = None
        self._position: dict = {}
        self._resuming = False

    def __len__(self) -> int:
        return self._uneven_length or len(self.dl) * self.sp_world_size

    def __iter__(self) -> Iterator[dict]:
        """Starts an epoch, or goes on with the one that load_state_dict named."""
        if not self._resuming or (_has_begun(self._position) and self._position["epoch"] != self._current_epoch()):
            self._position = {}
        self._resuming = False
        self.micro_batches.clear()
        self.iter = self._yield_epoch(self._position)
        return self.iter

    def __next__(self) -> dict:
        if not self.micro_batches:
            self.refill()
        return self.micro_batches.popleft()

    def refill(self) -> None:
        """Add a batch to micro_batches. After a StopIteration, the next call starts an epoch."""
        try:
            self.micro_batches.append(next(self.iter or iter(self)))
        except BaseException:
            self.iter = None
            raise

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        source.set_epoch(self.dl, epoch)

    def state_dict(self) -> dict:
        """This rank's position after the batch that was yielded last."""
        return dict(self._position or self._epoch_start(), size=self.sp_world_size)

    def load_state_dict(self, state: dict) -> None:
        if state["size"] != self.sp_world_size and _has_begun(state):
            raise ValueError(f"The loader's state is for a sequence-parallel size of {state['size']}, not "
                             f"{self.sp_world_size}. Resume with that size, or start the epoch afresh.")
        if state["epoch"] is not None:
            self.set_epoch(state["epoch"])
        self._position, self._resuming, self.iter = dict(state), True, None

    def _epoch_start(self) -> dict:
        return dict(epoch=self._current_epoch(), random=source.random_state(self.dl), source=None, steps=0)

    def _current_epoch(self) -> int | None:
        epoch = source.epoch_of(self.dl)
        return self._epoch if epoch is None else epoch

    def _widest_sync_group(self) -> ProcessGroup | None:
        """The ranks that must take the same number of steps. With a group of the caller's own, only it is known."""
        ours = [parallel_state_sp._SEQUENCE_PARALLEL_GROUP]
        if groups.mesh_device is not None:
            ours.append(groups._get_sequence_parallel_group())
        return dist.get_world_group() if self._group is not None and self._group in ours else self._group

    def _choose_sync_group(self, occasion: str) -> None:
        """Leaves out the other replicas if they may stay away, and do."""
        self._sync_group = self._widest_group
        if self._site is not None and not Rendezvous(f"{occasion}/{self._site}",
                                                     self._widest_group).all_arrived(_APART):
            self._sync_group = self._group
        self._uneven_length = count_uneven_steps(self.dl, self._group, self._sync_group)

    def _yield_epoch(self, start: dict) -> Iterator[dict]:
        # Where all have come once, they may come far apart the next time, as after an evaluation on one replica.
        if self._site is not None and (site := call_site()) != self._shared_site:
            self._choose_sync_group(f"epoch/{site}")
            self._shared_site = site if self._sync_group is self._widest_group else None
        for hook in epoch_start_hooks:
            hook()
        for loaded in self._epoch_steps(start):
            inputs, made = loaded.step.slice
            batch = {key: self._to_device(key, value) for key, value in inputs.items()}
            carriers = batch.keys() & {"input_ids", "position_ids", *LABEL_KEYS}
            tag = BatchTag(self._group, {key: batch[key] for key in batch.keys() - carriers}, made)
            for key in carriers:
                # A filler shares its tensors with the batch that it copies.
                batch[key] = batch[key].clone()
                tag.put_on(batch[key])
            self._position = loaded.position
            with hf_loaders.step_of(self.dl, is_last=loaded.step.is_last):
                yield batch
        self._position, self.iter = {}, None

    def _to_device(self, key: str, value: object) -> Any:
        if key == ACCUMULATION_STEP:
            return value
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), value)

    def _with_weights(self, steps: Iterator[LoadedStep]) -> Iterator[LoadedStep]:
        return steps

    def _epoch_steps(self, start: dict) -> Iterator[LoadedStep]:
        return self._steps_after(start.get("random"), start, lambda batches: (start, batches))

    def _steps_after(self, random: dict | None, source_start: dict,
                     choose: Callable[[Iterator], tuple[dict, Iterator]]) -> Iterator[LoadedStep]:
        """A position is a state of the source, or else the epoch's start, and a number of steps from there.

        Inside an accumulation window, those lead to its start, and "skip" counts the rest.

        Args:
            random: the state to shuffle by.
            choose: is given the source's batches from `source_start` on, and returns the position and its batches.
        """
        with source.replaying(self.dl, random):
            beginning = self._epoch_start()
            start, batches = choose(self._batches(source_start))
            steps = self._steps_from({**beginning, **start, "random": beginning["random"]}, batches)
            replayed = deque(itertools.islice(steps, start.get("steps", 0)), maxlen=1)
            steps = self._with_weights(steps)
            replayed.extend(itertools.islice(steps, start.get("skip", 0)))
        if "checksum" in start and [loaded.position["checksum"] for loaded in replayed] != [start["checksum"]]:
            raise ValueError(
                "The loaders do not give the batches that they gave before the state was saved. Shuffle by "
                "the epoch, as a DistributedSampler does, or save one state for each rank. If the "
                'batches are meant to be random, delete "checksum" from the state.')
        yield from steps

    def _shard(self, batch: object) -> ShardedBatch:
        return shard_batch(batch,
                           self.sp_world_size,
                           shifts=self._shifts,
                           pools=self._pools,
                           keeps_labels=self._keeps_labels)

    def _steps_from(self, start: dict, batches: Iterator) -> Iterator[LoadedStep]:
        exchange = BatchExchange(self._group, self._sync_group, self._shard)
        position: dict = dict(epoch=self._current_epoch(), random=start["random"], source=start["source"], steps=0)
        while steps := exchange.next_steps(batches, lambda: hf_loaders.gave_its_last(self.dl)):
            for step in steps:
                position = dict(position, steps=position["steps"] + 1, checksum=step.checksum)
                yield LoadedStep(step, position)
            if hf_loaders.keeps_state(self.dl):
                position = dict(position, source=self.dl.state_dict(), steps=0)

    def _batches(self, start: dict) -> Iterator:
        """A generator, so that a failure to start comes up inside a round, which tells the other ranks."""
        if (state := start.get("source")) is not None:
            if hf_loaders.has_ended(state):
                return
            self.dl.load_state_dict(state)
        yield from self.dl
