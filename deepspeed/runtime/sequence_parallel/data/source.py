# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A rank's own loader: its epoch, and how to bring it back to a position in that epoch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deepspeed.runtime.hf_internals import loaders as hf_loaders
from deepspeed.runtime.saving import random_state as generators

_LINKS = ("sampler", "batch_sampler", "data_sampler", "dataset")


def set_epoch(loader: object, epoch: int) -> None:
    for part in _parts(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def epoch_of(loader: object) -> int | None:
    """The epoch that its sampler shuffles by, however that was set."""
    epochs = [hf_loaders.epoch_of(loader)] + [getattr(part, "epoch", None) for part in _parts(loader)]
    return next((epoch for epoch in epochs if isinstance(epoch, int)), None)


def random_state(loader: object) -> dict:
    """What a sampler or a collator may draw from when an epoch starts."""
    return dict(generators.get(on_device=False), own=[g.get_state() for g in _generators(loader)])


@contextmanager
def replaying(loader: object, state: dict | None) -> Iterator[None]:
    """Shuffle as when `state` was taken, without disturbing the global generators."""
    if state is None:
        yield
        return
    before = generators.get(on_device=False)
    try:
        generators.restore(dict(state, torch=state["torch"].cpu()))
        set_generators(loader, state["own"])
        yield
    finally:
        generators.restore(before)


def set_generators(loader: object, states: list[torch.Tensor]) -> None:
    """`states` is the entry "own" of a random_state."""
    for generator, saved in zip(_generators(loader), states, strict=True):
        generator.set_state(saved.cpu())


def _parts(loader: object) -> list:
    parts: list = [loader]
    for part in parts:
        for link in _LINKS:
            linked = getattr(part, link, None)
            if linked is not None and not any(linked is known for known in parts):
                parts.append(linked)
    return parts


def _generators(loader: object) -> list[torch.Generator]:
    found = [getattr(part, "generator", None) for part in _parts(loader)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]
