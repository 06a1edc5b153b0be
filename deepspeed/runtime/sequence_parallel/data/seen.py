# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Knows documents by their tokens, so that a job of another shape can leave out those that an epoch has had.

A count of batches would not do: with other ranks or batch sizes, the same documents come in other batches.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

from .batch import checked, positions_of
from .keys import IGNORE_INDEX, LABEL_KEYS, on_the_host, tokens_of


class Document(NamedTuple):
    key: int
    row: int
    tokens: slice


@on_the_host
def documents_of(batch: object, pools: bool) -> list[Document]:
    """Those that have a label, or all if the batch has none. With `pools`, each sample is one.

    Raises:
        ValueError: as shard_batch does.
    """
    per_sample = batch.get("labels") if pools and isinstance(batch, Mapping) else None
    inputs = checked({**batch, "labels": None} if pools and isinstance(batch, Mapping) else batch)
    tokens = tokens_of(inputs)
    rows, length = tokens.shape[:2]
    valid = inputs.get("attention_mask", torch.ones(rows, length)) != 0
    counted = next((inputs[key] != IGNORE_INDEX for key in LABEL_KEYS if key in inputs), valid)
    if torch.is_tensor(per_sample) and per_sample.shape[:1] == (rows, ):
        counted = valid & (per_sample.cpu().reshape(rows, -1) != IGNORE_INDEX).any(1, keepdim=True)
    positions = inputs["position_ids"] if "position_ids" in inputs else positions_of(inputs, rows, length)
    begins = (positions.reshape(-1, *positions.shape[-2:])[0].expand(rows, length) == 0) & valid & (not pools)
    begins[:, 0] = True
    data = tokens.contiguous().view(torch.uint8).reshape(rows, length, -1).numpy()
    found = []
    for row, is_valid, is_counted in zip(range(rows), valid.numpy(), counted.numpy(), strict=True):
        edges = numpy.append(begins[row].numpy().nonzero()[0], length)
        for number in numpy.logical_or.reduceat(is_counted, edges[:-1]).nonzero()[0]:
            start, stop = map(int, edges[number:number + 2])
            # What follows the last label may be padding, which depends on the rest of the batch.
            end = start + is_counted[start:stop].nonzero()[0][-1] + 1
            digest = hashlib.blake2b(data[row, start:end][is_valid[start:end]].tobytes(), digest_size=8).digest()
            found.append(Document(int.from_bytes(digest, "little", signed=True), row, slice(start, stop)))
    return found


class Unseen:
    """This rank's `batches`, without the documents of `seen`. One that is there twice is left out twice.

    A batch that has both kinds loses the labels of those that were seen. Each `next` is a collective, also once the
    batches have ended, until all of `seen` has come by.

    Args:
        gather: gives every rank's value, in the order of the ranks. This one is at `rank`.

    Attributes:
        left: how many of `seen` have not come yet.
    """

    def __init__(self, batches: Iterator, seen: torch.Tensor, pools: bool, gather: Callable[[object], list],
                 rank: int) -> None:
        self._batches, self._pools, self._gather, self._rank = batches, pools, gather, rank
        self._keys, self._counts = numpy.unique(seen.numpy(), return_counts=True)
        self.left = len(seen)

    def __iter__(self) -> "Unseen":
        return self

    def __next__(self) -> object:
        batch: Any = None
        documents, failure, is_settled = None, None, False
        marks: list[bool] = []
        while self.left:
            keys = None
            if not is_settled:
                try:
                    documents = documents_of(batch := next(self._batches), self._pools)
                    keys = [document.key for document in documents]
                except Exception as error:
                    failure, is_settled = error, True
            reports = [theirs if theirs is None else list(map(self._take, theirs)) for theirs in self._gather(keys)]
            if keys is not None:
                is_settled = not all(marks := reports[self._rank] or [])
            if not any(report is not None and all(report) for report in reports):
                break
        if failure is not None:
            raise failure
        if not is_settled or documents is None:
            return next(self._batches)
        return self._without([document for document, was_seen in zip(documents, marks, strict=True) if was_seen],
                             batch)

    def _take(self, key: int) -> bool:
        at = self._keys.searchsorted(key)
        if at == len(self._keys) or self._keys[at] != key or not self._counts[at]:
            return False
        self._counts[at] -= 1
        self.left -= 1
        return True

    def _without(self, documents: list[Document], batch: Mapping) -> Mapping:
        if not documents:
            return batch
        labels = {key: torch.as_tensor(batch[key]).clone() for key in LABEL_KEYS if batch.get(key) is not None}
        if not labels or any(values.is_floating_point() for values in labels.values()):
            raise ValueError(
                "A part of this batch was trained on before the checkpoint, and it has no labels that could be set to "
                "-100. Resume with the ranks and batch size that saved it, or with one sample in a batch.")
        for values in labels.values():
            for _, row, tokens in documents:
                values[row if self._pools else (row, tokens)] = IGNORE_INDEX
        return {**batch, **labels}
