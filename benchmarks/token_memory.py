# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What one more token costs a rank, and what a step takes, with whole layers in tiles and with only their MLPs.

    python benchmarks/token_memory.py

The model has a Llama 3 layer's proportions. The checkpointed inputs are left out, since a GPU offloads them.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
import transformers

import side_by_side
from result_tables import print_header, print_row, spread
from side_by_side import FORK

HIDDEN, LAYERS, VOCABULARY, RANKS, WARM_UP = 256, 2, 2048, 2, 2
WAYS = {"Only the MLPs in tiles": False, "Whole layers in tiles": True}


def prepare(tiled_layers: bool, length: int, document: int) -> Callable[..., None]:
    """Returns a function that takes a step, at another length if it is given one. Both are collective."""
    import deepspeed

    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY,
                                 hidden_size=HIDDEN,
                                 intermediate_size=HIDDEN * 7 // 2,
                                 num_hidden_layers=LAYERS,
                                 num_attention_heads=32,
                                 num_key_value_heads=8,
                                 use_cache=False))
    block = dict(size=RANKS, tiled_mlp=True, offload_checkpoints=True, tiled_layers=tiled_layers)
    engine = deepspeed.initialize(model=model,
                                  optimizer=torch.optim.AdamW(model.parameters()),
                                  config=dict(train_micro_batch_size_per_gpu=1,
                                              sequence_parallel=block,
                                              zero_optimization=dict(stage=3)))[0]

    def step(length: int = length) -> None:
        ids = torch.randint(VOCABULARY, (1, length))
        batch = dict(input_ids=ids, labels=ids, position_ids=torch.arange(length)[None] % document)
        for mine in engine.shard_loader([batch] * (engine.global_rank == 0)):
            engine.backward(engine(**mine).loss)
            engine.step()

    return step


def vectors(tiled_layers: bool, length: int) -> float:
    """The slope of the peak from `length` to twice that, in hidden vectors for each token of a rank. Collective."""
    from peak_memory import PeakMemory, give_back_freed_memory

    give_back_freed_memory()
    step, peaks = prepare(tiled_layers, length, 512), []
    for own in (*[length // 4] * WARM_UP, length, 2 * length):
        peak = PeakMemory()
        step(own)
        peaks.append(peak.worst())
    is_offloaded = torch.distributed.get_backend() == "nccl"
    return (peaks[-1] - peaks[-2]) / (length / RANKS) / (4 * HIDDEN) - (0 if is_offloaded else LAYERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=9, help="how many are timed")
    options = parser.parse_args()
    cases = {"documents of 512": (options.length, 512), "one document": (options.length // 2, options.length)}
    times = [
        side_by_side.time_in_turns({
            way: (FORK, RANKS, prepare, tiled, *case)
            for way, tiled in WAYS.items()
        }, WARM_UP + options.steps) for case in cases.values()
    ]
    print_header("", "Hidden vectors a token",
                 *(f"{length:,} tokens in {name}" for name, (length, _) in cases.items()))
    for way, tiled in WAYS.items():
        print_row(way, f"{side_by_side.run(FORK, RANKS, vectors, tiled, options.length):.1f}",
                  *(f"{statistics.median(steps[way][WARM_UP:]):.2f} s" for steps in times))
    print_row(
        "Ratio of the times", "",
        *(spread([after / before for before, after in zip(*steps.values(), strict=True)][WARM_UP:])
          for steps in times))


if __name__ == "__main__":
    main()
