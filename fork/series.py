# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork pr: the change as patches for upstream's repository, with the text of the pull request."""

import io
import re
import tempfile
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import ForkError, git, hunks, layout, names, topics
from .topics import Topic
from .tree import Files, Fork, differing, read, write

DESCRIPTION = "pull-request.md"
_PATCHES = "[0-9][0-9][0-9][0-9]-*.patch"
_TABLE = "fork/topics.py"


class Commit(NamedTuple):
    """`changed` has the whole content of each file that the topic adds or edits."""
    topic: Topic
    changed: Files


class Change:
    """The fork's files and hunks, at their places in upstream's repository, each with the topics that bring it."""

    def __init__(self, fork: Fork) -> None:
        if edited := fork.assemble():
            raise ForkError(f"The series would lack the edits to {edited}. Run `python -m fork export`.")
        self._release, self._assembled = read(fork.upstream), read(fork.tree)
        ours = fork.ours() | read(fork.root, "", ("tests/unit", "docs"))
        ours = {path: content for path, content in ours.items() if not path.startswith(topics.LEFT_OUT)}
        self._hunks: dict[str, list[tuple[hunks.Hunk, set[str]]]] = {}
        self._new: Files = {}
        self._owners: dict[str, set[str]] = {}
        for path, content in ours.items():
            if (target := path.removesuffix(hunks.SUFFIX)) != path:
                self._hunks[target] = list(_sorted_hunks(target, self._release[target], content))
            else:
                self._new[layout.place_of(path)] = layout.converted(path, content, ours)
                self._owners[layout.place_of(path)] = set() if _is_helper(path) else _topics_of(path)
        self.unfit_tests: list[str] = []
        while unfit := [path for path in self._new if path.startswith("tests/") and self._needs_the_fork(path)]:
            self.unfit_tests += [path.replace(layout.TESTS, "tests/unit") for path in unfit]
            self._new = {path: content for path, content in self._new.items() if path not in unfit}

    def commits(self, only: Sequence[str] = ()) -> list[Commit]:
        """A commit for each topic, or for those in `only` and the ones that they need."""
        needs: dict[str, set[str]] = {}
        for topic in topics.TOPICS:
            if topic.name in needs or not needs.keys() >= set(topic.needs):
                raise ForkError(f"In {_TABLE}, {topic.name!r} must come once, and after the topics that it needs.")
            needs[topic.name] = {topic.name}.union(*(needs[name] for name in topic.needs))
        if unknown := [name for name in only if name not in needs]:
            raise ForkError(f"There is no topic {unknown[0]!r}. The topics are {', '.join(needs)}.")
        whole = self._with(needs)
        if lost := [path for path, content in self._assembled.items() if whole.get(path) != content]:
            raise ForkError(f"The series would not give the assembled fork: {lost}. Give each a topic in {_TABLE}.")
        chosen = [topic for topic in topics.TOPICS if not only or any(topic.name in needs[name] for name in only)]
        commits, before = [], self._release
        for count, topic in enumerate(chosen, 1):
            files = self._with([one.name for one in chosen[:count]])
            # The first of these is what makes "Depends on" true.
            for stage in (self._with(needs[topic.name]), files):
                self._check(topic, stage, whole)
            if changed := differing(before, files):
                commits.append(Commit(topic, {path: files[path] for path in changed}))
            before = files
        if not commits:
            raise ForkError("These topics do not change the release, so there is nothing to send.")
        return commits

    def _with(self, active: Collection[str]) -> Files:
        """The release with these topics, and the helpers that their files import or lie under."""
        files = dict(self._release)
        for path, owned in self._hunks.items():
            files[path] = hunks.replace(files[path], [hunk for hunk, owners in owned if owners & set(active)])
        helpers = {path: content for path, content in self._new.items() if not self._owners[path]}
        due = [path for path in self._new if self._owners[path] & set(active)]
        for path in due:
            files[path] = self._new[path]
            imported = names.imports(path, files[path]) if path.endswith(".py") else ()
            used = {names.file_of(helpers, name) for one in imported for name in (one, one.rpartition(".")[0])}
            used |= {f"{folder.as_posix()}/__init__.py" for folder in Path(path).parents}
            due += [helper for helper in helpers if helper in used and helper not in due]
        return files

    def _check(self, topic: Topic, files: Files, whole: Files) -> None:
        faults = [
            f"\n  {path}: {name}" for path in differing(files, self._release) for name in sorted(
                names.missing(files, path) - names.missing(whole, path) - names.missing(self._release, path))
        ]
        if faults:
            raise ForkError(
                f"The topic {topic.name!r} uses names that it does not have:{''.join(faults)}\nIn {_TABLE}"
                ", add the topic that brings them to its `needs`, or move the file or hunk that uses them.")

    def _needs_the_fork(self, path: str) -> bool:
        absent = names.missing(self._new | layout.UPSTREAM_HARNESS, path)
        return any(name.startswith("unit.") for name in absent) or b"Path(__file__).parents" in self._new[path]


