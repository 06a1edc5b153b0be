# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The one page that says what ran on what, what failed and what did not fit."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .jobs import CUT_OFF, FAILED, NOT_RUN, PASSED, SKIPPED, Outcome
from .ledger import Entry

INCOMPLETE = "incomplete"
EXIT_CODES = {PASSED: 0, FAILED: 1, INCOMPLETE: 3}
BACKENDS = {
    "nccl": "NCCL, with a GPU for each rank",
    "nccl-shared-gpu": "NCCL over sockets, with ranks sharing a GPU. Times say nothing about scaling.",
    "gloo-shared-gpu": "gloo with CUDA tensors, with ranks sharing a GPU. NCCL did not run between ranks.",
    "simulated": "The simulated device. This is a rehearsal: no GPU ran, and its figures mean nothing."
}


class Step(NamedTuple):
    """A step that is not `required` only finds out what this machine can do. `shown` goes into the report."""
    name: str
    outcome: Outcome
    required: bool = True
    shown: str = ""


@dataclass
class Report:
    """What a check has found so far. `error` says why it stopped early."""
    facts: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    tests: list[Entry] = field(default_factory=list)
    error: str | None = None

    @property
    def result(self) -> str:
        """Only tests after the first ones may be left out."""
        needed = [step.outcome.result for step in self.steps if step.required]
        needed += [test.result for test in self.tests if test.is_first or test.result == FAILED]
        if self.error or FAILED in needed:
            return FAILED
        ran = any(test.result == PASSED for test in self.tests)
        return PASSED if ran and not {CUT_OFF, NOT_RUN} & set(needed) else INCOMPLETE

    def summary(self) -> str:
        """The verdict, the machine and the tables, in Markdown."""
        counts = Counter((test.result, test.backends if test.result in (PASSED, FAILED) else "", test.is_first)
                         for test in self.tests)
        rows = dict.fromkeys(sorted(key[:2] for key in counts))
        lines = [f"# GPU check: {self.result}", "", *([self.error, ""] if self.error else [])]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "| Step | Result | Seconds |", "|---|---|---|"]
        lines += [
            f"| {step.name} | {'no' if not step.required and step.outcome.result == FAILED else step.outcome.result} "
            f"| {step.outcome.seconds:.0f} |" for step in self.steps
        ]
        lines += ["", "| Tests | Back end | Main paths and kernels | Others |", "|---|---|---|---|"]
        lines += [f"| {' | '.join(row)} | {counts[(*row, True)]} | {counts[(*row, False)]} |" for row in rows]
        for step in self.steps:
            lines += ["", f"## {step.name}", "", step.shown] if step.shown else []
        return "\n".join(lines)

    def as_text(self) -> str:
        """The summary, then each test and step that did not pass."""
        stopped = [step for step in self.steps if step.outcome.result in (FAILED, CUT_OFF) and step.outcome.output]
        sections = {
            "Failed": [_quoted(test.name, test.text) for test in self.tests if test.result == FAILED],
            "Output of the steps that did not pass": [_quoted(step.name, step.outcome.output) for step in stopped],
            "Cut off by the time limit, or hung":
            [f"- `{test.name}`" for test in self.tests if test.result == CUT_OFF],
            "Skipped": self._by_class(SKIPPED),
            "Not run, for lack of time": self._by_class(NOT_RUN),
        }
        parts = ["\n".join([f"## {title}", "", *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([self.summary(), *parts]) + "\n"

    def _by_class(self, result: str) -> list[str]:
        groups: dict[tuple, Counter] = defaultdict(Counter)
        for test in self.tests:
            if test.result == result:
                place, _, function = test.name.partition("[")[0].rpartition("::")
                groups[place, test.text.removeprefix("Skipped: ")][function] += 1
        return [
            f"- `{place}`{f' ({reason})' if reason else ''}: " + ", ".join(name + f" x{count}" * (count > 1)
                                                                           for name, count in functions.items())
            for (place, reason), functions in sorted(groups.items())
        ]


def _quoted(title: str, text: str) -> str:
    text = text.strip()
    shown = text if len(text) < 6000 else f"{text[:2000]}\n[...]\n{text[-4000:]}"
    return f"### {title}\n\n````text\n{shown}\n````\n"
