# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One round of loading: each rank reads a batch, and gets its slice of every batch that its group has read."""

import io
import itertools
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import log_dist_once

from .batch import BatchSlice, ShardedBatch, unlabelled


class MicroStep(NamedTuple):
    """One micro-step, with the labelled tokens in its group's batch and in the batches of all groups."""
    slice: BatchSlice
    own_tokens: int
    all_tokens: int
    # Of the tokens that all ranks read in its round.
    checksum: int
    # Whether every loader has said that nothing follows.
    is_last: bool
    # The keys of its documents, on the rank that has read it.
    documents: Sequence[int] = ()


class _Report(NamedTuple):
    rank: int
    leader: int
    error: str | None = None
    # The bytes for each rank of the group. None once this rank's loader has ended.
    sizes: list[int] | None = None
    # None for a batch that has no labels at all. It then counts as one.
    tokens: int | None = None
    checksum: int = 0
    has_more: bool = False
    sample_labels: torch.Tensor | None = None


class BatchExchange:
    """Two small collectives and one all-to-all per round, whatever the batch holds.

    Args:
        group: the sequence-parallel group, or None if this rank is alone in it.
        sync_group: the ranks that train together, and so must take the same number of steps.
    """

    def __init__(self, group: ProcessGroup | None, sync_group: ProcessGroup | None,
                 shard: Callable[[object], ShardedBatch]) -> None:
        self._group, self._sync_group, self._shard = group, sync_group, shard
        self._rank = 0 if group is None else dist.get_rank(group)
        self._leader = _leader_of(group)
        self._latest: BatchSlice | None = None
        self._compared = False
        self._documents: Sequence[int] = ()

    def next_steps(self, source: Iterator, gave_its_last: Callable[[], bool]) -> list[MicroStep]:
        """The next steps, as many on every rank. None are left once all loaders have ended."""
        report, parts, failure = self._read(source)
        reports = gather(report._replace(has_more=bool(report.sizes) and not gave_its_last()), self._sync_group)
        if failure is not None:
            raise failure
        if errors := [f"rank {other.rank}: {other.error}" for other in reports if other.error]:
            raise ValueError(f"Another rank could not load its batch. {'; '.join(errors)}")
        if len({other.tokens is None for other in reports if other.sizes}) > 1:
            without = [other.rank for other in reports if other.sizes and other.tokens is None]
            raise ValueError(f"The batches of the ranks {without} have no labels, but those of the others have. Give "
                             "every batch labels, with -100 for the tokens that do not count.")
        self._warn_about_identical_data(reports)

        batches = defaultdict(list)
        for other in reports:
            if other.sizes is not None:
                batches[other.leader].append(1 if other.tokens is None else other.tokens)
        own = batches[self._leader]
        slices = self._exchange(parts, [other for other in reports if other.leader == self._leader]) if own else []
        self._latest = slices[-1] if slices else self._latest
        count = max(map(len, batches.values()))
        if len({len(batches[leader]) for leader in {other.leader for other in reports}}) > 1:
            log_dist_once(
                "The replicas have different numbers of batches. Those that run out get batches without labels, so "
                "guard any division by a count of labels, as deepspeed.sequence_parallel_loss does.",
                ranks=[0],
                level=logging.WARNING)
        slices += [self._filler(reports) for _ in range(count - len(own))]
        checksum = zlib.crc32(repr([other.checksum for other in reports]).encode())
        ends = not any(other.has_more for other in reports)
        totals = [sum(tokens) for tokens in itertools.zip_longest(*batches.values(), fillvalue=0)]
        readers = [other.rank for other in reports if other.leader == self._leader and other.sizes is not None]
        return [
            MicroStep(slices[step], sum(own[step:step + 1]), totals[step], checksum, ends and step == count - 1,
                      self._documents if readers[step:step + 1] == [report.rank] else ()) for step in range(count)
        ]

    def _read(self, source: Iterator) -> tuple[_Report, list, Exception | None]:
        report = _Report(dist.get_rank(), self._leader)
        try:
            batch = self._shard(next(source))
            parts: list = batch.slices if self._group is None else [_to_bytes(part) for part in batch.slices]
        except StopIteration:
            return report, [], None
        except Exception as error:
            return report._replace(error=f"{type(error).__name__}: {error}"), [], error
        sizes, self._documents = [len(part) for part in parts], batch.documents
        return report._replace(sizes=sizes,
                               tokens=batch.labelled_tokens,
                               checksum=batch.checksum,
                               sample_labels=batch.sample_labels), parts, None

    def _exchange(self, parts: list, reports: list[_Report]) -> list[BatchSlice]:
        if self._group is None:
            return parts
        device = get_accelerator().current_device_name()
        incoming = [report.sizes[self._rank] if report.sizes else 0 for report in reports]
        sent = torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device=device)
        received = torch.empty(sum(incoming), dtype=torch.uint8, device=device)
        dist.all_to_all_single(received,
                               sent.to(device),
                               output_split_sizes=incoming,
                               input_split_sizes=reports[self._rank].sizes or [0] * len(reports),
                               group=self._group)
        return [_from_bytes(part) for part in received.cpu().split(incoming) if len(part)]

    def _filler(self, reports: list[_Report]) -> BatchSlice:
        if self._latest is None:
            size = 1 if self._group is None else dist.get_world_size(self._group)
            ids = torch.zeros(1, 2 * size, dtype=torch.long)
            labels = next((report.sample_labels for report in reports if report.sample_labels is not None), ids)
            has_labels = any(report.tokens is not None for report in reports)
            self._latest = self._shard(dict(input_ids=ids, labels=labels if has_labels else None)).slices[self._rank]
        return unlabelled(self._latest)

    def _warn_about_identical_data(self, reports: list[_Report]) -> None:
        if self._compared:
            return
        self._compared = True
        # A group of one can only be compared with the other groups.
        peers = [report for report in reports if self._group is None or report.leader == self._leader]
        if len(peers) > 1 and all(report.sizes and report.checksum == peers[0].checksum for report in peers):
            log_dist_once(
                "The ranks' loaders gave identical batches, so each batch is trained on several times. Give every "
                "rank its own samples, as with a DistributedSampler over all ranks. A PackingSampler inside another "
                "iterable needs set_sequence_parallel_size(size, shard=True).",
                ranks=[0],
                level=logging.WARNING)


def count_uneven_steps(loader: Any, group: ProcessGroup | None, sync_group: ProcessGroup | None) -> int | None:
    """The steps in an epoch, if all loaders know their lengths and these differ. A collective."""
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = None
    lengths = gather((_leader_of(group), length), sync_group)
    distinct = {length for _, length in lengths}
    if None in distinct or len(distinct) == 1:
        return None
    # Until the next loader ends, each round has as many steps as the busiest group has batches.
    return sum((end - begin) * max(Counter(leader for leader, length in lengths if length >= end).values())
               for begin, end in itertools.pairwise(sorted({0, *distinct})))


def _leader_of(group: ProcessGroup | None) -> int:
    return dist.get_rank() if group is None else dist.get_global_rank(group, 0)


def gather(value: object, group: ProcessGroup | None) -> list:
    """Every rank's value. None stands for this rank alone."""
    if group is None:
        return [value]
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _to_bytes(part: BatchSlice) -> torch.Tensor:
    buffer = io.BytesIO()
    torch.save(tuple(part), buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def _from_bytes(data: torch.Tensor) -> BatchSlice:
    # It comes from a rank of this job, and may hold any object that a collator makes.
    return BatchSlice(*torch.load(io.BytesIO(data.numpy().tobytes()), map_location="cpu", weights_only=False))
