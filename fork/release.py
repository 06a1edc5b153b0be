# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The pinned release: where it comes from, and the proof that it is the right one."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import ForkError

LOCAL_COPY_VARIABLE = "DS_FORK_SDIST"


@dataclass(frozen=True)
class Release:
    version: str
    sha256: str

    @property
    def name(self) -> str:
        return f"deepspeed-{self.version}"


PINNED = Release("0.20.3", "b6a69c34d728f1dca755a55607147f3a27704bc1016d6fdb377c6ee4dcfb6130")
LOCAL_VERSION = "+longseq.1"


def unpack(release: Release, folder: Path) -> None:
    """Make `folder` hold the pristine release, unless it does already."""
    stamp = folder / ".sha256"
    if stamp.is_file() and stamp.read_text() == release.sha256:
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        local_copy = os.environ.get(LOCAL_COPY_VARIABLE)
        archive = Path(local_copy).expanduser() if local_copy else _download(release, scratch)
        _verify(release, archive)
        with tarfile.open(archive) as tar:
            # Early 3.10 has no filters; the hash already vouches for the content.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(scratch)
        (scratch / release.name / stamp.name).write_text(release.sha256)
        shutil.rmtree(folder, ignore_errors=True)
        (scratch / release.name).rename(folder)


def _verify(release: Release, archive: Path) -> None:
    fix = f"Set {LOCAL_COPY_VARIABLE} to the full path of an unchanged {release.name}.tar.gz, or unset it to download."
    if not archive.is_file():
        raise ForkError(f"{archive} is not a file. {fix}")
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != release.sha256:
        raise ForkError(f"{archive} has the wrong hash: its SHA-256 is {found}, the pin is {release.sha256}. {fix}")


def _download(release: Release, folder: Path) -> Path:
    # pip runs the archive's setup.py to read its metadata, so pip must check the hash first.
    requirement = folder / "release.txt"
    requirement.write_text(f"deepspeed=={release.version} --hash=sha256:{release.sha256}\n")
    command = [
        sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--no-binary=deepspeed",
        f"--requirement={requirement}", f"--dest={folder}"
    ]
    # The user's build switches are meant for the fork, not for this download.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("DS_BUILD_")}
    pip = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if pip.returncode:
        last_words = "\n".join(pip.stdout.splitlines()[-12:])
        raise ForkError(f"pip could not get {release.name}.tar.gz with SHA-256 {release.sha256} from the package "
                        f"index. It said:\n{last_words}\nCheck the index (PIP_INDEX_URL or pip.conf), or set "
                        f"{LOCAL_COPY_VARIABLE} to the full path of a local copy of that file.")
    return folder / f"{release.name}.tar.gz"
