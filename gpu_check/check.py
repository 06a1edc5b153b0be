# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The steps of a check, the most telling first, each with its share of the time."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from . import ROOT, CheckError, bundle, jobs
from .jobs import CUT_OFF, FAILED, PASSED, Outcome
from .ledger import Ledger
from .report import BACKENDS, Report, Step

# The most ranks that a test has.
_MAX_RANKS = 4
_PROBE_SECONDS = 60
# The share of the time after the set-up by which each stage ends. One that is early leaves its time to the next.
_FIRST_TESTS, _SPEED, _MEMORY = 0.6, 0.78, 0.88
# Ranks start in a moment if their server has imported these, but a module that starts CUDA there spoils all of them.
_PRELOADS = {
    "deepspeed": "unit.preload",
    "transformers": "torch._dynamo,transformers.models.qwen2.modeling_qwen2",
}
_VERIFIED = dict(zero_optimization=dict(stage=3), bf16=dict(enabled=True))
_SMALL_MODEL = dict(model_type="qwen2", num_attention_heads=4, num_key_value_heads=2)


def choose_backends(gpus: int, works: Callable[[str, int], bool]) -> tuple[str, str | None]:
    """The back end for two ranks, and the one for more ranks than GPUs. `works` tries one with that many ranks."""
    if gpus >= 2 and not works("nccl", 2):
        raise CheckError("NCCL does not work between two GPUs.")
    if gpus >= _MAX_RANKS:
        return "nccl", None
    sharing = next((backend for backend in ("nccl-shared-gpu", "gloo-shared-gpu") if works(backend, gpus + 1)), None)
    if gpus >= 2:
        return "nccl", sharing
    if sharing is None:
        raise CheckError("Two ranks cannot share this GPU, over NCCL or over gloo.")
    return sharing, sharing


