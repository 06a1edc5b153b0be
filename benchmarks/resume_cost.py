# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a ZeRO-3 checkpoint costs to save, blocking or in the background, and to load, on the same ranks or others.

    python benchmarks/resume_cost.py [--ranks 2 4] [--repeats 3] [--scales 1 10]

The model has the tensors of load_cost.py's, in bf16, with AdamW. In the large one only the last tensors are trained,
as many as make the usual model's tenth. A rank's state is its share of the checkpoint's bytes, and peak is the growth
of resident memory on the worst rank. The ways take turns, and each load has new processes.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from result_tables import print_table
from save_cost import release_free_memory
from side_by_side import FORK, cost, medians, meta_model, run
from torch import nn

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

CONFIG = dict(train_micro_batch_size_per_gpu=1,
              bf16=dict(enabled=True),
              optimizer=dict(type="AdamW", params=dict(torch_adam=True)),
              zero_optimization=dict(stage=3, reduce_bucket_size=10**6, sub_group_size=5 * 10**7))


class Weight(nn.Module):

    def __init__(self, shape: torch.Size, is_trained: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape[-1]).expand(shape).clone(), is_trained)

    def forward(self) -> torch.Tensor:
        return self.weight.sum()


class Model(nn.Module):

    def __init__(self, weights: list[Weight]) -> None:
        super().__init__()
        self.trained = nn.ModuleList(module for module in weights if module.weight.requires_grad)
        self.frozen = nn.ModuleList(module for module in weights if not module.weight.requires_grad)

    def forward(self) -> torch.Tensor:
        return torch.stack([module() for module in self.trained]).sum()


def make_engine(scale: int) -> "DeepSpeedEngine":
    """Collective."""
    import deepspeed
    shapes = [param.shape for param in meta_model(scale).parameters()][::-1]
    trained = sum(param.numel() for param in meta_model().parameters()) // (1 if scale == 1 else 10)
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        totals = itertools.accumulate(shape.numel() for shape in shapes)
        model = Model([Weight(shape, total <= trained) for shape, total in zip(shapes, totals, strict=True)])
    return deepspeed.initialize(model=model, config=CONFIG)[0]


def save(scale: int, folder: Path, repeats: int) -> dict[str, list[dict[str, float]]]:
    """The cost of each call of save_checkpoint, after one step. Collective."""
    engine, runs = make_engine(scale), dict[str, list]()
    engine.backward(engine())
    engine.step()
    for name in ["blocking", "first"] + ["blocking", "later"] * repeats if repeats else ["blocking"]:
        release_free_memory()
        with cost() as figures:
            engine.save_checkpoint(folder, "last", async_save=name != "blocking")
        engine.wait_for_checkpoint()
        runs.setdefault(name, []).append(figures)
    return runs


def load(scale: int, folder: Path) -> dict[str, float]:
    """Collective."""
    engine = make_engine(scale)
    release_free_memory()
    with cost() as figures:
        engine.load_checkpoint(folder)
    return figures


def compare(scale: int, sizes: list[int], repeats: int) -> None:
    """Print a table of the saves on the first number of ranks, and one of the loads on each."""
    with tempfile.TemporaryDirectory() as temporary:
        folders = {ranks: Path(temporary, str(ranks)) for ranks in sizes}
        saves, *_ = [run(FORK, ranks, save, scale, folders[ranks], repeats * (ranks == sizes[0])) for ranks in sizes]
        size = sum(path.stat().st_size for path in folders[sizes[0]].rglob("*.pt"))
        results = {name: medians(runs) for name, runs in saves.items()}
        names = dict(blocking="Blocking", first="In the background, the first", later="In the background, later ones")
        print_table([f"Saving {size / 1e9:.1f} GB on {sizes[0]} ranks", "Pause", "Pause ÷ blocking", "Peak ÷ state"],
                    [[
                        names[name], f"{figures['seconds']:.2f} s",
                        f"{figures['seconds'] / results['blocking']['seconds']:.2f}",
                        f"{figures['resident'] * sizes[0] / size:.2f}"
                    ] for name, figures in results.items()])
        loads: dict[tuple[int, int], list] = {pair: [] for pair in itertools.product(sizes, sizes)}
        for _, (ranks, saved) in itertools.product(range(repeats), loads):
            loads[ranks, saved].append(run(FORK, ranks, load, scale, folders[saved]))
        found = {pair: medians(runs) for pair, runs in loads.items()}
        print_table([f"Loading {size / 1e9:.1f} GB", "Time", "Time ÷ same ranks", "Peak ÷ state"], [[
            f"On {ranks} ranks, saved on {saved}", f"{figures['seconds']:.2f} s",
            f"{figures['seconds'] / found[ranks, ranks]['seconds']:.2f}", f"{figures['resident'] * ranks / size:.2f}"
        ] for (ranks, saved), figures in found.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="sizes, as multiples of the usual one")
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    for scale in options.scales:
        compare(scale, options.ranks, options.repeats)


if __name__ == "__main__":
    main()
