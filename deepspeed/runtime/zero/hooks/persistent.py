# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gathers the parameters that ZeRO-3 keeps whole between steps."""

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.torch_autocast import has_comm_dtype
from deepspeed.runtime.zero.access import parameter_classes
from deepspeed.runtime.zero.hooks.own_work import on_placeholders
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter

# Above this, a collective's launch costs less than the copies that joining takes.
_SMALL = 2**17


@on_placeholders
def gather(params: list[ZeroParameter]) -> None:
    """A collective. Gathers `params`, with the norms and biases in one all-gather and not in one each."""
    # The joint gather would read a stale secondary copy, or round to autocast's dtype.
    small = [
        param for param in params if param.ds_numel <= _SMALL and shards.is_placeholder(param)
        and shards.is_in_memory(param) and param.ds_secondary_tensor is None and not has_comm_dtype(param)
    ]
    if small:
        small[0].all_gather_coalesced(small).wait()
        # The next forward gathers on a stream that does not wait for the optimizer's writes.
        if not get_accelerator().resolves_data_dependency():
            get_accelerator().synchronize()
    params[0].all_gather(params)
    for param in params:
        parameter_classes.release(param)
