# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ordinary PyTorch code use sharded parameters: each is gathered when touched, and soon sharded again.

Gathering takes all ranks, but code such as `if rank == 0` touches a parameter on only some. So every collective of
zero.Init starts with a negotiation, in which ranks that need nothing serve those that do. As everywhere in zero.Init,
rank 0's values are the ones that are kept.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

import deepspeed
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.utils import view_as_uint8
from deepspeed.runtime.zero.sharding import shards
from deepspeed.runtime.zero.sharding.torch_calls import (Access, access_of, call_across_dtypes, modes_off, name_of,
                                                         remove_mode, tensors_in)
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter
from deepspeed.runtime.zero.utils import is_quantized_partition
from deepspeed.utils import logger
from deepspeed.utils.patching import Patch

# A weight and its bias are often used in turns.
_MAX_GATHERED = 2
_NO_REQUEST = 2**62
# Seconds of waiting for the other ranks, until they are asked through the store, and until a warning.
_ASK_AFTER, _WARN_AFTER = 1, 45

_current: "WorkingSet | None" = None


class _Registry:
    """The sharded parameters of one process group, by their serial numbers. It outlasts any one zero.Init."""

    def __init__(self) -> None:
        self.params: weakref.WeakValueDictionary[int, ZeroParameter] = weakref.WeakValueDictionary()
        # Those that all ranks have are even, so that a rank-local one does not shift them.
        self.serials = {False: itertools.count(0, 2), True: itertools.count(1, 2)}


@functools.cache
def _registry(_group: ProcessGroup) -> _Registry:
    return _Registry()


def register(param: ZeroParameter, *, rank_local: bool = False) -> None:
    """Number a parameter alike on all ranks of its group. A `rank_local` one may exist on this rank only."""
    registry = _registry(param.ds_process_group)
    param.ds_serial = next(registry.serials[rank_local])
    registry.params[param.ds_serial] = param


def broadcast_from_rank_0(tensor: torch.Tensor, group: ProcessGroup) -> None:
    """A collective, in place, from the first rank of `group`. It goes as bytes, since back ends lack some dtypes."""
    dist.broadcast(view_as_uint8(tensor), dist.get_global_rank(group, 0), group)


def manages(param: torch.Tensor) -> TypeGuard[ZeroParameter]:
    """Whether a working set is active, and gathers `param` when it is touched.

    An engine gathers its parameters itself, and the INT4 ones of ZeRO-Inference do not hold their values.
    """
    attributes = vars(param)
    return (_current is not None and "ds_serial" in attributes and "ds_engine" not in attributes
            and "weight_quantized" not in attributes)


@contextmanager
def activate(group: ProcessGroup) -> Iterator["WorkingSet"]:
    """A context in which parameters are gathered on touch. It may be nested. Its end is a collective of `group`."""
    working_set, is_new = _current or WorkingSet(group), _current is None
    with working_set.installed() if is_new else nullcontext():
        yield working_set
        working_set.reshard(everything=is_new)


def serve_requests() -> None:
    """For a rank that waits for the others outside a negotiation."""
    if _current is not None:
        _current.serve_requests()


@contextmanager
def paused() -> Iterator[None]:
    """A context or decorator for code that means the placeholder: nothing is gathered in it."""
    with nullcontext() if _current is None else modes_off():
        yield


def engine_params_gathered(module: nn.Module) -> AbstractContextManager:
    """A context in which the module's own parameters that an engine owns are whole. A collective if it has any."""
    owned = [param for param in module.parameters(recurse=False) if hasattr(param, "ds_engine")]
    return deepspeed.zero.GatheredParameters(itertools.filterfalse(shards.is_gathered_by_user, owned), 0)


@contextmanager
def collective(params: Collection[ZeroParameter]) -> Iterator[None]:
    """For DeepSpeed's own collectives on `params`, which leave the working set first."""
    if _current is None or _current.in_collective or not any(map(_current.shares_group, params)):
        yield
        return
    with modes_off(), Patch(_current, in_collective=True):
        _current.synchronize()
        _current.release(params)
        yield


