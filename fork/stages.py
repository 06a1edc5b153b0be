# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The files as they are once some of the topics are applied to the release."""

import io
import posixpath
from collections.abc import Collection, Iterator, Sequence

from . import ForkError, hunks, imports, layout, names, parts
from .hunks import Hunk
from .parts import Line
from .rules import Topic, fit, topic_of_hunk, topics_of_file
from .tree import Files, Fork, differing, read

TABLE = "fork/topics.py"


class Stages:
    """Sorts the whole change into `topics`. What `left_out` matches is never shipped."""

    def __init__(self, fork: Fork, topics: Sequence[Topic], left_out: Topic) -> None:
        wanted = fork.wanted()
        self.pristine = read(fork.upstream)
        self._topics = [*topics, left_out]
        self._unassigned: list[str] = []
        self._edited: dict[str, list[tuple[Hunk, str | None]]] = {}
        self._new: dict[str, set[str]] = {}
        self._cuts: dict[tuple, list[Line]] = {}
        self._ours = ours = fork.ours() | layout.tests_and_pages(fork.root)
        for path, content in sorted(ours.items()):
            if path.endswith(hunks.SUFFIX):
                self._sort_hunks(path.removesuffix(hunks.SUFFIX), content)
            else:
                self._new[path] = topics_of_file(self._topics, path)
                # A package's __init__.py needs no rule: it comes with the first file beside it.
                if not self._new[path] and not path.endswith("/__init__.py"):
                    self._unassigned.append(f"the file {path}")
        if self._unassigned:
            raise ForkError(f"No topic has:{_listed(self._unassigned)}\nAdd each to the `files` or `hunks` of a topic "
                            f"in {TABLE}, or to LEFT_OUT there.")
        shipped = [path for path, owners in self._new.items() if left_out.name not in owners]
        self._final = wanted | {layout.place_of(path): layout.converted(path, ours[path], shipped) for path in shipped}
        self._new = {path: self._new[path] for path in shipped}

        self.whole = self.at([topic.name for topic in topics])
        if lost := [path for path in wanted if self.whole.get(path) != wanted[path]]:
            raise ForkError(
                f"The series would not give the assembled fork. LEFT_OUT in {TABLE} matches:{_listed(lost)}")
        if emptied := [
                path for path in shipped
                if b"def test" in ours[path] and b"def test" not in self.whole.get(layout.place_of(path), b"")
        ]:
            raise ForkError(f"The `parts` of LEFT_OUT in {TABLE} take every test of:{_listed(emptied)}\nRewrite the "
                            "tests, or add the file to its `files`.")
        whole = self.whole | layout.UPSTREAM_HARNESS
        if harness := [
                f"{path}: {name}" for path in self.whole if path.startswith("tests/")
                for name in sorted(names.missing(whole, path)) if name.startswith("unit.")
        ]:
            raise ForkError(
                f"Upstream's harness has only DistributedTest, and these tests need more:{_listed(harness)}"
                f"\nRewrite them, or add them to LEFT_OUT in {TABLE}.")

    def at(self, active: Collection[str]) -> Files:
        drafts = {path: self._edited_file(path, active) for path in self._edited}
        for path, owners in self._new.items():
            drafts[layout.place_of(path)] = self._new_file(path, not owners.isdisjoint(active), active)
        drafts = {path: lines for path, lines in drafts.items() if lines}
        for path in (path for path in self._new if path.endswith("/__init__.py")):
            place = layout.place_of(path)
            if any(other.startswith(posixpath.dirname(place) + "/") for other in drafts):
                drafts[place] = self._new_file(path, True, active) or [Line("+", b"")]
        rough = self.pristine | {path: parts.joined(lines) for path, lines in drafts.items()}
        return self.pristine | {path: self._finished(path, lines, rough, active) for path, lines in drafts.items()}

    def check(self, files: Files, description: str) -> None:
        """Refuse a stage in which a module uses a name that only a later topic brings."""
        files, whole = files | layout.UPSTREAM_HARNESS, self.whole | layout.UPSTREAM_HARNESS
        faults = []
        for path in differing(files, self.pristine):
            early = names.missing(files, path) - names.missing(whole, path) - names.missing(self.pristine, path)
            if early:
                faults.append(f"{path}: {', '.join(sorted(early))}")
        if faults:
            raise ForkError(f"{description} uses names that it does not have:{_listed(faults)}\nIn {TABLE}, add the "
                            "topic that brings them to `needs`, or move the code that uses them to its `parts`.")

    def _sort_hunks(self, path: str, content: bytes) -> None:
        old = _lines(self.pristine[path])
        scopes = hunks.scopes(self.pristine[path]) if path.endswith(".py") else []
        self._edited[path] = []
        for whole in hunks.parse(content, len(old), path + hunks.SUFFIX):
            for hunk in _by_definition(whole, scopes):
                removed, added = b"".join(old[hunk.start:hunk.end]), b"".join(hunk.lines)
                scope = hunks.scope_at(scopes, hunk.start + (hunk.end > hunk.start))
                topic = None
                has_import = b"import " in removed + added
                if not (path.endswith(".py") and has_import and all(map(imports.only_imports, (removed, added)))):
                    topic = topic_of_hunk(self._topics, path, scope, (removed + added).decode())
                    if topic is None:
                        first = (added.strip() or removed.strip()).decode().partition("\n")[0]
                        self._unassigned.append(f"the hunk of {path} in {scope or 'the module'}: {first}")
                self._edited[path].append((hunk, topic))

    def _edited_file(self, path: str, active: Collection[str]) -> list[Line]:
        topics = {topic for _, topic in self._edited[path] if topic}
        # An import that the release never used goes with the first real change to its file.
        sign = "-" if not topics or topics.intersection(active) else " "
        lines = [Line(" ", text) for text in _lines(self.pristine[path])]
        for hunk, topic in reversed(self._edited[path]):
            if topic is None or topic in active:
                leaving = [
                    Line(sign, text) for _, text in lines[hunk.start:hunk.end] if topic is None and text.strip()
                ]
                lines[hunk.start:hunk.end] = leaving + [Line("+", text) for text in hunk.lines]
        return self._cut(path, path, lines, True, active)

    def _new_file(self, path: str, has_come: bool, active: Collection[str]) -> list[Line]:
        place = layout.place_of(path)
        content = self._final[place]
        if path.endswith(".md"):
            # A link comes with the page that it leads to.
            there = [other for other, owners in self._new.items() if not owners.isdisjoint(active)]
            content = layout.converted(path, self._ours[path], there)
        return self._cut(path, place, [Line("+", text) for text in _lines(content)], has_come, active)

    def _cut(self, path: str, place: str, lines: list[Line], has_come: bool, active: Collection[str]) -> list[Line]:
        rules = [(topic.name in active, rule) for topic in self._topics for rule in topic.parts
                 if path.endswith(".py") and fit(rule.files, path)]
        waiting = [rule for is_active, rule in rules if not is_active]
        early = [rule for is_active, rule in rules if is_active and not rule.using and not path.startswith("tests/")]
        if not has_come and not early:
            return []
        if has_come and not waiting:
            return lines
        key = (place, parts.joined(lines), tuple(rules), has_come)
        if key not in self._cuts:
            self._cuts[key] = parts.without(place, lines, waiting, None if has_come else early)
            names.parse(f"{place}, without the `parts` that {TABLE} holds back,", parts.joined(self._cuts[key]))
        return self._cuts[key]

    def _finished(self, path: str, lines: list[Line], rough: Files, active: Collection[str]) -> bytes:
        if not path.endswith(".py"):
            return rough[path]
        final, is_last = self._final[path], all(topic.name in active for topic in self._topics[:-1])
        there = {dotted for dotted in names.imported_by(path, final) if names.exists(rough, dotted)}
        is_whole = parts.joined([line for line in lines if line.sign != "-"]) == final
        if is_whole and not path.startswith("tests/") and (is_last or there == names.imported_by(path, final)):
            return final
        # What the release has already says nothing about when its import is due.
        due = {one for one in there if is_last or path not in self.pristine or not names.exists(self.pristine, one)}
        return imports.settled(path, tuple(lines), final, frozenset(there), frozenset(due))


def _by_definition(hunk: Hunk, scopes: list[tuple[int, int, str]]) -> Iterator[Hunk]:
    """A run of deleted classes or functions may belong to several topics."""
    start, reach = hunk.start, 0
    for first, last, _ in scopes if not hunk.lines else ():
        if max(hunk.start, reach) < first and last <= hunk.end:
            if reach:
                yield Hunk(start, first - 1, [])
                start = first - 1
            reach = last
    yield Hunk(start, hunk.end, hunk.lines)


def _lines(content: bytes) -> list[bytes]:
    return io.BytesIO(content).readlines()


def _listed(items: list[str]) -> str:
    return "".join(f"\n  {item}" for item in items)
