# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork rebase, between small made-up releases."""

import shutil
import subprocess
import sys

import pytest

from fork import ForkError, rebase
from fork.__main__ import main
from fork.tree import Fork, write
from made_up import forked, git, pack, put, release_of

ENGINE = "def start():\n    return 1\n\n\ndef step():\n    return 2\n\n\ndef stop():\n    return 3\n"
FILES = {"deepspeed/__init__.py": "", "deepspeed/engine.py": ENGINE, "deepspeed/utils.py": "def helper():\n    pass\n"}
OURS = {"deepspeed/engine.py": ENGINE.replace("2", "20"), "deepspeed/ours.py": "from deepspeed.utils import helper\n"}
MOVED_DOWN = {"deepspeed/engine.py": "import os\n\n\n" + ENGINE}
RESOLVED = ENGINE.replace("2", "-20")
SAME_LINE = {"deepspeed/engine.py": ENGINE.replace("2", "-2")}


@pytest.fixture
def fork(tmp_path, monkeypatch):
    return forked(tmp_path, monkeypatch, FILES, OURS)


def newer(fork, changes):
    return pack(fork.root.parent, "1.1", FILES | changes)


def start(fork, changes):
    main(["rebase", "1.1", "--sdist", str(newer(fork, changes))], fork)


def state(fork):
    return fork.ours(), (fork.root / "fork/release.py").read_text(), (fork.tree / "version.txt").read_text()


def in_conflict(fork):
    with pytest.raises(SystemExit, match="(?s)deepspeed/engine.py: conflict markers at line 6\n.*--continue"):
        start(fork, SAME_LINE)
    return fork.root / "build/rebase/merge"


def resolve(merge, text=RESOLVED):
    put(merge, {"deepspeed/engine.py": text})
    git(merge, "add", "deepspeed/engine.py")


def test_a_download_moves_the_hunks_the_pin_and_the_tree(fork, monkeypatch):
    archive = newer(fork, MOVED_DOWN)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(archive.parent))
    main(["rebase", "1.1"], fork)
    assert (fork.root / "deepspeed/engine.py.hunks").read_text() == "@@ -9,1 @@ step\n+    return 20\n"
    assert (fork.tree / "deepspeed/engine.py").read_text() == "import os\n\n\n" + OURS["deepspeed/engine.py"]
    assert (fork.tree / "version.txt").read_text() == "1.1" and not (fork.root / "build/rebase").exists()
    pin = subprocess.check_output([sys.executable, "-c", "from fork.release import PINNED; print(PINNED)"],
                                  cwd=fork.root)
    assert pin.decode().strip() == str(release_of(archive))


def test_hunks_follow_a_renamed_file(fork):
    start(fork, {"deepspeed/engine.py": None, "deepspeed/core.py": ENGINE})
    assert sorted(fork.ours()) == ["deepspeed/core.py.hunks", "deepspeed/ours.py"]


def test_what_upstream_has_taken_leaves_the_repository(fork):
    start(fork, OURS)
    assert not fork.ours()


def test_a_name_that_the_release_has_dropped_is_reported(fork, capsys):
    start(fork, {"deepspeed/utils.py": "def renamed():\n    pass\n"})
    assert "does not have:\n  deepspeed/ours.py: deepspeed.utils.helper\nRun" in capsys.readouterr().out


def test_a_conflict_changes_nothing_until_it_is_resolved(fork):
    before = state(fork)
    merge = in_conflict(fork)
    git(merge, "add", "--all")
    for arguments, message in (["--continue"], "conflict markers"), (["1.2"], "A rebase is under way"):
        with pytest.raises(SystemExit, match=message):
            main(["rebase", *arguments], fork)
    resolve(merge, "def broken(:\n")
    with pytest.raises(SystemExit, match="engine.py is not valid Python"):
        main(["rebase", "--continue"], fork)
    resolve(merge)
    put(merge, {"deepspeed/engine.py.orig": ""})
    with pytest.raises(SystemExit, match="engine.py.orig: new"):
        main(["rebase", "--continue"], fork)
    assert state(fork) == before

    (merge / "deepspeed/engine.py.orig").unlink()
    main(["rebase", "--continue"], fork)
    assert (fork.tree / "deepspeed/engine.py").read_text() == RESOLVED


@pytest.mark.parametrize("changes, message", [
    (dict.fromkeys(["deepspeed/engine.py"]), "engine.py: the release has no such file"),
    (dict.fromkeys(["deepspeed/ours.py"], "THEIRS = 1\n"), "ours.py: conflict markers"),
])
def test_other_conflicts_and_giving_up(fork, changes, message):
    before = state(fork)
    with pytest.raises(SystemExit, match=message):
        start(fork, changes)
    main(["rebase", "--abort"], fork)
    assert state(fork) == before and not (fork.root / "build/rebase").exists()


