# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tokens a second for one epoch with PackingSampler and with greedy packing, on 2 replicas under ZeRO-3.

    python benchmarks/packing.py

The lengths are log-normal. Greedy packing takes the documents in a random order, and starts a new pack when one does
not fit. The two epochs take turns, a part at a time.
"""

import argparse
import itertools
import random
from collections.abc import Callable

import torch
import transformers

import side_by_side
from result_tables import print_header, print_row
from side_by_side import FORK

REPLICAS, PARTS = 2, 8


def draw_lengths(options: argparse.Namespace) -> list[int]:
    draw = random.Random(options.seed)
    return [
        min(2 + int(options.median * draw.lognormvariate(0, options.sigma)), options.max_tokens)
        for _ in range(options.documents)
    ]


def make_packs(way: str, options: argparse.Namespace) -> list[list[int]]:
    """The lengths in each pack. Neighbours go to the replicas of one step. Call it on the ranks."""
    import deepspeed

    lengths = draw_lengths(options)
    if way == "PackingSampler":
        return [[lengths[index] for index in pack] for pack in deepspeed.PackingSampler(lengths, options.max_tokens)]
    packs: list[list[int]] = [[]]
    for length in lengths:
        if sum(packs[-1]) + length > options.max_tokens:
            packs.append([])
        packs[-1].append(length)
    return packs


def prepare(way: str, options: argparse.Namespace) -> Callable[[], None]:
    """Returns a function that trains on the next part of the epoch. Both are collective."""
    import deepspeed

    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=512,
                                 hidden_size=options.hidden,
                                 intermediate_size=options.hidden * 7 // 2,
                                 num_hidden_layers=1,
                                 num_attention_heads=2,
                                 num_key_value_heads=1,
                                 use_cache=False))
    engine = deepspeed.initialize(model=model,
                                  optimizer=torch.optim.AdamW(model.parameters()),
                                  config=dict(train_micro_batch_size_per_gpu=1,
                                              sequence_parallel=dict(size=1),
                                              zero_optimization=dict(stage=3)))[0]
    packs, collate = make_packs(way, options), transformers.DataCollatorWithFlattening()
    batches = iter(
        engine.shard_loader([
            collate([dict(input_ids=torch.randint(512, (length, )).tolist()) for length in pack])
            for pack in packs[engine.global_rank::REPLICAS]
        ]))

    def train() -> None:
        for batch in itertools.islice(batches, -(-len(packs) // (REPLICAS * PARTS))):
            engine.backward(engine(**batch).loss)
            engine.step()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in dict(documents=400, median=1000, sigma=1.5, max_tokens=16384, hidden=64, seed=0).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = parser.parse_args()
    ways, tokens = ("Greedy", "PackingSampler"), sum(draw_lengths(options))
    times = side_by_side.time_in_turns({way: (FORK, REPLICAS, prepare, way, options) for way in ways}, PARTS)
    print_header("", "Packs", "Budget filled", "Tokens a second", "Against greedy")
    for way in ways:
        packs = len(side_by_side.run(FORK, REPLICAS, make_packs, way, options))
        print_row(way, str(packs), f"{tokens / packs / options.max_tokens:.0%}", f"{tokens / sum(times[way]):,.0f}",
                  f"{sum(times['Greedy']) / sum(times[way]):.2f}")


if __name__ == "__main__":
    main()
