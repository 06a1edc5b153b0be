# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork pr: the change as patches for upstream's repository, with the text of the pull request."""

import tempfile
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import ForkError, git, layout
from .rules import Topic
from .stages import TABLE, Stages
from .tree import Files, Fork, differing, write

DESCRIPTION = "pull-request.md"
_PATCHES = "[0-9][0-9][0-9][0-9]-*.patch"


class Commit(NamedTuple):
    topic: Topic
    files: Files
    changed: list[str]


def plan(fork: Fork, topics: Sequence[Topic], left_out: Topic, only: Sequence[str] = ()) -> list[Commit]:
    """A commit for each topic, or for those in `only` and the ones that they need."""
    needs = _needs(topics)
    if unknown := [name for name in only if name not in needs]:
        raise ForkError(f"There is no topic {unknown[0]!r}. The topics are {', '.join(needs)}.")
    if edited := fork.assemble():
        raise ForkError(f"The series would lack the edits to {edited} in {fork.tree}. Run `python -m fork export`.")
    stages = Stages(fork, topics, left_out)
    chosen = [topic for topic in topics if not only or any(topic.name in needs[name] for name in only)]
    commits, before = [], stages.pristine
    for count, topic in enumerate(chosen, 1):
        files = stages.at([earlier.name for earlier in chosen[:count]])
        stages.check(files, f"The series up to the topic {topic.name!r}")
        # This is what makes "Depends on" true.
        stages.check(stages.at(needs[topic.name]), f"The topic {topic.name!r}, with only those that it needs,")
        if changed := differing(before, files):
            commits.append(Commit(topic, files, changed))
        before = files
    if not commits:
        raise ForkError(f"The repository does not change {fork.release.name}, so there is nothing to send.")
    return commits


def write_series(fork: Fork, commits: list[Commit], folder: Path, notes: str) -> str:
    """Replace the patches and their description in `folder`. Returns the table of commits."""
    if folder.exists() and not folder.is_dir():
        raise ForkError(f"{folder} is a file. Name a folder for the patches.")
    if any(folder.glob(_PATCHES)) and not (folder / DESCRIPTION).is_file():
        raise ForkError(f"{folder} holds patches that this command did not write. Name another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        repository, out = Path(scratch, "repository"), Path(scratch, "out")
        git.start(repository, git.user(fork.root))
        for path in {path for commit in commits for path in commit.changed if (fork.upstream / path).is_file()}:
            write(repository / path, (fork.upstream / path).read_bytes())
            (repository / path).chmod((fork.upstream / path).stat().st_mode)
        git.commit(repository, fork.release.name)
        rows = []
        for number, commit in enumerate(commits, 1):
            for path in commit.changed:
                write(repository / path, commit.files.get(path))
            git.commit(repository, _message(commit.topic, commits))
            rows.append(_row(number, commit, commits, repository))
        git.git("format-patch", f"-{len(commits)}", "--histogram", "--no-renames", "--zero-commit", "--no-signature",
                f"--output-directory={out}", cwd=repository)  # yapf: disable
        table = ("| | Topic | Needs | Existing files | New modules | Tests | Docs |\n|---|---|---|---|---|---|---|\n" +
                 "".join(rows))
        for old in folder.glob(_PATCHES):
            old.unlink()
        write(folder / DESCRIPTION, _description(fork, commits, table, notes).encode())
        for patch in out.iterdir():
            write(folder / patch.name, patch.read_bytes())
    return table


def _needs(topics: Sequence[Topic]) -> dict[str, set[str]]:
    """Each topic, with all that it needs directly or through others."""
    needs: dict[str, set[str]] = {}
    for topic in topics:
        if topic.name in needs:
            raise ForkError(f"{TABLE} has two topics named {topic.name!r}.")
        if unknown := [name for name in topic.needs if name not in needs]:
            raise ForkError(f"The topic {topic.name!r} in {TABLE} needs {unknown[0]!r}, which is not before it.")
        if not all((topic.subject, topic.symptom, topic.cause, topic.fix)):
            raise ForkError(f"The topic {topic.name!r} in {TABLE} needs a subject, a symptom, a cause and a fix.")
        needs[topic.name] = {topic.name}.union(*(needs[name] for name in topic.needs))
    return needs


def _paragraphs(topic: Topic, commits: list[Commit]) -> dict[str, str]:
    needs = "; ".join(f'"{one.topic.subject}"' for one in commits if one.topic.name in topic.needs)
    texts = {"Symptom": topic.symptom, "Cause": topic.cause, "Fix": topic.fix, "Depends on": f"{needs or 'nothing'}."}
    return {label: " ".join(text.split()) for label, text in texts.items()}


def _message(topic: Topic, commits: list[Commit]) -> str:
    body = (textwrap.fill(f"{label}: {text}", 72, break_long_words=False, break_on_hyphens=False)
            for label, text in _paragraphs(topic, commits).items())
    return "\n\n".join([topic.subject, *body])


def _row(number: int, commit: Commit, commits: list[Commit], repository: Path) -> str:
    existing = git.git("ls-tree", "-r", "-z", "--name-only", f"HEAD~{number}", cwd=repository).decode().split("\0")
    added, removed = Counter[str](), Counter[str]()
    sizes = git.git("diff", "--numstat", "-z", "--histogram", "--no-renames", "HEAD~", cwd=repository).decode()
    for plus, minus, path in (entry.split("\t") for entry in sizes.split("\0") if entry):
        kind = "existing" if path in existing else path.split("/")[0] if path.startswith(("tests", "docs")) else "new"
        # A binary file has "-" for both.
        added[kind] += int(plus.replace("-", "0"))
        removed[kind] += int(minus.replace("-", "0"))
    cells = [
        f"+{added[kind]}" * bool(added[kind]) + f" -{removed[kind]}" * bool(removed[kind])
        for kind in ("existing", "new", "tests", "docs")
    ]
    needs = ", ".join(str(index) for index, one in enumerate(commits, 1) if one.topic.name in commit.topic.needs)
    return f"| {number} | {commit.topic.name} | {needs} | {' | '.join(cell.strip() for cell in cells)} |\n"


def _description(fork: Fork, commits: list[Commit], table: str, notes: str) -> str:
    sections = [
        f"Against v{fork.release.version}. Each commit can be taken with only those that it needs. Sizes are in "
        f"lines. The tests are in `{layout.TESTS}/`.",
        table.rstrip(), " ".join(notes.split())
    ]
    for number, commit in enumerate(commits, 1):
        sections.append(f"## {number}. {commit.topic.subject}")
        sections += [f"**{label}:** {text}" for label, text in _paragraphs(commit.topic, commits).items()]
    return "\n\n".join(sections) + "\n"
