# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Writes safetensors files chunk by chunk. The safetensors package needs all of a file's tensors in memory."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

import torch

from deepspeed.runtime.saving import files
from deepspeed.runtime.zero.loading.stored_tensors import CHUNK_BYTES, DTYPE_NAMES

_CODES = {name: code for code, name in DTYPE_NAMES.items()}
# In the header, beside its key.
_ENTRY_BYTES = 256


def header_bytes(keys: list[str]) -> int:
    """A size, in bytes, that is enough for a header with these keys."""
    return sum(len(json.dumps(key)) + _ENTRY_BYTES for key in ["", *keys]) // 8 * 8


class SafetensorsFile:
    """A file that is open for writing. Its header comes last, into the `header_size` bytes that are left for it."""

    def __init__(self, path: Path, header_size: int) -> None:
        self.path, self.size = path, 0
        self.header: dict[str, dict] = {}
        self._header_size, self._used = header_size, header_bytes([])
        self._file = open(path, "wb")

    def accepts(self, key: str, spec: torch.Tensor) -> bool:
        """Whether this tensor can come next: its key must fit, and it must be aligned with no gap before it."""
        return self.size % spec.element_size() == 0 and self._used + len(key) + _ENTRY_BYTES <= self._header_size

    def begin(self, key: str, spec: torch.Tensor) -> None:
        """Start a tensor with the shape and dtype of `spec`."""
        self._start, self.size = self.size, self.size + spec.numel() * spec.element_size()
        entry = dict(dtype=_CODES[str(spec.dtype).removeprefix("torch.")],
                     shape=list(spec.shape),
                     data_offsets=[self._start, self.size])
        self.header[key] = entry
        self._used += len(json.dumps({key: entry}))

    def write(self, start: int, chunk: torch.Tensor) -> None:
        """Write `chunk`, of any shape and device, from element `start` of the latest tensor."""
        with files.errors_with_path(self.path, "write"):
            self._file.seek(8 + self._header_size + self._start + start * chunk.element_size())
            for part in _chunks(chunk.detach()):
                self._file.write(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def close(self) -> None:
        """Write the header, and close the file."""
        header = json.dumps({"__metadata__": {"format": "pt"}, **self.header}).encode()
        with files.errors_with_path(self.path, "write"), self._file:
            self._file.seek(0)
            self._file.write(struct.pack("<Q", self._header_size) + header.ljust(self._header_size))


class ShardedFiles:
    """Starts a new file whenever one has `max_bytes`."""

    def __init__(self, folder: Path, max_bytes: float, header_size: int) -> None:
        self._folder, self._max_bytes, self._header_size = folder, max_bytes, header_size
        self.files: list[SafetensorsFile] = []

    def begin(self, key: str, spec: torch.Tensor) -> None:
        """Start a tensor with the shape and dtype of `spec`, in a new file if need be."""
        last = self.files[-1] if self.files else None
        if last is None or last.size + spec.nbytes > self._max_bytes or not last.accepts(key, spec):
            self.close()
            self.files.append(SafetensorsFile(self._folder / f"{len(self.files)}.part", self._header_size))
        self.files[-1].begin(key, spec)

    def write(self, start: int, chunk: torch.Tensor) -> None:
        """As SafetensorsFile.write."""
        self.files[-1].write(start, chunk)

    def close(self) -> None:
        """Finish the last file."""
        if self.files:
            self.files[-1].close()


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its elements in order, in parts that are cheap to copy."""
    if tensor.nbytes <= CHUNK_BYTES:
        yield from [tensor] if tensor.numel() else []
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK_BYTES // tensor[0].nbytes)):
            yield from _chunks(part)
