# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the repository and the assembled tree in step, without losing an edit on either side."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from fnmatch import translate
from pathlib import Path

from . import ForkError, hunks
from .release import PINNED, STAMP, Release, unpack

ROOTS = ("accelerator", "bin", "csrc", "deepspeed", "op_builder")
# The release's own, which the repository changes with hunks only: it has a setup.py of its own.
SETUP = "setup.py"
# Links in upstream's git, copies in its archive. As links again, one edit reaches both places.
LINKS = {
    "deepspeed/accelerator": "accelerator",
    "deepspeed/ops/csrc": "csrc",
    "deepspeed/ops/op_builder": "op_builder"
}
GENERATED = ("*/__pycache__/*", "*.so", "*/.*", "*~", "deepspeed/git_version_info_installed.py")
_SKIPPED = re.compile("|".join(map(translate, [*GENERATED, *(f"{link}/*" for link in LINKS)])))

Files = dict[str, bytes]


class Fork:
    """The repository at `root`, the release in build/upstream, and the two joined in `tree`."""

    def __init__(self, root: Path, release: Release = PINNED, tree: Path | None = None) -> None:
        self.root = root
        self.release = release
        self.upstream = root / "build" / "upstream"
        self.tree = tree or root / "build" / "tree"
        # Digests of the files as both sides last agreed on them: it tells which side has changed since.
        self._agreed_path = self.tree / ".agreed.json"

    def assemble(self) -> list[str]:
        """Bring the repository's changes into the tree. Returns the edits there that still await an export."""
        wanted = self.wanted()
        if self._agreed_path.is_file() and (self.tree / STAMP).read_text() != self.release.sha256:
            self._set_aside()
        if not self._agreed_path.is_file():
            self._plant()
        stale, edited = self._compare(wanted)
        for name in stale:
            write(self.tree / name, wanted.get(name))
        self._agree(wanted)
        return edited

    def export(self) -> list[str]:
        """Write the tree's edits to the repository. Returns their names."""
        edited = self.assemble()
        pristine, tree = read(self.upstream), read(self.tree)
        if deleted := [name for name in edited if name in pristine and name not in tree]:
            raise ForkError(f"Hunks cannot delete a file of the release. Copy back from build/upstream: {deleted}")
        for name in edited:
            if name not in pristine:
                write(self.root / name, tree.get(name))
            else:
                write(self.root / (name + hunks.SUFFIX), hunks.render(self.upstream / name, self.tree / name) or None)
        self._agree(self.wanted())
        return edited

    def diff(self) -> bytes:
        """The repository's whole change to the release, as a patch with context."""
        wanted, pristine = self.wanted(), read(self.upstream)
        with tempfile.TemporaryDirectory() as scratch:
            for side, files in (("a", pristine), ("b", wanted)):
                Path(scratch, side).mkdir()
                for name in wanted:
                    if wanted[name] != pristine.get(name):
                        write(Path(scratch, side, name), files.get(name))
            return hunks.git_diff("--no-prefix", "--binary", "a", "b", cwd=Path(scratch))

    def edits(self) -> list[str]:
        """The files that have changed in the tree since it last agreed with the repository."""
        if not self._agreed_path.is_file():
            return []
        return differing(self._agreed(), digests(read(self.tree)))

    def ours(self) -> Files:
        """The repository's modules and hunks."""
        return read(self.root, SETUP + hunks.SUFFIX)

    def wanted(self) -> Files:
        """The release with the repository's change."""
        unpack(self.release, self.upstream)
        pristine = read(self.upstream)
        files = dict(pristine)
        for name, content in self.ours().items():
            target = name.removesuffix(hunks.SUFFIX)
            if name in pristine:
                raise ForkError(f"{name} would hide a file of the release. Edit build/tree/{name} and export instead.")
            if target != name and target not in pristine:
                raise ForkError(f"{name} changes {target}, which {self.release.name} does not have.")
            files[target] = content if target == name else hunks.apply(pristine[target], content, name)
        return files

    def copy_release(self, folder: Path) -> None:
        """Replace `folder` with the release, linked as in upstream's git."""
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.upstream,
                        folder,
                        ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"),
                        dirs_exist_ok=True)
        # On Windows the release's setup.py renews the copies itself.
        for link, target in LINKS.items() if os.name != "nt" else ():
            if (folder / link).is_dir():
                shutil.rmtree(folder / link)
                (folder / link).symlink_to("../" * link.count("/") + target)

    def _set_aside(self) -> None:
        """The pin has moved. The tree is kept, since it may hold files that this tool does not follow."""
        if edited := self.edits():
            raise ForkError(f"{self.tree} is made from another release than {self.release.name}, and has edits that "
                            f"were not exported: {edited}. Copy them out of the tree, delete it, and assemble.")
        previous = self.tree.with_name(f"{self.tree.name}.previous")
        shutil.rmtree(previous, ignore_errors=True)
        self.tree.rename(previous)

    def _plant(self) -> None:
        if self.tree.exists() and any(self.tree.iterdir()):
            raise ForkError(f"{self.tree} was not fully assembled by this tool. Save what you need and delete it.")
        # Beside it, so that an interrupted run leaves no tree. An empty folder may be a mount point, and has to stay.
        folder = self.tree if self.tree.exists() else self.tree.with_name(f"{self.tree.name}.partial")
        self.copy_release(folder)
        (folder / self._agreed_path.name).write_text(json.dumps(digests(read(folder))))
        if folder != self.tree:
            folder.rename(self.tree)

    def _compare(self, wanted: Files) -> tuple[list[str], list[str]]:
        """The files that changed in the repository alone, and those that changed in the tree alone."""
        agreed = self._agreed()
        repository, tree = digests(wanted), digests(read(self.tree))
        names = differing(repository, tree)
        stale = [name for name in names if tree.get(name) == agreed.get(name)]
        edited = [name for name in names if repository.get(name) == agreed.get(name)]
        if both := sorted(set(names) - set(stale) - set(edited)):
            raise ForkError(f"Changed both in the repository and in {self.tree}, so nothing was written: {both}. "
                            "Copy your versions out of the tree, delete it, assemble, and merge them back in.")
        return stale, edited

    def _agreed(self) -> dict[str, str]:
        # A tree that has no record of its setup.py has the release's.
        setup = self.upstream / SETUP
        return digests({SETUP: setup.read_bytes()} if setup.is_file() else {}) | json.loads(
            self._agreed_path.read_text())

    def _agree(self, files: Files) -> None:
        self._agreed_path.write_text(json.dumps(digests(files)))


def read(folder: Path, setup: str = SETUP, roots: tuple[str, ...] = ROOTS) -> Files:
    """The files under `roots` and the file `setup`, by relative path, without generated ones."""
    paths = {path.relative_to(folder).as_posix(): path for root in roots for path in (folder / root).rglob("*")}
    paths[setup] = folder / setup
    return {name: path.read_bytes() for name, path in paths.items() if not _SKIPPED.match(name) and path.is_file()}


def differing(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    """The sorted keys that one side lacks, or whose values differ."""
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))


def digests(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def write(path: Path, content: bytes | None) -> None:
    """Write the file, or remove it if it has no content."""
    if content is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_script = path.parent.name == "bin" and content.startswith(b"#!") and not path.exists()
        path.write_bytes(content)
        if is_script:
            path.chmod(0o755)
