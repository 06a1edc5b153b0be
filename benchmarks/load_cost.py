# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Compares ways to get a bf16 checkpoint into shards, in turns, each time in new processes.

    python benchmarks/load_cost.py [--ranks 2 4] [--repeats 5] [--large 10]

Peak is the growth of resident memory on the worst rank, mapped pages included, plus that of GPU memory. Sent is the
traffic on the loopback interface, so it misses NCCL's. The file is in the page cache.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from side_by_side import FORK, RELEASE, cost, medians, run, write_model
from result_tables import print_table

CONFIG = dict(train_micro_batch_size_per_gpu=1, bf16=dict(enabled=True), zero_optimization=dict(stage=3))


def from_pretrained(folder: Path) -> transformers.PreTrainedModel:
    """The model in bf16, on transformers 4 or 5."""
    key = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{key: torch.bfloat16})


def with_hf_config(folder: Path) -> tuple:
    """transformers' own ZeRO-3 route, which lasts while its config object lives."""
    config = transformers.integrations.HfDeepSpeedConfig(CONFIG)
    return from_pretrained(folder), config


def then_initialize(folder: Path) -> tuple:
    """Each rank loads the whole model, and the engine shards it."""
    import deepspeed
    return deepspeed.initialize(model=from_pretrained(folder), config=CONFIG)


def in_zero_init(folder: Path) -> transformers.PreTrainedModel:
    """from_pretrained inside zero.Init."""
    import deepspeed
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        return from_pretrained(folder)


def with_fsdp2(folder: Path) -> transformers.PreTrainedModel:
    """torch's own sharded load."""
    from torch.distributed import checkpoint, fsdp
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for part in [*model.model.layers, model]:
        fsdp.fully_shard(part)
    model.to_empty(device="cuda" if torch.distributed.get_backend() == "nccl" else "cpu")
    checkpoint.load(model.state_dict(), storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)))
    return model


def bytes_only(folder: Path) -> list[torch.Tensor]:
    """The floor: each rank reads its share of the bytes."""
    parts = []
    for path in folder.glob("*.safetensors"):
        parts.append(torch.empty(path.stat().st_size // torch.distributed.get_world_size(), dtype=torch.uint8))
        with open(path, "rb", buffering=0) as file:
            file.seek(len(parts[-1]) * torch.distributed.get_rank())
            rest = parts[-1].numpy().data
            while len(rest):
                rest = rest[file.readinto(rest):]
    return parts


WAYS = {
    "0.20.3 with HfDeepSpeedConfig": (RELEASE, with_hf_config),
    "0.20.3, load then initialize": (RELEASE, then_initialize),
    "FSDP2 with torch's safetensors reader": (FORK, with_fsdp2),
    "This fork with HfDeepSpeedConfig": (FORK, with_hf_config),
    "This fork inside zero.Init": (FORK, in_zero_init),
    "Reading 1/N of the file, and no more": (FORK, bytes_only),
}


def measure(way: Callable[[Path], object], folder: Path) -> dict[str, float]:
    """The cost of one way, on each rank. Collective."""
    import torch.distributed.checkpoint  # noqa: F401
    from transformers.integrations import HfDeepSpeedConfig  # noqa: F401
    with cost() as figures:
        loaded = way(folder)
    del loaded
    return figures


def compare(names: list[str], scale: int, world_sizes: list[int], repeats: int, kind: str = "") -> None:
    """Print a table of the ways in `names` for each world size. `scale` and `kind` are write_model's."""
    with tempfile.TemporaryDirectory() as temporary:
        size = write_model(folder := Path(temporary), scale, kind)
        for ranks in world_sizes:
            runs: dict[str, list] = {name: [] for name in names}
            for _ in range(repeats):
                for name in names:
                    runs[name].append(run(WAYS[name][0], ranks, measure, WAYS[name][1], folder))
            results = {name: medians(runs[name]) for name in names}
            rows = [[
                name, f"{(figures['resident'] + figures['gpu']) * ranks / size:.2f}", f"{figures['sent'] / size:.3f}",
                f"{figures['seconds']:.2f} s", f"{results[names[0]]['seconds'] / figures['seconds']:.1f}"
            ] for name, figures in results.items()]
            print_table([
                f"{size / 1e9:.2f} GB{kind and ' ' + kind}, {ranks} ranks", "Peak ÷ shard", "Sent ÷ model", "Time",
                "Speed"
            ], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--large", type=int, default=10, help="how much larger the second model is; 0 for none")
    parser.add_argument("--other", nargs="*", default=[".bin", "MoE"], help="other kinds of checkpoint to load")
    options = parser.parse_args()
    compare(list(WAYS), 1, options.ranks, options.repeats)
    for kind in options.other:
        compare(["This fork inside zero.Init"], 1, options.ranks, options.repeats, kind)
    if options.large:
        # The release would need several times the model in memory.
        compare(list(WAYS)[2:], options.large, options.ranks, options.repeats)


if __name__ == "__main__":
    main()