@pytest.mark.parametrize("side, message", [("root", "has changed since the rebase began"), ("tree", "has edits")])
def test_work_done_during_a_rebase_is_not_overwritten(fork, side, message):
    resolve(in_conflict(fork))
    put(getattr(fork, side), {"deepspeed/ours.py": "LATER = 1\n"})
    with pytest.raises(SystemExit, match=f"{message}.*deepspeed/ours.py"):
        main(["rebase", "--continue"], fork)
    assert (getattr(fork, side) / "deepspeed/ours.py").read_text() == "LATER = 1\n"


def test_a_failed_write_is_undone_and_can_be_tried_again(fork, monkeypatch):

    def full_at_the_pin(path, content):
        if path.name == "release.py" and b'Release("1.1"' in content:
            raise OSError("No space left on device")
        write(path, content)

    before = state(fork)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left.*--continue"):
        patch.setattr(rebase, "write", full_at_the_pin)
        start(fork, MOVED_DOWN)
    assert state(fork) == before
    main(["rebase", "--continue"], fork)
    assert state(fork)[2] == "1.1"


def test_a_merge_that_git_gave_up_is_not_exported(fork):
    before = state(fork)
    git(in_conflict(fork), "merge", "--abort")
    with pytest.raises(SystemExit, match="was given up"):
        main(["rebase", "--continue"], fork)
    assert state(fork) == before


def test_a_merge_may_be_committed(fork):
    resolve(merge := in_conflict(fork))
    git(merge, "-c", "commit.gpgSign=false", "commit", "--quiet", "--no-edit")
    main(["rebase", "--continue"], fork)
    assert (fork.tree / "deepspeed/engine.py").read_text() == RESOLVED


def test_work_that_is_not_committed_is_refused(fork):
    git(fork.root, "init", "--quiet")
    with pytest.raises(SystemExit, match="Commit or stash.*deepspeed/"):
        start(fork, MOVED_DOWN)


@pytest.mark.parametrize("copy", [1, 2], ids=["the release", "the tree"])
def test_ctrl_c_during_a_copy_leaves_no_part_that_passes_for_whole(fork, monkeypatch, copy):
    copytree, copies = shutil.copytree, []

    def interrupted(source, target, *args, **kwargs):
        result = copytree(source, target, *args, **kwargs)
        copies.extend([target] if not args else [])
        if len(copies) == copy:
            (target / "deepspeed/utils.py").unlink()
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copytree", interrupted)
        start(fork, MOVED_DOWN)
    assert (fork.upstream / "deepspeed/utils.py").exists()
    with pytest.raises(SystemExit, match="written already.*--continue"):
        main(["rebase", "--abort"], fork)
    main(["rebase", "--continue"], fork)
    assert state(fork)[2] == "1.1" and (fork.tree / "deepspeed/utils.py").exists()


def test_a_tree_follows_a_pin_that_was_moved_back(fork):
    before = fork.ours()
    start(fork, MOVED_DOWN)
    put(fork.root, {name: content.decode() for name, content in before.items()})
    put(fork.tree, {"deepspeed/utils.py": "EDIT = 1\n"})
    with pytest.raises(ForkError, match="another release.*deepspeed/utils.py"):
        fork.assemble()
    put(fork.tree, {"deepspeed/utils.py": FILES["deepspeed/utils.py"], "notes.txt": "mine"})
    Fork(fork.root, fork.release).assemble()
    assert state(fork)[2] == "1.0" and (fork.root / "build/tree.previous/notes.txt").exists()


@pytest.mark.parametrize("arguments, message", [
    ("v1.1", "not a version"),
    ("1.0", "on 1.0 already"),
    ("1.1 --sha256 abc", "not a SHA-256"),
    ("1.1 --sdist {archive} --sha256 " + "0" * 64, "wrong hash"),
    ("1.2 --sdist {archive}", "has no folder deepspeed-1.2"),
    ("1.1 --sdist {archive}.gone", "is not a file. Set --sdist"),
    ("1.1 --sdist {root}/fork/release.py", "not a source release"),
    ("--continue --sha256 " + "0" * 64, "go with a VERSION"),
    ("--continue", "No rebase is under way"),
    ("--abort", "No rebase is under way"),
])
def test_bad_arguments(fork, arguments, message):
    before = state(fork)
    with pytest.raises(SystemExit, match=message):
        main(["rebase", *arguments.format(archive=newer(fork, {}), root=fork.root).split()], fork)
    assert state(fork) == before
