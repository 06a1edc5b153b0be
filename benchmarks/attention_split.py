# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One attention layer's forward and backward under each way to split it, and its exchanges on a slow link.

    python benchmarks/attention_split.py [--only strategies overlap]

Every way's output and gradients are checked against one process's. It runs on CPUs.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ring_attention
import side_by_side
from result_tables import print_header, print_row, spread
from side_by_side import FORK, cost

HEAD_SIZE = 64


class Case(NamedTuple):
    """`ulysses_size` is None for the ring."""
    heads: int
    key_heads: int
    length: int
    documents: int
    ulysses_size: int | None
    head_groups: int = 1


def prepare(case: Case) -> Callable[[], object]:
    """Returns a function that runs forward and backward. Both are collective."""
    from deepspeed.runtime.hf_internals.attention import Pattern
    from deepspeed.runtime.sequence_parallel.attention import GatheredKeysAttention
    from deepspeed.runtime.sequence_parallel.attention.kernels import make_kernel
    from deepspeed.runtime.sequence_parallel.config import AttentionSplit
    from deepspeed.runtime.sequence_parallel.data.documents import make_context
    from deepspeed.runtime.sequence_parallel.hf.dispatcher import LayerKernel

    positions = torch.arange(case.length)[None] % -(-case.length // case.documents)
    context = replace(make_context(torch.distributed.group.WORLD,
                                   positions,
                                   positions,
                                   positions >= 0,
                                   positions < 0,
                                   gaps_split=False),
                      split=AttentionSplit(case.ulysses_size, case.head_groups))
    kernel = LayerKernel(make_kernel("sdpa", context, Pattern("causal")), sdpa_attention_forward, torch.nn.Module(),
                         (), {})
    own = ring_attention.own_chunks if case.ulysses_size is None else context.slice
    torch.manual_seed(0)
    whole = [torch.randn(1, heads, case.length, HEAD_SIZE) for heads in (case.heads, case.key_heads, case.key_heads)]
    qkv = [own(tensor, 2).requires_grad_() for tensor in whole]

    def run() -> list[torch.Tensor]:
        query, key, value = qkv
        output = ring_attention.RingAttention.apply(
            *qkv) if case.ulysses_size is None else GatheredKeysAttention().attend(query, key, value, context,
                                                                                   kernel).transpose(1, 2)
        return [output, *torch.autograd.grad(output, qkv, output)]

    query, key, value = (tensor.requires_grad_() for tensor in whole)
    output = kernel(query, key, value).transpose(1, 2)
    want = [own(tensor, 2) for tensor in (output, *torch.autograd.grad(output, whole, output))]
    torch.testing.assert_close(run(), want, atol=1e-3, rtol=1e-3)
    return run


class PairsComputed(TorchDispatchMode):
    """Of a query and a key, for each head, in forward."""
    pairs = 0

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            (heads, queries), is_causal = args[0].shape[1:3], args[4:5] == (True, )
            self.pairs += heads * (queries * (queries + 1) // 2 if is_causal else queries * args[1].shape[2])
        return func(*args, **(kwargs or {}))


def costs(case: Case) -> tuple[dict[str, float], list[int]]:
    """The memory and traffic of a run, and each rank's work. Collective."""
    from peak_memory import give_back_freed_memory

    give_back_freed_memory()
    run, pairs = prepare(case), [0] * torch.distributed.get_world_size()
    with cost() as figures:
        run()
    with PairsComputed() as counted:
        run()
    torch.distributed.all_gather_object(pairs, counted.pairs)
    return figures, pairs


def strategies_table(options: argparse.Namespace) -> None:
    print_header("Query heads, documents", "Split", "Time against Ulysses", "Peak MiB", "MiB sent", "Work ÷ needed",
                 "Busiest rank ÷ mean")
    for heads, documents in ((6, 1), (8, 1), (8, 7)):
        sizes = {"Ulysses": 4, "Gathered keys, Ulysses over 2": 2} | ({"Zigzag ring": None} if documents == 1 else {})
        cases = {name: Case(heads, 2, options.length, documents, size) for name, size in sizes.items()}
        times = side_by_side.time_in_turns({
            name: (FORK, 4, prepare, case)
            for name, case in cases.items()
        }, options.steps)
        needed = heads * int((torch.arange(options.length) % -(-options.length // documents) + 1).sum())
        for name, case in cases.items():
            figures, pairs = side_by_side.run(FORK, 4, costs, case)
            print_row(f"{heads}, {documents}", name,
                      spread([own / first for own, first in zip(times[name], times["Ulysses"], strict=True)]),
                      *(f"{figures[key] / 2**20:.0f}" for key in ("resident", "sent")), f"{sum(pairs) / needed:.2f}",
                      f"{max(pairs) / statistics.mean(pairs):.2f}")
    print()


def on_a_slow_link(case: Case, bytes_per_second: float) -> Callable[[], object]:
    """Holds each all-to-all back until a link of that speed, which carries one at a time, would have delivered it."""
    from deepspeed import comm

    run, start, free_at = prepare(case), comm.all_to_all_single, 0.0

    def all_to_all_single(received: torch.Tensor, sent: torch.Tensor, *args: Any, **kwargs: Any) -> object:
        nonlocal free_at
        work = start(received, sent, *args, **kwargs)
        arrival = free_at = max(free_at, time.perf_counter()) + sent.nbytes / 2 / bytes_per_second

        def wait() -> None:
            work.wait()
            time.sleep(max(arrival - time.perf_counter(), 0))

        return SimpleNamespace(wait=wait)

    comm.all_to_all_single = all_to_all_single
    return run


def overlap_table(options: argparse.Namespace) -> None:
    links, counts = {"No delay": float("inf"), "20 MB/s": 20e6}, (1, 2, 4, 8)
    times = side_by_side.time_in_turns(
        {
            f"{link} {count}": (FORK, 2, on_a_slow_link, Case(16, 4, options.length // 2, 1, 2, count), speed)
            for link, speed in links.items()
            for count in counts
        }, options.steps)
    print_header("Groups of heads", *links, "Delay that is not hidden")
    for count in counts:
        fast, slow = (statistics.median(times[f"{link} {count}"]) for link in links)
        print_row(str(count), f"{fast:.2f} s", f"{slow:.2f} s", f"{slow - fast:.2f} s")


def main() -> None:
    tables = dict(strategies=strategies_table, overlap=overlap_table)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    side_by_side.preload_fork()
    for name in options.only:
        tables[name](options)


if __name__ == "__main__":
    main()
