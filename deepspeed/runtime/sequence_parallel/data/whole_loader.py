# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The loader that gives all ranks of a sequence-parallel group the same whole batch, and each group its own."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ..context import get_tag, set_tag
from .keys import IGNORE_INDEX, LABEL_KEYS
from .replicas import Replicas, from_bytes, to_bytes


class Round(NamedTuple):
    """The batches that the replicas take at one time.

    Attributes:
        samples: in each replica's. One with none has a filler: another's batch, which counts for nothing.
        replica: this rank's.
        remainder: the samples in an epoch's last round, if it is short.
    """
    samples: tuple[int, ...]
    replica: int
    is_last: bool = False
    remainder: int | None = None

    @property
    def is_filler(self) -> bool:
        return not self.samples[self.replica]

    @property
    def is_uneven(self) -> bool:
        return len(set(self.samples)) > 1

    def weight(self, *, is_mean: bool) -> float:
        """For this replica's loss, which is a mean over its samples or else already its share of the whole."""
        share = self.samples[self.replica] * len(self.samples) / sum(self.samples)
        return share if is_mean else float(not self.is_filler)

    def put_on(self, batch: object) -> None:
        for tensor in _tensors(batch):
            set_tag(tensor, "ds_round", self)

    def __reduce__(self) -> tuple:
        # A batch that is saved must load without DeepSpeed.
        return int, ()


def round_of(batch: object) -> Round | None:
    """That of a batch from the loader, or of any of its tensors."""
    tags = (get_tag(tensor, "ds_round") for tensor in _tensors(batch))
    return next((tag for tag in tags if isinstance(tag, Round)), None)


def _tensors(batch: object) -> list[torch.Tensor]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [leaf for leaf in leaves if type(leaf) is torch.Tensor and leaf.layout == torch.strided]


class Counted(NamedTuple):
    samples: int
    batch: Any


def deal(batches: Iterable[Counted], at_once: int, replicas: Replicas, *,
         drop_last: bool) -> Iterator[tuple[Round, Any]]:
    """Hand out what the ranks read, in the order of the ranks and to the replicas in turn. It reads one round ahead.

    Each step is a collective over all ranks. An exception in one rank's `batches` is raised on all.

    Args:
        at_once: how many this rank reads at a time, which may be none.
        drop_last: leave out a round that would have fillers.
    """
    rounds = (dealt for dealt in _rounds(batches, at_once, replicas) if not drop_last or all(dealt[0].samples))
    ahead = next(rounds, None)
    while ahead is not None:
        (current, batch), ahead = ahead, next(rounds, None)
        yield current._replace(is_last=ahead is None), batch


def _rounds(batches: Iterable[Counted], at_once: int, replicas: Replicas) -> Iterator[tuple[Round, Any]]:
    # A generator, so that a failure to start comes up inside a round, which tells the other ranks.
    source = (batch for loader in [batches] for batch in loader)
    while True:
        payloads, reports = _read(lambda: list(itertools.islice(source, at_once)))
        found = [(rank, index, *sizes) for rank, report in enumerate(reports) for index, sizes in enumerate(report)]
        if not found:
            return
        for start in range(0, len(found), replicas.count):
            dealt = found[start:start + replicas.count]
            samples = [max(count, 1) for _, _, count, _ in dealt] + [0] * (replicas.count - len(dealt))
            dealt += dealt[:1] * (replicas.count - len(dealt))
            yield Round(tuple(samples), replicas.index), _send(payloads, dealt, replicas)


def _read(read: Callable[[], list[Counted]]) -> tuple[list[bytes], list]:
    """This rank's batches, and for every rank the samples and bytes in each of its own."""
    report: object
    failure = None
    try:
        batches = read()
        payloads = [to_bytes(batch) for _, batch in batches]
        report = [(samples, len(payload)) for (samples, _), payload in zip(batches, payloads, strict=True)]
    except Exception as error:
        failure, report = error, f"rank {dist.get_rank()}: {type(error).__name__}: {error}"
    reports: list = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    if failure is not None:
        raise failure
    if errors := [other for other in reports if isinstance(other, str)]:
        raise ValueError(f"Another rank could not load its batch. {'; '.join(errors)}")
    return payloads, reports


def _send(payloads: list[bytes], dealt: list[tuple], replicas: Replicas) -> Any:
    """`dealt` has the rank, the index there, the samples and the bytes of each replica's batch."""
    rank, device = dist.get_rank(), get_accelerator().current_device_name()
    parts = [payloads[index] if owner == rank else b"" for owner, index, *_ in dealt for _ in range(replicas.size)]
    # frombuffer refuses an empty one.
    sent = torch.frombuffer(bytearray(b"".join([*parts, b" "])), dtype=torch.uint8)[:-1].to(device)
    owner, *_, size = dealt[replicas.index]
    received = sent.new_empty(size)
    dist.all_to_all_single(received,
                           sent,
                           output_split_sizes=[size * (other == owner) for other in range(len(parts))],
                           input_split_sizes=list(map(len, parts)))
    return from_bytes(received.cpu().numpy().tobytes())


def without_labels(batch: Any, *, min_dims: int = 0) -> Any:
    """A filler that no count of labels includes. Labels with fewer dimensions than `min_dims` stay."""
    batch = copy.copy(batch)
    for key in LABEL_KEYS if isinstance(batch, Mapping) else ():
        if torch.is_tensor(labels := batch.get(key)) and labels.ndim >= min_dims:
            batch[key] = torch.full_like(labels, IGNORE_INDEX)
    return batch
