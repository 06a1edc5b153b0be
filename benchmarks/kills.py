# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Kills ranks at seeded random moments while they save over a checkpoint and an export, and loads what is left.

    python benchmarks/kills.py [--kills 100] [--seed 0] [--release | --background]

Before each save every weight is set to the step's number, so a mix of two saves shows. It fails unless every load
gives one whole step, no older than the last save that returned. With --release it runs 0.20.3, whose
export is save_16bit_model. With --background the checkpoint is saved with async_save, and the weights change
meanwhile. It always runs on the CPU.
"""

import argparse
import collections
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from side_by_side import FORK, RELEASE, preload_fork, run, start
from result_tables import print_table

if TYPE_CHECKING:
    # Each rank imports it later, from the fork or from the release.
    from deepspeed import DeepSpeedEngine

RANKS = 2
CONFIG = transformers.Qwen2Config(vocab_size=2000,
                                  hidden_size=128,
                                  intermediate_size=256,
                                  num_hidden_layers=2,
                                  num_attention_heads=4,
                                  num_key_value_heads=4)


def make_engine() -> "DeepSpeedEngine":
    """A small model under ZeRO-3 with one frozen parameter. Collective."""
    import deepspeed
    model = transformers.Qwen2ForCausalLM(CONFIG)
    model.model.embed_tokens.requires_grad_(False)
    zero = dict(stage=3, reduce_bucket_size=10_000, stage3_gather_16bit_weights_on_model_save=True)
    config = dict(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]


def keep_saving(folder: Path, first_step: int, is_release: bool, in_background: bool) -> None:
    """Each save is noted in a journal before and after."""
    engine = make_engine()
    sys.stderr = open(os.devnull, "w")

    def fill(value: int) -> None:
        shards = [vars(param)["ds_tensor"] for param in engine.parameters()]
        for tensor in (*engine.optimizer.fp32_partitioned_groups_flat, *shards):
            tensor.data.fill_(value)

    def note(event: str, kind: str) -> None:
        if engine.global_rank == 0:
            print(event, kind, engine.global_steps, file=journal)

    if is_release:
        CONFIG.save_pretrained(folder / "export")
    with open(folder / "journal", "a", buffering=1) as journal:
        for step in range(first_step, first_step + 1000):
            engine.global_steps = step
            fill(step)
            note("begin", "checkpoint")
            if in_background:
                engine.save_checkpoint(folder / "checkpoint", "last", async_save=True)
                # As training would. None of it may reach the files.
                fill(-1)
                engine.wait_for_checkpoint()
                fill(step)
            else:
                engine.save_checkpoint(folder / "checkpoint", "last")
            note("end", "checkpoint")
            note("begin", "export")
            (engine.save_16bit_model if is_release else engine.save_pretrained)(folder / "export")
            note("end", "export")


def checkpoint_steps(folder: Path) -> set[float]:
    """The steps that the checkpoint's counter and weights are from: one, if it is whole. Collective."""
    import deepspeed
    engine = make_engine()
    engine.load_checkpoint(folder / "checkpoint")
    with deepspeed.zero.GatheredParameters(engine.parameters()):
        return {engine.global_steps, *steps_of(engine)}


def steps_of(model: torch.nn.Module) -> set[float]:
    """The lowest and highest value of each parameter, which are numbers of steps."""
    return {bound.item() for param in model.parameters() for bound in param.aminmax()}


def events(folder: Path) -> list[list[str]]:
    """The journal's whole lines: begin or end, the kind of save, and the step."""
    path = folder / "journal"
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def kill_one(package: Path, folder: Path, number: int, rng: random.Random, in_background: bool) -> str:
    """Start saving, and kill the ranks at a random moment. Returns which save was under way."""
    processes, _ = start(package, RANKS, keep_saving, folder, 1000 * number, package == RELEASE, in_background)
    try:
        # Two full rounds come first, whose second is timed.
        times = []
        for step in (1000 * number + 1, 1000 * number + 2):
            while ["begin", "checkpoint", str(step)] not in events(folder):
                if any(process.exitcode is not None for process in processes):
                    raise RuntimeError("A rank has failed before it was killed.")
                time.sleep(0.001)
            times.append(time.perf_counter())
        time.sleep(rng.uniform(0, 2 * (times[1] - times[0])))
        # A launcher takes a moment to stop the others.
        rng.choice(processes).kill()
        time.sleep(rng.choice([0, 0.01, 0.2]))
    finally:
        for process in processes:
            process.kill()
            process.join()
    return events(folder)[-1][1]


def outcome(package: Path, folder: Path, kind: str) -> str:
    """What the last save of this kind loads as: "old", "new", "unreadable" or "wrong"."""
    try:
        if kind == "checkpoint":
            steps = run(package, RANKS, checkpoint_steps, folder, timeout=30)
        else:
            steps = steps_of(transformers.AutoModelForCausalLM.from_pretrained(folder / "export"))
    except Exception as error:
        print(f"{folder}: {error!r}", file=sys.stderr)
        return "unreadable"
    returned = max(int(step) for event, saved, step in events(folder) if (event, saved) == ("end", kind))
    return {(returned, ): "old", (returned + 1, ): "new"}.get(tuple(steps), "wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--release", action="store_true")
    ways.add_argument("--background", action="store_true")
    options = parser.parse_args()
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    transformers.logging.disable_progress_bar()
    package, rng = RELEASE if options.release else FORK, random.Random(options.seed)
    if package == FORK:
        preload_fork()
    counts: collections.Counter = collections.Counter()
    kinds, outcomes = ("checkpoint", "export"), ("old", "new", "unreadable", "wrong")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for number in range(1, options.kills + 1):
            interrupted = kill_one(package, folder, number, rng, options.background)
            results = {kind: outcome(package, folder, kind) for kind in kinds}
            faults = [result for result in results.values() if result in outcomes[2:]]
            counts[interrupted, faults[0] if faults else results[interrupted]] += 1
            # What a kill leaves is otherwise kept, for the next save to cope with.
            if faults:
                shutil.rmtree(folder)
                folder.mkdir()
    print_table(["Killed while saving the", *(f"Loads {name}" for name in outcomes)],
                [[kind, *(str(counts[kind, name]) for name in outcomes)] for kind in kinds])
    sys.exit(any(counts[kind, name] for kind in kinds for name in outcomes[2:]))


if __name__ == "__main__":
    main()
