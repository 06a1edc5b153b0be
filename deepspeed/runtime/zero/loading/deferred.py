# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Parameters that get no shard while a checkpoint is on its way, unless something needs one first."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import deepspeed
from deepspeed.runtime.zero.meta import meta_parameters
from deepspeed.runtime.zero.sharding import shards, working_set
from deepspeed.runtime.zero.sharding.torch_calls import Access, access_of, tensors_in
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter

# Of constructors' values, in case the checkpoint lacks their keys. Beyond it each rank keeps a part of its own.
_KEPT_BYTES = 16 << 20


class DeferredAllocation(TorchFunctionMode):
    """Notes the memory that torch.empty returns until something uses it, to tell which parameters have no values."""

    def __init__(self) -> None:
        super().__init__()
        self._untouched: weakref.WeakSet = weakref.WeakSet()
        self._bytes_left = _KEPT_BYTES

    def __torch_function__(self,
                           function: Callable,
                           types: tuple[type, ...],
                           args: tuple = (),
                           kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", None) == "empty":
            with torch._C.DisableTorchFunction():
                self._untouched.add(result.untyped_storage())
        elif access_of(function) not in (Access.NOTHING, Access.SHAPE):
            with torch._C.DisableTorchFunction():
                for tensor in tensors_in((*args, *(kwargs or {}).values())):
                    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                        self._untouched.discard(tensor.untyped_storage())
        return result

    def defer(self, param: ZeroParameter) -> None:
        """In place of the broadcast and partition of a new ZeRO-3 parameter. Untouched memory was never resident."""
        if param.untyped_storage() not in self._untouched:
            if param.nbytes > self._bytes_left:
                return param.partition()
            self._bytes_left -= param.nbytes
            param.ds_initial = param.data
        deepspeed.zero.partition_parameters.free_param(param)


def allocate(param: ZeroParameter) -> None:
    """A collective. Gives a deferred parameter a shard: of rank 0's initial values, or marked as unfilled."""
    if (values := vars(param).get("ds_initial")) is None:
        shards.overwrite(param, meta_parameters.fill_as_unfilled)
        param.ds_was_meta = True
    else:
        values = values.contiguous()
        working_set.broadcast_from_rank_0(values, param.ds_process_group)
        shards.overwrite(param, shards.reader_of(values))
