# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts the fork's wheel, and the wheels that a machine with PyTorch may lack, in one folder to take along."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fork.tree import Fork, digests

from . import ROOT, CheckError

FOLDER = ROOT / "build" / "gpu-bundle"
# What DeepSpeed needs and transformers does not.
_PACKAGES = ["einops", "hjson", "msgpack", "py-cpuinfo", "pydantic"]
_STAMP = "source.sha256"


def source_digest(root: Path) -> str:
    """A hash of the pin and of our part of the package, by which a stale bundle shows."""
    fork = Fork(root)
    return hashlib.sha256(json.dumps([fork.release.sha256, digests(fork.ours())], sort_keys=True).encode()).hexdigest()


def install_command(folder: Path, target: Path, root: Path = ROOT) -> list:
    """The pip command that installs the bundle in `folder` into `target`. Raises CheckError if it is stale."""
    stamp = folder / _STAMP
    if not stamp.is_file() or stamp.read_text() != source_digest(root):
        raise CheckError(f"{folder} was not made from this source. Run `make gpu-bundle` again, or delete the folder "
                         "to check the installed fork.")
    return [*_pip("install"), "--no-index", "--no-deps", "--target", target, *sorted(folder.glob("*.whl"))]


def travelling_bytes(folder: Path, root: Path = ROOT) -> int:
    """The bundle, and the files that git tracks or would track."""
    names = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
                                    cwd=root,
                                    text=True)
    paths = {*(root / name for name in names.split("\0")), *folder.iterdir()}
    return sum(path.stat().st_size for path in paths if path.is_file())


def _pip(action: str) -> list:
    return [sys.executable, "-m", "pip", action, "--quiet", "--disable-pip-version-check"]


def _make(python: str, machine: str, extra: list[str]) -> None:
    # pip matches these tags exactly.
    tags = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 35))]
    download = [*_pip("download"), "--only-binary=:all:", f"--python-version={python}"]
    download += [f"--platform={tag}_{machine}" for tag in tags]
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        wheels = Path(scratch, FOLDER.name)
        commands = [[*_pip("wheel"), "--no-deps", "--no-build-isolation", "-w", wheels, ROOT],
                    [*download, "-c", ROOT / "requirements/constraints.txt", "-d", wheels, *_PACKAGES]]
        for command in commands + [[*download, "--no-deps", "-d", wheels, name] for name in extra]:
            # setuptools warns at length about the release's data folders.
            subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True)
        (wheels / _STAMP).write_text(source_digest(ROOT))
        shutil.rmtree(FOLDER, ignore_errors=True)
        wheels.rename(FOLDER)


def main() -> None:
    """Make the bundle, and fail if it is too large to take along."""
    parser = argparse.ArgumentParser("make gpu-bundle", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="its processor (default: %(default)s)")
    parser.add_argument("--add", nargs="+", default=[], metavar="PACKAGE", help="more, without their dependencies")
    parser.add_argument("--limit", type=float, default=64, help="MiB, with the working tree (default: %(default)s)")
    options = parser.parse_args()
    try:
        _make(options.python, options.machine, options.add)
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stderr}\npip failed, so no new bundle was made.")
    size = travelling_bytes(FOLDER) / 2**20
    print(f"{FOLDER.relative_to(ROOT)} has {len(list(FOLDER.glob('*.whl')))} wheels. With the working tree it takes "
          f"{size:.1f} MiB.")
    if size > options.limit:
        sys.exit(f"That is over the limit of {options.limit:g} MiB. Remove untracked files, or raise --limit.")


if __name__ == "__main__":
    main()
