# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The pinned release: where it comes from, and the proof that it is the right one."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import ForkError

LOCAL_COPY_VARIABLE = "DS_FORK_SDIST"
# The file that says which release a folder was made from.
STAMP = ".sha256"


@dataclass(frozen=True)
class Release:
    """A version of DeepSpeed, and the hash of its source archive."""
    version: str
    sha256: str

    @property
    def name(self) -> str:
        return f"deepspeed-{self.version}"


PINNED = Release("0.20.3", "b6a69c34d728f1dca755a55607147f3a27704bc1016d6fdb377c6ee4dcfb6130")
LOCAL_VERSION = "+longseq.1"


def unpack(release: Release, folder: Path) -> None:
    """Make `folder` hold the pristine release, unless it does already."""
    stamp = folder / STAMP
    if stamp.is_file() and stamp.read_text() == release.sha256:
        return
    local_copy = os.environ.get(LOCAL_COPY_VARIABLE)
    fetch(release.version, release.sha256, Path(local_copy) if local_copy else None, folder, LOCAL_COPY_VARIABLE)


def fetch(version: str, sha256: str | None, local_copy: Path | None, folder: Path, setting: str) -> Release:
    """Unpack a release in `folder`. Without `sha256`, any hash passes. `setting` is how users name a local copy."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch, wanted = Path(name), Release(version, sha256 or "")
        archive = local_copy.expanduser() if local_copy else _download(wanted, scratch, setting)
        release = _verify(wanted, archive, setting)
        try:
            with tarfile.open(archive) as tar:
                # Early 3.10 has no filters.
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(scratch)
        except (tarfile.TarError, EOFError) as error:
            raise ForkError(f"{archive} is not a source release: {error}") from None
        if not (scratch / release.name).is_dir():
            raise ForkError(f"{archive} is not the source release of {version}: it has no folder {release.name}.")
        (scratch / release.name / STAMP).write_text(release.sha256)
        shutil.rmtree(folder, ignore_errors=True)
        (scratch / release.name).rename(folder)
    return release


def with_pin(source: str, release: Release) -> str:
    """This file's `source`, pinned to another release."""
    pin = f'PINNED = Release("{release.version}", "{release.sha256}")'
    source, count = re.subn(r"(?m)^PINNED = Release\([^)]*\)", pin, source)
    if count != 1:
        raise ForkError("fork/release.py must have one line that starts with `PINNED = Release(`.")
    return source


def _verify(release: Release, archive: Path, setting: str) -> Release:
    fix = f"Set {setting} to the full path of an unchanged {release.name}.tar.gz, or unset it to download."
    if not archive.is_file():
        raise ForkError(f"{archive} is not a file. {fix}")
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if release.sha256 not in (found, ""):
        raise ForkError(f"{archive} has the wrong hash: its SHA-256 is {found}, the pin is {release.sha256}. {fix}")
    return Release(release.version, found)


def _download(release: Release, folder: Path, setting: str) -> Path:
    # pip runs the archive's setup.py to read its metadata, so pip must check the hash first.
    requirement = folder / "release.txt"
    check = f" --hash=sha256:{release.sha256}" if release.sha256 else ""
    requirement.write_text(f"deepspeed=={release.version}{check}\n")
    command = [
        sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--no-binary=deepspeed",
        f"--requirement={requirement}", f"--dest={folder}"
    ]
    # The user's build switches are meant for the fork, not for this download.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("DS_BUILD_")}
    pip = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if pip.returncode:
        last_words = "\n".join(pip.stdout.splitlines()[-12:])
        which = f" with SHA-256 {release.sha256}" if release.sha256 else ""
        raise ForkError(f"pip could not get {release.name}.tar.gz{which} from the package index. It said:\n"
                        f"{last_words}\nCheck the index (PIP_INDEX_URL or pip.conf), or set {setting} to the full "
                        "path of a local copy of that file.")
    return next(folder.glob("*.tar.gz"), folder / f"{release.name}.tar.gz")
