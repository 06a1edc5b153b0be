# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Prints the benchmarks' results as Markdown."""

import statistics
from collections.abc import Iterable

import torch


def spread(values: list[float]) -> str:
    """The median, with the lowest and highest value."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: str) -> None:
    """Among ranks, only the first prints."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    """The start of a table whose rows are printed as they are measured."""
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """A whole table, and an empty line."""
    print_header(*header)
    for row in rows:
        print_row(*row)
    print(flush=True)
