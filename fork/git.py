# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs git with the user's settings shut out, so that everyone gets the same bytes and no hook or signing key runs."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from . import ForkError


def git(*arguments: str | Path, cwd: Path | None = None, may_differ: bool = False, **variables: str) -> bytes:
    """git's output. `may_differ` accepts status 1, by which diff and merge report what they found."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    # The home folder holds ignore and attribute files too.
    environment.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", XDG_CONFIG_HOME=os.devnull, **variables)
    done = _run(arguments, cwd, environment)
    if done.returncode and not (may_differ and done.returncode == 1 and done.stdout):
        raise ForkError(f"git {arguments[0]} failed: {(done.stderr or done.stdout).decode().strip()}")
    return done.stdout


def user(root: Path) -> tuple[str, str]:
    """The name and address under which the user commits in `root`."""
    found = _run(("-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT"), root, dict(os.environ))
    if found.returncode:
        raise ForkError("The commits need an author. Set one with `git config user.name` and `git config user.email`.")
    name, _, rest = found.stdout.decode().partition(" <")
    return name, rest.partition(">")[0]


def uncommitted(root: Path, paths: Iterable[str]) -> list[str]:
    """What `git status` lists under `paths`, with the user's settings. Nothing, outside a repository."""
    found = _run(("status", "--porcelain", "--", *paths), root, dict(os.environ))
    return [line[3:] for line in found.stdout.decode().splitlines()]


def start(folder: Path, author: tuple[str, str] = ("python -m fork", "")) -> None:
    """Make `folder` an empty scratch repository."""
    folder.mkdir(parents=True)
    git("init", "--quiet", cwd=folder)
    for key, value in (("user.name", author[0]), ("user.email", author[1]), ("gc.auto", "0")):
        git("config", key, value, cwd=folder)


def commit(folder: Path, message: str) -> None:
    """Commit everything in the scratch repository `folder`."""
    git("add", "--all", "--force", cwd=folder)
    git("commit", "--quiet", "--allow-empty", f"--message={message}", cwd=folder)


def _run(arguments: tuple, cwd: Path | None, environment: dict[str, str]) -> subprocess.CompletedProcess[bytes]:
    if cwd is not None and not cwd.is_dir():
        raise ForkError(f"{cwd} is not a folder.")
    try:
        return subprocess.run(["git", *arguments], cwd=cwd, env=environment, capture_output=True)
    except FileNotFoundError:
        raise ForkError("git does the diffing, and it is not on PATH. Install git.") from None
