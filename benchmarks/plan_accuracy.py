# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ds_plan's prediction against the measured peak of a training step, for five unlike models on two CPU ranks.

    python benchmarks/plan_accuracy.py

The peak is the worst rank's resident memory, with weights and AdamW's state, above that of the libraries.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import side_by_side
from result_tables import print_header, print_row
from side_by_side import FORK

RANKS, MOST_ERROR = 2, 0.1
SIZES = dict(hidden_size=256, num_hidden_layers=6, num_attention_heads=8, num_key_value_heads=2, vocab_size=8192)


class Case(NamedTuple):
    model_type: str
    sizes: dict
    keys: dict
    length: int


CASES = {
    "Llama, in tiles": Case("llama", dict(intermediate_size=896, num_hidden_layers=10), dict(tiled_mlp=True), 8192),
    "Gemma 3, with windows and a large vocabulary": Case(
        "gemma3_text", dict(intermediate_size=1024, head_dim=32, sliding_window=256, vocab_size=65536), {}, 8192),
    "Qwen3 MoE": Case("qwen3_moe", dict(moe_intermediate_size=256, num_experts=16, num_experts_per_tok=4), {}, 6144),
    "GPT-2, with an untiled loss": Case(
        "gpt2", dict(n_inner=1024, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0), dict(tiled_loss=False), 6144),
    "Qwen3.5, with a delta rule": Case(
        "qwen3_5_text", dict(intermediate_size=768, head_dim=32, linear_num_key_heads=4, linear_num_value_heads=8,
                             linear_key_head_dim=32, linear_value_head_dim=32), {}, 8192),
}  # yapf: disable


def configs(case: Case) -> tuple[transformers.PretrainedConfig, dict]:
    return (transformers.AutoConfig.for_model(case.model_type,
                                              **SIZES | case.sizes,
                                              max_position_embeddings=case.length,
                                              use_cache=False),
            dict(train_micro_batch_size_per_gpu=1,
                 sequence_parallel=dict(case.keys, size=RANKS),
                 zero_optimization=dict(stage=3)))


def measure(case: Case) -> int:
    """The peak bytes of a later step on the worst rank. Collective."""
    import deepspeed
    from peak_memory import PeakMemory, give_back_freed_memory

    def train(case: Case, peak: PeakMemory) -> int:
        config, ds_config = configs(case)
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()),
                                      config=ds_config)[0]
        for length in (64, 64, case.length):
            ids = torch.randint(config.vocab_size, (1, length))
            (batch, ) = engine.shard_loader([dict(input_ids=ids, labels=ids)] * (engine.global_rank == 0))
            peak.forget_peak()
            engine.backward(engine(**batch).loss)
            engine.step()
        worst = peak.worst()
        engine.destroy()
        return worst

    give_back_freed_memory()
    # Whatever the libraries load at their first use is not the job's.
    train(case._replace(sizes=case.sizes | dict(num_hidden_layers=4, vocab_size=512), length=1024), PeakMemory())
    return train(case, PeakMemory())


def predict(case: Case) -> int:
    with tempfile.TemporaryDirectory() as folder:
        config, ds_config = configs(case)
        config.save_pretrained(folder)
        (path := Path(folder, "ds_config.json")).write_text(json.dumps(ds_config))
        options = dict(gpus=RANKS, memory="1TB", length=case.length, device="cpu", config=path)
        printed = subprocess.check_output([
            sys.executable, FORK / "bin" / "ds_plan", folder, "--json",
            *(f"--{name}={value}" for name, value in options.items())
        ])
    return sum(json.loads(printed)["device"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[case.model_type for case in CASES.values()])
    only = parser.parse_args().only
    os.environ["DS_ACCELERATOR"] = "cpu"
    side_by_side.preload_fork()
    print_header("Model", "Tokens", "Predicted MiB", "Measured MiB", "Ratio")
    ratios = []
    for name, case in CASES.items():
        if only is None or case.model_type in only:
            predicted, measured = predict(case), side_by_side.run(FORK, RANKS, measure, case)
            ratios.append(predicted / measured)
            print_row(name, f"{case.length:,}", f"{predicted / 2**20:.0f}", f"{measured / 2**20:.0f}",
                      f"{ratios[-1]:.2f}")
    if any(abs(ratio - 1) > MOST_ERROR for ratio in ratios):
        sys.exit(f"A prediction is off by more than {MOST_ERROR:.0%}.")


if __name__ == "__main__":
    main()
