# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the tensors in safetensors and torch.save files, and reads any range of one without mapping the file."""

import io
import json
import math
import os
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import _weights_only_unpickler

from deepspeed.runtime.zero.sharding.shards import RangeReader, reader_of

# The most that is held beside a shard, when it has another dtype or device than the file.
CHUNK_BYTES = 4 << 20

DTYPE_NAMES = dict(BOOL="bool", U8="uint8", I8="int8", U16="uint16", I16="int16", U32="uint32", I32="int32",
                   U64="uint64", I64="int64", F16="float16", BF16="bfloat16", F32="float32", F64="float64",
                   C64="complex64", F8_E4M3="float8_e4m3fn", F8_E5M2="float8_e5m2", F8_E8M0="float8_e8m0fnu",
                   F8_E4M3FNUZ="float8_e4m3fnuz", F8_E5M2FNUZ="float8_e5m2fnuz")  # yapf: disable


@dataclass
class StoredTensor:
    """`spec` is a meta tensor with its shape, strides and dtype. It starts `offset` bytes into `path`."""
    path: str
    key: str
    spec: torch.Tensor
    offset: int

    def reader(self) -> RangeReader:
        """Reads any range of the flattened tensor from the file. It raises OSError or ValueError, naming the key."""
        return self._read_range if self.spec.is_contiguous() else reader_of(self.full_tensor())

    def full_tensor(self) -> torch.Tensor:
        """All of it, on the CPU, with the shape of `spec`."""
        span = torch.empty(self.span(), dtype=self.spec.dtype, device="cpu")
        self._read_range(span, 0)
        return span.as_strided(self.spec.shape, self.spec.stride())

    def sample(self) -> bytes:
        """A few bytes from the middle, to tell one checkpoint from another."""
        chunk = torch.empty(min(32, self.span()), dtype=self.spec.dtype, device="cpu")
        self._read_range(chunk, (self.span() - len(chunk)) // 2)
        return chunk.view(torch.uint8).numpy().tobytes()

    def span(self) -> int:
        """How many elements it covers in the file, with the gaps of its strides."""
        steps = zip(self.spec.shape, self.spec.stride(), strict=True)
        return self.spec.numel() and 1 + sum((size - 1) * stride for size, stride in steps)

    def _read_range(self, out: torch.Tensor, start: int) -> None:
        dtype, size = self.spec.dtype, self.spec.element_size()
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.offset + start * size)
                if out.dtype == dtype and out.device.type == "cpu":
                    return self._read(file, out)
                buffer = torch.empty(min(len(out), CHUNK_BYTES // size), dtype=dtype, device="cpu")
                for chunk in out.split(CHUNK_BYTES // size):
                    self._read(file, buffer[:len(chunk)])
                    chunk.copy_(buffer[:len(chunk)])
        except OSError as error:
            raise OSError(f"{self.key} cannot be read from {self.path}: {error}") from error

    def _read(self, file: io.RawIOBase, out: torch.Tensor) -> None:
        rest = out.view(torch.uint8).numpy().data
        while len(rest):
            if not (count := file.readinto(rest)):
                raise ValueError(_truncated(self))
            rest = rest[count:]


def index(path: str) -> dict[str, StoredTensor] | None:
    """The tensors in a file, by key. None for an unusual torch.save file, which only torch.load can read.

    Raises:
        ValueError: the file is truncated, or is no checkpoint.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            tensors = _index_safetensors(file, size) if path.endswith(".safetensors") else _index_torch_file(file)
        except (ValueError, KeyError, TypeError, AttributeError, EOFError, struct.error, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is truncated or is no checkpoint: its list of tensors cannot be read ({error}). "
                             "Download or save it again.") from error
    for tensor in sorted((tensors or {}).values(), key=lambda tensor: tensor.offset):
        if tensor.offset + tensor.span() * tensor.spec.element_size() > size:
            raise ValueError(_truncated(tensor))
    return tensors


def _truncated(tensor: StoredTensor) -> str:
    return f"{tensor.path} is truncated: it ends before the end of {tensor.key}. Download or save it again."


def _index_safetensors(file: IO[bytes], size: int) -> dict[str, StoredTensor]:
    """The safetensors package does not tell where a tensor is, and reads a slice by mapping all of it."""
    length, = struct.unpack("<Q", file.read(8))
    if length > size - 8:
        raise ValueError("the header is longer than the file")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        dtype, (begin, end) = getattr(torch, DTYPE_NAMES[entry["dtype"]]), entry["data_offsets"]
        if begin < 0 or end - begin != math.prod(entry["shape"]) * dtype.itemsize:
            raise ValueError(f"the shape of {key} does not fit its {end - begin} bytes")
        spec = torch.empty(entry["shape"], dtype=dtype, device="meta")
        tensors[key] = StoredTensor(file.name, key, spec, 8 + length + begin)
    return tensors


def _index_torch_file(file: IO[bytes]) -> dict[str, StoredTensor] | None:
    """torch.load either reads or maps the whole file, and what it has mapped stays resident."""
    storages: dict[str, torch.UntypedStorage] = {}

    def unpickle(stream: IO[bytes]) -> Any:
        unpickler: Any = _weights_only_unpickler.Unpickler(stream, encoding="utf-8")
        unpickler.persistent_load = meta_storage
        return unpickler.load()

    def meta_storage(saved: tuple) -> torch.storage.TypedStorage:
        _, kind, name, _, count, *view = saved
        if any(view):
            raise pickle.UnpicklingError("a view of a storage")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        storage = storages.setdefault(name, torch.UntypedStorage(count * dtype.itemsize, device="meta"))
        return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

    is_zip = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    try:
        weights, starts = _zip_layout(file, unpickle) if is_zip else _legacy_layout(file, unpickle, storages)
    except pickle.UnpicklingError:
        return None
    start_of = {storage._cdata: starts[name] for name, storage in storages.items()}
    return {
        key:
        StoredTensor(file.name, key, value.detach(),
                     start_of[value.untyped_storage()._cdata] + int(value.storage_offset()) * value.element_size())
        for key, value in weights.items() if torch.is_tensor(value)
    }


def _zip_layout(file: IO[bytes], unpickle: Callable) -> tuple[dict, dict[str, int]]:
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    order = archive.read(entries["byteorder"]).decode() if "byteorder" in entries else "little"
    starts = {}
    for name, entry in entries.items():
        if name.startswith("data/") and not entry.is_dir():
            if entry.compress_type != zipfile.ZIP_STORED or order != sys.byteorder:
                raise pickle.UnpicklingError("its bytes are not its values")
            # A local header has 30 bytes, the last 4 of which are the lengths of two more fields.
            file.seek(entry.header_offset + 26)
            starts[name.removeprefix("data/")] = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    with archive.open(entries["data.pkl"]) as stream:
        return unpickle(stream), starts


def _legacy_layout(file: IO[bytes], unpickle: Callable,
                   storages: dict[str, torch.UntypedStorage]) -> tuple[dict, dict[str, int]]:
    """Before torch 1.6: five pickles, then each storage after its 8-byte length."""
    _magic, _protocol, _system, weights, names = (unpickle(file) for _ in range(5))
    starts, position = {}, file.tell()
    for name in names:
        starts[name] = position + 8
        position = starts[name] + storages[name].nbytes()
    return weights, starts
