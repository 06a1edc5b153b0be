# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the models that a script for 0.20.3 gives slices to without registering them, such as a reference model.

A rank cannot tell the first slice from a whole sequence. So the ranks compare the positions of a model's first calls.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed import comm as dist
from deepspeed.comm.rendezvous import Rendezvous
from deepspeed.comm.store_barrier import LONE_RANK_TIMEOUT_ENV
from deepspeed.utils import logger
from deepspeed.utils.method_patching import is_fullgraph

# A slice that starts with a document looks whole, and then gives the same result. A later one may not.
_CALLS = 16
# Some models count from 2.
_LATEST_START = 2
_REGISTER = "Pass that model to UlyssesSPAttentionHF.register_with_transformers"


@dataclass
class _Model:
    takes_slices: bool = False
    # Whether its whole sequences have been seen to start late.
    has_offsets: bool = False
    calls_left: int = _CALLS
    # Those that have run since its positions were last looked at.
    layers: set[int] = field(default_factory=set)


class HandSlices:
    """`is_exempt` picks the layers whose input is known to be whole."""

    def __init__(self, group: ProcessGroup, is_exempt: Callable[[nn.Module], bool]) -> None:
        self._group, self._is_exempt = group, is_exempt
        self._models = WeakIdKeyDictionary()
        # The kinds of model for which this rank has waited in vain.
        self._lonely: set[str] = set()

    def is_slice(self, layer: nn.Module, positions: torch.Tensor) -> bool:
        # That graph cannot wait for the host.
        return not (torch.compiler.is_compiling() and is_fullgraph()) and self._is_slice(layer, positions)

    @torch.compiler.disable
    def _is_slice(self, layer: nn.Module, positions: torch.Tensor) -> bool:
        config = getattr(layer, "config", None)
        if positions.ndim < 2 or not hasattr(config, "__weakref__") or self._is_exempt(layer):
            return False
        model = self._models.setdefault(config, _Model())
        if not model.takes_slices and (not model.layers or id(layer) in model.layers):
            model.layers.clear()
            self._look(model, f"{type(layer).__name__} layers of hidden size {getattr(config, 'hidden_size', '?')}",
                       positions)
        model.layers.add(id(layer))
        return model.takes_slices

    def _look(self, model: _Model, kind: str, positions: torch.Tensor) -> None:
        firsts, lasts = positions[..., [0, -1]].flatten(0, -2).T.tolist()
        is_late = dist.get_rank(self._group) > 0 and min(firsts) > _LATEST_START
        if model.calls_left:
            model.calls_left -= 1
            if (are_slices := self._compare(kind, [list(positions.shape), firsts, lasts])) is not None:
                model.takes_slices, model.has_offsets = are_slices, model.has_offsets or is_late
                return
        if is_late and not model.has_offsets:
            raise RuntimeError(f"A model with {kind} seems to be given a slice, but the other ranks take its inputs "
                               f"for whole sequences. {_REGISTER}.")

    def _compare(self, kind: str, own: list) -> bool | None:
        """Whether the ranks' inputs are slices. None if they could not agree."""
        rank, size = dist.get_rank(self._group), dist.get_world_size(self._group)
        rendezvous, was_lonely = Rendezvous(f"slices/{kind}", self._group, own), kind in self._lonely
        # Only a later rank can go on with a document, so the first need not be waited for unless one seems to.
        reports = None if was_lonely else rendezvous.gather([other for other in range(1, size) if other != rank])
        if reports is not None and not any(any(firsts) for _, firsts, _ in (*reports, own)):
            return False
        reports = None if reports is None else rendezvous.gather()
        if reports is not None and not _are_slices(reports):
            return False
        if rendezvous.decide(reports is not None):
            if rank == 0:
                logger.warning(f"A model with {kind} is given slices, so it attends across the ranks from now on. "
                               f"{_REGISTER}, which is faster.")
            return True
        if reports is not None:
            raise RuntimeError(f"A model with {kind} was given slices, but another rank has stopped waiting for this "
                               f"one, and attends within its own. {_REGISTER}, or raise {LONE_RANK_TIMEOUT_ENV}.")
        if not was_lonely:
            logger.warning(f"The other ranks have not called a model with {kind}, so its inputs count as whole.")
        self._lonely.add(kind)
        return None


def _are_slices(reports: list) -> bool:
    """Whether some sample goes on where that of the rank before has stopped."""
    shapes, firsts, lasts = zip(*reports, strict=True)
    return all(shape == shapes[0] for shape in shapes) and any(
        first == last + 1 and first > start for rank in range(1, len(reports))
        for first, last, start in zip(firsts[rank], lasts[rank - 1], firsts[0], strict=True))
