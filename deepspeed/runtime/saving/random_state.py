# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The state of this process's global random number generators, as tensors and numbers."""

import hashlib
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch

from deepspeed.accelerator import get_accelerator


def get(on_device: bool = True) -> dict[str, Any]:
    accelerator = get_accelerator()
    state: dict[str, Any] = dict(python=random.getstate(), torch=torch.get_rng_state())
    if isinstance(legacy := numpy.random.get_state(), tuple):
        state["numpy"] = legacy[0], legacy[1].tolist(), *legacy[2:]
    if on_device and accelerator.device_name() != "cpu":
        state[accelerator.device_name()] = accelerator.get_rng_state(accelerator.current_device())
    return state


def restore(state: dict[str, Any]) -> None:
    """An entry may also be a seed. That of another kind of device is ignored."""
    accelerator = get_accelerator()
    setters = {
        accelerator.device_name():
        (accelerator.manual_seed, lambda value: accelerator.set_rng_state(value, accelerator.current_device())),
        "torch": (torch.default_generator.manual_seed, torch.set_rng_state),
        "python": (random.seed, random.setstate),
        "numpy": (numpy.random.seed, numpy.random.set_state)
    }
    for name, (seed, set_state) in setters.items():
        if name in state:
            (seed if isinstance(state[name], int) else set_state)(state[name])


def digests(state: dict[str, Any]) -> dict[str, int]:
    return {name: _digest(value.tolist() if torch.is_tensor(value) else value) for name, value in state.items()}


def for_another_shape(rank: int, reports: dict[int, tuple[dict, dict]], saved_by: Callable[[int],
                                                                                           dict]) -> dict[str, Any]:
    """Ranks whose generators agree now, as the script has seeded them, still agree afterwards, and others do not.

    Each such set of ranks takes the saved state of its first one, or a new seed if an earlier set has taken that.

    Args:
        reports: by rank, the digests of its present state, and of the saved one that `saved_by` gives for it.
    """
    state = {}
    for name in reports[rank][0].keys() & reports[rank][1].keys():
        firsts: dict[int, int] = {}
        for other, (present, _) in sorted(reports.items()):
            firsts.setdefault(present[name], other)
        first = firsts[reports[rank][0][name]]
        saved = reports[first][1][name]
        is_taken = any(reports[other][1][name] == saved for other in firsts.values() if other < first)
        state[name] = _digest((saved, first)) % 2**32 if is_taken else saved_by(first)[name]
    return state


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "big")
