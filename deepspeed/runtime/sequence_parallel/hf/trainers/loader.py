# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What accelerator.prepare makes of a DataLoader when each sequence-parallel group is one process."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from deepspeed import comm as dist
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.hf_internals import loaders as hf_loaders
from deepspeed.utils.patching import Patch

from ...data import source
from ...data.facade import LoaderFacade
from ...data.packing import PackingSampler
from ...data.whole_loader import Counted, deal, round_of, without_labels
from ..whole_batch import ReplicaRun


class ReplicaLoader(LoaderFacade):
    """Yields the same batch on all ranks of a group. All ranks must iterate together.

    Where accelerate would repeat samples to fill the last round, a replica gets a filler, which counts for nothing.

    Args:
        dl: the loader that is read, and whose attributes this one shows.
        read: gives this rank's batches for an epoch, and how many of them it reads at a time.
        length: gives the rounds in an epoch.
        samples: in a full batch, if that is known.
    """

    def __init__(self, dl: Any, read: Callable[[], tuple[Iterable[Counted], int]], length: Callable[[], int],
                 accelerator: Any, run: ReplicaRun, *, samples: int | None, to_device: bool, drop_last: bool) -> None:
        if accelerator.state.num_processes != torch.distributed.get_world_size():
            raise RuntimeError(
                f"accelerate takes each of the {torch.distributed.get_world_size()} ranks for a job of its own, as it "
                "does under DeepSpeed without a GPU. Pass use_cpu=True to the training arguments, or call "
                "accelerate.PartialState(cpu=True) before you make the Accelerator.")
        self.dl, self._read, self._length, self._run, self._drop_last = dl, read, length, run, drop_last
        self.device = accelerator.device if to_device else None
        self.gradient_state = accelerator.gradient_state
        self.use_stateful_dataloader = accelerator.use_stateful_dataloader
        self.iteration, self.remainder, self._samples = 0, -1, samples
        # The loader of this rank's own samples that accelerate would have made.
        self.per_rank: Callable[[], Iterable] = lambda: dl
        self._position: dict = {}
        self._resuming = False

    @classmethod
    def shared(cls, loader: DataLoader, accelerator: Any, run: ReplicaRun, to_device: bool | None) -> "ReplicaLoader":
        """For a loader of all samples. Each leader reads its replica's batches, or rank 0 those of an iterable."""
        from accelerate.data_loader import prepare_data_loader
        from accelerate.utils import synchronize_rng_states

        replicas, split = run.replicas, accelerator.split_batches
        if isinstance(loader.batch_sampler, PackingSampler):
            loader.batch_sampler.set_sequence_parallel_size(replicas.size, shard=False)
        is_iterable = isinstance(loader.dataset, IterableDataset)
        # Trainer's BatchRebalanceSampler gives each replica its own batches already.
        is_sharded = hasattr(loader.batch_sampler, "dp_size")
        count, index = (1, 0) if is_iterable or is_sharded else (replicas.count, replicas.index)
        batch_size = loader.batch_size and loader.batch_size // (replicas.count if split else 1)
        if split and batch_size is not None and batch_size * replicas.count != loader.batch_size:
            raise ValueError(f"With split_batches, the batch size {loader.batch_size} must be a multiple of the "
                             f"{replicas.count} sequence-parallel groups.")
        with Patch(vars(loader), batch_size=batch_size if is_iterable else loader.batch_size):
            inner = prepare_data_loader(loader,
                                        num_processes=count,
                                        process_index=index,
                                        split_batches=split and count > 1,
                                        even_batches=False,
                                        dispatch_batches=False,
                                        use_seedable_sampler=accelerator.use_seedable_sampler,
                                        data_seed=accelerator.dataloader_config.data_seed)
        plain = inner.base_dataloader
        plain.collate_fn = functools.partial(_collate, plain.collate_fn, plain.batch_sampler is not None)

        def read() -> tuple[Iterable[Counted], int]:
            if inner.synchronized_generator is not None:
                synchronize_rng_states(["generator"], inner.synchronized_generator)
            inner.set_epoch(made.iteration)
            return plain, replicas.count * (dist.get_rank() == 0) if is_iterable else int(replicas.is_leader)

        def length() -> int:
            rounds = len(loader) / (1 if split or is_sharded else replicas.count)
            return math.floor(rounds) if drop_last else math.ceil(rounds)

        drop_last = bool(loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
        made = cls(inner,
                   read,
                   length,
                   accelerator,
                   run,
                   samples=batch_size,
                   drop_last=drop_last,
                   to_device=accelerator.device_placement if to_device is None else to_device)
        made.per_rank = functools.cache(lambda: accelerator.prepare_data_loader(loader, to_device))
        return made

    @classmethod
    def in_turns(cls, loader: Any, accelerator: Any, run: ReplicaRun) -> "ReplicaLoader":
        """For a loader that gives each rank its own samples. The groups take all ranks' batches, one after another."""
        from accelerate.utils import find_batch_size

        def counted(batch: object) -> Counted:
            if round_of(batch) is not None:
                raise ValueError(f"{run.owner} has a loader around one that accelerator.prepare returned earlier. "
                                 "Call prepare inside the method that returns the loader.")
            return Counted(getattr(loader, "batch_size", None) and find_batch_size(batch) or 1, batch)

        def read() -> tuple[Iterable[Counted], int]:
            source.set_epoch(loader, made.iteration)
            return map(counted, loader), 1

        made = cls(loader,
                   read,
                   lambda: len(loader) * run.replicas.size,
                   accelerator,
                   run,
                   samples=getattr(loader, "batch_size", None),
                   to_device=False,
                   drop_last=False)
        return made

    @property
    def total_batch_size(self) -> int | None:
        return self._samples and self._samples * self._run.replicas.count

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def __len__(self) -> int:
        return self._length()

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch

    def state_dict(self) -> dict:
        """The position after the batch that was yielded last. It is the same on all ranks."""
        return dict(self._position or dict(epoch=self.iteration, random=None, rounds=0))

    def load_state_dict(self, state: dict) -> None:
        self._position, self._resuming, self.iteration = dict(state), True, state["epoch"]

    def _remainder(self, samples: int) -> int | None:
        """Where gather_for_metrics cuts off the last round. accelerate goes by the data set, whatever the sampler."""
        if not self.total_batch_size or self._drop_last:
            return None
        dataset = self.dl.dataset if hasattr(self.dl, "base_dataloader") else None
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        return (len(self.dataset) if is_indexed else samples) % self.total_batch_size or None

    def __iter__(self) -> Iterator:
        from accelerate.utils import send_to_device

        run, start, self._resuming = self._run, self._position if self._resuming else {}, False
        StoreBarrier("A sequence-parallel loader").wait("All ranks must iterate over it together.", fail_if_alone=True)
        batches, at_once = self._read()
        with source.replaying(self.dl, start.get("random")):
            random = None
            if self.use_stateful_dataloader:
                random = run.replicas.gather_object(source.random_state(self.dl))[0]
            rounds = enumerate(deal(batches, at_once, run.replicas, drop_last=self._drop_last), 1)
            for _ in itertools.islice(rounds, start.get("rounds", 0)):
                pass
        try:
            for number, (current, batch) in rounds:
                if current.is_last:
                    current = current._replace(remainder=self._remainder(sum(current.samples)))
                batch = batch if self.device is None else send_to_device(batch, self.device)
                if current.is_filler and run.script_counts_labels:
                    batch = without_labels(batch, min_dims=2)
                current.put_on(batch)
                run.replicas.share_random_state()
                run.round, run.has_count, self.remainder = current, False, current.remainder or 0
                self._position = dict(epoch=self.iteration, random=random, rounds=number)
                with hf_loaders.step_of(self, is_last=current.is_last):
                    yield batch
        finally:
            run.round = None
        self.iteration, self._position = self.iteration + 1, {}


def _collate(collate: Callable, is_batched: bool, samples: Any) -> Counted:
    return Counted(len(samples) if is_batched else 1, collate(samples))
