# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Whether an optimizer may be given flat shards, needs whole tensors, or can have neither."""

import copy
import enum
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.zero.per_parameter.layouts import shape_of

KEY = "zero_optimization.elementwise_optimizer"

# By where `step` is defined, so that a subclass with a step of its own is not taken for its base.
_ELEMENTWISE = (*(f"torch.optim.{name}."
                  for name in "sgd adam adamw adamax nadam radam rmsprop rprop adagrad adadelta "
                  "asgd".split()), *(f"apex.optimizers.fused_{name}." for name in ("adam", "sgd", "adagrad")),
                *(f"deepspeed.ops.{name}." for name in ("adam", "adagrad", "lion")),
                *(f"deepspeed.runtime.{name}." for name in ("zero.muon", "zenflow", "reflow", "superoffload")),
                "transformers.optimization.AdamW.", "lion_pytorch.")
_QUANTIZED = ("bitsandbytes.optim.", "torchao.optim.", "torchao.prototype.low_bit_optim.")


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    # Elementwise, but its state is in blocks that do not end where parameters do.
    QUANTIZED = enum.auto()
    WHOLE_TENSORS = enum.auto()


def kind_of(optimizer: Any, is_elementwise: bool | None) -> Kind:
    """`is_elementwise` is the config's word on it."""
    step = inspect.unwrap(type(optimizer).step)
    name = f"{step.__module__}.{step.__qualname__}"
    if is_elementwise is False:
        return Kind.WHOLE_TENSORS
    if name.startswith(_QUANTIZED) and (is_elementwise or not type(optimizer).__module__.endswith(("lamb", "lars"))):
        return Kind.QUANTIZED
    return Kind.ELEMENTWISE if is_elementwise or name.startswith(_ELEMENTWISE) else Kind.WHOLE_TENSORS


def parts_of(optimizer: Any) -> list[Any]:
    """It and the optimizers inside it, as when Muon and AdamW are joined into one."""
    values = [item for value in vars(optimizer).values() for item in _items(value)]
    inner = [value for value in values if isinstance(value, torch.optim.Optimizer) and value is not optimizer]
    return [optimizer, *(part for one in inner for part in parts_of(one))]


def _items(value: object) -> list:
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value])


def why_not_by_tensor(optimizer: Any) -> str | None:
    """Why ranks cannot each step their own tensors, by a trial on two small ones. Call it on every rank."""
    if len(parts_of(optimizer)) > 1:
        return None
    world = dist.get_world_group()
    collectives = world._get_sequence_number_for_group()
    try:
        alone, together = _trial(optimizer, 1), _trial(optimizer, 2)
    except Exception:
        # It needs more than a group's settings. Its real step will say what, if that fails too.
        alone = together = torch.zeros(())
    if world._get_sequence_number_for_group() != collectives:
        return "communicates between ranks by itself. Use its single-device form, which ZeRO shares out"
    if not torch.allclose(alone, together, equal_nan=True):
        return ("moves each parameter by what it sees of the others, and no rank has them all. Turn that off, or use "
                "another optimizer")
    return None


def _trial(optimizer: Any, count: int) -> torch.Tensor:
    """How far the first of `count` tensors moves, on a copy of the optimizer."""
    group = next(group for group in optimizer.param_groups if group["params"])
    like, trial = group["params"][0], object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if not (callable(value) and hasattr(type(optimizer), key)):
            vars(trial)[key] = {} if "hooks" in key else value.clone() if torch.is_tensor(value) else copy.copy(
                value) if isinstance(value, (list, dict, set)) else value
    shape, draws = [8] * len(shape_of(like)), torch.Generator().manual_seed(0)
    params = [
        nn.Parameter(torch.randn(shape, generator=draws, device="cpu").float().to(like.device)) for _ in range(2)
    ]
    settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
    # A warm-up starts at a rate of 0.
    settings.update({"lr": settings["initial_lr"]} if "initial_lr" in settings else {})
    trial.param_groups = [dict(settings, params=params[:count])]
    flags = {key: value for key, value in optimizer.state.get(like, {}).items() if isinstance(value, (bool, str))}
    trial.state, start = defaultdict(dict, {param: dict(flags) for param in params}), params[0].detach().clone()
    with torch.random.fork_rng(devices=[]):
        for step in range(12):
            torch.default_generator.manual_seed(step)
            for number, param in enumerate(params):
                param.grad = (start + 0.1 * param.detach().roll(step)) * (1 + number * (step + 9))
            trial.step()
    moved = params[0].detach() - start
    return moved / moved.abs().max().clamp(min=1e-30) + moved.abs().max().log()
