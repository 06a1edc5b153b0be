# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The outcome of a check, as a table or as JSON."""

import dataclasses
import json
import math
from dataclasses import dataclass, field

from .footprint import MemoryUse

EXACT, MISMATCH, REFUSED, FAILED, UNBUILT = "exact", "mismatch", "refused", "failed", "not built"
NOT_TRIED = "not tried"
# The worst comes first.
EXIT_CODES = {MISMATCH: 1, FAILED: 3, REFUSED: 3, UNBUILT: 4, NOT_TRIED: 4, EXACT: 0}


@dataclass
class Check:
    """`error` is the relative error of the worst parameter: of its gradient in a step, and else of its values.

    A step in 16 bits also has `unsharded_error`: that of one process in the same dtype, on the same batch.
    """
    name: str
    result: str
    loss_error: float | None = None
    error: float | None = None
    worst_parameter: str | None = None
    reason: str | None = None
    traceback: str | None = None
    unsharded_error: float | None = None


@dataclass
class Report:
    """The checks of one model under one config. `parameters` and `memory_per_rank` are the full-size model's.

    `layer_kinds` are the small model's. `gathered` names the layers that ran on whole documents, or "backbone".
    """
    model_type: str
    ranks: int
    backend: str
    stage: int | None
    sp_size: int | None
    small_model: str | None = None
    checks: list[Check] = field(default_factory=list)
    parameters: int | None = None
    job_ranks: int | None = None
    memory_per_rank: dict[str, MemoryUse] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    layer_kinds: list[str] = field(default_factory=list)
    gathered: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        """The worst result of any check."""
        return next(result for result in EXIT_CODES if any(check.result == result for check in self.checks))

    def as_json(self) -> str:
        """All fields and the result. An infinite error is written as 1e308."""
        values = dict(result=self.result, **dataclasses.asdict(self))
        values["memory_per_rank"] = {name: part._asdict() for name, part in self.memory_per_rank.items()}
        for check in values["checks"]:
            # JSON has no infinity.
            check.update({key: 1e308 for key in ("loss_error", "error") if check[key] == math.inf})
        return json.dumps(values, indent=2, allow_nan=False)

    def as_text(self) -> str:
        """The table, then the reasons, the memory estimate, the notes and the result."""
        header = ("check", "result", "loss error", "gradient error", "unsharded", "worst parameter")
        rows: list[tuple[str, ...]] = [header]
        for check in self.checks:
            is_step = check.loss_error is not None
            rows.append(
                (check.name, check.result, _number(check.loss_error), _number(check.error if is_step else None),
                 _number(check.unsharded_error), check.worst_parameter or ""))
        if all(check.unsharded_error is None for check in self.checks):
            rows = [row[:4] + row[5:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        # A script that stops before its first step has not shown them.
        settings = "" if self.stage is None else f"ZeRO-{self.stage}, SP size {self.sp_size}, "
        lines = [f"{self.model_type}: {settings}{self.ranks} ranks on {self.backend}"]
        lines += [f"Small model: {self.small_model}"] * bool(self.small_model)
        lines += [f"Kinds of layer: {', '.join(self.layer_kinds)}"] * bool(self.layer_kinds)
        lines += [f"Not sliced, so its memory does not fall with the SP size: {', '.join(self.gathered)}"] * bool(
            self.gathered)
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
        lines += dict.fromkeys(check.traceback or check.reason for check in self.checks if check.reason)
        if self.parameters is not None:
            parts = (f"{name} {part.bytes / 2**30:,.2f} GiB" + f" ({part.place})" * (part.place != "device")
                     for name, part in self.memory_per_rank.items())
            lines.append(
                f"Full model: {self.parameters:,} parameters. On each of {self.job_ranks} ranks: {', '.join(parts)}.")
        return "\n".join([*lines, *self.notes, f"Result: {self.result}"])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"
