# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The 16-bit dtype that a config trains in, and how wrong a step in that dtype may be."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.config_input import precision_is_auto

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How many times the error of an unsharded run a step may have.
MARGIN = 3
# A dynamic scale starts too high, and would skip the only step.
_LOSS_SCALE = 128.0
_REDUCTIONS = ("data_types", "communication_data_type", "seq_parallel_communication_data_type")


@dataclass(frozen=True)
class Precision:
    """`keys` turn it on in a DeepSpeed config. Under autocast, `weights` may be fp32."""
    name: str
    weights: torch.dtype
    keys: dict

    @property
    def loss_scale(self) -> float:
        """The static scale of the check's one step."""
        return _LOSS_SCALE if self.name == "fp16" else 1.0

    def autocast(self, device: torch.device) -> torch.autocast:
        """The context in which plain PyTorch computes as the engine does under these keys."""
        return torch.autocast(device.type, DTYPES[self.name], enabled="torch_autocast" in self.keys)


class StepErrors(NamedTuple):
    """Against plain PyTorch in fp32: of the loss, and of the worst parameter's update."""
    loss: float
    update: float


def read_precision(given: dict, filled: dict, own: DeepSpeedConfig, wanted: str | None) -> Precision | None:
    """`own` is the DeepSpeedConfig of `given`, and `filled` its values. `wanted` overrides them. None means fp32."""
    flags = dict(bf16=own.bfloat16_config.enabled, fp16=own.float16_config.enabled)
    stored = next((name for name, enabled in flags.items() if enabled), None)
    if stored is None and precision_is_auto(given):
        stored = "bf16" if precision_is_auto({**given, "fp16": None}) else "fp16"
    keys = {key: filled[key] for key in _REDUCTIONS if filled.get(key) is not None}
    name = stored = wanted or stored or "fp32"
    if own.torch_autocast_enabled and wanted is None:
        # Without a dtype, torch takes fp16 on a GPU.
        name = "bf16" if own.torch_autocast_dtype == torch.bfloat16 else "fp16"
        keys["torch_autocast"] = dict(filled["torch_autocast"], dtype=str(DTYPES[name]).removeprefix("torch."))
    if stored == "bf16":
        keys["bf16"] = dict(enabled=True, immediate_grad_update=own.bfloat16_config.immediate_grad_update)
    if stored == "fp16":
        keys["fp16"] = dict(enabled=True, loss_scale=_LOSS_SCALE)
    return None if name == "fp32" else Precision(name, DTYPES[stored], keys)


def error_limits(unsharded: Iterable[StepErrors], precision: Precision) -> StepErrors:
    """From the worst of all batches, since one batch's error is a matter of luck, above all with a router."""
    losses, updates = zip(*unsharded, strict=True)
    # A loss may itself be rounded to the dtype.
    return StepErrors(MARGIN * max(*losses, torch.finfo(DTYPES[precision.name]).eps / 2), MARGIN * max(updates))


def needs_16_bits(attention: str | None) -> bool:
    """Whether this attn_implementation has no fp32 kernel."""
    return "flash" in (attention or "")
