# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Replaces the checkpoint under a tag so that a load finds the old one or the new one, whole, whenever a fault comes.

The new one is written to a stage, a hidden folder inside the tag's. Each rank adds a marker once its files are on
disk. From the last marker on, the stage is the checkpoint, and loads read it. Its files are then linked into the
tag's folder in place of the old ones, and it is removed. Ranks pool what they see, so they need no shared folder.
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from deepspeed import comm as dist
from deepspeed.comm.errors import all_gather_or_raise
from deepspeed.runtime.saving import files

_FILE = re.compile(r"((bf16_)?zero_pp_rank|mp_rank|expp_rank|layer|expert)_\d.*(model|optim)_states\.pt")
_PROGRESS = re.compile(r"progress_rank_\d+\.pt")
_STAGE = re.compile(r"\.saving-(\d+)")
_MARKER = re.compile(r"done-(\d+)-of-(\d+)")

Markers = dict[int, set[tuple[int, int]]]


def checkpoint_files(folder: Path) -> list[Path]:
    """The model_states and optim_states files directly in `folder`, which need not exist."""
    return [path for path in _listing(folder) if _FILE.fullmatch(path.name)]


def tag_to_read(operation: str, folder: str | os.PathLike, tag: str) -> str:
    """A collective. The tag itself, unless a save was cut short after its stage was complete."""
    number = _newest_complete(all_gather_or_raise(operation, _markers(Path(folder, tag))))
    return tag if number is None else os.path.join(tag, f".saving-{number}")


def may_be_complete_elsewhere(folder: str | os.PathLike, tag: str) -> bool:
    """Whether this rank sees only some markers of a stage that is newer than the one it would read."""
    markers = _markers(Path(folder, tag))
    return any(marks for number, marks in markers.items() if number > (_newest_complete([markers]) or 0))


class StagingDir:
    """Making one is a collective. Ranks then write under `tag`, which is the real one if that holds nothing yet."""

    def __init__(self, operation: str, folder: str | os.PathLike, tag: str) -> None:
        self._folder, self.tag = Path(folder, tag).absolute(), tag
        self._marker = f"done-{dist.get_rank()}-of-{dist.get_world_size()}"
        self._path: Path | None = None
        self._is_owner = False
        self.written: list[str] = []
        reports = all_gather_or_raise(operation, (bool(checkpoint_files(self._folder)), _markers(self._folder)))
        taken, markers = zip(*reports, strict=True)
        if not any(taken) and not any(markers):
            return
        name = f".saving-{1 + max(max(seen, default=0) for seen in markers)}"
        self._path, self.tag = self._folder / name, os.path.join(tag, name)
        # Of the ranks that share a folder, the one that makes the stage looks after it.
        with suppress(FileExistsError):
            self._path.mkdir(parents=True)
            self._is_owner = True
            self._remove_stages(keep=(name, f".saving-{_newest_complete(markers)}"))

    def mark_done(self) -> None:
        """Flush the files in `written` to disk, and add this rank's marker. No collective."""
        for path in (*self.written, str(self._path or self._folder)):
            files.sync(path)
        if self._path is not None:
            (self._path / self._marker).touch()
            files.sync(self._path)

    def publish(self) -> None:
        """Put the stage's files in place of the old ones, once all ranks have marked it done. No collective."""
        if self._is_owner:
            self._link_files()

    def remove(self) -> None:
        """Once all ranks have published it. No collective."""
        if self._is_owner:
            self._remove_stages()

    def publish_if_last(self) -> None:
        """publish() and remove(), for when the others cannot be asked. It acts only if all markers are there."""
        if self._path is not None and self._path.name == f".saving-{_newest_complete([_markers(self._folder)])}":
            with suppress(FileExistsError, FileNotFoundError):
                (self._path / "published").mkdir()
                self._link_files()
                self._remove_stages()

    def abandon(self) -> None:
        """Remove what has been written, so that a full disk gets its space back. No collective."""
        if self._path is None:
            for path in self.written:
                Path(path).unlink(missing_ok=True)
        elif self._is_owner:
            _remove(self._path)

    def _link_files(self) -> None:
        assert self._path is not None
        # All old files go first. A tool that knows nothing of stages then finds too few, and never a mix.
        for path in _listing(self._folder):
            if _FILE.fullmatch(path.name) or _PROGRESS.fullmatch(path.name):
                path.unlink()
        shutil.rmtree(self._folder / "offloaded_tensors", ignore_errors=True)
        if (self._folder / "zero" / "optimizer_state.pt").exists():
            shutil.rmtree(self._folder / "zero")
        for name in files.files_under(self._path):
            if not _MARKER.fullmatch(name.name):
                source, target = self._path / name, self._folder / name
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                try:
                    os.link(source, target)
                except OSError:
                    shutil.copyfile(source, target)
                files.sync(target)
        files.sync(self._folder)

    def _remove_stages(self, keep: Iterable[str] = ()) -> None:
        # Oldest first, so that an old complete stage never outlasts a newer one.
        for number in sorted(_markers(self._folder)):
            if f".saving-{number}" not in keep:
                _remove(self._folder / f".saving-{number}")


def _remove(stage: Path) -> None:
    for path in _listing(stage):
        if _MARKER.fullmatch(path.name):
            path.unlink(missing_ok=True)
    files.sync(stage)
    shutil.rmtree(stage, ignore_errors=True)


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _markers(folder: Path) -> Markers:
    """For each stage in a tag's folder, the (rank, world size) of the markers that this rank sees."""
    found = {}
    for stage in _listing(folder):
        if number := _STAGE.fullmatch(stage.name):
            marks = (_MARKER.fullmatch(path.name) for path in _listing(stage))
            found[int(number[1])] = {(int(mark[1]), int(mark[2])) for mark in marks if mark}
    return found


def _newest_complete(views: Iterable[Markers]) -> int | None:
    pooled: Markers = {}
    for view in views:
        for number, marks in view.items():
            pooled.setdefault(number, set()).update(marks)
    return max((number for number, marks in pooled.items() if any(size == len(marks) for _, size in marks)),
               default=None)
