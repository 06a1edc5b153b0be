# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A back end with NCCL's rules, over gloo.

It sits below torch.distributed, in the dispatcher, so it also sees object collectives and functional ones. It serves
the simulated device alone, and so torch itself refuses a tensor on the host.
"""

import collections
import contextlib
import functools
import os
import warnings

import torch
from torch.distributed import ProcessGroup, ProcessGroupGloo, ReduceOp, Work
from torch.utils._pytree import tree_leaves, tree_map_only

from . import BACKEND, DEVICE

# Each of c10d's operators, by the call that users know.
_CALLS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "barrier": "barrier",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "gather_": "gather",
    "scatter_": "scatter",
    "send": "send",
    "recv_": "recv",
}
# NCCL makes these from sends and receives, whose buffers it allocates at the first one between two ranks.
POINT_TO_POINT = ("all_to_all", "gather", "scatter", "send", "recv")
# NCCL copies these lists through a flat buffer of its own.
_MAY_BE_STRIDED = {("allgather_", "output_tensors"), ("reduce_scatter_", "input_tensors")}
_MISSING_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_MISSING_REDUCTIONS = [int(op) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)]
_EXCHANGE_TAG = 2**20

_kernels = torch.library.Library("c10d", "IMPL")
_host_groups = {}
_counters = []


@contextlib.contextmanager
def counted_calls():
    """Yields a Counter of this rank's calls, by names such as "all_gather" and "send"."""
    _counters.append(calls := collections.Counter())
    try:
        yield calls
    finally:
        _counters.pop()


def _new_backend(store, rank, size, timeout):
    gloo, group = ProcessGroupGloo(store, rank, size, timeout), ProcessGroup(store, rank, size)
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, gloo)
    _host_groups[gloo] = group
    return gloo


def _check(name, argument, tensor):
    call, mine = _CALLS[name], torch.device(DEVICE, int(os.environ.get("LOCAL_RANK", torch.distributed.get_rank())))
    if tensor.device.type != DEVICE:
        raise RuntimeError(f"{call} got a tensor on the {tensor.device.type}.")
    if tensor.device != mine:
        raise RuntimeError(f"{call} runs on {tensor.device}, and this rank's device is {mine}. NCCL would find two "
                           "ranks on one GPU. Call set_device first.")
    if not tensor.is_contiguous() and (name, argument) not in _MAY_BE_STRIDED:
        raise ValueError(f"{call} got a tensor that is not contiguous.")
    if tensor.dtype in _MISSING_DTYPES:
        raise TypeError(f"{call} got {tensor.dtype}, which NCCL does not have.")


def _on_host(tensor):
    return torch.ops.simulated.on_host(tensor) if tensor.numel() else torch.empty_like(tensor, device="cpu")


def _exchange(group, outputs, inputs):
    """Older gloo has no all-to-all of lists."""
    rank = group.rank()
    outputs[rank].copy_(inputs[rank])
    peers = [peer for peer in range(group.size()) if peer != rank]
    works = [group.recv([outputs[peer]], peer, _EXCHANGE_TAG) for peer in peers]
    works += [group.send([inputs[peer]], peer, _EXCHANGE_TAG) for peer in peers]
    for work in works:
        work.wait()
    options = torch.distributed.distributed_c10d.BarrierOptions()
    options.device = torch.device("cpu")
    (done := group.barrier(options)).wait()
    return done


def _run(name, *values):
    operator = getattr(torch.ops.c10d, name).default
    given = dict(zip((formal.name for formal in operator._schema.arguments), values, strict=False))
    # DeepSpeed gives init_process_group the rank's device, which NCCL then uses for barriers.
    for argument, value in given.items() if name != "barrier" else ():
        for tensor in filter(torch.is_tensor, tree_leaves(value)):
            _check(name, argument, tensor)
    if "reduce_op" in given and given["reduce_op"].op() in _MISSING_REDUCTIONS:
        raise ValueError(f"{_CALLS[name]} got a bitwise reduction, which NCCL does not have.")
    for calls in _counters:
        calls[_CALLS[name]] += 1

    gloo = ProcessGroup.unbox(given["process_group"])._get_backend(torch.device(DEVICE))
    on_host = tree_map_only(torch.Tensor, _on_host, dict(given, process_group=_host_groups[gloo].boxed()))
    if name == "alltoall_":
        return values[0], _exchange(_host_groups[gloo], on_host["output_tensors"], on_host["input_tensors"]).boxed()
    result = operator(*on_host.values())
    work = result[-1] if isinstance(result, tuple) else result
    # A send may have to wait for a receive that the peer starts after its own send.
    if name not in ("send", "recv_"):
        Work.unbox(work).wait()
    return (values[0], work) if isinstance(result, tuple) else work


def register():
    torch.distributed.Backend.register_backend(BACKEND, _new_backend, devices=[DEVICE])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _CALLS:
            _kernels.impl(name, functools.partial(_run, name), "PrivateUse1")
