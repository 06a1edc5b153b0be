# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The fork with its default settings against torch's FSDP2 with a bare all-to-all around attention, in turns.

    python benchmarks/against_fsdp.py

Both train the same Llama on the same tokens, with activation checkpointing and AdamW, and must give the same loss.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed.nn.functional as differentiable
import transformers
from torch.distributed.fsdp import fully_shard

import side_by_side
from result_tables import print_header, print_row, spread
from side_by_side import FORK

# ZeRO-3 records its order of modules in the first steps.
WARM_UP = 3
Step = Callable[[], torch.Tensor]


class Shape(NamedTuple):
    layers: int
    hidden: int
    tokens: int
    vocab_size: int


SHAPES = ((24, 128, 512), (4, 512, 2048))


def prepare(way: str, shape: Shape) -> Step:
    """Returns a function that takes one step, and gives the whole sequence's loss. Both are collective."""
    import deepspeed

    device = torch.device(deepspeed.get_accelerator().current_device_name())
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=shape.vocab_size,
                                      hidden_size=shape.hidden,
                                      intermediate_size=shape.hidden * 7 // 2,
                                      num_hidden_layers=shape.layers,
                                      num_attention_heads=8,
                                      num_key_value_heads=4,
                                      max_position_embeddings=shape.tokens,
                                      use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(device).train()
    model.gradient_checkpointing_enable(dict(use_reentrant=False))
    ids = torch.randint(shape.vocab_size, (1, shape.tokens)).to(device)
    if way == "FSDP2":
        return _fsdp_step(model, ids)
    engine = deepspeed.initialize(model=model,
                                  optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
                                  config=dict(train_micro_batch_size_per_gpu=1,
                                              gradient_clipping=0.0,
                                              sequence_parallel=dict(size=torch.distributed.get_world_size()),
                                              zero_optimization=dict(stage=3)))[0]
    mine = next(engine.shard_loader([dict(input_ids=ids, labels=ids)]))

    def step() -> torch.Tensor:
        engine.backward(loss := engine(**mine).loss)
        engine.step()
        return loss.detach()

    return step


def _fsdp_step(model: transformers.PreTrainedModel, ids: torch.Tensor) -> Step:
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def exchange(tensor_BHSD: torch.Tensor, split: int, join: int) -> torch.Tensor:
        parts = torch.stack(tensor_BHSD.chunk(ranks, split))
        return torch.cat(differentiable.all_to_all_single(torch.empty_like(parts), parts).unbind(), join)

    def attention(_: torch.nn.Module, *qkv_and_mask: torch.Tensor, scaling: float, **__: object) -> tuple:
        query, key, value = (exchange(tensor, 1, 2) for tensor in qkv_and_mask[:3])
        output = torch.nn.functional.scaled_dot_product_attention(query,
                                                                  key,
                                                                  value,
                                                                  is_causal=True,
                                                                  scale=scaling,
                                                                  enable_gqa=True)
        return exchange(output, 2, 1).transpose(1, 2), None

    transformers.AttentionInterface.register("all_to_all", attention)
    model.set_attn_implementation("all_to_all")
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    whole = ids, torch.arange(ids.shape[1]).to(ids)[None], torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    own_ids, positions, labels = (tensor.chunk(ranks, 1)[rank] for tensor in whole)

    def step() -> torch.Tensor:
        logits = model(input_ids=own_ids, position_ids=positions).logits
        loss = torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="sum") / (ids.shape[1] - 1)
        del logits
        # FSDP2 averages the ranks' gradients.
        (loss * ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(loss := loss.detach())
        return loss

    return step


def loss_and_peak(way: str, shape: Shape) -> tuple[float, int]:
    """The last loss of a few steps, and their peak bytes on the worst rank, with weights and optimizer. Collective."""
    from peak_memory import PeakMemory, give_back_freed_memory

    give_back_freed_memory()
    # Whatever the libraries load at their first use is not the job's.
    prepare(way, Shape(1, 64, 16, 16))()
    peak = PeakMemory()
    step = prepare(way, shape)
    peak.forget_peak()
    losses = [step().item() for _ in range(WARM_UP + 1)]
    return losses[-1], peak.worst()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15, help="how many are timed")
    parser.add_argument("--vocab-size", type=int, default=4096)
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("LAYERS", "HIDDEN", "TOKENS"))
    options = parser.parse_args()
    ways = ("FSDP2", "fork")
    print_header("Layers, hidden size, tokens", "FSDP2", "The fork", "The fork's speed", "Peak MiB of FSDP2",
                 "Of the fork")
    for sizes in options.shape or SHAPES:
        shape = Shape(*sizes, options.vocab_size)  # type: ignore[call-arg]
        times = side_by_side.time_in_turns({way: (FORK, options.ranks, prepare, way, shape)
                                            for way in ways}, WARM_UP + options.steps)
        peer, fork = (times[way][WARM_UP:] for way in ways)
        losses, peaks = zip(*(side_by_side.run(FORK, options.ranks, loss_and_peak, way, shape) for way in ways),
                            strict=True)
        print_row(", ".join(map(str, sizes)), *(f"{statistics.median(steps):.2f} s" for steps in (peer, fork)),
                  spread([a / b for a, b in zip(peer, fork, strict=True)]), *(f"{peak / 2**20:.0f}" for peak in peaks))
        if not math.isclose(*losses, rel_tol=1e-4):
            sys.exit(f"The losses differ: {losses}.")


if __name__ == "__main__":
    main()
