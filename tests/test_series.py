# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork pr: the real series on the real release, and the rules on a made-up one."""

import os
import re
import subprocess
import sys

import pytest

from fork import layout, series, topics
from fork.__main__ import main
from fork.topics import Topic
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
    git(clone, "-c", "core.compression=0", "add", "--all")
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
    assert "tests/unit/longseq/oracle.py" in beside and any(name.startswith("docs/_tutorials/") for name in beside)
    assert all("longseq" in name for name in beside)
    assert not [name for name in beside if name.endswith(("/common.py", "/ranks.py", "/plugin.py", "-upstream.md"))]
    assert not [name for name in beside if name.endswith(".py") and "multigpu" in (clone / name).read_text()]
    assert not subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", layout.TESTS],
                              cwd=clone).returncode


def test_each_core_fix_stands_alone_with_its_tests_and_is_small(tmp_path):
    fork = Fork(ROOT, tree=tmp_path / "tree")
    change, new_modules = series.Change(fork), []
    for name in ("meta", "batch-sizes", "loss"):
        # This raises if the fix uses a module or a name of another topic.
        commits = change.commits([name])
        assert [commit.topic.name for commit in commits] == [name]
        row = series.write_series(fork, commits, tmp_path / name).splitlines()[-1]
        source, tests = (int(cell.strip().partition(" ")[0] or 0) for cell in row.split("|")[4:6])
        assert source <= 330 and tests > 0, f"{name} should stay at about 300 lines of source, and have tests: {row}"
        new_modules += [
            path for path in commits[0].changed
            if not (fork.upstream /
                    path).exists() and not path.startswith(topics.TEST_HELPERS) and not path.endswith("/__init__.py")
        ]
    assert len(new_modules) == len(set(new_modules))


ENGINE = """import os


def load():
    return os.sep


def save():
    return None
"""
EDITED = """import os
from deepspeed.loading.reader import loaded
from deepspeed.writer import saved


def load():
    return loaded(os.sep)


def save():
    return saved()
"""
EDITS = {
    "deepspeed/engine.py": EDITED,
    "deepspeed/loading/__init__.py": "",
    "deepspeed/loading/reader.py": "loaded = str\n",
    "deepspeed/writer.py": "from .loading import reader\n\nsaved = reader.loaded\n",
    "bin/tool": "#!/bin/sh\n"
}
TESTS = {
    "__init__.py": "",
    "common.py": "class DistributedTest: ...\n",
    "plugin.py": "",
    "helpers.py": 'SEPARATOR = "/"\n',
    "test_load.py": "from deepspeed import engine\nfrom unit.helpers import SEPARATOR\n\n\n"
    "def test_load():\n    assert engine.load() == SEPARATOR\n",
    "test_save.py": "from deepspeed import engine\n\n\ndef test_save():\n    assert engine.save() == ''\n",
}
TEXT = ("It fails.", "A slip.", "Mend it.")
LOADING = Topic("loading",
                "Mend loading",
                *TEXT,
                files="deepspeed/loading/ tests/unit/test_load",
                hunks={"deepspeed/engine.py": "@@ load|import loaded"})
SAVING = Topic("saving", "Mend saving", *TEXT, needs=["loading"], files="deepspeed/ tests/")
SCRIPT = Topic("script", "Add a script", *TEXT, files="bin/tool")


@pytest.fixture
def fork(tmp_path, monkeypatch):
    fork = forked(tmp_path, monkeypatch, {"deepspeed/__init__.py": "", "deepspeed/engine.py": ENGINE}, EDITS)
    put(fork.root / "tests/unit", TESTS)
    monkeypatch.setattr(topics, "TOPICS", [LOADING, SAVING, SCRIPT])
    return fork


def test_a_commit_has_its_own_files_and_hunks_and_the_helpers_that_they_import(fork):
    first, second, _ = (commit.changed for commit in series.Change(fork).commits())
    assert first["deepspeed/engine.py"].decode() == EDITED.replace("from deepspeed.writer import saved\n",
                                                                   "").replace("saved()", "None")
    assert sorted(first) == [
        "deepspeed/engine.py", "deepspeed/loading/__init__.py", "deepspeed/loading/reader.py",
        *(f"tests/unit/longseq/{name}.py" for name in ("__init__", "helpers", "test_load"))
    ]
    assert sorted(second) == ["deepspeed/engine.py", "deepspeed/writer.py", "tests/unit/longseq/test_save.py"]


def test_a_file_of_two_topics_comes_with_the_first_that_is_sent(fork, monkeypatch):
    monkeypatch.setattr(topics, "TOPICS", [LOADING._replace(files=f"{LOADING.files} bin/tool"), SAVING, SCRIPT])
    change = series.Change(fork)
    assert [topic.name for topic, changed in change.commits() if "bin/tool" in changed] == ["loading"]
    assert [list(changed) for _, changed in change.commits(["script"])] == [["bin/tool"]]


