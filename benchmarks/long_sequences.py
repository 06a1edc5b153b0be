# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How long a sequence fits and how fast a step runs: the fork, the pristine release and plain PyTorch, in turns.

    python benchmarks/long_sequences.py [--only step length speed] [--plot docs/memory.svg]

With a GPU for each rank it runs on them, in bf16, with a larger model and longer sequences.
"""

import argparse
import ctypes
import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import side_by_side
from side_by_side import FORK, RELEASE, cost
from result_tables import print_table, spread
from training_steps import Job, prepare

MIB = 2**20
GPU = side_by_side.on_gpus(2)
if not GPU:
    # A single GPU would serve plain PyTorch alone.
    os.environ["DS_ACCELERATOR"] = "cpu"
MEMORY = "gpu" if GPU else "resident"
# The model of all tables but the first, and how many times longer than on CPUs the timed sequences are.
MODEL = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=8, num_attention_heads=16) if GPU else dict(
    hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4)
# Four contestants share the first GPU, with about 40 GiB together.
LONGER = 2 if GPU else 1
# ZeRO-3 records its order of modules in the first steps.
WARM_UP = 2
# Vocabulary size, tokens and documents.
CASES = ((32000, 4096, 1), (4096, 4096, 1), (32000, 8192, 8), (4096, 8192, 8))
TINY = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=4, num_attention_heads=4)
NAMES = {
    "plain": "plain PyTorch, one process",
    "release": "0.20.3",
    "by hand": "0.20.3, tiled by hand",
    "fork": "the fork"
}


def package_and_ranks(way: str, ranks: int) -> tuple[Path, int]:
    """The tree that this way imports, and how many ranks it runs on."""
    return FORK if way == "fork" else RELEASE, 1 if way == "plain" else ranks


def run(job: Job, ranks: int, function: Callable[[Job], object]) -> Any:
    """What `function(job)` returns on rank 0 of new ranks."""
    return side_by_side.run(*package_and_ranks(job.way, ranks), function, job, timeout=3600)


def first_step(job: Job) -> dict[str, float]:
    """The peak memory of the first step, and the collectives and bytes of the second. Collective."""
    step = prepare(job)
    with cost() as figures:
        step()
    with cost() as second, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))
    return dict(peak=figures[MEMORY],
                sent=second["sent"],
                exchanges=sum(count for name, count in names.items() if "alltoall" in name),
                gathers=sum(count for name, count in names.items() if "allgather" in name))


def peak(job: Job) -> float:
    """The bytes that one step adds on the worst rank. Collective."""
    # Freed tensors go back to the system at once, so that resident memory follows live memory as on a GPU.
    ctypes.CDLL(None).mallopt(-3, 2**16)
    step = prepare(job)
    with cost() as figures:
        step()
    return figures[MEMORY]


def step_table(options: argparse.Namespace) -> None:
    """Print the collectives, memory and traffic of one step."""
    print("One step at 4,096 tokens: vocabulary 65,536, hidden size 64, 4 layers, no ZeRO\n")
    runs: dict[str, list] = {"release": [], "fork": []}
    for _ in range(options.repeats):
        for way, results in runs.items():
            results.append(run(Job(way, dict(TINY, vocab_size=65536), 4096, stage=0), options.ranks, first_step))
    old, new = map(side_by_side.medians, runs.values())
    rows = {"exchanges": ("All-to-alls", 1), "gathers": ("Gathers", 1), "peak": ("Peak MiB", MIB)}
    rows |= {} if GPU else {"sent": ("MiB sent, with the gradients", MIB)}
    print_table(["", "0.20.3", "the fork", "ratio"],
                ([name, f"{old[key] / unit:,.4g}", f"{new[key] / unit:,.4g}", f"{new[key] / old[key]:.2f}"]
                 for key, (name, unit) in rows.items()))


def length_table(options: argparse.Namespace) -> None:
    """Print the longest sequence that fits under --cap, doubling the length until it is passed."""
    print(f"The longest sequence whose step adds at most {options.cap:,} MiB: vocabulary {options.vocab_size:,}, "
          "activation checkpoints\n")
    curves: dict[str, dict[int, float]] = {way: {} for way in NAMES}
    length = 512
    while length <= options.longest:
        for way in [way for way, curve in curves.items() if max(curve.values(), default=0) <= options.cap]:
            job = Job(way, dict(MODEL, vocab_size=options.vocab_size), length, lean=True)
            curves[way][length] = run(job, options.ranks, peak) / MIB
            print(f"{NAMES[way]}, {length:,} tokens: {curves[way][length]:,.0f} MiB", file=sys.stderr)
        length *= 2
    longest = {way: crossing(curve, options.cap) for way, curve in curves.items()}
    print_table(["", "tokens", "the fork's ratio", "MiB at each length"], ([
        NAMES[way], f"{longest[way]:,.0f}" + " (extrapolated)" * (max(curve.values()) <= options.cap),
        f"{longest['fork'] / longest[way]:.2f}" if longest[way] else "", ", ".join(f"{length}: {mib:.0f}"
                                                                                   for length, mib in curve.items())
    ] for way, curve in curves.items()))
    if options.plot:
        plot(curves, options.cap, options.plot)


def crossing(curve: dict[int, float], cap: float) -> float:
    """The length at which memory reaches `cap`, on the line through the last two lengths."""
    if len(curve) < 2:
        return 0
    (short, low), (long, high) = list(curve.items())[-2:]
    return short + (long - short) * (cap - low) / max(high - low, 1)


def plot(curves: dict[str, dict[int, float]], cap: float, path: Path) -> None:
    """Draw each way's MiB against length."""
    from matplotlib import pyplot, ticker

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for way, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=NAMES[way])
    axes.axhline(cap, color="grey", linestyle=":", label="the cap")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.set(xlabel="Tokens in the sequence", ylabel=f"Peak MiB of a step ({'GPU' if GPU else 'CPU'})", ylim=0)
    axes.legend(loc="lower right", ncols=2)
    figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    if path.suffix == ".svg":
        # matplotlib ends lines with a space, of which git am complains.
        path.write_text(path.read_text(encoding="utf-8").replace(" \n", "\n"), encoding="utf-8")


