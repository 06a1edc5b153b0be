# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The form of the table in topics.py, and how its patterns match."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple


class In(NamedTuple):
    """A place in the code. No field names a line number, so a rule outlives edits and rebases.

    Attributes:
        files: the ends of paths, with `*` and `{a,b}`, apart by spaces.
        scope: the ends of dotted names of classes and functions, written the same way.
        using: a regular expression for the text.
    """
    files: str
    scope: str = ""
    using: str = ""

    def matches(self, scope: str, text: str) -> bool:
        return (not self.scope or fit(self.scope, scope, ".") > 0) and bool(re.search(self.using, text))


@dataclass(frozen=True)
class Topic:
    """One commit.

    Attributes:
        needs: the earlier topics that it cannot work without.
        files: our modules, tests and pages. Of several patterns that match a file, the most exact one wins.
            A file that several topics name alike comes with the first of them that is sent.
        hunks: our edits to the release's files. `using` wins over `scope`, and that over a file alone.
        parts: pieces of our code that come with this topic, although their file or hunk has another: a whole
            definition by `scope`, or single statements by `using`. In a test file, `using` takes whole tests.
    """
    name: str
    subject: str = ""
    symptom: str = ""
    cause: str = ""
    fix: str = ""
    needs: Sequence[str] = ()
    files: str = ""
    hunks: Sequence[In] = ()
    parts: Sequence[In] = ()


def topics_of_file(topics: Sequence[Topic], path: str) -> set[str]:
    scores = {topic.name: fit(topic.files, path) for topic in topics}
    return {name for name, score in scores.items() if score and score == max(scores.values())}


def topic_of_hunk(topics: Sequence[Topic], path: str, scope: str, text: str) -> str | None:
    """Between equal rules the later topic wins, since the hunk needs both."""
    found = [(bool(rule.using), bool(rule.scope), index, topic.name) for index, topic in enumerate(topics)
             for rule in topic.hunks if fit(rule.files, path) and rule.matches(scope, text)]
    return max(found)[-1] if found else None


def fit(patterns: str, name: str, separator: str = "/") -> int:
    """How exactly the best of `patterns` matches the end of `name`. 0 if none does."""
    found = [one for one in _expand(patterns) if fnmatchcase(separator + name, f"*{separator}{one}")]
    return max((len(one) + 1000 * ("*" not in one) for one in found), default=0)


@functools.cache
def _expand(patterns: str) -> list[str]:
    out = []
    for pattern in patterns.split():
        if braces := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", pattern):
            out += _expand(" ".join(braces[1] + choice + braces[3] for choice in braces[2].split(",")))
        else:
            out.append(pattern)
    return out