def test_chosen_topics_replace_an_earlier_series(fork, tmp_path):
    main(["pr"], fork)
    assert os.access(applied(fork, fork.root / "build/pr", tmp_path / "all") / "bin/tool", os.X_OK)
    main(["pr", "saving"], fork)
    clone = applied(fork, fork.root / "build/pr", tmp_path / "some")
    assert git(clone, "log", "--format=%s").splitlines() == ["Mend saving", "Mend loading", "release"]
    assert 'Depends on: "Mend loading".' in git(clone, "log", "-1")
    assert ("| 1 | loading |  | +3 -1 | +6 | +1 |  |\n| 2 | saving | loading | +5 -1 | +5 |  |  |\n"
            in (fork.root / "build/pr/pull-request.md").read_text())


def test_each_commit_is_tested_as_it_stands(fork, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    put(fork.root, {"tests/unit/test_load_early.py": TESTS["test_save.py"]})
    with pytest.raises(SystemExit, match="do not pass their own tests: loading.$"):
        main(["pr", "--test=-q"], fork)


def test_tests_that_need_our_harness_are_named_and_not_sent(fork, capsys):
    unfit = {
        "test_gpus.py": "from unit.common import gpu_count\n",
        "test_more_gpus.py": "from unit.test_gpus import gpu_count\n",
        "test_pages.py": "from pathlib import Path\n\nROOT = Path(__file__).parents[2]\n"
    }
    put(fork.root / "tests/unit", unfit)
    main(["pr"], fork)
    printed, sent = capsys.readouterr().out, "".join(path.read_text() for path in fork.root.glob("build/pr/*.patch"))
    assert "test_save.py" in sent and all(f"tests/unit/{name}" in printed and name not in sent for name in unfit)


@pytest.mark.parametrize("table, files, message", [
    ([LOADING, SAVING], {}, "No topic has the file bin/tool"),
    ([LOADING, SAVING._replace(files="deepspeed/writer tests/"), SCRIPT], {}, "hunk at line 1 of deepspeed/engine.py"),
    ([LOADING, SAVING._replace(needs=[]), SCRIPT], {}, "(?s)'saving' uses.*writer.py: deepspeed.loading.reader"),
    ([LOADING._replace(hunks={"deepspeed/engine.py": "@@ load"}), SAVING, SCRIPT], {}, "engine.py: loaded"),
    (None, {"deepspeed/loading/late.py": "def f():\n    import deepspeed.writer\n"}, "late.py: deepspeed.writer"),
    (None, {"deepspeed/loading/late.py": "from .. import engine\nengine.saved\n"}, "late.py: deepspeed.engine.saved"),
    (None, {"deepspeed/unused/__init__.py": ""}, "would not give the assembled fork.*deepspeed/unused"),
    ([SAVING, LOADING, SCRIPT], {}, "'saving' must come once, and after"),
    ([LOADING, LOADING, SAVING, SCRIPT], {}, "'loading' must come once"),
    (None, {"build/tree/deepspeed/writer.py": "EDIT = 1\n"}, "would lack the edits.*export"),
    (None, {"build/pr/0001-mine.patch": ""}, "patches that this command did not write"),
    (None, {"build/pr": ""}, "is a file"),
])  # yapf: disable
def test_faults_are_named_and_nothing_is_written(fork, monkeypatch, table, files, message):
    monkeypatch.setattr(topics, "TOPICS", table or topics.TOPICS)
    put(fork.root, files)
    with pytest.raises(SystemExit, match=message):
        main(["pr"], fork)
    assert not (fork.root / "build/pr/pull-request.md").exists()


def test_an_unknown_topic_and_an_unknown_author(fork, monkeypatch):
    with pytest.raises(SystemExit, match="no topic 'lost'. The topics are loading, saving, script"):
        main(["pr", "lost"], fork)
    with pytest.raises(SystemExit, match="Name the topics before it"):
        main(["pr", "--test", "saving"], fork)
    monkeypatch.delenv("GIT_AUTHOR_EMAIL")
    monkeypatch.delenv("EMAIL", raising=False)
    with pytest.raises(SystemExit, match="need an author.*git config user.email"):
        main(["pr"], fork)


def test_an_import_that_grows_is_wrapped():
    names = ", ".join(["a_name"] * 12)
    source = f"from unit.common import DistributedTest\nfrom unit.oracle import {names}\n"
    assert layout.converted("tests/unit/test_a.py", source.encode(), []).decode().splitlines() == [
        "from unit.common import DistributedTest", f"from unit.longseq.oracle import ({'a_name, ' * 9}a_name,",
        f"{'':33}a_name, a_name)"
    ]


def test_a_page_is_made_for_jekyll():
    page = "# A: b\n\n[x](b.md#c) [y](../setup.py) ![z](z.svg) [w](https://example.com) `a[0](b)` {{ d }}\n"
    assert layout.converted("docs/a.md", page.encode(), ["docs/b.md", "docs/z.svg"]).decode() == (
        '---\ntitle: "A: b"\n---\n\n{% raw %}\n[x](/tutorials/longseq-b/#c) y ![z](/assets/images/longseq-z.svg) '
        "[w](https://example.com) `a[0](b)` {{ d }}\n{% endraw %}\n")
