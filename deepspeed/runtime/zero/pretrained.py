# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers from_pretrained call build its model without weights, and then load it into shards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.config_input import precision_is_auto, read_config
from deepspeed.runtime.hf_internals import loading, names, own_loader, patterns, quantizers, shard_loading
from deepspeed.runtime.zero import working_set
from deepspeed.runtime.zero.deferred import Deferrer
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.runtime.zero.pretrained_weights import PretrainedWeights, without_garbage_collection
from deepspeed.runtime.zero.torch_calls import remove_mode
from deepspeed.runtime.zero.utils import is_zero_param

_ADVICE = ("Every rank must call from_pretrained, and find the model. Put its folder on every node or on shared "
           "storage, or use a hub name.")


class PretrainedLoader:
    """Serves both a from_pretrained inside a zero.Init, and the zero.Init that one with an HfDeepSpeedConfig makes.

    Args:
        init: the zero.Init.
        block: its Block.
        dtype_is_open: it was given no dtype and no config, so the dtype is from_pretrained's to choose.
    """

    def __init__(self, init: Any, block: Any, dtype_is_open: bool) -> None:
        self._init, self._block = init, block
        self._dtype_is_open = dtype_is_open
        self._made_by_from_pretrained = loading.is_called_by_from_pretrained()
        self._weights = PretrainedWeights(lambda: init, in_block=not self._made_by_from_pretrained)
        self._undo = ExitStack()
        self._loading = False
        # Set while what is being built is about to be overwritten.
        self.deferrer: Deferrer | None = None

    def read_precision(self, config: Any) -> None:
        """A precision of "auto" leaves the dtype open too, except on NVMe, where shards cannot be cast later."""
        if precision_is_auto(read_config(config)) and self._init.remote_device != OffloadDeviceEnum.nvme:
            self._dtype_is_open = True

    def attach(self, new_class: type | None = None) -> None:
        """Call when the block starts, and for each Module class defined in it: transformers may be imported there."""
        base_class = names.model_base_class() if new_class is None else new_class
        if base_class is not None and loading.is_model_base_class(base_class) and not self._made_by_from_pretrained:
            self._undo.enter_context(loading.wrap_from_pretrained(base_class, self._wrap))

    def detach(self) -> None:
        self._undo.close()

    def enter_block(self, scope: ExitStack) -> None:
        if self._made_by_from_pretrained and not self._init.quantized_initialization:
            # The weights are loaded after this block, and nothing of ours runs in between.
            scope.enter_context(shard_loading.until_loaded(self._weights))
            scope.enter_context(self._before_weights())

    def _before_weights(self) -> Any:
        """A context for the model's constructor. ZeRO-Inference quantizes each whole weight as torch loads it."""
        if self._init.quantized_initialization:
            return ExitStack()
        if shard_loading.missing_hook():
            return shard_loading.constructing_for_own_loader(self._weights)
        return self._expecting_checkpoint()

    def _wrap(self, from_pretrained: Callable) -> Callable:

        @functools.wraps(from_pretrained)
        def load(*args: Any, **kwargs: Any) -> Any:
            # A model's constructor may load a part of itself.
            if self._loading:
                return from_pretrained(*args, **kwargs)
            obstacle = self._obstacle()
            self._block.meta_modules.shard()
            # Only the constructor runs under zero.Init's patches. They would round what the loader computes.
            with mock.patch.object(self, "_loading", True), self._block.switched(on=False):
                with self._loading_whole(obstacle) if obstacle else self._loading_into_shards():
                    result = from_pretrained(*args, **kwargs)
                model = result[0] if isinstance(result, tuple) else result
                if obstacle and not getattr(model, "is_quantized", False):
                    self._weights.shard_the_rest(model, None if self._dtype_is_open else self._init.dtype)
            for param in filter(is_zero_param, model.parameters()):
                vars(param).setdefault("ds_dtype_is_open", self._dtype_is_open)
            return result

        return load

    def _obstacle(self) -> str | None:
        """The name for lack of which the model cannot be built in shards."""
        missing = names.first_missing(loading.ROUTE_HOOKS)
        # transformers' own loader fills only rank 0's group.
        in_groups = self._init.dp_world_size != dist.get_world_size()
        if self._init.quantized_initialization:
            if in_groups:
                raise ValueError("from_pretrained cannot load into this zero.Init, whose data_parallel_group is not "
                                 "the whole world: transformers' own loader is in use, which fills only rank 0's "
                                 "group. Load the model first and pass it as zero.Init(module=model).")
            if missing:
                raise names.gone(missing)
            return None
        return missing or (shard_loading.missing_hook() if in_groups else None)

    @contextmanager
    def _loading_whole(self, obstacle: str) -> Iterator[None]:
        with loading.told_of_zero3(False):
            if loading.is_zero3() and self._init.dp_world_size != dist.get_world_size():
                raise ValueError("With an HfDeepSpeedConfig, this transformers fills only rank 0's "
                                 "data_parallel_group. Make the HfDeepSpeedConfig after the zero.Init block.")
            names.doing_without(obstacle, "each rank loads the whole model in zero.Init, and then keeps its shard")
            with self._weights.failing_together():
                yield

    @contextmanager
    def _loading_into_shards(self) -> Iterator[None]:
        quantizes = self._init.quantized_initialization
        loader = own_loader.sharing_errors() if quantizes else shard_loading.installed(self._weights)
        with loading.zero3_route(construct_in=self._constructing), loader:
            with loading.bad_files_left_to_the_loader():
                yield

    @contextmanager
    def _constructing(self) -> Iterator[None]:
        init = self._init
        if init.patched:
            yield
            return
        # transformers has made the dtype that it chose the default.
        init_dtype, chosen_dtype = init.dtype, torch.get_default_dtype()
        if self._dtype_is_open:
            init.dtype = chosen_dtype
        torch.set_default_dtype(init.dtype)
        try:
            with self._block.switched(on=True):
                with self._before_weights():
                    yield
                self._block.meta_modules.shard()
        finally:
            torch.set_default_dtype(chosen_dtype)
            init.dtype = init_dtype

    @contextmanager
    def _expecting_checkpoint(self) -> Iterator[None]:
        # A rank that could not find the model has raised by now, and one that has to download it is late.
        self._block.barrier.wait(_ADVICE, first_rank_may_lead=True, meanwhile=working_set.serve_if_asked)
        self.deferrer = deferrer = Deferrer().__enter__()
        try:
            with without_garbage_collection():
                patterns.build_conversion_table()
                yield
        finally:
            self.deferrer = None
            remove_mode(deferrer)


def _await_quantized_weights() -> None:
    if deepspeed.zero.partition_parameters.top_level_context is None:
        # The config is read now, since the loader hides it from transformers.
        make_init = functools.partial(deepspeed.zero.Init, config_dict_or_path=loading.live_config())
        shard_loading.await_quantized(PretrainedWeights(make_init, in_block=False, needs_no_engine=True))


quantizers.on_construction(_await_quantized_weights)
