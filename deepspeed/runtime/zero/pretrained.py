# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers from_pretrained call inside zero.Init load into shards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import loading, names
from deepspeed.runtime.config_input import precision_is_auto, read_config
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.runtime.zero.utils import is_zero_param


class PretrainedLoader:
    """Sends from_pretrained down transformers' ZeRO-3 route, with the settings of one zero.Init.

    Left alone, transformers builds on the meta device and then replaces each parameter with a whole one.

    Args:
        init: the zero.Init.
        dtype_is_open: it was given no dtype and no config, so the dtype is from_pretrained's to choose.
    """

    def __init__(self, init: Any, dtype_is_open: bool) -> None:
        self._init = init
        self._dtype_is_open = dtype_is_open
        self._undo = ExitStack()
        self._loading = False

    def read_precision(self, config: Any) -> None:
        """A precision of "auto" leaves the dtype open too, except on NVMe, where shards cannot be cast later."""
        if precision_is_auto(read_config(config)) and self._init.remote_device != OffloadDeviceEnum.nvme:
            self._dtype_is_open = True

    def attach(self, new_class: type | None = None) -> None:
        """Call when the block starts, and for each Module class defined in it: transformers may be imported there."""
        base_class = names.model_base_class() if new_class is None else new_class
        if base_class is not None and loading.is_model_base_class(base_class):
            self._undo.enter_context(loading.wrap_from_pretrained(base_class, self._wrap))

    def detach(self) -> None:
        self._undo.close()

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
        if self._init.dp_world_size != dist.get_world_size():
            raise ValueError("from_pretrained cannot load into a zero.Init whose data_parallel_group is not the whole "
                             "world: transformers reads the checkpoint on rank 0 only, which would leave the other "
                             "groups without weights. Load the model first and pass it as zero.Init(module=model).")
        # Only the constructor runs under zero.Init's patches. They would round what the loader computes.
        self._init.unpatch_init_and_builtins()
        self._loading = True
        try:
            with loading.zero3_loading(construct_in=self._constructing,
                                       share_errors=_errors_of_rank_0,
                                       wrap_tie_check=_with_values):
                yield
        finally:
            self._loading = False
            self._init.patch_init_and_builtins()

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
        init.patch_init_and_builtins()
        try:
            yield
            init.meta_modules.shard()
        finally:
            init.unpatch_init_and_builtins()
            torch.set_default_dtype(chosen_dtype)
            init.dtype = init_dtype


def _errors_of_rank_0(errors: list[str]) -> list[str]:
    """Only rank 0 compares the checkpoint with the model, and the others must not go on without it."""
    shared = [errors]
    dist.broadcast_object_list(shared, src=0)
    return shared[0]


def _with_values(compare: Callable) -> Callable:

    def compare_gathered(*params: torch.Tensor) -> bool:
        with deepspeed.zero.GatheredParameters(params):
            return compare(*params)

    return compare_gathered