class Check:
    """`run` fills `report`, which is also of use if it raises."""

    def __init__(self, scratch: Path, seconds: float, workers: int, *, rehearse: bool, selection: list[str]) -> None:
        self.report = Report()
        self._scratch, self._seconds, self._workers = scratch, seconds, workers
        self._rehearse, self._selection = rehearse, selection
        self._began = self._set_up = time.monotonic()
        self._ledger = Ledger(scratch / "ledger")
        paths = [scratch / "site", ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = dict(
            os.environ,
            PYTHONPATH=os.pathsep.join(map(str, paths)),
            # The op builder looks for ninja there.
            PATH=os.pathsep.join([str(Path(sys.executable).parent),
                                  os.environ.get("PATH", os.defpath)]),
            PYTHONUNBUFFERED="1",
            HF_HUB_OFFLINE="1",
            OMP_NUM_THREADS="1",
            # Asks whether there is a GPU without starting CUDA.
            PYTORCH_NVML_BASED_CUDA_CHECK="1",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            # Few tests need an op, and the others must not wait for the compiler.
            DS_TEST_LAZY_OPS="1",
            **(dict(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="") if rehearse else {}))

    def run(self) -> None:
        """Run all steps. Raises CheckError if the machine cannot run the tests at all."""
        try:
            gpus, has_flash = self._prepare()
            backend, sharing = self._find_backends(gpus)
            self._set_up = time.monotonic()
            options = ["--simulated"] if self._rehearse else [f"--share-gpu={sharing[:4]}"] if sharing else []
            options += ["--own-gpus"] * (gpus >= 2)
            self._test("Main paths and kernels", [*options, "--only-first"], _FIRST_TESTS,
                       self._verify_commands(gpus, has_flash))
            self._benchmark("Speed and memory", backend, _SPEED, "step_cost.py",
                            "--lengths 96 --hidden 64 --vocab-size 99")
            self._benchmark("Memory against length", backend, _MEMORY, "sequence_memory.py", "--lengths 48 96")
            self._test("Other tests", options, 1.0, {})
        finally:
            self.report.tests = self._ledger.read()
            self.report.facts["Time"] = f"{time.monotonic() - self._began:.0f} s of {self._seconds:g}"

    def _prepare(self) -> tuple[int, bool]:
        """How many GPUs there are, and whether flash-attn is installed."""
        if bundle.FOLDER.exists():
            self._require("Install the bundle", bundle.install_command(bundle.FOLDER, self._scratch / "site"))
        elif (ROOT / "build" / "tree").exists():
            self._require("Assemble the fork", [sys.executable, "-m", "fork", "assemble"])
        output = self._require("Import the fork", [sys.executable, "-m", "gpu_check.machine"],
                               " Without `make setup` here, bring the folder that `make gpu-bundle` makes.")
        machine = json.loads(next(line for line in output.splitlines() if line.startswith('{"gpus"')))
        if not machine["has_bytecode"]:
            # Each process would otherwise compile torch and transformers anew, which takes most of its time.
            self._environment.update(PYTHONPYCACHEPREFIX=str(self._scratch / "bytecode"), PYTHONDONTWRITEBYTECODE="")
        self.report.facts["GPUs"] = "; ".join(machine["gpus"]) or "none"
        self.report.facts["Versions"] = ", ".join(map(" ".join, machine["versions"].items()))
        if "+" not in machine["versions"]["deepspeed"]:
            raise CheckError("The installed deepspeed is not the fork. Bring the folder that `make gpu-bundle` makes.")
        if not machine["gpus"] and not self._rehearse:
            raise CheckError("DeepSpeed sees no GPU. ARGS=--rehearse runs the same steps on the simulated device.")
        return len(machine["gpus"]), machine["versions"]["flash-attn"] != "not installed"

    def _find_backends(self, gpus: int) -> tuple[str, str | None]:
        if self._rehearse:
            self._require("Compile the simulated device",
                          [sys.executable, "-c", "import simulated.build; simulated.build.library()"])
        for name, modules in _PRELOADS.items():
            self._environment["DS_TEST_PRELOAD"] = modules
            if self._works("simulated" if self._rehearse else "nccl", 1, f"Can ranks fork with {name} imported?"):
                break
        else:
            del self._environment["DS_TEST_PRELOAD"]
        if self._rehearse and not self._works("simulated", 2):
            raise CheckError("The simulated device does not work.")
        backend, sharing = ("simulated", None) if self._rehearse else choose_backends(gpus, self._works)
        self.report.facts["Two ranks"] = BACKENDS[backend]
        if backend == "nccl" and gpus < _MAX_RANKS:
            self.report.facts["More ranks than GPUs"] = BACKENDS[sharing] if sharing else "gloo on CPUs"
            if sharing is None:
                # Those ranks must not find the GPU already chosen.
                self._environment.pop("DS_TEST_PRELOAD", None)
        return backend, sharing

    def _works(self, backend: str, ranks: int, name: str | None = None) -> bool:
        seconds = min(_PROBE_SECONDS, self._deadline(1.0) - time.monotonic())
        (outcome, ) = self._run([_on_ranks(backend, ranks, seconds)], time.monotonic() + seconds)
        self._record(Step(name or f"Do {ranks} ranks work on {backend}?", outcome, required=False))
        return outcome.result == PASSED

    def _verify_commands(self, gpus: int, has_flash: bool) -> dict[str, list]:
        """ds_verify shares no GPU, so with one it has one rank."""
        ranks = 1 if gpus == 1 else 2
        (self._scratch / "config.json").write_text(json.dumps(_SMALL_MODEL))
        (self._scratch / "ds.json").write_text(json.dumps(dict(_VERIFIED, sequence_parallel=dict(size=ranks))))
        command = [
            sys.executable, "-c", "import sys, deepspeed.verify.cli as cli; sys.exit(cli.main())", self._scratch
        ]
        command += ["--config", self._scratch / "ds.json", "--ranks", ranks]
        attentions = ["sdpa", "flash_attention_2"] if has_flash and gpus else ["sdpa"]
        return {
            f"ds_verify in bf16 with {name}, SP size {ranks}": [*command, "--attention", name]
            for name in attentions
        }

    def _test(self, name: str, options: list[str], share: float, beside: dict[str, list]) -> None:
        command = [sys.executable, "-m", "pytest", "-p", "gpu_check.plugin", "-p", "no:cacheprovider", "-q"]
        command += ["--no-assemble", f"--ledger={self._ledger.folder}", "--tb=short", *options, *self._selection]
        commands = [[*command, f"--basetemp={self._scratch / f'pytest-{number}'}"] for number in range(self._workers)]
        outcomes = self._run([*commands, *beside.values()], self._deadline(share))
        # The ledger has the tests' results. A failure here is one of pytest itself.
        worst = max(outcomes[:self._workers],
                    key=lambda one: (one.result == FAILED, one.result != PASSED, one.seconds))
        self._record(Step(f"pytest: {name}", worst, required=worst.result == FAILED))
        for title, outcome in zip(beside, outcomes[self._workers:], strict=True):
            _, start, table = outcome.output.rpartition(f"{_SMALL_MODEL['model_type']}: ZeRO")
            self._record(Step(title, outcome, shown=f"```text\n{start}{table.strip()}\n```" if start else ""))

    def _benchmark(self, name: str, backend: str, share: float, script: str, rehearsed: str) -> None:
        deadline = self._deadline(share)
        command = _on_ranks(backend, 2, deadline - time.monotonic()) + [ROOT / "benchmarks" / script]
        (outcome, ) = self._run([command + (rehearsed.split() if self._rehearse else [])], deadline)
        if outcome.result == FAILED and "did not finish in" in outcome.output:
            outcome = outcome._replace(result=CUT_OFF)
        rows = [line for line in outcome.output.splitlines() if line.startswith("| ")]
        self._record(Step(f"{name}: benchmarks/{script}", outcome, shown="\n".join(rows)))

    def _require(self, name: str, command: list, advice: str = "") -> str:
        (outcome, ) = self._run([command], self._deadline(1.0))
        self._record(Step(name, outcome))
        if outcome.result != PASSED:
            raise CheckError(f"{name}: {outcome.result}.{advice * (outcome.result == FAILED)}")
        return outcome.output

    def _run(self, commands: list[list], deadline: float) -> list[Outcome]:
        return jobs.run(commands, self._environment, deadline)

    def _deadline(self, share: float) -> float:
        return self._set_up + share * (self._began + self._seconds - self._set_up)

    def _record(self, step: Step) -> None:
        self.report.steps.append(step)
        print(f"{time.monotonic() - self._began:4.0f} s  {step.name}  {step.outcome.result}", flush=True)


def _on_ranks(backend: str, ranks: int, seconds: float) -> list:
    # The ranks' own limit comes before that of their job, so that they say what they have done and where they hang.
    return [sys.executable, "-m", "gpu_check.on_ranks", backend, ranks, time.time() + seconds - 3]
