# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs the tests and benchmarks that need a GPU, within a time limit and with no network, and writes one report."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from . import ROOT, CheckError
from .check import Check
from .report import EXIT_CODES


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def main(arguments: list[str] | None = None) -> int:
    """Run the check and write its report. Returns the exit code."""
    parser = argparse.ArgumentParser("make gpu-check",
                                     description=__doc__,
                                     epilog="Exit codes: 0 passed, 1 failed, 2 bad arguments, 3 incomplete.")
    add = parser.add_argument
    add("--seconds", type=_positive, default=450, help="the time limit (default: %(default)s)")
    add("--report", type=Path, default=ROOT / "build" / "gpu-check.md", help="by default build/gpu-check.md")
    add("--workers", type=_positive, help="pytest processes. By default one for three cores, and at most 5.")
    add("--rehearse", action="store_true", help="run on the simulated device, with no GPU")
    add("-k", metavar="EXPRESSION", help="only these tests, as for pytest")
    options = parser.parse_args(arguments)
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        # An earlier report must not pass for this run's.
        options.report.write_text("# GPU check: not finished\n", encoding="utf-8")
    except OSError as error:
        parser.error(f"Cannot write --report: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        check = Check(Path(scratch),
                      options.seconds,
                      options.workers or min(5, max(1,
                                                    len(os.sched_getaffinity(0)) // 3)),
                      rehearse=options.rehearse,
                      selection=["-k", options.k] if options.k else [])
        try:
            check.run()
        except (CheckError, KeyboardInterrupt) as error:
            check.report.error = str(error) or "It was interrupted."
        options.report.write_text(check.report.as_text(), encoding="utf-8")
    print(f"\n{check.report.summary()}\n\nThe whole report is in {options.report}")
    return EXIT_CODES[check.report.result]


if __name__ == "__main__":
    sys.exit(main())
