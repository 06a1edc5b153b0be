# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""python -m fork [assemble | export | diff]"""

import argparse
import sys
from pathlib import Path

from . import ForkError
from .tree import Fork


def main(arguments: list[str], fork: Fork) -> None:
    parser = argparse.ArgumentParser(prog="python -m fork", description=f"Work on the fork of {fork.release.name}.")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("assemble", help="join the repository and the release in build/tree (the default)")
    commands.add_parser("export", help="write the edits made in build/tree to the repository")
    commands.add_parser("diff", help="print the repository's whole change to the release")
    command = parser.parse_args(arguments).command
    try:
        if command == "export":
            for name in fork.export():
                print(f"exported {name}")
        elif command == "diff":
            sys.stdout.buffer.write(fork.diff())
        else:
            for name in fork.assemble():
                print(f"kept your edit to {name}; `python -m fork export` saves it")
    except ForkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:], Fork(Path(__file__).resolve().parent.parent))
