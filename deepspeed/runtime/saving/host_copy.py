# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Copies whatever torch.save can write, with its tensors on the host and sharing storages as they did."""

import io
import mmap
import os
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from deepspeed.accelerator import get_accelerator

_HUGE_PAGE = 2**21


def capture(value: object, copy: Callable[[torch.UntypedStorage], torch.UntypedStorage]) -> Callable[[], Any]:
    """Returns a function that gives `value` as it is now, with each storage replaced by its `copy`."""
    originals, copies = [], {}

    class Pickler(pickle.Pickler):

        def persistent_id(self, item: Any) -> tuple | None:
            if not isinstance(item, (torch.TypedStorage, torch.UntypedStorage)):
                return None
            storage: Any = getattr(item, "_untyped_storage", item)
            if storage._cdata not in copies:
                # It stays alive, or another might get its address.
                originals.append(storage)
                copies[storage._cdata] = storage if storage.device.type == "meta" else copy(storage)
            return storage._cdata, getattr(item, "dtype", torch.uint8)

    Pickler(pickled := io.BytesIO()).dump(value)
    originals.clear()
    return _Captured(pickled.getvalue(), copies).load


class _Captured(pickle.Unpickler):

    def __init__(self, pickled: bytes, storages: dict[int, torch.UntypedStorage]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._storages = storages.copy()
        # Classes are freed late, and the pickler's knows the dict.
        storages.clear()

    def persistent_load(self, saved_id: tuple) -> torch.TypedStorage:
        return torch.TypedStorage(wrap_storage=self._storages[saved_id[0]], dtype=saved_id[1], _internal=True)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class HostBuffers:
    """Memory for one copy of a rank's state. It is used again, since new pages cost more than the copy does."""

    def __init__(self) -> None:
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._used: list[torch.Tensor] = []

    def begin(self) -> None:
        """The earlier copies are no longer needed."""
        while self._used:
            self._free[len(self._used[-1])].append(self._used.pop())

    def copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Its values are there after `finish`."""
        source = bytes_of(storage)
        if len(source) < _HUGE_PAGE:
            return source.to("cpu", copy=True).untyped_storage()
        free = self._free[len(source)]
        self._used.append(free.pop() if free else _allocate(len(source), pinned=not source.is_cpu))
        return self._used[-1].copy_(source, non_blocking=True).untyped_storage()

    def finish(self) -> None:
        get_accelerator().synchronize()
        self._free.clear()


def _allocate(size: int, pinned: bool) -> torch.Tensor:
    """torch's own pinned memory is rounded up to a power of two."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    # Loaders fork workers, after which each write to a shared page would copy it.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned and get_accelerator().register_host_memory(buffer.data_ptr(), size):
        weakref.finalize(buffer, _unpin, os.getpid(), buffer.data_ptr(), memory).atexit = False
    return buffer


def _unpin(process: int, address: int, _kept_mapped: mmap.mmap) -> None:
    if os.getpid() == process:
        get_accelerator().unregister_host_memory(address)
