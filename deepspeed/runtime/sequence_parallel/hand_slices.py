# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the models that a script for 0.20.3 gives slices to without registering them, such as a reference model.

A rank cannot tell the first slice from a whole sequence. So the ranks compare the positions of a model's first calls.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed import comm as dist
from deepspeed.comm.meeting import Meeting
from deepspeed.comm.roll_call import PATIENCE_VARIABLE
from deepspeed.utils import logger

from . import one_graph
from .layout import SliceTag

# A slice that starts with a document looks whole, and then gives the same result. A later one may not.
_CALLS = 16
_numbers = itertools.count()


@dataclass
class _Model:
    number: int
    takes_slices: bool = False
    calls_left: int = _CALLS
    # Those that have run since the ranks last met.
    layers: set[int] = field(default_factory=set)


class HandSlices:
    """`is_exempt` picks the layers whose input is known to be whole."""

    def __init__(self, group: Any, is_exempt: Callable[[nn.Module], bool]) -> None:
        self._group, self._is_exempt = group, is_exempt
        self._models = WeakIdKeyDictionary()
        # Whether this rank has waited in vain.
        self._is_alone = False

    def find(self, layer: nn.Module, positions: torch.Tensor) -> SliceTag | None:
        # That graph cannot wait for the host.
        return None if torch.compiler.is_compiling() and one_graph.is_wanted() else self._find(layer, positions)

    @torch.compiler.disable
    def _find(self, layer: nn.Module, positions: torch.Tensor) -> SliceTag | None:
        config = getattr(layer, "config", None)
        if not hasattr(config, "__weakref__") or self._is_exempt(layer):
            return None
        if config not in self._models:
            self._models[config] = _Model(next(_numbers))
        model = self._models[config]
        if not model.takes_slices and model.calls_left and (not model.layers or id(layer) in model.layers):
            model.layers.clear()
            self._compare(model, type(layer).__name__, positions)
        model.layers.add(id(layer))
        return SliceTag(self._group, {}) if model.takes_slices else None

    def _compare(self, model: _Model, name: str, positions: torch.Tensor) -> None:
        rank, size = dist.get_rank(self._group), dist.get_world_size(self._group)
        own = [list(positions.shape), *positions[..., [0, -1]].flatten(0, -2).T.tolist()]
        meeting = Meeting(f"slices/{model.number}", self._group, own)
        model.calls_left -= 1
        # Only a later rank can go on with a document, so the first need not be waited for unless one seems to.
        reports = None if self._is_alone else meeting.reports([other for other in range(1, size) if other != rank])
        if may_go_on := reports is not None and any(any(firsts) for _, firsts, _ in (*reports, own)):
            reports = meeting.reports()
        self._is_alone = reports is None
        if reports is None or any(shape != own[0] for shape, _, _ in reports):
            model.calls_left = 0
            meeting.settle(False)
        elif not (may_go_on and _are_slices(reports)):
            return
        elif meeting.settle(True):
            model.takes_slices = True
            if rank == 0:
                logger.warning(f"A model with {name} layers is given slices, so it attends across the ranks from now "
                               "on. That is faster if you pass it to UlyssesSPAttentionHF.register_with_transformers.")
        else:
            raise RuntimeError(
                f"A model with {name} layers was given slices, but another rank has stopped waiting for this one, "
                "and attended within its slice. Pass that model to UlyssesSPAttentionHF.register_with_transformers, "
                f"or raise {PATIENCE_VARIABLE} (seconds).")


def _are_slices(reports: list) -> bool:
    """Whether some row goes on where that of the rank before has stopped."""
    _, firsts, lasts = zip(*reports, strict=True)
    return any(first == last + 1 and first > start for rank in range(1, len(reports))
               for first, last, start in zip(firsts[rank], lasts[rank - 1], firsts[0], strict=True))
