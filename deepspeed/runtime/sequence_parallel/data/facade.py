# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The attributes of a DataLoader, for a loader whose batches come from other ranks.

accelerate's skip_first_batches builds a new DataLoader from a loader's dataset, batch_sampler and collate_fn, and
skips entries of the sampler. So the sampler here has one entry, with no indices, for each slice, and collate_fn
returns that slice.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, Subset


class LoaderFacade:
    dl: Any
    _drawn: dict
    num_workers, prefetch_factor = 0, None

    @property
    def dataset(self) -> Any:
        dataset = innermost = getattr(self.dl, "dataset", self.dl)
        while isinstance(innermost, Subset):
            innermost = innermost.dataset
        # A DataLoader would read an iterable dataset itself, and would ask a batched one for no samples.
        plain = not (isinstance(dataset, IterableDataset) or hasattr(innermost, "__getitems__"))
        return dataset if plain else _DatasetView(dataset)

    @property
    def batch_size(self) -> int | None:
        return getattr(self.dl, "batch_size", None)

    @property
    def sampler(self) -> Any:
        sampler = getattr(self.dl, "sampler", None)
        return self.batch_sampler if isinstance(sampler, BatchSampler) else sampler

    @property
    def batch_sampler(self) -> "_Entries":
        return _Entries(self)

    @property
    def generator(self) -> torch.Generator:
        """Keeps the new DataLoader from drawing a seed from torch's generator, which a sampler may shuffle by."""
        return torch.Generator()

    def collate_fn(self, _: list) -> dict:
        return vars(self).pop("_drawn")


class _Entries:

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list]:
        for batch in self._loader:
            self._loader._drawn = batch
            yield []

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class _DatasetView:
    __getitems__ = None

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_dataset"), name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __iter__(self) -> Iterator:
        return iter(self._dataset)
