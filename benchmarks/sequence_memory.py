# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shows that the memory of a sequence-parallel step is linear in the sequence's length.

    deepspeed --num_gpus 2 benchmarks/sequence_memory.py [--lengths 4000 40000]

For each kind of batch it prints the peak memory of forward and backward on the worst rank, and how much the
memory per token grows from the first length to the last. 1.0 is linear. A mask with an entry for each pair of tokens
would take that towards the ratio of the lengths. It exits with an error above 2.
"""

import argparse
import sys
import warnings

import torch
import transformers

import deepspeed
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from peak_memory import PeakMemory, give_back_freed_memory
from result_tables import print_header, print_row

MAX_GROWTH = 2.0
SIZES = dict(vocab_size=128,
             hidden_size=64,
             intermediate_size=128,
             num_hidden_layers=2,
             num_attention_heads=2,
             num_key_value_heads=2,
             head_dim=32,
             use_cache=False)
FULL: tuple[str, dict] = ("llama", {})
CASES: dict[str, tuple[str, dict]] = {
    "plain": FULL,
    "packed": FULL,
    "padded": FULL,
    "padded, with a hole": FULL,
    "sliding window": ("mistral", dict(sliding_window=512)),
    "packed, padded, sliding window": ("mistral", dict(sliding_window=512)),
    "chunked": ("llama4_text", dict(attention_chunk_size=512, moe_layers=[], intermediate_size_mlp=128)),
}


def make_batch(case: str, length: int) -> dict:
    """A [1, length] batch that is packed, padded or has a hole, as the name of `case` says."""
    ids, index = torch.randint(128, (1, length)), torch.arange(length)[None]
    batch = dict(input_ids=ids, labels=ids, position_ids=index % (length // 8 + 1) if "packed" in case else index)
    if "padded" in case:
        batch["attention_mask"] = (index >= length // 10) & (index < length - length // 10)
    if "hole" in case:
        batch["attention_mask"][:, length // 2:length // 2 + 10] = False
    return batch


def peak_bytes(engine: deepspeed.DeepSpeedEngine, batch: dict) -> int:
    """The peak memory of forward and backward on the worst rank. Collective."""
    (mine, ) = engine.shard_loader([batch] if dist.get_rank() == 0 else [])
    peak = PeakMemory()
    engine.backward(engine(**mine).loss)
    worst = peak.worst()
    engine.step()
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4000, 40000])
    parser.add_argument("--local_rank", type=int, help="set by the launcher")
    lengths = parser.parse_args().lengths
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    give_back_freed_memory()
    deepspeed.init_distributed()
    get_accelerator().set_device(dist.get_local_rank())
    print_header("Batch", *(f"{length:,} tokens" for length in lengths), "Growth per token")
    growths = []
    for case, (kind, sizes) in CASES.items():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes, max_position_embeddings=max(lengths))
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
        engine, *_ = deepspeed.initialize(model=model,
                                          optimizer=torch.optim.AdamW(model.parameters()),
                                          config=dict(train_micro_batch_size_per_gpu=1,
                                                      sequence_parallel=dict(size=dist.get_world_size()),
                                                      zero_optimization=dict(stage=3, reduce_bucket_size=100_000)))
        # The first step also loads code, and makes the optimizer's state.
        _, *peaks = (peak_bytes(engine, make_batch(case, length)) for length in (lengths[0], *lengths))
        growths.append(peaks[-1] / max(peaks[0], 1) * lengths[0] / lengths[-1])
        print_row(case, *(f"{peak / 2**20:.0f} MiB" for peak in peaks), f"{growths[-1]:.2f}")
        engine.destroy()
    dist.destroy_process_group()
    # On a few tokens, fixed costs and noise decide the figure.
    if max(growths) > MAX_GROWTH and lengths[0] >= 1000:
        sys.exit(f"The memory per token grows {max(growths):.2f} times, which is not linear.")


if __name__ == "__main__":
    main()
