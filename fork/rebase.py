# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork rebase: moves the fork to another release, by a three-way merge in a scratch repository.

The repository is written only at the end, when the merge is whole.
"""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

from . import ForkError, git, hunks, names
from .release import Release, fetch, with_pin
from .tree import ROOTS, SETUP, Files, Fork, differing, digests, read, write

_PIN = "fork/release.py"
_MARKER = re.compile(rb"(?m)^(<{7}|>{7}) ")


class Rebase:
    """A move to another release. Its state is in build/rebase, so it lasts from one command to the next."""

    def __init__(self, fork: Fork) -> None:
        self._fork = fork
        self._folder = fork.root / "build" / "rebase"
        self._state = self._folder / "state.json"
        self._release = self._folder / "release"
        self.merge = self._folder / "merge"

    def start(self, version: str, sha256: str | None = None, archive: Path | None = None) -> None:
        """Fetch the release, or take `archive`, and merge it with the fork in the scratch repository."""
        fork = self._fork
        if self._state.is_file():
            raise ForkError(f"A rebase is under way in {self.merge}. End it with `python -m fork rebase --continue` "
                            "or `--abort`.")
        if not re.fullmatch(r"\d+(\.\d+)+[a-z0-9.]*", version):
            raise ForkError(f"{version!r} is not a version. Write it like {fork.release.version}.")
        if sha256 is not None and not re.fullmatch("[0-9a-f]{64}", sha256):
            raise ForkError(f"{sha256!r} is not a SHA-256, which has 64 digits from 0 to f.")
        if version == fork.release.version:
            raise ForkError(f"The fork is on {version} already.")
        fork.assemble()
        self._refuse_edits()
        if changed := git.uncommitted(fork.root, [*ROOTS, SETUP + hunks.SUFFIX, _PIN]):
            raise ForkError(f"Commit or stash these first, so that git can undo the rebase: {changed}")
        shutil.rmtree(self._folder, ignore_errors=True)
        release = fetch(version, sha256, archive, self._release, "--sdist")

        old = read(fork.upstream)
        git.start(self.merge)
        git.git("config", "merge.conflictStyle", "diff3", cwd=self.merge)
        self._commit({}, old, "base")
        self._commit(old, fork.wanted(), "fork")
        git.git("checkout", "--quiet", "--detach", "base", cwd=self.merge)
        self._commit(old, read(self._release), release.name)
        git.git("checkout", "--quiet", "fork", cwd=self.merge)
        git.git("merge", "--no-commit", "--no-ff", "-Xhistogram", release.name, cwd=self.merge, may_differ=True)
        self._state.write_text(json.dumps({"release": asdict(release), "ours": digests(fork.ours())}))

    def finish(self) -> tuple[Release, list[str]]:
        """Export the merge and move the pin. Returns the new pin, and the names that our code no longer finds."""
        fork, state = self._fork, self._read_state()
        release = Release(**state["release"])
        is_committed = git.git("branch", "--list", "--merged=HEAD", release.name, cwd=self.merge)
        if not is_committed and not (self.merge / ".git" / "MERGE_HEAD").is_file():
            raise ForkError(f"The merge in {self.merge} was given up, and going on would undo {release.name}'s own "
                            "changes. Run `python -m fork rebase --abort`, and start again.")
        merged, pristine = read(self.merge), read(self._release)
        if conflicts := self._conflicts(merged, pristine):
            raise ForkError(f"The fork and {release.name} conflict, and the repository is unchanged:\n  " +
                            "\n  ".join(conflicts) + f"\nResolve each file in {self.merge} and `git add` or `git rm` "
                            "it there. Then run `python -m fork rebase --continue`, or give up with `--abort`.")
        if deleted := sorted(pristine.keys() - merged.keys()):
            raise ForkError(f"Hunks cannot delete a file of the release. Copy back from {self._release}: {deleted}")
        ours: Files = {}
        for path in differing(merged, pristine):
            if path.endswith(".py"):
                names.parse(str(self.merge / path), merged[path])
            if path in pristine:
                ours[path + hunks.SUFFIX] = hunks.render(self._release / path, self.merge / path)
            else:
                ours[path] = merged[path]

        self._refuse_edits()
        current = fork.ours()
        # A file that is as this would write it comes from an earlier try that was killed.
        if moved := sorted(set(differing(digests(current), state["ours"])) & set(differing(current, ours))):
            raise ForkError(f"The repository has changed since the rebase began, and the merge lacks that: {moved}. "
                            "Set those changes aside and continue, or start again after `--abort`.")
        lost = self._lost_names(merged, pristine)
        current[_PIN] = (fork.root / _PIN).read_bytes()
        ours[_PIN] = with_pin(current[_PIN].decode(), release).encode()
        _write_all(fork.root, current, ours)

        # A part of a copy would have the stamp too, and pass for the release.
        copy = shutil.copytree(self._release, self._folder / "copy", dirs_exist_ok=True)
        shutil.rmtree(fork.upstream, ignore_errors=True)
        copy.rename(fork.upstream)
        Fork(fork.root, release, fork.tree).assemble()
        shutil.rmtree(self._folder)
        return release, lost

    def abort(self) -> None:
        """Discard the merge. Raises ForkError if `finish` has begun to write the repository."""
        if self._read_state()["release"]["sha256"] in (self._fork.root / _PIN).read_text():
            raise ForkError("The repository has been written already. Finish with `python -m fork rebase --continue`, "
                            "and undo it with `git stash --include-untracked`.")
        shutil.rmtree(self._folder)

    def _read_state(self) -> dict:
        if not self._state.is_file():
            raise ForkError("No rebase is under way. Start one with `python -m fork rebase VERSION`.")
        return json.loads(self._state.read_text())

    def _refuse_edits(self) -> None:
        if edited := self._fork.edits():
            raise ForkError(f"{self._fork.tree} has edits that the rebase would leave behind: {edited}. Export them "
                            "before a rebase. During one, make them in build/rebase/merge instead.")

    def _commit(self, before: Files, after: Files, branch: str) -> None:
        for path in differing(before, after):
            write(self.merge / path, after.get(path))
        git.commit(self.merge, branch)
        git.git("branch", branch, cwd=self.merge)
        git.git("checkout", "--quiet", "--detach", cwd=self.merge)

    def _conflicts(self, merged: Files, pristine: Files) -> list[str]:
        sides: dict[str, set[str]] = {}
        for entry in filter(None, git.git("ls-files", "--unmerged", "-z", cwd=self.merge).decode().split("\0")):
            fields, path = entry.split("\t")
            sides.setdefault(path, set()).add(fields[-1])
        marked = [path for path in merged if merged[path] != pristine.get(path) and _MARKER.search(merged[path])]
        lines = []
        for path in sorted({*sides, *marked}):
            if path in marked:
                starts = [
                    str(number) for number, line in enumerate(merged[path].split(b"\n"), 1)
                    if _MARKER.match(line) and line.startswith(b"<")
                ]
                lines.append(f"{path}: conflict markers" + f" at line {', '.join(starts)}" * bool(starts))
            elif "3" not in sides[path]:
                lines.append(f"{path}: the release has no such file, or has moved its folder")
            else:
                lines.append(f"{path}: not yet marked as resolved")
        # Such as the backup that a merge tool leaves, which would pass for a module of ours.
        unknown = git.git("ls-files", "--others", "-z", cwd=self.merge).decode().split("\0")
        return lines + [f"{path}: new, so add it or delete it" for path in unknown if path in merged]

    def _lost_names(self, merged: Files, pristine: Files) -> list[str]:
        """A merge without conflicts can still use what the new release has dropped or renamed."""
        before = self._checked_out("fork")
        return [
            f"{path}: {name}" for path in differing(merged, pristine) for name in sorted(
                names.missing(merged, path) - names.missing(before, path) - names.missing(pristine, path))
        ]

    def _checked_out(self, branch: str) -> Files:
        copy = self._folder / branch
        shutil.rmtree(copy, ignore_errors=True)
        git.git("clone", "--quiet", "--shared", f"--branch={branch}", self.merge, copy)
        return read(copy)


def _write_all(root: Path, before: Files, after: Files) -> None:
    """All of the files, or none."""
    done = []
    try:
        for path in differing(before, after):
            done.append(path)
            write(root / path, after.get(path))
    except BaseException as error:
        for path in done:
            if (root / path).is_file() or path in before:
                write(root / path, before.get(path))
        if isinstance(error, OSError):
            raise ForkError(f"{error}. The repository is unchanged. Mend that, and run "
                            "`python -m fork rebase --continue`.") from None
        raise
