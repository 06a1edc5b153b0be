# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork pr: the real series on the real release, and the rules on a made-up one."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from fork import ForkError, layout, parts, series, topics
from fork.__main__ import main
from fork.rules import In, Topic
from fork.tree import LINKS, Fork, read
from made_up import ROOT, forked, git, put

AUTHOR = "Test <test@example.com>"


@pytest.fixture(autouse=True)
def identity(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")


def applied(fork, patches, clone, theirs=()):
    """A stand-in for upstream's git, with its links and some files that the source release lacks, after git am."""
    fork.copy_release(clone)
    put(clone, dict.fromkeys(theirs, "upstream's\n"))
    git(clone, "init", "--quiet")
    git(clone, "add", "--all")
    git(clone, "commit", "--quiet", "--message=release")
    git(clone, "am", "--quiet", "--signoff", "--whitespace=error", *sorted(patches.glob("*.patch")))
    return clone


def test_the_series_turns_the_release_into_the_assembled_fork(tmp_path):
    fork = Fork(ROOT, tree=tmp_path / "tree")
    main(["pr", "--output", str(tmp_path / "pr")], fork)
    theirs = [
        "tests/conftest.py", "tests/unit/__init__.py", "tests/unit/common.py", "tests/unit/util.py",
        "tests/unit/runtime/__init__.py", "docs/index.md"
    ]
    clone = applied(fork, tmp_path / "pr", tmp_path / "clone", theirs)

    assert read(clone) == read(fork.tree)
    assert all((clone / link).is_symlink() for link in LINKS)
    log = git(clone, "log", "--reverse", "--format=%an <%ae>%n%B%x00").split("\0")[1:-1]
    assert [re.search("meta device|batch sizes|loss",
                      entry.strip().splitlines()[1])[0]
            for entry in log[:3]] == ["meta device", "batch sizes", "loss"]
    for entry in log:
        assert re.match(rf"(?s)\s*{AUTHOR}\n.*Symptom: .*Cause: .*Fix: .*Depends on: .*Signed-off-by: {AUTHOR}", entry)
    changed = git(clone, "diff", "--name-only", f"HEAD~{len(log)}").splitlines()
    beside = {name for name in changed if name not in read(clone)}
    assert {"tests/unit/longseq/oracle.py", "docs/_tutorials/longseq-loading.md"} <= beside
    assert all("longseq" in name for name in beside)
    assert not [name for name in beside if name.endswith(("/common.py", "/ranks.py", "/plugin.py", "-install.md"))]
    assert not [name for name in beside if name.endswith(".py") and "multigpu" in (clone / name).read_text()]
    assert not subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", layout.TESTS],
                              cwd=clone).returncode


ENGINE = """import os
import sys


def load():
    return os.sep


def save():
    return sys.path
"""
EDITED = """import os

from deepspeed.ours import loaded, saved


def load():
    return loaded(os.sep)


def save():
    return saved()
"""
OURS = """import json


def loaded(value):
    return value


def saved():
    return json
"""
TEST = """from deepspeed import engine
from unit.common import DistributedTest
from unit.helpers import SEPARATOR


def test_load():
    assert engine.load() == SEPARATOR


def test_save():
    assert engine.save().__name__ == "json"


class TestRanks(DistributedTest):

    def test_save(self):
        test_save()
"""
TEXT = dict(symptom="It fails.", cause="A slip.", fix="Mend it.")
LOADING = Topic("loading", "Mend loading", files="ours.py tests/*", hunks=[In("engine.py", "load")], **TEXT)
SAVING = Topic("saving",
               "Mend saving",
               needs=["loading"],
               hunks=[In("engine.py", using=r"saved\(")],
               parts=[In("ours.py", "saved"), In("test_engine.py", using=r"engine\.save")],
               **TEXT)
SCRIPT = Topic("script", "Add a script", files="bin/tool", **TEXT)
LEFT_OUT = Topic("left out", files="unit/{common,plugin,preload,pristine,ranks}.py")


