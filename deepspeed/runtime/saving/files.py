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
def errors_with_path(path: Any, verb: str) -> Iterator[None]:
    """torch's errors about a full disk or a truncated file name neither."""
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
    """A checkpoint engine may have written elsewhere, and not every file system can sync a folder."""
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
    sync(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)
    sync(target.parent)


def files_under(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
