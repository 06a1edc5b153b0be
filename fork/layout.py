# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where our tests and pages go in upstream's repository, whose own tests/ and docs/ the source release lacks."""

import json
import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from .tree import GENERATED, Files

# One name of our own keeps every path clear of upstream's.
NAME = "longseq"
TESTS = f"tests/unit/{NAME}"
# All that our tests may take from upstream's harness.
UPSTREAM_HARNESS = {"tests/unit/common.py": b"class DistributedTest: ...\n"}


def tests_and_pages(root: Path) -> Files:
    paths = {
        path.relative_to(root).as_posix(): path
        for folder in ("tests/unit", "docs")
        for path in (root / folder).rglob("*") if path.is_file()
    }
    return {name: path.read_bytes() for name, path in paths.items() if not any(fnmatch(name, no) for no in GENERATED)}


def place_of(path: str) -> str:
    if path.startswith("tests/unit/"):
        return TESTS + path.removeprefix("tests/unit")
    if path.startswith("docs/"):
        folder = "_tutorials" if path.endswith(".md") else "assets/images"
        return f"docs/{folder}/{NAME}-{path.removeprefix('docs/').replace('/', '-')}"
    return path


def converted(path: str, content: bytes, shipped: Collection[str]) -> bytes:
    """`content` as it must be at place_of(path)."""
    if path.startswith("tests/") and path.endswith(".py"):
        # The marker is our harness's.
        content = re.sub(rb"(?m)^(@pytest.mark.multigpu\n|pytestmark = pytest.mark.multigpu\n\n)", b"", content)
        return re.sub(rb"(?<![\w.])unit(?=\.(?!common\b|ranks\b)[a-z_]| import )", f"unit.{NAME}".encode(), content)
    if path.startswith("docs/") and path.endswith(".md"):
        return _page(path, content.decode(), shipped).encode()
    return content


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
