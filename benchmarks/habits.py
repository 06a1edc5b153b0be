# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What PyTorch's habits cost under ZeRO, and what the usual loop pays for their being possible, in turns.

    python benchmarks/habits.py
    python benchmarks/habits.py --against TREE

TREE is the build/tree of another commit's checkout.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch.optim import swa_utils

import side_by_side
from result_tables import print_header, print_row
from side_by_side import FORK

WARM_UP = 3
# Many small parameters, where the work for each weighs most, and fewer large ones.
SHAPES = ((24, 128, 512), (4, 512, 1024))
LOOPS = {"stage 1": (1, False), "stage 2": (2, False), "stage 3": (3, False), "stage 3, SP": (3, True)}
HABITS = ("clip_grad_norm_", "an L2 penalty", "AveragedModel", "a frozen layer", "Adafactor")


def prepare(shape: tuple[int, int, int], stage: int, is_split: bool, habit: str = "") -> Callable[[], None]:
    """Returns a function that takes one step. Both are collective."""
    import deepspeed

    layers, hidden, tokens = shape
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=4096,
                                 hidden_size=hidden,
                                 intermediate_size=hidden * 7 // 2,
                                 num_hidden_layers=layers,
                                 num_attention_heads=8,
                                 use_cache=False))
    ranks, bucket = torch.distributed.get_world_size(), 16 * hidden**2
    config = dict(train_micro_batch_size_per_gpu=1,
                  gradient_clipping=0.0,
                  zero_allow_untested_optimizer=True,
                  zero_optimization=dict(stage=stage, reduce_bucket_size=bucket),
                  **(dict(sequence_parallel=dict(size=ranks)) if is_split else {}))
    kind = torch.optim.Adafactor if habit == "Adafactor" else torch.optim.AdamW
    engine = deepspeed.initialize(model=model, optimizer=kind(model.parameters(), lr=1e-4), config=config)[0]
    ids = torch.randint(4096, (1, tokens if is_split else tokens // ranks)).to(engine.device)
    batch = dict(input_ids=ids, labels=ids)
    batch = next(engine.shard_loader([batch])) if is_split else batch
    average = swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn()) if habit == "AveragedModel" else None
    model.model.layers[1].requires_grad_(habit != "a frozen layer")

    def step() -> None:
        loss = engine(**batch).loss
        if habit == "an L2 penalty":
            loss = loss + 1e-4 * sum(param.square().sum() for param in model.parameters())
        engine.backward(loss)
        if habit == "clip_grad_norm_":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        engine.step()
        if average is not None:
            average.update_parameters(model)

    return step


def peak(shape: tuple[int, int, int], *loop: object) -> int:
    """The peak bytes of a few steps on the worst rank, with weights and optimizer. Collective."""
    from peak_memory import PeakMemory, give_back_freed_memory

    give_back_freed_memory()
    # Whatever the libraries load at their first use is not the job's.
    prepare((2, 64, 16), *loop)()  # type: ignore[arg-type]
    memory = PeakMemory()
    step = prepare(shape, *loop)  # type: ignore[arg-type]
    memory.forget_peak()
    for _ in range(WARM_UP + 1):
        step()
    return memory.worst()


def ratio(times: list[float], baseline: list[float]) -> str:
    """The median over the rounds, with its standard error as their quartiles give it."""
    ratios = [one / other for one, other in zip(times[WARM_UP:], baseline[WARM_UP:], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.3f} ± {0.93 * (high - low) / len(ratios)**0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, metavar="TREE", help="compare the usual loop with this package's")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40, help="how many are timed")
    parser.add_argument("--loop", choices=LOOPS, action="append")
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("LAYERS", "HIDDEN", "TOKENS"))
    options = parser.parse_args()
    print_header("Layers, hidden size, tokens", "Loop", "Step time", "Peak memory")
    for shape in map(tuple, options.shape or SHAPES):
        if options.against:
            tables: list[dict[str, tuple]] = [{
                "": (options.against.resolve(), *LOOPS[name]),
                name: (FORK, *LOOPS[name])
            } for name in options.loop or LOOPS]
        else:
            tables = [{habit: (FORK, 3, True, habit) for habit in ("", *HABITS)}]
        for table in tables:
            times = side_by_side.time_in_turns(
                {
                    name: (package, options.ranks, prepare, shape, *loop)
                    for name, (package, *loop) in table.items()
                }, WARM_UP + options.steps)
            peaks = {
                name: side_by_side.run(package, options.ranks, peak, shape, *loop)
                for name, (package, *loop) in table.items()
            }
            for name in filter(None, table):
                print_row(", ".join(map(str, shape)), name, ratio(times[name], times[""]),
                          f"{peaks[name] / peaks['']:.3f}")


if __name__ == "__main__":
    main()
