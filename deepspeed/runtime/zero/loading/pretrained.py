# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers from_pretrained call build its model without weights, and then load it into shards."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

import deepspeed
from deepspeed import comm as dist
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.config_input import precision_is_auto, read_config
from deepspeed.runtime.hf_internals import loading, names, quantizers, shard_loading, stock_loader
from deepspeed.runtime.zero.loading.deferred import DeferredAllocation
from deepspeed.runtime.zero.loading.pretrained_weights import PretrainedWeights, without_garbage_collection
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.runtime.zero.sharding import working_set
from deepspeed.runtime.zero.sharding.torch_calls import remove_mode
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init

_HINT = ("Every rank must call from_pretrained, and find the model. Put its folder on every node or on shared "
         "storage, or use a hub name.")


class PretrainedLoader:
    """Serves both a from_pretrained inside a zero.Init, and the zero.Init that one with an HfDeepSpeedConfig makes.

    Args:
        dtype_is_auto: `init` was given no dtype and no config, so the dtype is from_pretrained's to choose.
    """

    def __init__(self, init: "Init", dtype_is_auto: bool) -> None:
        self._init = init
        self._dtype_is_auto = dtype_is_auto
        self._made_by_from_pretrained = loading.is_called_by_from_pretrained()
        self._weights = PretrainedWeights(lambda: init, in_user_init=not self._made_by_from_pretrained)
        self._undo = ExitStack()
        self._loading = False
        # Set while what is being built is about to be overwritten.
        self.deferred_allocation: DeferredAllocation | None = None

    def read_precision(self, config: dict | str | os.PathLike) -> None:
        """A precision of "auto" leaves the dtype open too, except on NVMe, where shards cannot be cast later."""
        if precision_is_auto(read_config(config)) and self._init.remote_device != OffloadDeviceEnum.nvme:
            self._dtype_is_auto = True

    def attach(self, new_class: type | None = None) -> None:
        """Call when the block starts, and for each Module class defined in it: transformers may be imported there."""
        base_class = names.model_base_class() if new_class is None else new_class
        if base_class is not None and loading.is_model_base_class(base_class) and not self._made_by_from_pretrained:
            self._undo.enter_context(loading.wrap_from_pretrained(base_class, self._wrap))

    def detach(self) -> None:
        """Undo attach()."""
        self._undo.close()

    def on_resume(self, scope: ExitStack, barrier: StoreBarrier) -> None:
        """Call when the block starts or resumes. `scope` ends with it, and `barrier` tells of ranks that failed."""
        self._barrier = barrier
        if self._made_by_from_pretrained and not self._init.quantized_initialization:
            # The weights are loaded after this block, and nothing of ours runs in between.
            scope.enter_context(shard_loading.install_until_loaded(self._weights))
            scope.enter_context(self._before_weights())

    def _before_weights(self) -> AbstractContextManager:
        """A context for the model's constructor. ZeRO-Inference quantizes each whole weight as torch loads it."""
        if self._init.quantized_initialization:
            return nullcontext()
        if shard_loading.missing_hook():
            return shard_loading.constructing_for_stock_loader(self._weights)
        return self._expecting_checkpoint()

    def _wrap(self, from_pretrained: Callable) -> Callable:

        @functools.wraps(from_pretrained)
        def load(*args: object, **kwargs: object) -> Any:
            # A model's constructor may load a part of itself.
            if self._loading:
                return from_pretrained(*args, **kwargs)
            missing_hook = self._missing_hook()
            self._init.meta_modules.shard()
            # Only the constructor runs under zero.Init's patches. They would round what the loader computes.
            with Patch(self, _loading=True), self._init_patches(on=False):
                with self._loading_whole(missing_hook) if missing_hook else self._loading_into_shards():
                    result = from_pretrained(*args, **kwargs)
                model = result[0] if isinstance(result, tuple) else result
                if missing_hook and not getattr(model, "is_quantized", False):
                    self._weights.shard_remaining(model, None if self._dtype_is_auto else self._init.dtype)
            for param in filter(is_zero_param, model.parameters()):
                vars(param).setdefault("ds_dtype_is_auto", self._dtype_is_auto)
            return result

        return load

    @contextmanager
    def _init_patches(self, on: bool) -> Iterator[None]:
        """Whether modules are sharded, and constructors changed. It is quicker than patching every class anew."""
        self._set_patched(on)
        try:
            yield
        finally:
            self._set_patched(not on)

    def _set_patched(self, on: bool) -> None:
        init = self._init
        init.patched = on
        if init.tensor_overrides:
            init._add_tensor_creation_wrappers() if on else init._remove_tensor_creation_wrappers()

    def _missing_hook(self) -> str | None:
        """The name for lack of which the model cannot be built in shards."""
        missing = names.first_missing(loading.ZERO3_PATH_HOOKS)
        # transformers' own loader fills only rank 0's group.
        in_groups = self._init.dp_world_size != dist.get_world_size()
        if self._init.quantized_initialization:
            if in_groups:
                raise ValueError("from_pretrained cannot load into this zero.Init, whose data_parallel_group is not "
                                 "the whole world: transformers' own loader is in use, which fills only rank 0's "
                                 "group. Load the model first and pass it as zero.Init(module=model).")
            if missing:
                raise names.missing_name_error(missing)
            return None
        return missing or (shard_loading.missing_hook() if in_groups else None)

    @contextmanager
    def _loading_whole(self, missing_hook: str) -> Iterator[None]:
        with loading.override_zero3_flag(False):
            if loading.is_zero3() and self._init.dp_world_size != dist.get_world_size():
                raise ValueError("With an HfDeepSpeedConfig, this transformers fills only rank 0's "
                                 "data_parallel_group. Make the HfDeepSpeedConfig after the zero.Init block.")
            names.warn_fallback(missing_hook, "each rank loads the whole model in zero.Init, and then keeps its shard")
            with self._weights.propagate_errors():
                yield

    @contextmanager
    def _loading_into_shards(self) -> Iterator[None]:
        quantizes = self._init.quantized_initialization
        loader = stock_loader.broadcast_load_errors() if quantizes else shard_loading.installed(self._weights)
        with loading.force_zero3_path(construct_in=self._constructing), loader:
            with loading.defer_file_errors():
                yield

    @contextmanager
    def _constructing(self) -> Iterator[None]:
        init = self._init
        if init.patched:
            yield
            return
        # transformers has made the dtype that it chose the default.
        init_dtype, chosen_dtype = init.dtype, torch.get_default_dtype()
        if self._dtype_is_auto:
            init.dtype = chosen_dtype
        torch.set_default_dtype(init.dtype)
        try:
            with self._init_patches(on=True):
                with self._before_weights():
                    yield
                self._init.meta_modules.shard()
        finally:
            torch.set_default_dtype(chosen_dtype)
            init.dtype = init_dtype

    @contextmanager
    def _expecting_checkpoint(self) -> Iterator[None]:
        # A rank that could not find the model has raised by now, and one that has to download it is late.
        self._barrier.wait(_HINT, fail_if_alone=False, on_poll=working_set.serve_requests)
        self.deferred_allocation = deferred_allocation = DeferredAllocation().__enter__()
        try:
            with without_garbage_collection():
                yield
        finally:
            self.deferred_allocation = None
            remove_mode(deferred_allocation)


def _loader_for_quantized() -> AbstractContextManager:
    if deepspeed.zero.partition_parameters.top_level_context is not None:
        return nullcontext()
    if missing := shard_loading.missing_hook():
        names.warn_fallback(missing, "each rank loads the whole of a quantized model")
        return nullcontext()
    # The config is read now, since the loader hides it from transformers.
    make_init = functools.partial(deepspeed.zero.Init, config_dict_or_path=loading.live_config())
    return shard_loading.install_until_loaded(PretrainedWeights(make_init, in_user_init=False, needs_no_engine=True))


quantizers.around_preprocessing(_loader_for_quantized)
