# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A batch sampler that packs documents up to a number of tokens, and gives the replicas even work in each step."""

import bisect
import heapq
import operator
import random
from collections.abc import Iterable, Iterator

from deepspeed.comm.world import World, find_world
from deepspeed.runtime.config_values import is_count


class PackingSampler:
    """The `batch_sampler` of a DataLoader whose collator joins a batch's documents into one sample.

    Attention costs the square of a document's length, so each step gets packs of about the same cost. The packs are
    the same in every epoch, and the order of the steps depends only on `seed` and `set_epoch`. engine.shard_loader and
    Trainer share them among the ranks: give every rank the same arguments, and add no DistributedSampler.

    Args:
        lengths: the tokens in each item of the data set.
        max_tokens: in a pack, which is one replica's whole sequence.

    Raises:
        ValueError: for a length that is not between 1 and `max_tokens`.
    """

    def __init__(self, lengths: Iterable[int], max_tokens: int, *, seed: int = 0) -> None:
        self._lengths, self._seed, self.epoch = list(map(operator.index, lengths)), seed, 0
        if not is_count(max_tokens):
            raise ValueError(f"max_tokens is {max_tokens!r}. It must be a whole number of at least 1.")
        for index, length in enumerate(self._lengths):
            if not 1 <= length <= max_tokens:
                raise ValueError(f"Item {index} has {length} tokens, and a pack takes from 1 to max_tokens = "
                                 f"{max_tokens}. Cut or drop that item, or raise max_tokens.")
        self._packs = _best_fit(self._lengths, max_tokens, random.Random(seed))
        self._size, self._is_sharded = 1, False
        self._steps: dict[int, list[list[list[int]]]] = {}

    @property
    def sampler(self) -> "PackingSampler":
        """accelerate looks here for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def set_sequence_parallel_size(self, size: int, *, shard: bool) -> None:
        """engine.shard_loader and Trainer call it. Without `shard`, every rank gets all packs, one replica's after
        another's."""
        self._size, self._is_sharded = size, shard

    def __len__(self) -> int:
        return len(self._own_packs())

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._own_packs())

    def _own_packs(self) -> list[list[int]]:
        world = find_world() or World(0, 1, "")
        replicas = world.size // self._size
        if replicas not in self._steps:
            packs = sorted(_split_to_a_multiple(self._packs, replicas, self._lengths), key=self._cost, reverse=True)
            self._steps[replicas] = [packs[start:start + replicas] for start in range(0, len(packs), replicas)]
        draw = random.Random(f"{self._seed} {self.epoch}")
        steps = [draw.sample(step, len(step)) for step in self._steps[replicas]]
        draw.shuffle(steps)
        # A short step has to be the last.
        steps.sort(key=len, reverse=True)
        if not self._is_sharded:
            return [pack for step in steps for pack in step]
        # A group takes its ranks' batches in turn.
        replica, turn = divmod(world.rank, self._size)
        return [step[replica] for step in steps[turn::self._size] if replica < len(step)]

    def _cost(self, pack: list[int]) -> int:
        return sum(self._lengths[index]**2 for index in pack)


def _best_fit(lengths: list[int], max_tokens: int, draw: random.Random) -> list[list[int]]:
    """In a random order, since by length each pack would hold documents of one kind."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for index in draw.sample(range(len(lengths)), len(lengths)):
        place = bisect.bisect_left(rooms, (lengths[index], 0))
        if place == len(rooms):
            rooms.append((max_tokens, len(packs)))
            packs.append([])
        room, number = rooms.pop(place)
        packs[number].append(index)
        if room > lengths[index]:
            bisect.insort(rooms, (room - lengths[index], number))
    return packs


def _split_to_a_multiple(packs: list[list[int]], replicas: int, lengths: list[int]) -> list[list[int]]:
    """So that no replica is idle in the last step, as far as there are documents."""
    heap = [(-len(pack), pack) for pack in packs]
    heapq.heapify(heap)
    while len(heap) % replicas and heap[0][0] < -1:
        pack = sorted(heapq.heappop(heap)[1], key=lengths.__getitem__)
        for half in (pack[::2], pack[1::2]):
            heapq.heappush(heap, (-len(half), half))
    return [pack for _, pack in heap]