def speed_table(options: argparse.Namespace) -> None:
    """Print the time of a step and the scaling efficiency."""
    print("Seconds for a step under ZeRO-3, with the lowest and highest ratio of a round\n")
    rows = []
    for vocab_size, length, documents in map(CASES.__getitem__, options.cases):
        # With packed documents, plain PyTorch builds a mask of every pair, which is no measure of scaling.
        jobs = [
            Job(way, dict(MODEL, vocab_size=vocab_size), length * LONGER, documents)
            for way in ("plain", "release", "fork")[documents > 1:]
        ]
        contestants = {job.way: (*package_and_ranks(job.way, options.ranks), prepare, job) for job in jobs}
        if documents == 1:
            # Ranks that exchange nothing show what the hardware alone takes from the efficiency.
            contestants["apart"] = (RELEASE, options.ranks, prepare, jobs[0])
        times = {
            way: all_steps[WARM_UP:]
            for way, all_steps in side_by_side.time_in_turns(contestants, WARM_UP + options.steps).items()
        }

        def ratio(slow: str, fast: str, ranks: int = 1, times: dict = times) -> str:
            return spread([a / b / ranks
                           for a, b in zip(times[slow], times[fast], strict=True)]) if slow in times else ""

        rows.append([
            f"{length * LONGER:,} tokens in {documents}, vocabulary {vocab_size:,}",
            *(f"{statistics.median(times[way]):.2f}" if way in times else "" for way in ("plain", "release", "fork")),
            ratio("plain", "apart"),
            ratio("plain", "release", options.ranks),
            ratio("plain", "fork", options.ranks),
            ratio("release", "fork")
        ])
    print_table([
        "", "plain", "0.20.3", "the fork", "efficiency of plain processes side by side", "of 0.20.3", "of the fork",
        "the fork's speed"
    ], rows)


def main() -> None:
    tables = dict(step=step_table, length=length_table, speed=speed_table)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=9, help="how many are timed")
    parser.add_argument("--cap", type=int, default=16384 if GPU else 96, help="MiB that a step may add on a rank")
    parser.add_argument("--longest", type=int, default=2**20 if GPU else 2**14, help="the most tokens to try")
    parser.add_argument("--vocab-size", type=int, default=151936 if GPU else 4096, help="for the longest sequence")
    parser.add_argument("--cases",
                        type=int,
                        nargs="+",
                        choices=range(len(CASES)),
                        default=range(len(CASES)),
                        help="the rows to time")
    parser.add_argument("--plot", type=Path, help="where to draw memory against length; needs matplotlib")
    options = parser.parse_args()
    if GPU and not side_by_side.on_gpus(options.ranks):
        parser.error(f"There are fewer than {options.ranks} GPUs. Lower --ranks, or set DS_ACCELERATOR=cpu.")
    if options.plot:
        import matplotlib  # noqa: F401  Fail now, not after the runs.
    for name in options.only:
        tables[name](options)


if __name__ == "__main__":
    main()
