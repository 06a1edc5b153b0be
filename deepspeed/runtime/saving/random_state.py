# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The state of this process's global random number generators, as tensors and numbers."""

import hashlib
import random
from typing import Any

import numpy
import torch

from deepspeed.accelerator import get_accelerator


def get() -> dict[str, Any]:
    accelerator = get_accelerator()
    state: dict[str, Any] = dict(python=random.getstate(), torch=torch.get_rng_state())
    if isinstance(legacy := numpy.random.get_state(), tuple):
        state["numpy"] = legacy[0], legacy[1].tolist(), *legacy[2:]
    if accelerator.device_name() != "cpu":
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


def for_another_world(own: dict[str, Any] | None, first: dict[str, Any], second: dict[str, Any], last: dict[str, Any],
                      rank: int) -> dict[str, Any]:
    """Ranks that all drew alike go on doing so. Where none did, a rank that is new gets a seed of its own.

    A generator that only neighbours shared is left out, since the groups that must share it may be others now.

    Args:
        own: what this rank saved, or None if it is new.
        first, second, last: what those ranks saved.
    """
    state = {}
    for name, value in first.items():
        if (seed := _seed(value, rank)) == _seed(last.get(name), rank):
            state[name] = value
        elif seed != _seed(second.get(name), rank):
            state[name] = (own or {}).get(name, seed)
    return state


def _seed(state: Any, rank: int) -> int:
    text = repr((state.tolist() if torch.is_tensor(state) else state, rank))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")
