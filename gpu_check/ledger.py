# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A folder through which several pytest processes share out tests. What they write there survives their end."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from .jobs import CUT_OFF, NOT_RUN


class Entry(NamedTuple):
    """`is_first` marks the tests that run before the benchmarks. `text` is a traceback, or the reason for a skip."""
    name: str
    is_first: bool
    result: str = NOT_RUN
    backends: str = ""
    text: str = ""


class Ledger:
    """The claims and results in `folder`, which is made if it is absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def claim(self, number: int) -> bool:
        """True in the one process that asks first."""
        try:
            (self.folder / f"{number}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write(self, *entries: Entry) -> None:
        """Append to this process's own file."""
        with open(self.folder / f"{os.getpid()}.jsonl", "a", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def read(self) -> list[Entry]:
        """The furthest that each test has come. It is planned as not run, and is cut off from its start to its end."""
        # A process that was killed may have left half a line.
        lines = [line for path in self.folder.glob("*.jsonl") for line in path.read_text("utf-8").split("\n")[:-1]]
        entries = [Entry(*json.loads(line)) for line in lines]
        entries.sort(key=lambda entry: {NOT_RUN: 0, CUT_OFF: 1}.get(entry.result, 2))
        return list({entry.name: entry for entry in entries}.values())
