# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sums the time that a rank's computation waits for exchanges, without itself waiting for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed.accelerator import get_accelerator


class ExchangeTimer:

    def __init__(self) -> None:
        self._seconds = 0.0
        self._events: list[tuple[Any, Any]] = []

    @contextmanager
    def waiting(self) -> Iterator[None]:
        accelerator = get_accelerator()
        if accelerator.use_host_timers():
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        # Only the stream waits, and the host goes on.
        start, stop = accelerator.Event(enable_timing=True), accelerator.Event(enable_timing=True)
        start.record()
        yield
        stop.record()
        self._events.append((start, stop))

    def take_seconds(self) -> float:
        """Those since the last call. The device must have caught up."""
        seconds = self._seconds + sum(start.elapsed_time(stop) for start, stop in self._events) / 1000
        self._seconds, self._events = 0.0, []
        return seconds
