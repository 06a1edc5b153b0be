# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the repository and the assembled tree in step, without losing an edit on either side."""

import hashlib
import json
import os
import shutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from . import ForkError, hunks
from .release import PINNED, Release, unpack

ROOTS = ("accelerator", "bin", "csrc", "deepspeed", "op_builder")
# Links in upstream's git, copies in its archive. As links again, one edit reaches both places.
LINKS = {
    "deepspeed/accelerator": "accelerator",
    "deepspeed/ops/csrc": "csrc",
    "deepspeed/ops/op_builder": "op_builder"
}
GENERATED = ("*/__pycache__/*", "*.so", "*/.*", "*~", "deepspeed/git_version_info_installed.py")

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
        wanted = self._wanted()
        if not self._agreed_path.is_file():
            self._plant()
        stale, edited = self._compare(wanted)
        for name in stale:
            _write(self.tree / name, wanted.get(name))
        self._agree(wanted)
        return edited

    def export(self) -> list[str]:
        """Write the tree's edits to the repository. Returns their names."""
        edited = self.assemble()
        pristine, tree = _read(self.upstream), _read(self.tree)
        if deleted := [name for name in edited if name in pristine and name not in tree]:
            raise ForkError(f"Hunks cannot delete a file of the release. Copy back from build/upstream: {deleted}")
        for name in edited:
            if name not in pristine:
                _write(self.root / name, tree.get(name))
            else:
                _write(self.root / (name + hunks.SUFFIX), hunks.render(self.upstream / name, self.tree / name) or None)
        self._agree(self._wanted())
        return edited

    def diff(self) -> bytes:
        """The repository's whole change to the release, as a patch with context."""
        wanted, pristine = self._wanted(), _read(self.upstream)
        with tempfile.TemporaryDirectory() as scratch:
            for side, files in (("a", pristine), ("b", wanted)):
                Path(scratch, side).mkdir()
                for name in wanted:
                    if wanted[name] != pristine.get(name):
                        _write(Path(scratch, side, name), files.get(name))
            return hunks.git_diff("--no-prefix", "--binary", "a", "b", cwd=Path(scratch))

    def _wanted(self) -> Files:
        unpack(self.release, self.upstream)
        pristine = _read(self.upstream)
        files = dict(pristine)
        for name, content in _read(self.root).items():
            target = name.removesuffix(hunks.SUFFIX)
            if name in pristine:
                raise ForkError(f"{name} would hide a file of the release. Edit build/tree/{name} and export instead.")
            if target != name and target not in pristine:
                raise ForkError(f"{name} changes {target}, which {self.release.name} does not have.")
            files[target] = content if target == name else hunks.apply(pristine[target], content, name)
        return files

    def _plant(self) -> None:
        if self.tree.exists() and any(self.tree.iterdir()):
            raise ForkError(f"{self.tree} was not fully assembled by this tool. Save what you need and delete it.")
        shutil.copytree(self.upstream, self.tree, ignore=shutil.ignore_patterns("*.egg-info"), dirs_exist_ok=True)
        # On Windows the release's setup.py renews the copies itself.
        for link, target in LINKS.items() if os.name != "nt" else ():
            if (self.tree / link).is_dir():
                shutil.rmtree(self.tree / link)
                (self.tree / link).symlink_to("../" * link.count("/") + target)
        self._agree(_read(self.tree))

    def _compare(self, wanted: Files) -> tuple[list[str], list[str]]:
        """The files that changed in the repository alone, and those that changed in the tree alone."""
        agreed = json.loads(self._agreed_path.read_text())
        repository, tree = _digests(wanted), _digests(_read(self.tree))
        differing = sorted(name for name in repository.keys() | tree.keys() if repository.get(name) != tree.get(name))
        stale = [name for name in differing if tree.get(name) == agreed.get(name)]
        edited = [name for name in differing if repository.get(name) == agreed.get(name)]
        if both := sorted(set(differing) - set(stale) - set(edited)):
            raise ForkError(f"Changed both in the repository and in {self.tree}, so nothing was written: {both}. "
                            "Copy your versions out of the tree, delete it, assemble, and merge them back in.")
        return stale, edited

    def _agree(self, files: Files) -> None:
        self._agreed_path.write_text(json.dumps(_digests(files)))


def _read(folder: Path) -> Files:
    skipped = GENERATED + tuple(f"{link}/*" for link in LINKS)
    paths = {path.relative_to(folder).as_posix(): path for root in ROOTS for path in (folder / root).rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items() if path.is_file() and not any(fnmatch(name, skip) for skip in skipped)
    }


def _digests(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _write(path: Path, content: bytes | None) -> None:
    """Write the file, or remove it if it has no content."""
    if content is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
