# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers from_pretrained call build its model without weights, and then load it into shards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from deepspeed import comm as dist
from deepspeed.runtime.config_input import precision_is_auto, read_config
from deepspeed.runtime.hf_internals import loading, names, patterns, shard_loading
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
        if self._made_by_from_pretrained and self._reads_shards():
            # The weights are loaded after this block, and nothing of ours runs in between.
            scope.enter_context(shard_loading.until_loaded(PretrainedWeights(self._init)))
            scope.enter_context(self._expecting_checkpoint())

    def _reads_shards(self) -> bool:
        """ZeRO-Inference quantizes each whole weight as torch loads it."""
        return not self._init.quantized_initialization

    def _wrap(self, from_pretrained: Callable) -> Callable:

        @functools.wraps(from_pretrained)
        def load(*args: Any, **kwargs: Any) -> Any:
            # A model's constructor may load a part of itself.
            if self._loading:
                return from_pretrained(*args, **kwargs)
            with self._loading_into_shards():
                result = from_pretrained(*args, **kwargs)
            model = result[0] if isinstance(result, tuple) else result
            for param in filter(is_zero_param, model.parameters()):
                param.ds_dtype_is_open = self._dtype_is_open
            return result

        return load

    @contextmanager
    def _loading_into_shards(self) -> Iterator[None]:
        if self._reads_shards():
            loader = shard_loading.installed(PretrainedWeights(self._init))
        elif self._init.dp_world_size == dist.get_world_size():
            loader = loading.sharing_errors(_errors_of_rank_0)
        else:
            raise ValueError("from_pretrained cannot load into this zero.Init, whose data_parallel_group is not the "
                             "whole world: transformers' own loader is in use, which fills only rank 0's group. Load "
                             "the model first and pass it as zero.Init(module=model).")
        self._block.meta_modules.shard()
        # Only the constructor runs under zero.Init's patches. They would round what the loader computes.
        self._loading = True
        try:
            with self._block.switched(on=False), loading.zero3_route(construct_in=self._constructing), loader:
                with loading.bad_files_left_to_the_loader():
                    yield
        finally:
            self._loading = False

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
                with self._expecting_checkpoint() if self._reads_shards() else ExitStack():
                    yield
                self._block.meta_modules.shard()
        finally:
            torch.set_default_dtype(chosen_dtype)
            init.dtype = init_dtype

    @contextmanager
    def _expecting_checkpoint(self) -> Iterator[None]:
        # A rank that could not find the model has raised by now, and one that has to download it is late.
        self._block.roll_call.wait(_ADVICE, first_rank_may_lead=True, meanwhile=working_set.serve_if_asked)
        self.deferrer = deferrer = Deferrer().__enter__()
        try:
            with without_garbage_collection():
                patterns.build_conversion_table()
                yield
        finally:
            self.deferrer = None
            remove_mode(deferrer)


def _errors_of_rank_0(errors: list[str]) -> list[str]:
    """Only rank 0 compares the checkpoint with the model, and the others must not go on without it."""
    shared = [errors]
    dist.broadcast_object_list(shared, src=0)
    return shared[0]
