# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shows that a rank's memory for each adapted kind of layer falls as 1/SP.

    python benchmarks/layer_memory.py [--lengths 2048 4096] [--sizes 1 2 4]

Each model has one such layer, with a tiny MLP and vocabulary. The figure is the slope of the worst rank's peak in
forward and backward between the two lengths. It exits with an error if that is over 1.25 times a rank's share.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import deepspeed
from deepspeed import comm as dist
from deepspeed.verify.ranks import RankPool
from peak_memory import PeakMemory, give_back_freed_memory
from result_tables import print_header, print_row

LIMIT = 1.25
SIZES = dict(vocab_size=64, hidden_size=256, intermediate_size=16, num_hidden_layers=1, num_attention_heads=8,
             num_key_value_heads=4, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)  # yapf: disable
LINEAR = dict(layer_types=["linear_attention"])
LAYERS: dict[str, tuple[str, dict]] = {
    "Gated delta rule": ("qwen3_5_text", dict(LINEAR, linear_key_head_dim=32, linear_value_head_dim=32,
                                              linear_num_key_heads=4, linear_num_value_heads=8)),
    "Kimi's delta rule": ("kimi_linear", dict(LINEAR, linear_head_dim=16, linear_num_heads=8, num_key_value_heads=8,
                                              mlp_layer_types=["dense"])),
    "Mamba 2": ("nemotron_h", dict(layers_block_type=["linear_attention"], mamba_num_heads=16, mamba_head_dim=32,
                                   n_groups=4, ssm_state_size=32, chunk_size=64)),
    "Mamba": ("mamba", dict(state_size=16, intermediate_size=512)),
    "Short convolution": ("lfm2", dict(layer_types=["conv"], block_auto_adjust_ff_dim=False)),
    "Eager attention": ("gemma2", dict(layer_types=["full_attention"], head_dim=32, attn_implementation="eager")),
    "Indexed attention": ("deepseek_v32", dict(num_key_value_heads=8, kv_lora_rank=64, q_lora_rank=64, v_head_dim=32,
                                               qk_rope_head_dim=16, qk_nope_head_dim=32, index_topk=64,
                                               index_head_dim=32, index_n_heads=4)),
    "No adapter (MiniMax)": ("minimax", dict(LINEAR, head_dim=32, block_size=64, num_local_experts=2)),
}  # yapf: disable


def measure(layer: str, length: int, path: Path) -> None:
    """In a rank. One long document and a short one, so that a size of 1 takes the same kernels."""
    give_back_freed_memory()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model_type, values = LAYERS[layer]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | values))
    config = {"train_micro_batch_size_per_gpu": 1, "sequence_parallel": {"size": dist.get_world_size()}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0), config=config)[0]
    ids, positions = torch.randint(3, 64, (1, length)), torch.cat((torch.arange(length - 64), torch.arange(64)))[None]
    for batch in engine.shard_loader([dict(input_ids=ids, labels=ids, position_ids=positions)] * 2 *
                                     (dist.get_rank() == 0)):
        peak = PeakMemory()
        engine.backward(engine(**batch).loss)
        peak.write_worst(path)
        engine.step()
    engine.destroy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs=2, default=[2048, 4096])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    options = parser.parse_args()
    slopes: dict[str, list[float]] = {layer: [] for layer in options.layers}
    with tempfile.TemporaryDirectory() as folder:
        for size in options.sizes:
            with RankPool(size, timeout=1800) as ranks:
                for layer in options.layers:
                    peaks = []
                    # The time of Mamba's torch kernel grows with the square of the length.
                    lengths = [length // (8 if layer == "Mamba" else 1) for length in options.lengths]
                    for length in lengths:
                        if failure := ranks.run(measure, layer, length, path := Path(folder, "peak")):
                            sys.exit(failure.trace or failure.reason)
                        peaks.append(int(path.read_text()))
                    slopes[layer].append((peaks[1] - peaks[0]) / (lengths[1] - lengths[0]))
    print_header("KiB for each token", *(f"SP {size}" for size in options.sizes), "Against 1/SP")
    over = []
    for layer, own in slopes.items():
        ratios = [slope * size / own[0] / options.sizes[0] for slope, size in zip(own, options.sizes, strict=True)][1:]
        print_row(layer, *(f"{slope / 1024:.1f}" for slope in own), ", ".join(f"{ratio:.2f}" for ratio in ratios))
        over += [layer] * (max(ratios, default=0) > LIMIT and not layer.startswith("No adapter"))
    if over:
        sys.exit(f"A rank holds more than its share for: {', '.join(over)}.")


if __name__ == "__main__":
    main()
