# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The tool under fork/, on a small made-up release."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fork import ForkError, hunks
from fork.__main__ import main
from fork.release import LOCAL_COPY_VARIABLE
from fork.tree import Fork
from made_up import SETUP, pack, release_of

ENGINE = "class Engine:\n\n    def step(self):\n        old_line()\n        return 1\n"
FILES = {
    "deepspeed/engine.py": ENGINE,
    "op_builder/builder.py": "LOCK = 1\n",
    "deepspeed/ops/op_builder/builder.py": "LOCK = 1\n",
}
EDITED = ENGINE.replace("old_line", "new_line")


@pytest.fixture
def archive(tmp_path, monkeypatch):
    path = pack(tmp_path, "1.0", FILES)
    monkeypatch.setenv(LOCAL_COPY_VARIABLE, str(path))
    return path


@pytest.fixture
def fork(tmp_path, archive):
    return Fork(tmp_path / "repository", release_of(archive))


@pytest.fixture
def edited(fork):
    fork.assemble()
    (fork.tree / "deepspeed/engine.py").write_text(EDITED)
    (fork.tree / "deepspeed/ours.py").write_text("OURS = 1\n")
    return fork


@pytest.fixture
def index(archive, monkeypatch):
    monkeypatch.delenv(LOCAL_COPY_VARIABLE)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(archive.parent))


LINES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "+c\n", "-d\n", "@@ -1,1 @@\n", "\\\n", "\x0c\n", "e"]))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(LINES, LINES)
def test_hunks_rebuild_any_edit(before, after):
    with tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder, "old"), Path(folder, "new")
        old.write_text("".join(before))
        new.write_text("".join(after))
        assert hunks.apply(old.read_bytes(), hunks.render(old, new), "x") == new.read_bytes()


def test_an_export_holds_only_our_lines_and_assembles_again(edited):
    assert edited.export() == ["deepspeed/engine.py", "deepspeed/ours.py"]
    assert (edited.root / "deepspeed/engine.py.hunks").read_text() == "@@ -4,1 @@ Engine.step\n+        new_line()\n"
    shutil.rmtree(edited.root / "build")
    assert edited.assemble() == []
    assert (edited.tree / "deepspeed/engine.py").read_text() == EDITED
    assert (edited.tree / "deepspeed/ours.py").read_text() == "OURS = 1\n"
    assert (edited.upstream / "deepspeed/engine.py").read_text() == ENGINE


def test_undoing_an_edit_removes_its_files(edited):
    edited.export()
    (edited.tree / "deepspeed/engine.py").write_text(ENGINE)
    (edited.tree / "deepspeed/ours.py").unlink()
    edited.export()
    assert not list((edited.root / "deepspeed").iterdir())


def test_assembling_keeps_edits_that_were_not_exported(edited, capsys):
    for _ in range(2):
        main(["assemble"], edited)
        assert "kept your edit to deepspeed/engine.py" in capsys.readouterr().out
    assert (edited.tree / "deepspeed/engine.py").read_text() == EDITED


def test_exporting_keeps_changes_made_in_the_repository(edited):
    edited.export()
    (edited.root / "deepspeed/ours.py").write_text("OURS = 2\n")
    (edited.root / "deepspeed/engine.py.hunks").unlink()
    assert edited.export() == []
    assert (edited.tree / "deepspeed/ours.py").read_text() == "OURS = 2\n"
    assert (edited.tree / "deepspeed/engine.py").read_text() == ENGINE


@pytest.mark.parametrize("command", ["assemble", "export"])
def test_a_file_changed_on_both_sides_stops_both_commands(edited, command):
    edited.export()
    for side, text in ((edited.root, "OURS = 2\n"), (edited.tree, "OURS = 3\n")):
        (side / "deepspeed/ours.py").write_text(text)
    with pytest.raises(SystemExit, match="Changed both.*deepspeed/ours.py"):
        main([command], edited)
    assert [(side / "deepspeed/ours.py").read_text()[-2] for side in (edited.root, edited.tree)] == ["2", "3"]


def test_an_edit_to_the_op_builder_reaches_its_place_in_the_package(fork):
    fork.assemble()
    (fork.tree / "op_builder/builder.py").write_text("LOCK = 2\n")
    assert fork.export() == ["op_builder/builder.py"]
    assert (fork.tree / "deepspeed/ops/op_builder/builder.py").read_text() == "LOCK = 2\n"


def test_the_releases_setup_takes_hunks_beside_our_own(fork):
    fork.assemble()
    (fork.root / "setup.py").write_text("OURS = 1\n")
    (fork.tree / "setup.py").write_text(SETUP.format(version="1.0") + "ADDED = 1\n")
    assert fork.export() == ["setup.py"]
    shutil.rmtree(fork.tree)
    fork.assemble()
    assert (fork.tree / "setup.py").read_text().endswith("ADDED = 1\n")
    assert (fork.root / "setup.py").read_text() == "OURS = 1\n"


def test_the_diff_turns_the_release_into_the_fork(edited, capsysbinary, tmp_path):
    edited.export()
    main(["diff"], edited)
    patch = capsysbinary.readouterr().out
    assert b"     def step(self):\n-        old_line()\n+        new_line()\n" in patch
    copy = shutil.copytree(edited.upstream, tmp_path / "copy")
    subprocess.run(["git", "apply"], input=patch, cwd=copy, check=True)
    assert (copy / "deepspeed/engine.py").read_text() == EDITED and (copy / "deepspeed/ours.py").exists()


def test_hunks_saved_on_windows_apply_the_same():
    assert hunks.apply(ENGINE.encode(), b"\xef\xbb\xbf@@ -4,1 @@\r\n+        new_line()\r\n", "x") == EDITED.encode()


@pytest.mark.parametrize("name, content, message", [
    ("engine.py.hunks", "@@ -5,2 @@\n", "engine.py.hunks:1 is not a hunk line"),
    ("engine.py.hunks", "@@ -4,1 @@\n@@ -2,1 @@\n", "engine.py.hunks:2 is not a hunk line"),
    ("engine.py.hunks", "@@ -4,1 @@\n<<<<<<< HEAD\n", "engine.py.hunks:2 is not a hunk line"),
    ("gone.py.hunks", "", "deepspeed-1.0 does not have"),
    ("engine.py", "", "would hide a file of the release"),
])
def test_a_damaged_repository_is_refused(fork, name, content, message):
    (fork.root / "deepspeed").mkdir(parents=True)
    (fork.root / "deepspeed" / name).write_text(content)
    with pytest.raises(ForkError, match=message):
        fork.assemble()


def test_deleting_a_file_of_the_release_is_refused(edited):
    (edited.tree / "deepspeed/engine.py").unlink()
    with pytest.raises(ForkError, match="cannot delete.*deepspeed/engine.py"):
        edited.export()


def test_a_local_copy_with_the_wrong_hash(fork, archive):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(ForkError, match=f"wrong hash.*{fork.release.sha256}.*{LOCAL_COPY_VARIABLE}"):
        fork.assemble()
    assert not fork.upstream.exists()


def test_pip_fetches_the_release_with_the_users_settings(fork, index):
    fork.assemble()
    assert (fork.tree / "deepspeed/engine.py").read_text() == ENGINE


def test_a_download_with_the_wrong_hash(fork, archive, index):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(ForkError, match="DO NOT MATCH THE HASHES"):
        fork.assemble()


def test_an_index_without_the_release(fork, archive, index):
    archive.unlink()
    with pytest.raises(ForkError, match=f"(?s)could not get deepspeed-1.0.tar.gz.*{LOCAL_COPY_VARIABLE}"):
        fork.assemble()
