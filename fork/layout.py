# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where our tests and pages go in upstream's repository, whose own tests/ and docs/ the source release lacks."""

import json
import posixpath
import re
import textwrap
from collections.abc import Collection
from pathlib import Path

from .tree import Files

# One name of our own keeps every path clear of upstream's.
NAME = "longseq"
TESTS = f"tests/unit/{NAME}"
# All that our tests may take from upstream's harness.
UPSTREAM_HARNESS: Files = {"tests/unit/common.py": b"class DistributedTest: ...\n"}


def place_of(path: str) -> str:
    """The path in upstream's repository for a path in ours."""
    if path.startswith("docs/"):
        folder = "_tutorials" if path.endswith(".md") else "assets/images"
        return f"docs/{folder}/{NAME}-{path.removeprefix('docs/').replace('/', '-')}"
    return re.sub("^tests/unit", TESTS, path)


def converted(path: str, content: bytes, shipped: Collection[str]) -> bytes:
    """`content` as it must be at place_of(path). A link to a file that is not `shipped` becomes plain text."""
    if path.startswith("tests/") and path.endswith(".py"):
        # The markers are our harness's.
        text = re.sub(r"(?m)^ *(@|pytestmark = )pytest.mark.(multigpu|fast|slow)\n\n?", "", content.decode())
        text = re.sub(r"(?<![\w.])unit(?=\.(?!common\b)[a-z_]| import )", f"unit.{NAME}", text)
        return re.sub(r"(?m)^(from unit\S* import )(?:\(([\w\s,]*)\)|([\w ,]*))$", _wrapped, text).encode()
    return _page(path, content.decode(), shipped).encode() if path.endswith(".md") else content


def _wrapped(statement: re.Match[str]) -> str:
    """An import that has grown by the folder's name, within upstream's 119 columns."""
    start, names = statement[1], " ".join((statement[2] or statement[3]).split())
    if len(start + names) <= 119:
        return start + names
    return textwrap.fill(f"{start}({names})", 119, subsequent_indent=" " * (len(start) + 1))


def _page(path: str, text: str, shipped: Collection[str]) -> str:
    """Jekyll takes the title from the front matter, serves pages at other addresses, and reads {{ as a template."""

    def link(found: re.Match) -> str:
        if found["code"]:
            return found[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), found["file"]))
        if target not in shipped:
            return found["label"]
        place = place_of(target).removeprefix("docs")
        address = f"/tutorials/{Path(place).stem}/" if target.endswith(".md") else place
        return f"{found['image']}[{found['label']}]({address}{found['anchor']})"

    heading = re.match(r"# (.*)\n+", text)
    title, body = (heading[1], text[heading.end():]) if heading else (Path(path).stem, text)
    body = re.sub(
        r"(?P<code>```(?s:.*?)```|`[^`\n]*`)|(?P<image>!?)\[(?P<label>[^]]*)\]\((?P<file>[^):#]+)(?P<anchor>(#[^)]*)?)\)",
        link, body)
    if re.search(r"\{[{%]", body):
        body = f"{{% raw %}}\n{body}{{% endraw %}}\n"
    return f"---\ntitle: {json.dumps(title)}\n---\n\n{body}"
