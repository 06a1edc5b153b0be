# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork [assemble | export | diff | pr | rebase]"""

import argparse
import shlex
import sys
from pathlib import Path

from . import ForkError, series, topics
from .rebase import Rebase
from .tree import Fork
from .trial import run_tests


def main(arguments: list[str], fork: Fork) -> None:
    options = _parser(fork).parse_args(arguments)
    try:
        if options.command == "export":
            for name in fork.export():
                print(f"exported {name}")
        elif options.command == "diff":
            sys.stdout.buffer.write(fork.diff())
        elif options.command == "pr":
            _pull_request(fork, options)
        elif options.command == "rebase":
            _rebase(fork, options)
        else:
            for name in fork.assemble():
                print(f"kept your edit to {name}; `python -m fork export` saves it")
    except (ForkError, OSError) as error:
        sys.exit(f"error: {error}")


def _parser(fork: Fork) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fork", description=f"Work on the fork of {fork.release.name}.")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("assemble", help="join the repository and the release in build/tree (the default)")
    commands.add_parser("export", help="write the edits made in build/tree to the repository")
    commands.add_parser("diff", help="print the repository's whole change to the release")

    pr = commands.add_parser("pr", help="write the change as a series of patches for upstream")
    pr.add_argument("topics", nargs="*", metavar="TOPIC", help="only these topics, and those that they need")
    pr.add_argument("--output", type=Path, default=fork.root / "build" / "pr", help="the folder (default: build/pr)")
    pr.add_argument("--test",
                    nargs="?",
                    const="",
                    metavar="PYTEST_ARGUMENTS",
                    help="then import each commit and run the tests that it adds")

    rebase = commands.add_parser("rebase", help="move the fork to another release")
    step = rebase.add_mutually_exclusive_group(required=True)
    step.add_argument("version", nargs="?", metavar="VERSION")
    step.add_argument("--continue", action="store_true", help="finish, once the conflicts are resolved")
    step.add_argument("--abort", action="store_true", help="discard the unfinished merge")
    rebase.add_argument("--sha256", help="the hash that the release must have")
    rebase.add_argument("--sdist", type=Path, help="a local copy of the release, in place of a download")
    return parser


def _pull_request(fork: Fork, options: argparse.Namespace) -> None:
    if options.test in [topic.name for topic in topics.TOPICS]:
        raise ForkError(f"--test took {options.test} for pytest's arguments. Name the topics before it.")
    change = series.Change(fork)
    commits = change.commits(options.topics)
    folder = options.output.resolve()
    print(series.write_series(fork, commits, folder))
    if change.unfit_tests:
        print("These stay in the fork, since they need its harness or its files:", *change.unfit_tests, sep="\n  ")
    print(f"The description is {folder / series.DESCRIPTION}. In a clone of upstream at v{fork.release.version}:\n"
          f"    git am --signoff {shlex.quote(str(folder))}/*.patch")
    if options.test is not None and (failed := run_tests(fork, commits, shlex.split(options.test))):
        raise ForkError(f"These commits do not pass their own tests: {', '.join(failed)}.")


def _rebase(fork: Fork, options: argparse.Namespace) -> None:
    if options.version is None and (options.sha256 or options.sdist):
        raise ForkError("--sha256 and --sdist go with a VERSION. To use them, start again after `--abort`.")
    rebase = Rebase(fork)
    if options.abort:
        return rebase.abort()
    if options.version is not None:
        rebase.start(options.version, options.sha256, options.sdist)
    release, lost = rebase.finish()
    print(f"The fork is on {release.version}, with SHA-256 {release.sha256}.")
    if lost:
        print("Our code uses names that this release does not have:", *lost, sep="\n  ")
    print("Run `make test`, change the version in the README, docs and tests, and commit.")


if __name__ == "__main__":
    main(sys.argv[1:], Fork(Path(__file__).resolve().parent.parent))
