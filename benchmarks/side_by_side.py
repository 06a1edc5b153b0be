# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a function on fresh ranks with either this fork or the pristine release, and measures what it costs."""

import multiprocessing
import os
import socket
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch
import transformers

BUILD = Path(__file__).resolve().parents[1] / "build"
FORK, RELEASE = BUILD / "tree", BUILD / "upstream"

_processes = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "transformers.models.mixtral.modeling_mixtral", "torch._dynamo", "torch.distributed.fsdp",
    "transformers.models.qwen2.modeling_qwen2"
]
_processes.set_forkserver_preload(_PRELOADED)


def preload_fork() -> None:
    """Ranks then start in a moment. Call it first, and only for runs of the fork on the CPU."""
    _processes.set_forkserver_preload([*_PRELOADED, "deepspeed"])


def on_gpus(ranks: int) -> bool:
    """Whether each of that many ranks can have a GPU."""
    return torch.cuda.device_count() >= ranks and os.environ.get("DS_ACCELERATOR") != "cpu"


def start(package: Path, ranks: int, function: Callable, *args: object) -> tuple[list[BaseProcess], SimpleQueue]:
    """Start `function(*args)` on new ranks that import `package`. Returns them, and a queue for rank 0's result."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = _processes.SimpleQueue()
    processes: list[BaseProcess] = [
        _processes.Process(target=_rank, args=(package, rank, ranks, port, results, function, args))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes, results


def run(package: Path, ranks: int, function: Callable, *args: object, timeout: float = 1800) -> Any:
    """Like `start`, but waits for rank 0's result. Raises RuntimeError if a rank fails, or TimeoutError."""
    processes, results = start(package, ranks, function, *args)
    returned, deadline = [], time.monotonic() + timeout
    try:
        while None in (codes := [process.exitcode for process in processes]) and not any(codes):
            # A long result blocks its rank until it is read.
            if not results.empty():
                returned.append(results.get())
            if time.monotonic() > deadline:
                raise TimeoutError(f"The ranks have run for {timeout} s.")
            time.sleep(0.05)
        if any(codes):
            raise RuntimeError(f"The ranks ended with the exit codes {codes}.")
        return returned[0] if returned else results.get()
    finally:
        for process in processes:
            process.kill()


def time_in_turns(contestants: dict[str, tuple], rounds: int) -> dict[str, list[float]]:
    """The seconds of each round. All stay alive and take single steps in turn, so they meet the same noise.

    A contestant is a package, a number of ranks, a function that returns the step, and that function's arguments.
    """
    pipes, everyone, queues = {}, [], []
    try:
        for name, (package, ranks, *call) in contestants.items():
            pipes[name] = [_processes.Pipe() for _ in range(ranks)]
            processes, queue = start(package, ranks, _step_when_told, [theirs for _, theirs in pipes[name]], *call)
            everyone += processes
            # A rank that is still starting needs its queue to exist.
            queues.append(queue)
        times: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(rounds):
            for name, ends in pipes.items():
                for mine, _ in ends:
                    mine.send(None)
                while not all(mine.poll(0.1) for mine, _ in ends):
                    if any(process.exitcode for process in everyone):
                        raise RuntimeError("A rank has failed.")
                times[name].append(max(mine.recv() for mine, _ in ends))
        return times
    finally:
        for process in everyone:
            process.kill()


def _step_when_told(pipes: list, prepare: Callable, *args: object) -> None:
    step, pipe = prepare(*args), pipes[torch.distributed.get_rank()]
    while pipe.recv() is None:
        torch.distributed.barrier()
        began = time.perf_counter()
        step()
        if torch.distributed.get_backend() == "nccl":
            torch.cuda.synchronize()
        pipe.send(time.perf_counter() - began)


def _rank(package: Path, rank: int, ranks: int, port: int, results: SimpleQueue, function: Callable,
          args: tuple) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if not on_gpus(ranks):
        os.environ["DS_ACCELERATOR"] = "cpu"
        torch.set_num_threads(1)
    if package != FORK:
        # One folder would have its ops rebuilt at each change of package.
        os.environ["TORCH_EXTENSIONS_DIR"] = str(BUILD / f"{package.name}_ops")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    sys.path.insert(0, str(package))
    import deepspeed
    if not Path(deepspeed.__file__).is_relative_to(package):
        raise RuntimeError(f"{deepspeed.__file__} was imported in place of {package}. Run `make setup`.")
    deepspeed.init_distributed()
    deepspeed.get_accelerator().set_device(rank)
    # The launcher sets it. Without it, ZeRO-3 on CPUs starts a subprocess for each bucket of gradients. Any earlier,
    # 0.20.3 would leave a buffer in /dev/shm for each run.
    os.environ["LOCAL_SIZE"] = str(ranks)
    result = function(*args)
    torch.distributed.barrier()
    if rank == 0:
        results.put(result)
    torch.distributed.destroy_process_group()


@contextmanager
def cost() -> Iterator[dict[str, float]]:
    """Fills in the worst rank's seconds, growth of resident and GPU memory, and loopback bytes. Collective."""
    has_gpu = torch.distributed.get_backend() == "nccl"
    torch.distributed.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    gpu = torch.cuda.memory_allocated() if has_gpu else 0
    resident, sent, began = _status("VmRSS"), _loopback(), time.perf_counter()
    figures: dict[str, float] = {}
    yield figures
    torch.distributed.barrier()
    mine = dict(seconds=time.perf_counter() - began,
                resident=_status("VmHWM") - resident,
                sent=_loopback() - sent,
                gpu=torch.cuda.max_memory_allocated() - gpu if has_gpu else 0)
    everyone: list = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, mine)
    figures.update({key: max(rank[key] for rank in everyone) for key in mine})


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    """The median of each figure over the runs."""
    return {key: statistics.median(figures[key] for figures in runs) for key in runs[0]}


def meta_model(scale: int = 1, kind: str = "") -> transformers.PreTrainedModel:
    """A bf16 model of `scale` times 0.69 GB, without values. `kind` may be "MoE"."""
    config = transformers.Qwen2Config(vocab_size=32000,
                                      hidden_size=1024,
                                      intermediate_size=4864,
                                      num_hidden_layers=16 + round(19.7 * (scale - 1)),
                                      num_attention_heads=16,
                                      num_key_value_heads=4)
    if kind == "MoE":
        config = transformers.MixtralConfig(hidden_size=1024,
                                            intermediate_size=512,
                                            num_hidden_layers=18,
                                            num_attention_heads=16,
                                            num_key_value_heads=4)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


def write_model(folder: Path, scale: int = 1, kind: str = "") -> int:
    """A checkpoint of meta_model. `kind` may also be ".bin". Returns its size."""
    model = meta_model(scale, kind)
    for param in model.to_empty(device="cpu").parameters():
        param.data.copy_(0.02 * torch.randn(param.shape[-1]))
    transformers.logging.disable_progress_bar()
    if kind == ".bin":
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder)
    return sum(param.nbytes for param in model.parameters())


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def _loopback() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith("lo:"))
