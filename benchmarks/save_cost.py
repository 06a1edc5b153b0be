# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Compares ways to write a ZeRO-3 model's whole weights, in turns, each time in new processes.

    python benchmarks/save_cost.py [--ranks 2] [--repeats 5]

Peak is the growth of resident memory on the worst rank, plus that of GPU memory. Each time lasts until the files are
on disk, which the fork waits for by itself, and 0.20.3 does not.
"""

import argparse
import ctypes
import gc
import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from side_by_side import FORK, RELEASE, cost, medians, run, write_model
from result_tables import print_table

CONFIG = dict(train_micro_batch_size_per_gpu=1,
              bf16=dict(enabled=True),
              zero_allow_untested_optimizer=True,
              zero_optimization=dict(stage=3, reduce_bucket_size=10**6,
                                     stage3_gather_16bit_weights_on_model_save=True))
WAYS = {
    "0.20.3, save_16bit_model": (RELEASE, "save_16bit_model"),
    "This fork, save_16bit_model": (FORK, "save_16bit_model"),
    "This fork, save_pretrained": (FORK, "save_pretrained"),
}


def measure(method: str, source: Path, folder: Path) -> dict[str, float]:
    """The cost of the engine's `method`, for the model in `source`. Collective."""
    import deepspeed
    keep = transformers.integrations.HfDeepSpeedConfig(CONFIG)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=keep.config)[0]
    # Freed memory that is still resident would hide what the save needs.
    release_free_memory()
    with cost() as figures:
        with cost() as returned:
            getattr(engine, method)(folder)
        for path in folder.iterdir() if engine.global_rank == 0 else ():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    return dict(figures, returned=returned["seconds"])


def release_free_memory() -> None:
    """Give freed memory back to the system, where the C library can."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    runs: dict[str, list] = {name: [] for name in WAYS}
    with tempfile.TemporaryDirectory() as temporary:
        source, folder = Path(temporary, "source"), Path(temporary, "out")
        size = write_model(source)
        os.sync()
        for _ in range(options.repeats):
            for name, (package, method) in WAYS.items():
                runs[name].append(run(package, options.ranks, measure, method, source, folder))
                shutil.rmtree(folder)
    results = {name: medians(figures) for name, figures in runs.items()}
    peaks = {name: figures["resident"] + figures["gpu"] for name, figures in results.items()}
    first = next(iter(WAYS))
    print_table(
        [f"{size / 1e9:.2f} GB, {options.ranks} ranks", "Returns after", "On disk after", "Peak", "Peak ÷ first"], [[
            name, f"{figures['returned']:.2f} s", f"{figures['seconds']:.2f} s", f"{peaks[name] / 2**20:.0f} MiB",
            f"{peaks[name] / peaks[first]:.2f}"
        ] for name, figures in results.items()])


if __name__ == "__main__":
    main()