class WorkingSet(TorchFunctionMode):
    """The few parameters that are whole for now. It is the same on all ranks."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__()
        self._group = group
        self._gathered: dict[int, ZeroParameter] = {}
        self._flags, self._negotiations = StoreBarrier("gathering", group), 0
        # The parameter behind each placeholder that state_dict() has returned.
        self._state_dict_entries = WeakIdKeyDictionary()
        self.in_collective = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A context in which this is the active one. At its end, also after an error, torch is as it was."""
        global _current
        with ExitStack() as undo:
            undo.enter_context(Patch(nn.Module, _save_to_state_dict=self._tracking_state_dict()))
            undo.enter_context(Patch(nn.Parameter, __new__=self._new_parameter()))
            undo.enter_context(Patch(torch.distributed, barrier=self._barrier()))
            _current = self.__enter__()
            try:
                yield
            finally:
                _current = None
                remove_mode(self)
                # Some are left after an error, when the other ranks may be anywhere.
                while self._gathered:
                    _shard_again(self._gathered.popitem()[1], from_rank_0=False)

    def shares_group(self, param: ZeroParameter) -> bool:
        """Whether `param` is sharded over this working set's group, and has no engine."""
        return not hasattr(param, "ds_engine") and getattr(param, "ds_process_group", None) is self._group

    def reshard(self, everything: bool = False) -> None:
        """A collective. Shards all that is not in use, or with `everything` all."""
        with modes_off():
            self.synchronize()
            self.release(list(self._gathered.values()) if everything else ())

    def synchronize(self) -> None:
        """A collective. Serves other ranks' requests until all have come."""
        while self._negotiate(None, ()):
            pass

    def serve_requests(self) -> None:
        """Join one negotiation if another rank has asked for it through the store."""
        if self._flags.has_flag(self._negotiations):
            with modes_off():
                self._negotiate(None, ())

    def release(self, params: Iterable[ZeroParameter]) -> None:
        """Shard those of `params` that are gathered here, with rank 0's values. A collective if there are any."""
        for param in params:
            if self._gathered.get(serial := getattr(param, "ds_serial", -1)) is param:
                _shard_again(self._gathered.pop(serial), from_rank_0=True)

    def __torch_function__(self,
                           function: Callable,
                           types: tuple[type, ...],
                           args: tuple = (),
                           kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if (access := access_of(function)) is Access.NOTHING:
            return function(*args, **kwargs)
        params = [param for param in map(self._resolve, tensors_in((*args, *kwargs.values()))) if manages(param)]
        if not params:
            return call_across_dtypes(function, args, kwargs)
        if access is Access.IDENTITY and (shards.is_placeholder(params[0]) or params[0].ds_serial in self._gathered):
            return id(params[0])
        if access is Access.SHAPE:
            args, kwargs = tree_map(self._shape_only, (args, kwargs))
            return function(*args, **kwargs)
        if args and shards.is_placeholder(args[0]) and _changes_nothing(function, access, args, kwargs):
            return args[0]
        self._gather(params)
        args, kwargs = tree_map(self._with_values, (args, kwargs))
        if name_of(function) == "data.__set__" and _keeps_its_dtype(*args):
            args = (args[0], args[1].to(args[0].dtype))
        return call_across_dtypes(function, args, kwargs)

    def _gather(self, params: list[ZeroParameter]) -> None:
        with modes_off(), Patch(self, in_collective=True):
            for param in params:
                if shards.is_placeholder(param) and not self.shares_group(param):
                    raise RuntimeError("This zero.Init uses a parameter that was sharded over another process group. "
                                       "Do so inside deepspeed.zero.GatheredParameters.")
                while shards.is_placeholder(param):
                    self._negotiate(param, params)

    def _negotiate(self, wanted: ZeroParameter | None, in_use: Collection[ZeroParameter]) -> bool:
        """Gather one parameter that some rank wants, and make room for it. Returns whether there was one."""
        gathered, used = list(self._gathered.values()), set(map(id, in_use))
        # The oldest goes first, since a rank that is behind has not built the newer ones.
        request = [-_NO_REQUEST if wanted is None else -wanted.ds_serial]
        for param in gathered:
            request += [id(param) in used or _has_alias(param), param.numel(), -param.numel()]
        votes = torch.tensor(request, dtype=torch.int64, device=get_accelerator().current_device_name())
        with nullcontext() if wanted is None else self._watchdog(wanted):
            dist.all_reduce(votes, op=dist.ReduceOp.MAX, group=self._group)
            choice, *states = votes.tolist()
        serial, self._negotiations = -choice, self._negotiations + 1
        if any(most != -least for most, least in zip(states[1::3], states[2::3], strict=True)):
            raise RuntimeError("The ranks gave a sharded parameter different sizes. Resize it alike on every rank.")
        idle = [param for param, busy in zip(gathered, states[::3], strict=True) if not busy]
        self.release(idle if serial == _NO_REQUEST else idle[:max(0, len(gathered) + 1 - _MAX_GATHERED)])
        if serial != _NO_REQUEST:
            param = self._gathered[serial] = _registry(self._group).params[serial]
            with Patch(self, in_collective=True):
                param.all_gather()
        return serial != _NO_REQUEST

    @contextmanager
    def _watchdog(self, param: ZeroParameter) -> Iterator[None]:
        served, number = threading.Event(), self._negotiations

        def watch() -> None:
            if not served.wait(_ASK_AFTER):
                self._flags.set_flag(number)
            if not served.wait(_WARN_AFTER):
                logger.warning(
                    f"Rank {dist.get_rank()} uses a sharded parameter of shape {tuple(param.ds_shape)} inside "
                    "zero.Init, and waits for the other ranks. If they are in a collective of the script's, "
                    "move that out of the block, or use the parameter on every rank.")

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            served.set()

    def _barrier(self) -> Callable:
        """What scripts put after `if rank == 0`."""
        barrier: Callable = torch.distributed.barrier

        @functools.wraps(barrier)
        def reshard_first(group: ProcessGroup | None = None, *args: object, **kwargs: object) -> Any:
            if _current is self and (group or dist.get_world_group()) is self._group:
                self.reshard()
            return barrier(group, *args, **kwargs)

        return reshard_first

    def _tracking_state_dict(self) -> Callable:
        """A state dict would otherwise hold the whole model, and be a collective."""
        save = nn.Module._save_to_state_dict

        def save_and_track(module: nn.Module, destination: dict, prefix: str, keep_vars: bool) -> None:
            with modes_off():
                save(module, destination, prefix, keep_vars)
            for key, param in module._parameters.items():
                if shards.is_placeholder(param) and manages(param) and not keep_vars:
                    self._state_dict_entries[destination[prefix + key]] = param

        return save_and_track

    def _new_parameter(self) -> staticmethod:
        """The one use of a tensor that torch does not show to a mode."""
        new = nn.Parameter.__new__

        def new_parameter(cls: type[nn.Parameter],
                          data: torch.Tensor | None = None,
                          *args: object,
                          **kwargs: object) -> nn.Parameter:
            if torch.is_tensor(data) and manages(self._resolve(data)):
                data = data.detach()
            return new(cls, data, *args, **kwargs)

        return staticmethod(functools.wraps(new)(new_parameter))

    def _resolve(self, tensor: torch.Tensor) -> torch.Tensor:
        """The parameter that an entry of a state dict stands for. Any other tensor stands for itself."""
        return self._state_dict_entries.get(tensor, tensor) if self._state_dict_entries else tensor

    def _with_values(self, leaf: object) -> object:
        return param.detach() if torch.is_tensor(leaf) and (param := self._resolve(leaf)) is not leaf else leaf

    def _shape_only(self, leaf: object) -> object:
        if not (torch.is_tensor(leaf) and manages(param := self._resolve(leaf))):
            return leaf
        return torch.empty(param.ds_shape, dtype=param.dtype, device="meta") if shards.is_placeholder(param) else param


def _changes_nothing(function: Callable, access: Access, args: tuple, kwargs: dict) -> bool:
    """As in module.to(device) where it already is."""
    if name_of(function) == "data.__set__":
        return args[1] is args[0]
    return access is Access.VALUES_UNLESS_SAME and function(*args, **kwargs) is args[0]


def _keeps_its_dtype(param: torch.Tensor, values: torch.Tensor) -> bool:
    return (manages(param) and param.is_floating_point() and values.is_floating_point()
            and deepspeed.zero.DeepSpeedTensorOverride.dtype in (param.ds_init.tensor_overrides or ()))


def _has_alias(param: ZeroParameter) -> bool:
    """A view or a .data that the program still holds, through which it may yet write."""
    # The parameter and the storage object that is made here are two users.
    return param.numel() > 0 and torch._C._storage_Use_Count(param.untyped_storage()._cdata) > 2


def _shard_again(param: ZeroParameter, from_rank_0: bool) -> None:
    if shards.is_placeholder(param):
        return
    param.data = param.data.to(param.ds_init.local_device).contiguous()
    retyped = param.dtype != param.ds_tensor.dtype and not is_quantized_partition(param.ds_tensor)
    if retyped or param.shape != param.ds_shape:
        param.ds_init._convert_to_deepspeed_param(param)
    if from_rank_0:
        broadcast_from_rank_0(param.data, param.ds_process_group)
    param.partition(has_been_updated=True)
