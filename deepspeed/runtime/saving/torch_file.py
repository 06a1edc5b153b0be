# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reads what torch.save wrote, whole or by ranges, and checks the CRC-32 that the file has for each storage.

torch writes those and never checks them. Its legacy format has none, and is read whole.
"""

import os
import pickle
import types
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.comm import errors
from deepspeed.runtime.saving import crc, files, host_copy
from deepspeed.runtime.zero.utils import ZeRORuntimeException

_CHUNK = 2**22


def load(path: str | os.PathLike, **options: Any) -> Any:
    """torch.load with weights_only=False. Raises ZeRORuntimeException if the file is damaged."""
    if (records := _records(path)) is None:
        return torch.serialization.load(path, weights_only=False, **options)
    checks = {}
    # zlib releases the GIL, so one storage is checked while the next is read.
    with ThreadPoolExecutor(1) as pool:

        def check(name: str, storage: torch.UntypedStorage) -> None:
            if storage.device.type == "cpu" and name not in checks:
                checks[name] = pool.submit(zlib.crc32, _memory(host_copy.bytes_of(storage)))

        state = _load_noting(path, check, **options)
    for name, found in checks.items():
        _compare(path, records[name], found.result())
    return state


def verify(path: str | os.PathLike, names: Iterable[str] | None = None) -> None:
    """Read these records, or all, and keep nothing. Raises ZeRORuntimeException if one is damaged."""
    with files.errors_with_path(path, "read"):
        if (records := _records(path)) is None:
            return
        reader, buffer = _Reader(path), memoryview(bytearray(_CHUNK))
        for record in map(records.__getitem__, records if names is None else names):
            remainder = 0
            for start in range(0, record.file_size, _CHUNK):
                remainder = reader.read(record, start, buffer[:record.file_size - start], remainder)
            _compare(path, record, remainder ^ crc.of_zeros(record.file_size))


class LazyFile:
    """A file whose tensors stay on the disk until they are asked for.

    Args:
        load: reads a file that is not torch's.

    Attributes:
        state: its content. Pass its tensors to the methods, and do not touch their values, which nothing has checked.
    """

    def __init__(self, path: str | os.PathLike, load: Callable[[str], Any] | None = None) -> None:
        self.path = os.fspath(path)
        self._by_address: dict[int, zipfile.ZipInfo] = {}
        self._pieces: dict[zipfile.ZipInfo, list[tuple[int, int]]] = defaultdict(list)
        with files.errors_with_path(path, "read"):
            if load is not None or (records := _records(path)) is None:
                self.state = load(self.path) if load else files.load_mmap(path)
                return
            self._reader = _Reader(path)
            self.state = _load_noting(
                self.path,
                lambda name, storage: self._by_address.update({storage.data_ptr(): records[name]}),
                map_location="cpu",
                mmap=True)

    def read_into(self, out: torch.Tensor, saved: torch.Tensor) -> None:
        """Copy a 1-D view of one of the file's tensors to the host. Call `verify_ranges` before using it."""
        record = self._by_address.get(saved.untyped_storage().data_ptr())
        if record is None or not saved.numel() or saved.stride() != (1, ):
            out.copy_(self.copy_of(saved.detach()) if saved.numel() else saved)
        elif out.dtype != saved.dtype:
            self.read_into(values := torch.empty_like(saved), saved)
            out.copy_(values)
        else:
            start = int(saved.storage_offset()) * saved.itemsize
            with files.errors_with_path(self.path, "read"):
                remainder = self._reader.read(record, start, _memory(out))
            self._pieces[record].append((start + out.nbytes, remainder))

    def copy_of(self, value: Any) -> Any:
        """A part of `state`, in memory and checked. Each of its storages is read whole."""
        return host_copy.capture(value, self._read_storage)()

    def _read_storage(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if not storage.nbytes() or (record := self._by_address.get(storage.data_ptr())) is None:
            return storage.clone()
        out = torch.empty(record.file_size, dtype=torch.uint8, device="cpu")
        with files.errors_with_path(self.path, "read"):
            _compare(self.path, record, self._reader.read(record, 0, _memory(out)) ^ crc.of_zeros(len(out)))
        return out.untyped_storage()


def verify_ranges(operation: str, opened: Iterable[LazyFile]) -> None:
    """Check what all ranks together have read with read_into. A collective.

    Where their pieces do not give a record's checksum, as when they overlap, one rank reads all of it to decide.

    Raises:
        ZeRORuntimeException: on the rank that finds the damage. Call it inside propagate_errors.
    """
    own = {
        (os.path.basename(file.path), _name(record)): (file, record, pieces)
        for file in opened
        for record, pieces in file._pieces.items()
    }
    report = {key: crc.term(pieces, record.file_size) for key, (_, record, pieces) in own.items()}
    reports = errors.all_gather_or_raise(operation, (dist.get_rank(), report))
    for key, (file, record, _) in own.items():
        readers = {rank: theirs[key] for rank, theirs in reports if key in theirs}
        if min(readers) != dist.get_rank():
            continue
        found = crc.of_zeros(record.file_size)
        for term in readers.values():
            found ^= term
        if record.CRC and found != record.CRC:
            verify(file.path, [key[1]])


class _Reader:
    """By offset, since mapped pages would count as the process's memory."""

    def __init__(self, path: str | os.PathLike) -> None:
        self._path, self._offsets = path, dict[str, int]()

    def read(self, record: zipfile.ZipInfo, start: int, out: memoryview, remainder: int = 0) -> int:
        """Fill `out` from the record's byte `start` on. Returns the remainder, as crc.extend does."""
        if not self._offsets:
            archive: Any = torch._C.PyTorchFileReader(os.fspath(self._path))
            self._offsets = {name: archive.get_record_offset(name) for name in archive.get_all_records()}
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._offsets[_name(record)] + start)
            while out:
                if not (count := file.readinto(out[:_CHUNK])):
                    raise EOFError
                remainder, out = crc.extend(remainder, out[:count]), out[count:]
        return remainder


def _records(path: str | os.PathLike) -> dict[str, zipfile.ZipInfo] | None:
    """The storages by name, once the pickle has been checked. None for a file that is not as torch.save's zips are."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        records = {_name(record): record for record in archive.infolist()}
    if "data.pkl" not in records or any(record.compress_type for record in records.values()):
        return None
    _compare(path, records["data.pkl"], zlib.crc32(torch._C.PyTorchFileReader(os.fspath(path)).get_record("data.pkl")))
    return {name: record for name, record in records.items() if name.startswith("data/")}


def _name(record: zipfile.ZipInfo) -> str:
    return record.filename.partition("/")[2]


def _load_noting(path: str | os.PathLike, note: Callable[[str, torch.UntypedStorage], object], **options: Any) -> Any:
    """torch.load, which tells `note` the record that each storage is from."""

    class Unpickler(pickle.Unpickler):

        def load(self) -> Any:
            load_storage = self.persistent_load

            def noted(saved_id: tuple) -> Any:
                if (storage := load_storage(saved_id))._untyped_storage.nbytes():
                    note(f"data/{saved_id[2]}", storage._untyped_storage)
                return storage

            self.persistent_load = noted  # type: ignore[method-assign]
            return super().load()

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.serialization.load(path, pickle_module=module, weights_only=False, **options)


def _memory(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def _compare(path: str | os.PathLike, record: zipfile.ZipInfo, found: int) -> None:
    # torch writes 0 after set_crc32_options(False).
    if record.CRC and found != record.CRC:
        raise ZeRORuntimeException(f"{path} is damaged: the checksum of its record {_name(record)} does not match. "
                                   "Copy the file again, or load another tag.")