def is_test(path: str) -> bool:
    """Whether the file holds tests, as opposed to their helpers."""
    return path.startswith("tests/") and "/test_" in path


def _is_helper(path: str) -> bool:
    return path.endswith("/__init__.py") or (path.startswith(topics.TEST_HELPERS) and not is_test(path))


def _topics_of(path: str, what: str = "the file") -> set[str]:
    """The topics that name the longest start of `path`."""
    found = [(len(start), one.name) for one in topics.TOPICS for start in one.files.split() if path.startswith(start)]
    if not found:
        raise ForkError(f"No topic has {what} {path}. Add it to a topic in {_TABLE}.")
    return {name for length, name in found if length == max(found)[0]}


def _sorted_hunks(path: str, original: bytes, content: bytes) -> Iterator[tuple[hunks.Hunk, set[str]]]:
    lines, scopes = io.BytesIO(original).readlines(), hunks.scopes(original) if path.endswith(".py") else []
    for whole in hunks.parse(content, len(lines), path + hunks.SUFFIX):
        scope = hunks.scope_at(scopes, whole.start + (whole.end > whole.start))
        # New imports stand side by side, whatever their topics.
        are_imports = whole.start == whole.end and all(line.startswith((b"from ", b"import ")) for line in whole.lines)
        for hunk in [whole._replace(lines=[line]) for line in whole.lines] if are_imports else [whole]:
            text = f"@@ {scope}\n" + b"".join(lines[hunk.start:hunk.end] + hunk.lines).decode()
            owners = [one.name for one in topics.TOPICS if path in one.hunks and re.search(one.hunks[path], text)]
            yield hunk, set(owners[:1]) or _topics_of(path, f"the hunk at line {hunk.end} of")


def write_series(fork: Fork, commits: list[Commit], folder: Path) -> str:
    """Replace the patches and their description in `folder`. Returns the table of commits."""
    if folder.exists() and not folder.is_dir():
        raise ForkError(f"{folder} is a file. Name a folder for the patches.")
    if any(folder.glob(_PATCHES)) and not (folder / DESCRIPTION).is_file():
        raise ForkError(f"{folder} holds patches that this command did not write. Name another folder.")
    table, sections = "| | Topic | Needs | Source | Tests | Test helpers | Docs |\n|---|---|---|---|---|---|---|\n", []
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch, "repository")
        git.start(repository, git.user(fork.root))
        for path in {path for commit in commits for path in commit.changed if (fork.upstream / path).is_file()}:
            write(repository / path, (fork.upstream / path).read_bytes())
            (repository / path).chmod((fork.upstream / path).stat().st_mode)
        git.commit(repository, fork.release.name)
        for number, (topic, changed) in enumerate(commits, 1):
            for path, content in changed.items():
                write(repository / path, content)
            body = _body(topic)
            git.commit(repository, f"{topic.subject}\n\n{body}")
            sections.append(f"## {number}. {topic.subject}\n\n{body}\n")
            table += f"| {number} | {topic.name} | {', '.join(topic.needs)} | {_sizes(repository)} |\n"
        for old in folder.glob(_PATCHES):
            old.unlink()
        opening = f"Against v{fork.release.version}. {' '.join(topics.NOTES.split())}\n"
        write(folder / DESCRIPTION, "\n".join([opening, table, *sections]).encode())
        git.git("format-patch", f"-{len(commits)}", "--histogram", "--no-renames", "--zero-commit", "--no-signature",
                f"--output-directory={folder}", cwd=repository)  # yapf: disable
    return table


def _body(topic: Topic) -> str:
    needs = "; ".join(f'"{one.subject}"' for one in topics.TOPICS if one.name in topic.needs) or "nothing"
    texts = f"Symptom: {topic.symptom}", f"Cause: {topic.cause}", f"Fix: {topic.fix}", f"Depends on: {needs}."
    return "\n\n".join(
        textwrap.fill(" ".join(text.split()), 72, break_long_words=False, break_on_hyphens=False) for text in texts)


def _sizes(repository: Path) -> str:
    """The last commit's lines of source, tests, test helpers and docs."""
    added, removed = Counter[int](), Counter[int]()
    sizes = git.git("diff", "--numstat", "-z", "--histogram", "--no-renames", "HEAD~", cwd=repository).decode()
    for plus, minus, path in (entry.split("\t") for entry in sizes.split("\0") if entry):
        column = 1 if is_test(path) else 2 if path.startswith(topics.TEST_HELPERS) else 3 * path.startswith("docs/")
        # A binary file has "-" for both.
        added[column] += int(plus.replace("-", "0"))
        removed[column] += int(minus.replace("-", "0"))
    return " | ".join(f"+{added[n]}" * bool(added[n]) + f" -{removed[n]}" * bool(removed[n]) for n in range(4))
