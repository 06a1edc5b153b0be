# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The memory of a job under each config, and the config to use."""

import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.sequence_parallel.attention.gathered_keys import choose_ulysses_size
from deepspeed.runtime.sequence_parallel.config import KEY, read_sequence_parallel_config
from deepspeed.verify.footprint import estimate_memory

from .trace import Job, Moment, Trace, trace

# The offloaded checkpoints that are still on the device: those on their way out, or the one that has come back.
_STAYING = {False: 4, True: 1}
# A slower config has to fit this much more to be chosen.
_WORTH_IT = 1.05
_OFFLOAD = {"device": "cpu", "pin_memory": True}


@dataclass(frozen=True)
class Limits:
    """Bytes that a rank may use."""
    device: float
    host: float = math.inf


class Setup:
    """A job under one DeepSpeed config. Lengths are those of the whole sequence, and bytes those of the worst rank."""

    def __init__(self, job: Job, config: dict, parameters: int, traced: Trace) -> None:
        self.config, self._trace, self.size = config, traced, config[KEY]["size"]
        read = DeepSpeedConfig({key: value for key, value in config.items() if key != KEY})
        is_16_bit = read.bfloat16_config.enabled
        self._samples = config["train_micro_batch_size_per_gpu"]
        self._state = estimate_memory(parameters, read, job.ranks, is_16_bit=is_16_bit)
        self._offloads = job.on_gpus and bool(config[KEY].get("offload_checkpoints"))
        # The step joins a group's gradients, and then casts them.
        joined = min(parameters / job.ranks, read.zero_config.sub_group_size) * (6 if is_16_bit else 4)
        is_on_device = self._state["optimizer"].place == "device"
        self._moments = [*traced.moments, Moment(joined * is_on_device, 0, 0, True)]

    def device_parts(self, length: int) -> dict[str, float]:
        """At the peak."""
        tokens = self._samples * length / self.size
        peak = max(self._moments, key=lambda one: one.fixed + (one.per_token + self._checkpoints(one)) * tokens)
        return self._state_in("device") | {
            "buffers": peak.fixed,
            "checkpoints": self._checkpoints(peak) * tokens,
            "activations": peak.per_token * tokens
        }

    def host_parts(self, length: int) -> dict[str, float]:
        return self._state_in("host") | ({
            "checkpoints": self._offloaded() * self._samples * length / self.size
        } if self._offloads else {})

    def longest(self, limits: Limits) -> int:
        """0 if not even the model fits."""
        room = limits.device - sum(self._state_in("device").values())
        lines = [(room - one.fixed, one.per_token + self._checkpoints(one)) for one in self._moments]
        lines.append((limits.host - sum(self._state_in("host").values()), self._offloaded()))
        if min(free for free, _ in lines) < 0:
            return 0
        return self.size * int(min(free / per_token / self._samples for free, per_token in lines if per_token > 0))

    def _state_in(self, place: str) -> dict[str, float]:
        return {name: use.bytes for name, use in self._state.items() if use.place == place}

    def _checkpoints(self, moment: Moment) -> float:
        count = moment.checkpoints * self._trace.layers
        return self._trace.checkpoint_bytes * (min(count, _STAYING[moment.in_backward]) if self._offloads else count)

    def _offloaded(self) -> float:
        return self._trace.checkpoint_bytes * self._trace.layers * self._offloads


class Planner:
    """Each trace runs in a forked process, so this one must use the CPU accelerator."""

    def __init__(self, job: Job) -> None:
        model = job.on_meta()
        self._job, self.parameters = job, model.num_parameters()
        self._text = models.path_to_backbone(model)[-1].config
        self._traces: dict[str, Trace] = {}

    def ulysses_size(self, block: dict) -> int:
        """The ranks that share the heads. The groups of so many share the queries."""
        read, heads = read_sequence_parallel_config({KEY: block}), getattr(self._text, "num_attention_heads", None)
        assert read is not None
        if read.split.ulysses_size or read.attention_strategy == "gathered_keys":
            return read.split.ulysses_size or 1
        if read.attention_strategy != "auto" or heads is None:
            return read.size
        key_heads = getattr(self._text, "num_key_value_heads", None) or heads
        return choose_ulysses_size(heads, key_heads, read.size, self._job.node_size)

    def setup(self, config: dict) -> Setup:
        block = config[KEY]
        zero = {key: value for key, value in config["zero_optimization"].items() if not key.startswith("offload")}
        key = json.dumps([block | {"offload_checkpoints": None}, zero], sort_keys=True)
        if key not in self._traces:
            # With one document, the first part has the most queries, and the last the most keys.
            ranks = [0] if self.ulysses_size(block) == block["size"] else [0, block["size"] - 1]
            with ExitStack() as stack:
                pools = [
                    stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("fork"))) for _ in ranks
                ]
                running = [
                    pool.submit(trace, self._job, config, rank) for pool, rank in zip(pools, ranks, strict=True)
                ]
                traces = [one.result() for one in running]
            self._traces[key] = traces[0]._replace(moments=[moment for one in traces for moment in one.moments])
        return Setup(self._job, config, self.parameters, self._traces[key])

    def choose(self, limits: Limits, length: int | None, *, is_16_bit: bool) -> Setup:
        """The fastest config that fits `length`, with the most replicas. Failing that, the one that fits the most."""
        ranks, best = self._job.ranks, None
        for config in _configs(ranks, is_16_bit=is_16_bit, offloads=self._job.on_gpus):
            setup = self.setup(config)
            if length is not None and setup.longest(limits) >= length:
                return self._with_most_replicas(setup, limits, length)
            if best is None or setup.longest(limits) > _WORTH_IT * best.longest(limits):
                best = setup
        assert best is not None
        return best

    def _with_most_replicas(self, setup: Setup, limits: Limits, length: int) -> Setup:
        for size in range(setup.size - 1, 0, -1):
            if self._job.ranks % size == 0:
                smaller = self.setup(setup.config | {KEY: setup.config[KEY] | {"size": size}})
                if smaller.longest(limits) < length:
                    break
                setup = smaller
        return setup


def _configs(size: int, *, is_16_bit: bool, offloads: bool) -> list[dict]:
    """From the fastest to the one that fits the most."""
    checkpoints, optimizer = dict(offload_checkpoints=True), dict(offload_optimizer=_OFFLOAD)
    offloaded = [(checkpoints, {}), (checkpoints, optimizer), (checkpoints, dict(optimizer, offload_param=_OFFLOAD))]
    # Tiles sum a layer's gradients in fp32, which for many experts can take more than they save.
    levels: list[tuple[dict, dict]] = [(tiles | block, zero)
                                       for block, zero in [({}, {}), *(offloaded if offloads else ())]
                                       for tiles in ({}, dict(tiled_mlp=True))]
    return [{
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": is_16_bit},
        KEY: {"size": size, **block},
        "zero_optimization": {"stage": 3, **zero}
    } for block, zero in levels]  # yapf: disable
