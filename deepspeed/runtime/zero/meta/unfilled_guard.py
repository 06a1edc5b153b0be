# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps an engine from running or saving a model with tensors that were built on the meta device and never filled."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime.zero.meta.meta_parameters import is_unfilled, was_meta
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, ZeroParamStatus

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class UnfilledGuard:
    """Checks before the first forward or save, not sooner, so that a checkpoint can still supply the values."""

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        self._engine = engine
        slots = tensor_slots(engine.module)
        flags: list = [was_meta(*slot) for slot in slots.values()]
        # Ranks may differ, as when only rank 0 has loaded the weights.
        if self._on_any_rank([any(flags)])[0]:
            flags = self._on_any_rank(flags)
        self._suspects = {name: slots[name] for name, flag in zip(slots, flags, strict=True) if flag}
        # A script may call any part of the model first.
        self._hooks = [
            module.register_forward_pre_hook(lambda *_: self.check(), prepend=True)
            for module in engine.module.modules() if self._suspects
        ]

    @torch.no_grad()
    def check(self) -> None:
        """Raise RuntimeError on every rank if a tensor is unfilled on any. A collective until it has passed once."""
        if not self._suspects:
            return
        tensors = [getattr(*slot) for slot in self._suspects.values()]
        unfilled = []
        for slot, tensor in zip(self._suspects.values(), tensors, strict=True):
            sharded = getattr(tensor, "ds_status", None) == ZeroParamStatus.NOT_AVAILABLE
            with GatheredParameters(tensor, enabled=sharded):
                unfilled.append((isinstance(tensor, nn.Parameter) or was_meta(*slot)) and is_unfilled(tensor))
        if names := [name for name, flag in zip(self._suspects, self._on_any_rank(unfilled), strict=True) if flag]:
            raise RuntimeError(
                f"{list_names(names)}: built on the meta device and never given values. Call engine.load_checkpoint, "
                "or fill them before deepspeed.initialize, as with load_state_dict on every rank inside "
                "deepspeed.zero.GatheredParameters(params, modifier_rank=0). A buffer that is not in the state dict "
                "must be computed again, on every rank.")
        for tensor in tensors:
            vars(tensor).pop("ds_was_meta", None)
        self._suspects = {}
        self.remove()

    def remove(self) -> None:
        """Take the hooks off the model."""
        while self._hooks:
            self._hooks.pop().remove()

    def _on_any_rank(self, flags: list) -> list[int]:
        if self._engine.dist_backend is None:
            return flags
        votes = torch.stack([torch.as_tensor(flag).to(self._engine.device, torch.int32) for flag in flags])
        dist.all_reduce(votes, group=self._engine.seq_data_parallel_group)
        return votes.tolist()


def tensor_slots(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Each parameter and buffer by name, as its owner and key: the object itself may yet be replaced."""
    return {
        f"{prefix}.{key}".lstrip("."): (module, key)
        for prefix, module in root.named_modules()
        for key, tensor in (*module._parameters.items(), *module._buffers.items()) if tensor is not None
    }


def list_names(names: list[str]) -> str:
    """The first few, for an error message."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
