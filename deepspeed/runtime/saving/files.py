# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""File operations that survive a crash of the machine, and errors that say which file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from deepspeed.checkpoint.utils import torch_load_mmap


@contextmanager
def errors_with_path(path: object, verb: str) -> Iterator[None]:
    """A context that adds `path` to an error inside it, since torch's name none. `verb` is "read" or "write"."""
    try:
        yield
    except Exception as error:
        if not isinstance(path, (str, os.PathLike)) or str(path) in str(error):
            raise
        if isinstance(error, OSError) and error.errno:
            error.filename = str(path)
        else:
            error.args = (f"Cannot {verb} {path}: {str(error) or 'it ends too early'}", )
        raise


def load_mmap(path: str | os.PathLike) -> Any:
    """What torch.save wrote, with its tensors left on the disk."""
    return torch_load_mmap(str(path), map_location="cpu", weights_only=False)


def sync(path: str | os.PathLike) -> None:
    """Flush a file or folder to disk, if it exists here and its file system can."""
    if os.path.isfile(path):
        with errors_with_path(path, "write"), open(path, "rb+") as file:
            os.fsync(file.fileno())
    elif os.path.isdir(path):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def move(source: Path, target: Path) -> None:
    """Rename `source` over `target`, with both on disk afterwards."""
    sync(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)
    sync(target.parent)


def files_under(folder: Path) -> list[Path]:
    """The files at any depth, relative to `folder` and sorted."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
