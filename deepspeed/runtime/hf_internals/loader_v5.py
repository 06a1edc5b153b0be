# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""transformers 5's ordinary loader, with its renames, conversions and report, run on tensors that are not read yet.

Its ZeRO-3 loader has none of those, and sends every weight from rank 0.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from deepspeed.runtime.zero.utils import is_zero_param

from . import patterns
from .loading import is_sharded_load, refuse_mismatches, size_mismatch, told_of_zero3
from .names import MODELING

_CORE = "transformers.core_model_loading"
HOOKS = {
    (MODELING, "PreTrainedModel._load_pretrained_model"): "model state_dict checkpoint_files load_config",
    (MODELING, "PreTrainedModel._finalize_model_loading"): "model load_config loading_info",
    (MODELING, "PreTrainedModel._initialize_missing_keys"): "self",
    (_CORE, "convert_and_load_state_dict_in_model"): "model state_dict load_config disk_offload_index",
    (_CORE, "set_param_for_module"): "model target_name param_value loading_info",
    (_CORE, "WeightConverter.materialize_tensors"): "self",
}


def replacements(base: Any, weights: Any, when_done: Callable[[], None]) -> dict[str, Any]:
    """For methods of `base`, which is PreTrainedModel."""
    load, finalize = base._load_pretrained_model, base._finalize_model_loading

    @functools.wraps(load)
    def load_shards(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any,
                    **kwargs: Any) -> Any:
        if not is_sharded_load(model, load_config.is_quantized):
            return load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        try:
            return _load(weights, model, state_dict, checkpoint_files, load_config)
        except BaseException:
            when_done()
            raise

    @functools.wraps(finalize)
    def finalize_shards(model: Any, load_config: Any, loading_info: Any) -> Any:
        try:
            is_ours = is_sharded_load(model, load_config.is_quantized)
            with _finalizing(weights, model, loading_info) if is_ours else ExitStack():
                return finalize(model, load_config, loading_info)
        finally:
            when_done()

    return dict(_load_pretrained_model=staticmethod(load_shards),
                _finalize_model_loading=staticmethod(finalize_shards))


@dataclass
class _Unread:
    """What transformers does to a checkpoint's tensor before it converts or places it, done to none."""
    tensor: Any
    dtype: torch.dtype | None = None

    def __getitem__(self, _everything: Any) -> "_Unread":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "_Unread":
        return replace(self, dtype=dtype or self.dtype)

    def read(self) -> torch.Tensor:
        return self.tensor.whole().to(dtype=self.dtype)


def _load(weights: Any, model: Any, state_dict: Any, files: Any, load_config: Any) -> Any:
    core = sys.modules[_CORE]
    set_param, collect = core.set_param_for_module, core.WeightConverter.materialize_tensors
    load_file = functools.partial(sys.modules[MODELING].load_state_dict, weights_only=load_config.weights_only)
    converted_from = [None]
    mismatches = []

    def read_for_conversion(converter: Any) -> dict:
        groups = collect(converter)
        converted_from[0] = next(iter(groups.values()))[0].tensor
        return {pattern: [unread.read() for unread in group] for pattern, group in groups.items()}

    def place(model: Any, name: str, value: Any, loading_info: Any, *args: Any) -> None:
        owner, _, key = name.rpartition(".")
        target = getattr(model.get_submodule(owner), key, None)
        is_unread = isinstance(value, _Unread)
        origin: Any = value.tensor if is_unread else converted_from[0]
        shape = origin.outline.shape if is_unread else value.shape
        if torch.is_tensor(target) and shape != target.shape:
            loading_info.mismatched_keys.add((name, shape, target.shape))
            mismatches.append(size_mismatch(name, origin, shape, target.shape))
        elif is_zero_param(target):
            weights.write(target, origin if is_unread else value)
            target._is_hf_initialized = True  # type: ignore[union-attr]
        else:
            value = (value.read() if is_unread else value).to(weights.device)
            return set_param(model, name, value, loading_info, *args)
        loading_info.missing_keys.discard(name)

    with (weights.reading(files, state_dict, load_file) as
          tensors, patterns.compiled_on_use(), mock.patch.object(core, "set_param_for_module", place),
          mock.patch.object(core.WeightConverter, "materialize_tensors", read_for_conversion)):
        unread = {key: _Unread(tensor) for key, tensor in tensors.items()}
        loading_info, offload_index = core.convert_and_load_state_dict_in_model(model, unread, load_config)
        if loading_info.conversion_errors:
            name, error = next(iter(loading_info.conversion_errors.items()))
            folder = load_config.pretrained_model_name_or_path
            raise ValueError(f"{name} cannot be built from the tensors in {folder}. {error}")
        if not load_config.ignore_mismatched_sizes:
            refuse_mismatches(mismatches)
    return loading_info, offload_index


@contextmanager
def _finalizing(weights: Any, model: Any, loading_info: Any) -> Iterator[None]:

    def initialize_missing(*_: Any) -> None:
        # Its ZeRO-3 branches gather all missing parameters at once, and some models' compute on rank 0 alone.
        with told_of_zero3(False):
            model.initialize_weights()

    vars(model)["_initialize_missing_keys"] = initialize_missing
    try:
        with weights.completing(model, loading_info.missing_and_mismatched()), _ComparingShards(weights):
            yield
    finally:
        del vars(model)["_initialize_missing_keys"]


class _ComparingShards(TorchFunctionMode):
    """transformers ties two stored weights only if they are equal, and that can be told without gathering them."""

    def __init__(self, weights: Any) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is torch.equal and len(args) == 2 and all(map(is_zero_param, args)):
            return self._weights.are_equal(*args)
        return function(*args, **(kwargs or {}))
