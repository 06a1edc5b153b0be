# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a training script in plain PyTorch and under ZeRO, and compares how it has moved the weights."""

import contextlib

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.verify.oracle import relative_errors
from unit.oracle import TOLERANCE, device, engine_config, whole_weights
from unit.util import fp16_on_any_cpu

BF16, FP32_SUMS = dict(bf16=dict(enabled=True)), dict(data_types=dict(grad_accum_dtype="fp32"))
OFFLOAD = dict(offload_optimizer=dict(device="cpu"))
# Each keeps its gradients or its state in another way.
SETUPS = {
    "3": dict(stage=3),
    "3 kept whole": dict(stage=3, zero=dict(stage3_param_persistence_threshold=10, stage3_max_reuse_distance=1e9)),
    "3 in small parts": dict(stage=3, zero=dict(sub_group_size=20, reduce_bucket_size=30,
                                                stage3_max_reuse_distance=0)),
    "3 offload": dict(stage=3, zero=dict(OFFLOAD, offload_param=dict(device="cpu"))),
    "3 bf16": dict(stage=3, **BF16),
    "2": dict(stage=2),
    "2 round robin": dict(stage=2, zero=dict(round_robin_gradients=True, overlap_comm=True, reduce_bucket_size=30)),
    "2 offload": dict(stage=2, zero=OFFLOAD),
    "2 bf16 offload": dict(stage=2, zero=OFFLOAD, **BF16, **FP32_SUMS),
    "2 fp16": dict(stage=2, fp16=dict(enabled=True, loss_scale=64)),
    "1": dict(stage=1),
    "1 overlapped": dict(stage=1, zero=dict(overlap_comm=True, reduce_bucket_size=30)),
    "1 bf16": dict(stage=1, **BF16, **FP32_SUMS),
}
in_every_setup = pytest.mark.parametrize("setup", SETUPS)
at_every_stage = pytest.mark.parametrize("setup", "123")


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def sgd(params, **options):
    return torch.optim.SGD(params, **{"lr": 0.1, **options})


def adamw(params, **options):
    """With this eps the update follows the gradient's size, and rounding does not flip its sign."""
    return torch.optim.AdamW(params, **{"lr": 0.05, "eps": 0.01, "weight_decay": 0.3, **options})


class Loop:
    """Plain PyTorch, with the engine's methods."""

    def __init__(self, module, optimizer, accumulation, scheduler):
        self.module, self.optimizer, self.scheduler = module, optimizer, scheduler
        self.accumulation, self.batches, self.zero_grad = accumulation, 0, module.zero_grad

    def __call__(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def backward(self, loss, **options):
        (loss / self.accumulation).backward(**options)

    def step(self):
        self.batches += 1
        if self.batches % self.accumulation == 0:
            self.optimizer.step()
            self.module.zero_grad()
            if self.scheduler is not None:
                self.scheduler.step()


class Run:
    """What a script builds its model, engine and batches with. Without a `setup` it is plain PyTorch."""

    def __init__(self, setup=None, dtype=torch.float32):
        self.setup, self.dtype, self.is_sharded, self.start = setup, dtype, setup is not None, None
        self.ranks = dist.get_world_size() if self.is_sharded else 1

    def config(self, zero=None, **extra):
        return engine_config(**{**self.setup, **extra, "zero": {**self.setup.get("zero", {}), **(zero or {})}})

    def model(self, make=network, sharded_early=False):
        torch.manual_seed(0)
        model = make().to(device(), self.dtype)
        self.start = self.start or whole_weights(model)
        if sharded_early and self.is_sharded and self.setup["stage"] == 3:
            deepspeed.zero.Init(module=model, config_dict_or_path=self.config())
        return model

    def engine(self, model, optimizer=None, accumulation=1, scheduler=None, **extra):
        optimizer = optimizer or sgd([param for param in model.parameters() if param.requires_grad])
        if not self.is_sharded:
            return Loop(model, optimizer, accumulation, scheduler)
        config = self.config(gradient_accumulation_steps=accumulation, **extra)
        return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]

    def own_rows(self, tensor):
        return tensor.chunk(self.ranks)[dist.get_rank() % self.ranks].clone().to(device())

    def batch(self, seed):
        values = torch.randn(12, 8, generator=torch.Generator().manual_seed(seed))
        return self.own_rows(values[:, :5]).to(self.dtype), self.own_rows(values[:, 5:]).to(self.dtype)

    def loss(self, engine, seed, *arguments):
        inputs, targets = self.batch(seed)
        return error(engine(inputs, *arguments), targets)

    def train(self, engine, seeds):
        for seed in seeds:
            engine.backward(self.loss(engine, seed))
            engine.step()

    def update(self, script):
        weights = whole_weights(script(self))
        return {name: value - self.start[name] for name, value in weights.items()}


def error(outputs, targets):
    return (outputs.float() - targets.float()).square().mean()


def joined(update):
    """In 16 bits a small tensor's whole update may be rounded away."""
    return dict(all=torch.cat([values.flatten() for values in update.values()]))


def assert_as_in_pytorch(script, setup, tolerance=TOLERANCE):
    """`script(run)` returns the model to compare. In 16 bits, plain PyTorch's own error is the measure."""
    setup = SETUPS[setup] if isinstance(setup, str) else setup
    dtype = torch.bfloat16 if "bf16" in setup else torch.float16 if "fp16" in setup else torch.float32
    want = Run().update(script)
    if dtype != torch.float32:
        tolerance = 2 * relative_errors(joined(Run(dtype=torch.bfloat16).update(script)), joined(want))["all"]
        assert tolerance < 0.25, "So much rounding would hide a fault."
    with fp16_on_any_cpu() if dtype == torch.float16 else contextlib.nullcontext():
        got = Run(setup, dtype).update(script)
    assert got.keys() == want.keys() and any(update.any() for update in want.values())
    got, want = (got, want) if dtype == torch.float32 else (joined(got), joined(want))
    for name, relative in relative_errors(got, want).items():
        assert relative <= tolerance, f"The update of {name} has the relative error {relative:.1e}."


def cases(*scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)
