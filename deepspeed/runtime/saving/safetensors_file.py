# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Writes safetensors files piece by piece. The safetensors package needs all of a file's tensors in memory."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

import torch

from deepspeed.runtime.saving import files
from deepspeed.runtime.zero.loading.stored_tensors import DTYPE_NAMES, PIECE_BYTES

_CODES = {name: code for code, name in DTYPE_NAMES.items()}
# In the header, beside its key.
_ENTRY_BYTES = 256


def header_bytes(keys: list[str]) -> int:
    """Enough room for these."""
    return sum(len(json.dumps(key)) + _ENTRY_BYTES for key in ["", *keys]) // 8 * 8


class SafetensorsFile:
    """The header is written last, into room that is left for it."""

    def __init__(self, path: Path, room: int) -> None:
        self.path, self.size = path, 0
        self.header: dict[str, dict] = {}
        self._room, self._used = room, header_bytes([])
        self._file = open(path, "wb")

    def accepts(self, key: str, spec: torch.Tensor) -> bool:
        """A tensor must start at a multiple of its element size, and gaps are not allowed."""
        return self.size % spec.element_size() == 0 and self._used + len(key) + _ENTRY_BYTES <= self._room

    def begin(self, key: str, spec: torch.Tensor) -> None:
        self._start, self.size = self.size, self.size + spec.numel() * spec.element_size()
        entry = dict(dtype=_CODES[str(spec.dtype).removeprefix("torch.")],
                     shape=list(spec.shape),
                     data_offsets=[self._start, self.size])
        self.header[key] = entry
        self._used += len(json.dumps({key: entry}))

    def write(self, start: int, piece: torch.Tensor) -> None:
        """Elements of the latest tensor, from the index `start`."""
        with files.errors_with_path(self.path, "write"):
            self._file.seek(8 + self._room + self._start + start * piece.element_size())
            for part in _bounded(piece.detach()):
                self._file.write(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def close(self) -> None:
        header = json.dumps({"__metadata__": {"format": "pt"}, **self.header}).encode()
        with files.errors_with_path(self.path, "write"), self._file:
            self._file.seek(0)
            self._file.write(struct.pack("<Q", self._room) + header.ljust(self._room))


class ShardedFiles:
    """Starts a new file whenever one has `max_bytes`."""

    def __init__(self, folder: Path, max_bytes: float, room: int) -> None:
        self._folder, self._max_bytes, self._room = folder, max_bytes, room
        self.files: list[SafetensorsFile] = []

    def begin(self, key: str, spec: torch.Tensor) -> None:
        last = self.files[-1] if self.files else None
        if last is None or last.size + spec.nbytes > self._max_bytes or not last.accepts(key, spec):
            self.close()
            self.files.append(SafetensorsFile(self._folder / f"{len(self.files)}.part", self._room))
        self.files[-1].begin(key, spec)

    def write(self, start: int, piece: torch.Tensor) -> None:
        self.files[-1].write(start, piece)

    def close(self) -> None:
        if self.files:
            self.files[-1].close()


def _bounded(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its elements in order, in parts that are cheap to copy."""
    if tensor.nbytes <= PIECE_BYTES:
        yield from [tensor] if tensor.numel() else []
    elif len(tensor) == 1:
        yield from _bounded(tensor[0])
    else:
        for part in tensor.split(max(1, PIECE_BYTES // tensor[0].nbytes)):
            yield from _bounded(part)
