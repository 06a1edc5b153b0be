# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shows that the memory which grows with length falls as 1/SP in the SFT, DPO and GRPO examples.

    python benchmarks/trainer_memory.py [--entries 400 800] [--sizes 1 2 4]

It runs each example's trainer for one step, on as many ranks as the sequence-parallel size, with a small model of a
Llama 3 layer's proportions. The figure is the slope of the worst rank's peak between the two lengths: resident memory
on CPUs, which needs Linux, and allocated memory on GPUs. GRPO's step includes its generation.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState

from deepspeed import comm as dist
from deepspeed.verify.ranks import RankPool
from peak_memory import PeakMemory, give_back_freed_memory
from result_tables import print_header, print_row

EXAMPLES = Path(__file__).parents[1] / "examples"
TOKENS_PER_ENTRY, TOLERANCE = 6, 0.15
MODEL = dict(vocab_size=2048,
             hidden_size=256,
             intermediate_size=896,
             num_hidden_layers=2,
             num_attention_heads=16,
             num_key_value_heads=4,
             max_position_embeddings=1 << 17,
             pad_token_id=0,
             eos_token_id=1)


def write_model(folder: Path) -> None:
    words = ["<pad>", "<eos>", "Locker", "has", "code", ".", *(f"{number:03d}" for number in range(1000))]
    words += [f"w{number}" for number in range(len(words), MODEL["vocab_size"])]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({
            word: n
            for n, word in enumerate(words)
        }, unk_token="."))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>",
                                         eos_token="<eos>").save_pretrained(folder)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL)).save_pretrained(folder)


class Peak(transformers.TrainerCallback):
    """Writes that of the last step."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._peak = PeakMemory()

    def on_step_end(self, *_: object, **__: object) -> None:
        self._peak.write_worst(self._path)


def measure(example: str, entries: int, folder: Path) -> None:
    """In a rank."""
    give_back_freed_memory()
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], HF_HUB_DISABLE_TELEMETRY="1")
    # The buffers of TRL's head grow up to a tile of 4,096 tokens. On real lengths they are a constant, and so here.
    vars(importlib.import_module("trl.kernels.chunked_logprob"))["TOKEN_CHUNK_SIZE"] = 128
    AcceleratorState._reset_state()
    sys.path.insert(0, str(EXAMPLES))
    config = json.loads((EXAMPLES / "ds_config.json").read_text(encoding="utf-8"))
    config["sequence_parallel"]["size"] = dist.get_world_size()
    (path := folder / f"config{dist.get_rank()}.json").write_text(json.dumps(config), encoding="utf-8")
    options = dict(model=folder,
                   output_dir=folder / "out",
                   deepspeed=path,
                   entries=entries,
                   samples=2,
                   max_steps=2,
                   save_strategy="no")
    trainer = importlib.import_module(example).make_trainer([f"--{key}={value}" for key, value in options.items()])
    trainer.add_callback(Peak(folder / "peak"))
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", type=int, nargs=2, default=[400, 800], help=f"of {TOKENS_PER_ENTRY} tokens each")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--examples", nargs="+", default=["sft", "dpo", "grpo"])
    options = parser.parse_args()
    lengths, worst = [entries * TOKENS_PER_ENTRY for entries in options.entries], 0.0
    print_header("Example", "SP", *(f"{length:,} tokens" for length in lengths), "For each token", "Against 1/SP")
    with tempfile.TemporaryDirectory() as name:
        torch.manual_seed(0)
        write_model(folder := Path(name))
        for example in options.examples:
            first = None
            for size in options.sizes:
                peaks = []
                with RankPool(size, timeout=1800) as ranks:
                    for entries in options.entries:
                        if failure := ranks.run(measure, example, entries, folder):
                            sys.exit(failure.trace or failure.reason)
                        peaks.append(int((folder / "peak").read_text()))
                slope = (peaks[1] - peaks[0]) / (lengths[1] - lengths[0])
                first = first or slope * size
                worst = max(worst, abs((ratio := slope * size / first) - 1))
                print_row(example.upper(), str(size), *(f"{peak / 2**20:.0f} MiB" for peak in peaks),
                          f"{slope / 1024:.1f} KiB", f"{ratio:.2f}")
    if worst > TOLERANCE:
        sys.exit(f"A rank's memory for each token is {worst:.0%} off its share.")


if __name__ == "__main__":
    main()