@pytest.fixture
def fork(tmp_path, monkeypatch):
    fork = forked(tmp_path, monkeypatch, {
        "deepspeed/__init__.py": "",
        "deepspeed/engine.py": ENGINE
    }, {
        "deepspeed/engine.py": EDITED,
        "deepspeed/ours.py": OURS,
        "bin/tool": "#!/bin/sh\n"
    })
    put(fork.root / "tests/unit", {"__init__.py": "", "test_engine.py": TEST, "helpers.py": 'SEPARATOR = "/"\n'})
    monkeypatch.setattr(topics, "TOPICS", [LOADING, SAVING, SCRIPT])
    monkeypatch.setattr(topics, "LEFT_OUT", LEFT_OUT)
    return fork


def test_a_commit_has_only_its_own_code_tests_and_imports(fork):
    first, second, _ = (commit.files for commit in series.plan(fork, topics.TOPICS, LEFT_OUT))
    assert first["deepspeed/engine.py"].decode() == ENGINE.replace("os.sep", "loaded(os.sep)").replace(
        "import sys\n", "import sys\n\nfrom deepspeed.ours import loaded\n")
    assert first["deepspeed/ours.py"] == b"def loaded(value):\n    return value\n"
    assert first["tests/unit/longseq/test_engine.py"] == (
        b"from deepspeed import engine\nfrom unit.longseq.helpers import SEPARATOR\n\n\n"
        b"def test_load():\n    assert engine.load() == SEPARATOR\n")
    assert second["tests/unit/longseq/test_engine.py"].decode() == TEST.replace("unit.helpers", "unit.longseq.helpers")


def test_chosen_topics_replace_an_earlier_series(fork, tmp_path):
    main(["pr"], fork)
    assert os.access(applied(fork, fork.root / "build/pr", tmp_path / "all") / "bin/tool", os.X_OK)
    main(["pr", "saving"], fork)
    clone = applied(fork, fork.root / "build/pr", tmp_path / "some")
    assert git(clone, "log", "--format=%s").splitlines() == ["Mend saving", "Mend loading", "release"]
    assert 'Depends on: "Mend loading".' in git(clone, "log", "-1")
    assert "| 2 | saving | 1 | +2 -3 | +7 | +11 |  |" in (fork.root / "build/pr/pull-request.md").read_text()


def test_each_commit_is_tested_as_it_stands(fork, monkeypatch):
    harness = {f"{name}.py": "" for name in ("plugin", "preload", "pristine", "ranks")}
    put(fork.root / "tests/unit", {**harness, "common.py": "class DistributedTest: ...\n"})
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    main(["pr", "--test"], fork)
    monkeypatch.setattr(topics, "TOPICS", [LOADING, replace(SAVING, parts=SAVING.parts[:1]), SCRIPT])
    with pytest.raises(SystemExit, match="do not pass their own tests: loading.$"):
        main(["pr", "--test=-q"], fork)


@pytest.mark.parametrize("table, files, message", [
    ([LOADING, SAVING], {}, "No topic has:\n  the file bin/tool\n"),
    ([LOADING, SCRIPT], {}, r"No topic has:\n  the hunk of deepspeed/engine.py in save: return saved\(\)\n"),
    ([LOADING, replace(SAVING, needs=[], parts=()), SCRIPT], {}, "(?s)'saving', with only.*ours.saved"),
    ([LOADING, replace(SAVING, parts=[In("ours.py", "loaded")]), SCRIPT], {}, "(?s)up to.*'loading'.*ours.loaded"),
    ([SAVING, LOADING, SCRIPT], {}, "needs 'loading', which is not before it"),
    ([LOADING, LOADING], {}, "two topics named"),
    ([replace(LOADING, cause="")], {}, "needs a subject, a symptom, a cause and a fix"),
    (None, {"tests/unit/test_x.py": "from unit.ranks import Ranks\n\nRanks()\n"}, "test_x.py: unit.ranks.Ranks"),
    (None, {"tests/unit/test_x.py": "from unit.common import gpus\n\ngpus()\n"}, "test_x.py: unit.common.gpus"),
    (None, {"build/tree/deepspeed/ours.py": "EDIT = 1\n"}, "would lack the edits.*export"),
    (None, {"build/pr/0001-mine.patch": ""}, "patches that this command did not write"),
    (None, {"build/pr": ""}, "is a file"),
])  # yapf: disable
def test_faults_are_named_and_nothing_is_written(fork, monkeypatch, table, files, message):
    monkeypatch.setattr(topics, "TOPICS", table or topics.TOPICS)
    put(fork.root, files)
    with pytest.raises(SystemExit, match=message):
        main(["pr"], fork)
    assert not (fork.root / "build/pr/pull-request.md").exists()


