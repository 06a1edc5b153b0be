# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An optimizer's weights and state on NVMe. A checkpoint has their raw files, and empty tensors that name them."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from deepspeed.checkpoint.constants import FP32_FLAT_GROUPS, LOSS_SCALER, OPTIMIZER_STATE_DICT
from deepspeed.runtime.saving import files
from deepspeed.runtime.zero.per_parameter import saved_state
from deepspeed.runtime.zero.utils import ZeRORuntimeException

FOLDER = "offloaded_tensors"


def is_swapped(saved: torch.Tensor) -> bool:
    return not saved.numel() and hasattr(saved, "ds_id")


def read_into(out: torch.Tensor, folder: Path, saved: Any, at: slice, numel: int, dtype: torch.dtype) -> None:
    """Copy a range of the tensor that `saved` stands for, which has `numel` elements of `dtype`."""
    path, values = folder / f"{saved.ds_id}.tensor.swp", out if out.dtype == dtype else out.to(dtype)
    if not numel * dtype.itemsize <= path.stat().st_size < 2 * numel * dtype.itemsize:
        raise ZeRORuntimeException(f"{path} is truncated, or does not hold {numel} numbers of {dtype}.")
    with files.errors_with_path(path, "read"), open(path, "rb") as file:
        file.seek(at.start * dtype.itemsize)
        file.readinto(values.view(torch.uint8).numpy().data)
    out.copy_(values)


class NewSwapFiles:
    """Takes a load's buffers one by one, beside the files of the ZeRO-3 optimizer `zero` until they replace those."""

    def __init__(self, zero: Any) -> None:
        self._zero, self._swapper = zero, zero.optimizer_swapper
        self._folder = Path(self._swapper.swap_folder, ".loading")
        self._written: list[tuple[int, str | None, str]] = []

    def take(self, flat: int, key: str | None, values: torch.Tensor) -> torch.Tensor:
        """Returns what to keep in memory of the state `key`, or of the weights for None."""
        if not self._zero._swappable_optimizer_subgroup(flat):
            return values
        name = "-".join(filter(None, (key, self._zero.fp32_partitioned_groups_flat[flat].ds_id)))
        path, values = self._folder / f"{name}.tensor.swp", values.to(self._zero.master_weights_and_grads_dtype)
        self._folder.mkdir(exist_ok=True)
        with files.errors_with_path(path, "write"), open(path, "wb") as file:
            file.write(values.view(torch.uint8).numpy().data)
            file.truncate(self._swapper._io_aligned_numel(len(values)) * values.itemsize)
        self._written.append((flat, key, name))
        return values.new_empty(0)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def load(self, state: dict, with_states: bool) -> None:
        """In place of the optimizer's load_state_dict. `state` holds what `take` has returned."""
        zero, support = self._zero, self._zero.per_parameter
        for path in self._folder.glob("*.swp"):
            os.replace(path, self._folder.parent / path.name)
        self.remove()
        for master, saved in zip(zero.fp32_partitioned_groups_flat, state[FP32_FLAT_GROUPS], strict=True):
            if saved.numel():
                master.data.copy_(saved)
        if with_states and support is not None:
            saved_state.load(support, state, lambda: self._load_states(state))
        elif with_states:
            self._load_states(state)
        zero.reset_swap_buffers()

    def _load_states(self, state: dict) -> None:
        zero = self._zero
        zero.loss_scaler, zero.dynamic_loss_scale = state[LOSS_SCALER], state["dynamic_loss_scale"]
        zero._set_fp32_optimizer_param_groups()
        zero.optimizer.load_state_dict(state[OPTIMIZER_STATE_DICT])
        zero._clear_fp32_optimizer_param_groups()
        self._swapper.purge_state()
        for flat, key, name in self._written:
            if key is not None:
                master = zero.fp32_partitioned_groups_flat[flat]
                zero.optimizer.state[master][key].ds_id = name
                self._swapper.swap_params_info[master.ds_id].add_state_tensors([zero.optimizer.state[master][key]])
