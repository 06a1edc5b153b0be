# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Counts a job's real tokens and FLOPs, and reports them with its memory and exchanges every few steps."""

import time
from typing import TYPE_CHECKING, Any

import psutil
import torch

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.hf_internals.flops import TrainingFlops

from ..context import SequenceContext
from ..data.keys import tokens_of
from ..timing import ExchangeTimer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Dense 16-bit TFLOP/s by the makers' data sheets. The first name that a device's contains counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class Throughput:
    """Between reports it only adds numbers, on the device where they are.

    Args:
        peak_tflops: of one device. None looks it up.
    """

    def __init__(self, sequence_parallel_size: int, peak_tflops: float | None) -> None:
        self.timer, self._size = ExchangeTimer(), sequence_parallel_size
        self._peak_tflops = peak_tflops or _known_peak()
        self._flops: dict[int, TrainingFlops] = {}
        self._sums: list[torch.Tensor] = []
        self._began: float | None = None

    def count(self, path: list["PreTrainedModel"], context: SequenceContext | None, inputs: dict,
              weight: torch.Tensor | float | None) -> None:
        """One training forward of the model that `path` starts with. A `weight` of 0 marks a filler."""
        if self._began is None:
            self._began = time.perf_counter()
        if (key := id(path[0])) not in self._flops:
            self._flops[key] = TrainingFlops(path[0], path[-1])
        lengths = _document_lengths(context, inputs)
        sums = torch.stack((lengths.sum().float(), self._flops[key].of(lengths)))
        sums = sums.to(get_accelerator().current_device_name(), non_blocking=True)
        self._sums.append(sums if weight is None else sums * (weight != 0))

    def report(self) -> dict[str, float]:
        """The figures since the last report, for the whole job. A collective over all ranks, which waits for them."""
        accelerator, ranks = get_accelerator(), dist.get_world_size()
        accelerator.synchronize()
        now = time.perf_counter()
        seconds, self._began = now - (self._began or now), now
        own = torch.tensor(
            [0, 0, self.timer.take_seconds(), seconds, _peak_bytes()], device=accelerator.current_device_name())
        if self._sums:
            own[:2] = torch.stack(self._sums).sum(0)
        self._sums, self._flops = [], {}
        dist.all_gather_into_tensor(everyone := own.new_empty(ranks * len(own)), own)
        tokens, flops, waited, took, peak = everyone.view(ranks, -1).cpu().double().unbind(1)
        # Each rank of a group has counted the group's whole sequence.
        rate = 1 / self._size / max(float(took.max()), 1e-9)
        figures = dict(tokens_per_second=float(tokens.sum()) * rate,
                       tflops_per_device=float(flops.sum()) * rate / ranks / 1e12,
                       peak_memory_gib=float(peak.max()) / 2**30,
                       exchange_share=float(waited.mean()) * rate * self._size)
        return figures | ({"mfu": figures["tflops_per_device"] / self._peak_tflops} if self._peak_tflops else {})


def _document_lengths(context: SequenceContext | None, inputs: dict) -> torch.Tensor:
    if context is not None:
        return torch.nn.functional.pad(context.attention_mask.flatten().cumsum(0), (1, 0))[context.cu_seqlens].diff()
    mask: Any = inputs.get("attention_mask")
    if getattr(mask, "ndim", None) == 2:
        return (mask != 0).sum(1)
    rows, length = torch.atleast_2d(tokens_of(inputs)).shape[:2]
    return torch.full((rows, ), length, device="cpu")


def _known_peak() -> float | None:
    name = torch.cuda.get_device_name() if get_accelerator().device_name() == "cuda" else ""
    return next((tflops for part, tflops in _PEAK_TFLOPS.items() if part in name), None)


def _peak_bytes() -> float:
    if get_accelerator().device_name() != "cpu":
        return float(get_accelerator().max_memory_allocated())
    # The CPU accelerator knows only the moments at which it was asked.
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024.0 if psutil.LINUX else 1.0)
