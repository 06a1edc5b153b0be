# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts the weights of a from_pretrained call into shards. transformers decides which goes where."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

import deepspeed
from deepspeed import comm as dist
from deepspeed.comm.errors import propagate_errors
from deepspeed.runtime.zero.editing import sharded_module
from deepspeed.runtime.zero.loading import deferred
from deepspeed.runtime.zero.loading.shared_checkpoint import CheckpointTensor, SharedCheckpoint
from deepspeed.runtime.zero.loading.stored_tensors import StoredTensor
from deepspeed.runtime.zero.meta import meta_parameters
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.runtime.zero.sharding import shards, working_set
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter, zero_parameters
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Building a model makes enough lasting objects to set off a full collection, which takes longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_free_memory() -> None:
    """glibc keeps freed tensors resident when shards lie between them, which adds up to the whole model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class PretrainedWeights:
    """The half of hf_internals.shard_loading that knows of ZeRO.

    Args:
        find_init: gives the zero.Init. It is called only if something is to be sharded.
        in_user_init: the script has called from_pretrained inside a zero.Init of its own.
        needs_no_engine: 0.20.3 would have left the model whole.
    """

    def __init__(self, find_init: "Callable[[], Init]", in_user_init: bool, needs_no_engine: bool = False) -> None:
        self._find_init, self.in_user_init, self._needs_no_engine = find_init, in_user_init, needs_no_engine

    @functools.cached_property
    def _init(self) -> "Init":
        return self._find_init()

    @property
    def _group(self) -> ProcessGroup:
        return self._init.ds_process_group

    @property
    def device(self) -> torch.device:
        """This rank's own."""
        return self._init.local_device

    @property
    def is_constructing(self) -> bool:
        """Whether a constructor is running under a zero.Init's patches. Asking makes no zero.Init."""
        init = deepspeed.zero.partition_parameters.top_level_context
        return init is not None and init.patched

    @contextmanager
    def open_checkpoint(self, files: list[str] | None, state_dict: dict | None,
                        load_file: Callable[[str], dict]) -> Iterator[Mapping[str, CheckpointTensor]]:
        """A context that gives the checkpoint's tensors by key, unread.

        Its start and end are collectives. The arguments and errors are SharedCheckpoint's.
        """
        meta_parameters.shard_pending_meta_modules()
        with without_garbage_collection():
            checkpoint = SharedCheckpoint(files, state_dict, load_file, self._group)
            with working_set.activate(self._group), checkpoint as tensors:
                yield tensors

    def load_param(self, param: ZeroParameter, tensor: torch.Tensor | CheckpointTensor) -> None:
        """Write this rank's part of `tensor`, which has the full shape. A collective if reading it is one."""
        with working_set.paused():
            shards.overwrite(param, shards.reader_of(tensor) if isinstance(tensor, torch.Tensor) else tensor.reader())
        vars(param).pop("ds_was_meta", None)
        if not isinstance(tensor, StoredTensor):
            release_free_memory()

    def shard_and_load(self, param: nn.Parameter, tensor: torch.Tensor | CheckpointTensor) -> None:
        """Make a ZeRO-3 parameter of one that no zero.Init built, with this rank's part of `tensor`."""
        # Shards on NVMe cannot be cast later.
        is_final = self._init.remote_device == OffloadDeviceEnum.nvme and param.is_floating_point()
        with working_set.paused():
            one = torch.empty((), dtype=self._init.dtype if is_final else param.dtype, device=self.device)
            torch._C._swap_tensor_impl(param, nn.Parameter(one.expand(param.shape), param.requires_grad))
            self._init._convert_to_deepspeed_param(param)
            deepspeed.zero.partition_parameters.free_param(param)
        vars(param)["ds_dtype_is_auto"] = True
        self.load_param(cast(ZeroParameter, param), tensor)

    def shard_on_assignment(self) -> RemovableHandle:
        """A context in which each rank keeps only its part of a parameter that is given to a module."""

        def shard(_module: nn.Module, _name: str, param: nn.Parameter) -> None:
            if not (is_zero_param(param) or param.is_meta):
                self.shard_and_load(param, param.data)

        return nn.modules.module.register_module_parameter_registration_hook(shard)

    def propagate_errors(self) -> AbstractContextManager:
        """A context whose end is a collective, and raises any rank's error on all."""
        return propagate_errors("from_pretrained", self._group)

    @contextmanager
    def gathered(self, model: nn.Module) -> Iterator[None]:
        """A context in which the whole model is gathered, and rank 0's writes are kept. Its ends are collectives."""
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            with self.propagate_errors(), working_set.paused():
                yield

    def shard_remaining(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        """A collective, for what is still whole. Without a `dtype` each parameter keeps its own."""
        params = [param for param in model.parameters() if not is_zero_param(param)]
        with working_set.paused():
            if dtype is not None:
                meta_parameters.init_dtypes.update({param: dtype for param in params if param.is_floating_point()})
                self._init._keep_in_fp32(model)
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    module._buffers[name] = buffer.to(self.device)
        self._init._convert_to_zero_parameters(params, apply_init_dtype=True)
        for param in params:
            vars(param)["ds_dtype_is_auto"] = dtype is None
        sharded_module.install_hooks(model)
        if self._needs_no_engine:
            sharded_module.gather_on_first_forward(model)

    def finalize_on_call(self,
                         owner: object,
                         method: str,
                         model: nn.Module,
                         then: Callable[[], None] = lambda: None) -> None:
        """The next call of `method` may use the parameters as if they were whole, and make new ones."""

        def call(*args: object, **kwargs: object) -> Any:
            patch.remove()
            then()
            with self.finalizing(model, ()):
                result = getattr(owner, method)(*args, **kwargs)
            self.shard_remaining(model)
            return result

        patch = Patch(vars(owner), **{method: call}).install()

    def gather_on_access(self) -> AbstractContextManager:
        """A context for code that uses parameters as if they were whole. All ranks leave it together."""
        return working_set.activate(self._group)

    @contextmanager
    def finalizing(self, model: nn.Module, missing: Collection[str]) -> Iterator[None]:
        """A context, with collectives, in which missing weights are initialised and weights are tied.

        Args:
            missing: the names of the tensors that were not loaded.
        """
        with self.gather_on_access():
            before = set(model.parameters())
            with _ComparingShards(self._are_equal):
                yield
            for param in zero_parameters(model):
                if param.ds_tensor is None:
                    with working_set.collective([param]):
                        deferred.allocate(param)
        # Its reference cycles would keep the shard of a head that has been tied until the next garbage collection.
        for dropped in before.difference(model.parameters()):
            if shards.is_placeholder(dropped):
                vars(dropped).update(ds_tensor=None, ds_secondary_tensor=None)
        for name, buffer in model.named_buffers():
            if name in missing:
                values = buffer.to(self.device).contiguous()
                working_set.broadcast_from_rank_0(values, self._group)
                buffer.copy_(values)

    def _are_equal(self, first: ZeroParameter, second: ZeroParameter) -> bool:
        if is_zero_param(second) and second.ds_tensor is None:
            # Its shape in the checkpoint was another.
            return True
        if not all(shards.is_placeholder(param) and shards.is_in_memory(param) for param in (first, second)):
            return torch.equal(first, second)
        with working_set.collective([first, second]):
            same = first.ds_shape == second.ds_shape and torch.equal(first.ds_tensor,
                                                                     second.ds_tensor.to(first.ds_tensor.device))
            vote = torch.tensor([same], dtype=torch.int32, device=self.device)
            dist.all_reduce(vote, op=dist.ReduceOp.MIN, group=self._group)
            return bool(vote)


class _ComparingShards(TorchFunctionMode):
    """transformers ties two stored weights only if they are equal, and that can be told without gathering them."""

    def __init__(self, are_equal: Callable[[ZeroParameter, ZeroParameter], bool]) -> None:
        super().__init__()
        self._are_equal = are_equal

    def __torch_function__(self,
                           function: Callable,
                           types: tuple[type, ...],
                           args: tuple = (),
                           kwargs: dict | None = None) -> Any:
        if function is torch.equal and len(args) == 2 and all(map(is_zero_param, args)):
            return self._are_equal(*args)
        return function(*args, **(kwargs or {}))
