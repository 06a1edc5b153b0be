# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The speed and the peak GPU memory of a bf16 step under ZeRO-3 and SP, on long sequences.

    deepspeed --num_gpus 2 benchmarks/step_cost.py [--lengths 32768 131072]

New documents in each step should take no longer than the same ones. If they do, a kernel is planned for each shape.
"""

import argparse
import math
import statistics
import sys
import time

import torch
import transformers

import deepspeed
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from result_tables import print_header, print_row

# ZeRO-3 records its order of modules in the first steps.
WARM_UP = 2
MEAN_DOCUMENT = 2048
MEMORY_OPTIMIZATIONS = {
    "tiled loss": ({}, ("one document", "the same documents", "new documents")),
    "all three": (dict(tiled_mlp=True, offload_checkpoints=True), ("new documents", ))
}


def make_batch(kind: str, length: int, vocab_size: int, step: int) -> dict[str, torch.Tensor]:
    """A [1, length] batch. With "new documents", their lengths change with `step`."""
    generator = torch.Generator().manual_seed(step if kind == "new documents" else 0)
    index = torch.arange(length)
    starts = torch.randint(length, (0 if kind == "one document" else max(2, length // MEAN_DOCUMENT), ),
                           generator=generator)
    positions = (index - torch.zeros_like(index).index_put((starts, ), starts).cummax(0).values)[None]
    ids = torch.randint(vocab_size, (1, length), generator=generator)
    return dict(input_ids=ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100))


def make_engine(options: argparse.Namespace, optimizations: dict) -> deepspeed.DeepSpeedEngine:
    """A random model under ZeRO-3, with `optimizations` as keys of its sequence_parallel block. Collective."""
    config = transformers.Qwen2Config(vocab_size=options.vocab_size,
                                      hidden_size=options.hidden,
                                      intermediate_size=4 * options.hidden,
                                      num_hidden_layers=4,
                                      num_attention_heads=8,
                                      num_key_value_heads=2,
                                      max_position_embeddings=max(options.lengths),
                                      tie_word_embeddings=True,
                                      use_cache=False)
    with torch.device(get_accelerator().current_device_name()):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=options.attention)
    return deepspeed.initialize(model=model.train(),
                                optimizer=torch.optim.AdamW(model.parameters(), lr=1e-5),
                                config=dict(train_micro_batch_size_per_gpu=1,
                                            bf16=dict(enabled=True),
                                            sequence_parallel=dict(optimizations, size=dist.get_world_size()),
                                            zero_optimization=dict(stage=3,
                                                                   reduce_bucket_size=16 * options.hidden**2)))[0]


def measure(engine: deepspeed.DeepSpeedEngine, batches: list[dict]) -> tuple[float, int]:
    """The median seconds of a step, and the peak bytes, on the worst rank. Collective."""
    accelerator, seconds = get_accelerator(), []
    accelerator.reset_peak_memory_stats()
    for batch in engine.shard_loader(batches if dist.get_rank() == 0 else []):
        accelerator.synchronize()
        began = time.perf_counter()
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        accelerator.synchronize()
        seconds.append(time.perf_counter() - began)
        if not loss.isfinite():
            raise ArithmeticError(f"The loss is {loss.item()}.")
    everyone: list = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (statistics.median(seconds[WARM_UP:]), accelerator.max_memory_allocated()))
    return max(median for median, _ in everyone), max(peak for _, peak in everyone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32768, 131072])
    parser.add_argument("--hidden", type=int, default=1024, help="the hidden size of the model's 4 layers")
    parser.add_argument("--vocab-size", "--words", type=int, default=151936)
    parser.add_argument("--steps", type=int, default=3, help="how many are timed")
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--local_rank", type=int, help="set by the launcher")
    options = parser.parse_args()
    if get_accelerator().device_name() == "cpu":
        sys.exit("It needs GPUs. benchmarks/long_sequences.py also runs on CPUs.")
    deepspeed.init_distributed()
    get_accelerator().set_device(dist.get_local_rank())
    print_header("Optimizations", "Tokens", "Batch", "Seconds a step", "Tokens a second", "Peak MiB of a rank")
    slow = []
    for name, (optimizations, kinds) in MEMORY_OPTIMIZATIONS.items():
        engine = make_engine(options, optimizations)
        for length in options.lengths:
            times = {}
            for kind in kinds:
                seconds, peak = measure(
                    engine,
                    [make_batch(kind, length, options.vocab_size, step) for step in range(WARM_UP + options.steps)])
                print_row(name, f"{length:,}", kind, f"{seconds:.2f}", f"{length / seconds:,.0f}",
                          f"{peak / 2**20:,.0f}")
                times[kind] = seconds
            if times["new documents"] > 2 * times.get("the same documents", math.inf) + 1:
                slow.append(length)
        engine.destroy()
        del engine
    dist.destroy_process_group()
    if slow:
        sys.exit(f"At {slow} tokens, new documents are much slower, as if a kernel planned each shape.")


if __name__ == "__main__":
    main()
