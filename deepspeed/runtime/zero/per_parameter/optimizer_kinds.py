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

from deepspeed.runtime.zero.per_parameter.layouts import shape_of
from deepspeed.utils.patching import Patch

KEY = "zero_optimization.elementwise_optimizer"

# By where `step` is defined, so that a subclass with a step of its own is not taken for its base.
_ELEMENTWISE = (*(f"torch.optim.{name}."
                  for name in "sgd adam adamw adamax nadam radam rmsprop rprop adagrad adadelta "
                  "asgd".split()), *(f"apex.optimizers.fused_{name}." for name in ("adam", "sgd", "adagrad")),
                *(f"deepspeed.ops.{name}." for name in ("adam", "adagrad", "lion")),
                *(f"deepspeed.runtime.{name}." for name in ("zero.muon", "zenflow", "reflow", "superoffload")),
                "transformers.optimization.AdamW.", "lion_pytorch.")
_QUANTIZED = ("bitsandbytes.optim.", "torchao.optim.", "torchao.prototype.low_bit_optim.")
_COLLECTIVES = ("all_reduce all_gather all_gather_into_tensor broadcast reduce reduce_scatter reduce_scatter_tensor "
                "all_to_all all_to_all_single gather scatter send recv isend irecv batch_isend_irecv").split()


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
    """Why ranks cannot each step their own tensors, by a trial on two small ones."""
    collectives = []

    def refuse(*args: object, **_: object) -> None:
        collectives.append(args)
        raise NotImplementedError

    try:
        with Patch(torch.distributed, **dict.fromkeys(_COLLECTIVES, refuse)), torch.compiler.set_stance("force_eager"):
            alone, together = _trial(optimizer, 1), _trial(optimizer, 2)
    except Exception:
        # It needs more than a group's settings. Its real step will say what, if that fails too.
        alone = together = torch.zeros(())
    if collectives:
        return "communicates between ranks by itself. Use its single-device form, which ZeRO shares out"
    if not torch.allclose(alone, together, equal_nan=True):
        return ("moves each parameter by what it sees of the others, and no rank has them all. Turn that off, or use "
                "another optimizer")
    return None


def _trial(optimizer: Any, count: int) -> torch.Tensor:
    """How far the first of `count` tensors moves, on a copy of the optimizer."""
    group = next(group for group in optimizer.param_groups if group["params"])
    like = group["params"][0]
    shape, draws = [8] * len(shape_of(like)), torch.Generator().manual_seed(0)
    params = [
        nn.Parameter(torch.randn(shape, generator=draws, device="cpu").float().to(like.device)) for _ in range(2)
    ]
    settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
    # A warm-up starts at a rate of 0.
    settings.update({"lr": settings["initial_lr"]} if "initial_lr" in settings else {})
    flags = {
        key: value
        for key, value in getattr(optimizer, "state", {}).get(like, {}).items() if isinstance(value, (bool, str))
    }
    state, start = defaultdict(dict, {param: dict(flags) for param in params}), params[0].detach().clone()
    trial = _copy(optimizer, group, dict(settings, params=params[:count]), state)
    with torch.random.fork_rng(devices=[]):
        for step in range(12):
            torch.default_generator.manual_seed(step)
            for number, param in enumerate(params):
                param.grad = (start + 0.1 * param.detach().roll(step)) * (1 + number * (step + 9))
            trial.step()
    moved = params[0].detach() - start
    return moved / moved.abs().max().clamp(min=1e-30) + moved.abs().max().log()


def _copy(value: Any, group: dict, trial_group: dict, state: dict) -> Any:
    """Of an optimizer or its attribute, with `trial_group` in place of `group`, and without other groups."""
    if isinstance(value, torch.optim.Optimizer):
        trial = object.__new__(type(value))
        for key, item in vars(value).items():
            # A scheduler replaces `step` on the instance.
            if not (callable(item) and hasattr(type(value), key)):
                vars(trial)[key] = {} if "hooks" in key else _copy(item, group, trial_group, state)
        vars(trial).update(param_groups=[trial_group for one in value.param_groups if one is group], state=state)
        return trial
    if type(value) in (list, tuple):
        return type(value)(_copy(item, group, trial_group, state) for item in value)
    if type(value) is dict:
        return {key: _copy(item, group, trial_group, state) for key, item in value.items()}
    return value.clone() if type(value) is torch.Tensor else copy.copy(value) if isinstance(value,
                                                                                            (dict, set)) else value
