# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Small releases and repositories for the tests of the tool under fork/."""

import hashlib
import shutil
import subprocess
import tarfile
from pathlib import Path

from fork.release import LOCAL_COPY_VARIABLE, Release, with_pin
from fork.tree import Fork, write

ROOT = Path(__file__).resolve().parent.parent
SETUP = "import setuptools; setuptools.setup(name='deepspeed', version='{version}', packages=[])\n"


def put(folder, files):
    for name, text in files.items():
        write(folder / name, None if text is None else text.encode())


def pack(folder, version, files):
    """The source archive of a release, in folder/index."""
    source = folder / f"deepspeed-{version}"
    put(source, {"setup.py": SETUP.format(version=version), "version.txt": version, **files})
    path = folder / "index" / f"{source.name}.tar.gz"
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as tar:
        tar.add(source, source.name)
    return path


def release_of(archive):
    version = archive.name.removeprefix("deepspeed-").removesuffix(".tar.gz")
    return Release(version, hashlib.sha256(archive.read_bytes()).hexdigest())


def forked(folder, monkeypatch, files, edits):
    """A repository with the tool, pinned to a release 1.0 of `files`, in which `edits` are exported."""
    archive = pack(folder, "1.0", files)
    monkeypatch.setenv(LOCAL_COPY_VARIABLE, str(archive))
    fork = Fork(folder / "repository", release_of(archive))
    pin = shutil.copytree(ROOT / "fork", fork.root / "fork") / "release.py"
    pin.write_text(with_pin(pin.read_text(), fork.release))
    fork.assemble()
    put(fork.tree, edits)
    fork.export()
    return fork


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