def test_a_test_file_cannot_be_sent_without_its_tests(fork):
    with pytest.raises(ForkError, match="take every test of:\n  tests/unit/test_engine.py"):
        series.plan(fork, topics.TOPICS, replace(LEFT_OUT, parts=[In("tests/*", using="def test")]))


def test_a_link_comes_with_its_page(fork):
    put(fork.root / "docs", {"load.md": "# Load\n\n[Save](save.md)\n", "save.md": "# Save\n"})
    table = [replace(LOADING, files=f"{LOADING.files} load.md"), replace(SAVING, files="save.md"), SCRIPT]
    pages = [commit.files["docs/_tutorials/longseq-load.md"] for commit in series.plan(fork, table, LEFT_OUT)]
    assert [page.splitlines()[-1] for page in pages[:2]] == [b"Save", b"[Save](/tutorials/longseq-save/)"]


def test_the_package_cannot_be_left_out(fork):
    with pytest.raises(ForkError, match="would not give the assembled fork.*\n  bin/tool"):
        series.plan(fork, [LOADING, SAVING], replace(LEFT_OUT, files="bin/tool"))


def test_an_unknown_topic_and_an_unknown_author(fork, monkeypatch):
    with pytest.raises(SystemExit, match="no topic 'lost'. The topics are loading, saving, script"):
        main(["pr", "lost"], fork)
    with pytest.raises(SystemExit, match="Name the topics before it"):
        main(["pr", "--test", "saving"], fork)
    monkeypatch.delenv("GIT_AUTHOR_EMAIL")
    monkeypatch.delenv("EMAIL", raising=False)
    with pytest.raises(SystemExit, match="need an author.*git config user.email"):
        main(["pr"], fork)


@pytest.mark.parametrize("before, after", [
    ("a()\n# Why.\nlater()\nb()", "a()\nb()"),
    ("with later():\n    with later():\n        a()\n    b()", "a()\nb()"),
    ("with a() as b, later():\n    c()", "with a() as b:\n    c()"),
    ("if later or a:\n    b()", "if a:\n    b()"),
    ("if later:\n    a()\nelse:\n    # Why.\n    b()", "# Why.\nb()"),
    ("if later:\n    a()\nelif b:\n    c()", "if b:\n    c()"),
    ("if a:\n    b()\nelif later:\n    c()\nelse:\n    d()", "if a:\n    b()\nelse:\n    d()"),
    ("a()\nfor b in c:\n    later(b)", "a()"),
    ("try:\n    a()\nfinally:\n    later()", "a()"),
    ("a = {\n    1: b,\n    2: later,\n}", "a = {\n    1: b,\n}"),
    ("class A:\n\n    @b\n    def later(self):\n        pass\n\n    def c(self):\n        pass",
     "class A:\n\n    def c(self):\n        pass"),
])
def test_code_without_the_statements_that_wait(before, after):
    lines = [parts.Line("+", f"{line}\n".encode()) for line in before.split("\n")]
    assert parts.joined(parts.without("a.py", lines, [In("a.py", using="later")])).decode() == f"{after}\n"


def test_a_page_is_made_for_jekyll():
    page = "# A: b\n\n[x](b.md#c) [y](../setup.py) ![z](z.svg) [w](https://example.com) `a[0](b)` {{ d }}\n"
    assert layout.converted("docs/a.md", page.encode(), ["docs/b.md", "docs/z.svg"]).decode() == (
        '---\ntitle: "A: b"\n---\n\n{% raw %}\n[x](/tutorials/longseq-b/#c) y ![z](/assets/images/longseq-z.svg) '
        "[w](https://example.com) `a[0](b)` {{ d }}\n{% endraw %}\n")
