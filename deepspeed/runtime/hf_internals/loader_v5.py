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

from deepspeed.runtime.zero.utils import is_zero_param

from . import patterns, quantizers
from .loading import is_sharded_load, is_zero3, override_zero3_flag, refuse_mismatches, size_mismatch
from .names import MODELING, Hooks, model_base_class

_CORE = "transformers.core_model_loading"


def hooks() -> Hooks:
    options = "hf_quantizer weights_only ignore_mismatched_sizes pretrained_model_name_or_path".split()
    return dict.fromkeys(((MODELING, f"LoadStateDictConfig.{option}") for option in options), "") | {
        (MODELING, "PreTrainedModel._load_pretrained_model"):
        "model state_dict checkpoint_files load_config",
        (MODELING, f"PreTrainedModel.{_finalizer()}"):
        "model load_config",
        (MODELING, "PreTrainedModel._initialize_missing_keys"):
        "self",
        (MODELING, "PreTrainedModel.initialize_weights"):
        "",
        (MODELING, "load_state_dict"):
        "checkpoint_file",
        (_CORE, "set_param_for_module"):
        "model target_name param_value " + ("mismatch_keys missing_keys" if _is_5_0() else "loading_info"),
        (_CORE, "WeightConverter.materialize_tensors"):
        "self",
    }


def _is_5_0() -> bool:
    """It passes the parts of its report one by one."""
    return hasattr(model_base_class(), "_finalize_load_state_dict")


def _finalizer() -> str:
    return "_finalize_load_state_dict" if _is_5_0() else "_finalize_model_loading"


def replacements(base: Any, weights: Any, when_done: Callable[[], None]) -> dict[str, Any]:
    """For methods of `base`, which is PreTrainedModel."""
    load, finalize = base._load_pretrained_model, getattr(base, _finalizer())

    @functools.wraps(load)
    def load_shards(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any,
                    **kwargs: Any) -> Any:

        def load_from(tensors: Any, files: Any = None) -> Any:
            return load(model, tensors, files, load_config, *args, **kwargs)

        try:
            if (quantizer := load_config.hf_quantizer) is None:
                is_ours = is_sharded_load(model)
            else:
                is_ours = is_zero3() and quantizers.loads_into_shards(quantizer, state_dict, kept_too=weights.in_block)
            if is_ours:
                return _load(weights, load_from, model, state_dict, checkpoint_files, load_config)
            return load_from(state_dict, checkpoint_files)
        except BaseException:
            when_done()
            raise

    @functools.wraps(finalize)
    def finalize_shards(model: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if not is_sharded_load(model):
                return finalize(model, load_config, *args, **kwargs)
            with _finalizing(weights, model, report=(*args, *kwargs.values())[0]):
                result = finalize(model, load_config, *args, **kwargs)
            if load_config.hf_quantizer is not None:
                weights.finalize_in(load_config.hf_quantizer, "postprocess_model", model)
            return result
        finally:
            when_done()

    return {"_load_pretrained_model": staticmethod(load_shards), _finalizer(): staticmethod(finalize_shards)}


@dataclass
class _Unread:
    """What transformers does to a checkpoint's tensor before it converts or places it, done to none."""
    tensor: Any
    dtype: torch.dtype

    def __getitem__(self, _everything: Any) -> "_Unread":
        return self

    @property
    def shape(self) -> torch.Size:
        return self.tensor.spec.shape

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "_Unread":
        return replace(self, dtype=dtype or self.dtype)

    def read(self) -> torch.Tensor:
        return self.tensor.full_tensor().to(dtype=self.dtype)


def _load(weights: Any, load_from: Callable[[dict], Any], model: Any, state_dict: Any, files: Any,
          load_config: Any) -> Any:
    core = sys.modules[_CORE]
    set_param, collect = core.set_param_for_module, core.WeightConverter.materialize_tensors
    load_file = functools.partial(sys.modules[MODELING].load_state_dict, weights_only=load_config.weights_only)
    converted_from = [None]
    mismatches = []

    def read_for_conversion(converter: Any) -> dict:
        groups = collect(converter)
        converted_from[0] = next(iter(groups.values()))[0].tensor
        # A read may be a collective, and 5.0's order differs between processes.
        read = {pattern: [unread.read() for unread in groups[pattern]] for pattern in sorted(groups)}
        return {pattern: read[pattern] for pattern in groups}

    def place(model: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        target: Any = getattr(module, key, None)
        is_unread = isinstance(value, _Unread)
        origin: Any = value.tensor if is_unread else converted_from[0]
        report = (*args, *kwargs.values())
        mismatched, missing = report[:2] if _is_5_0() else (report[0].mismatched_keys, report[0].missing_keys)
        if load_config.hf_quantizer is not None and isinstance(target, torch.nn.Parameter) and target.is_meta:
            # Such a model is built on the meta device, and the checkpoint has a say in its shapes and dtypes.
            set_param(model, name, torch.empty(value.shape, dtype=value.dtype, device="meta"), *args, **kwargs)
            if (placed := getattr(module, key)) is not target:
                return weights.shard_and_load(placed, origin if is_unread else value)
        if torch.is_tensor(target) and value.shape != target.shape:
            mismatched.add((name, value.shape, target.shape))
            mismatches.append(size_mismatch(name, origin, value.shape, target.shape))
        elif is_zero_param(target):
            weights.load_param(target, origin if is_unread else value)
            target._is_hf_initialized = True
        elif key == "_extra_state":
            # set_param knows of it only since 5.4.
            module.set_extra_state((value.read() if is_unread else value).to(weights.device))
        else:
            value = (value.read() if is_unread else value).to(weights.device)
            return set_param(model, name, value, *args, **kwargs)
        missing.discard(name)

    with ExitStack() as stack:
        tensors = stack.enter_context(weights.open_checkpoint(files, state_dict, load_file))
        for context in (patterns.compiled_on_use(), override_zero3_flag(False),
                        mock.patch.object(core, "set_param_for_module", place),
                        mock.patch.object(core.WeightConverter, "materialize_tensors", read_for_conversion)):
            stack.enter_context(context)
        result = load_from({key: _Unread(tensor, tensor.spec.dtype) for key, tensor in tensors.items()})
        if errors := (result[0] if isinstance(result, tuple) else result).conversion_errors:
            name, error = next(iter(errors.items()))
            folder = load_config.pretrained_model_name_or_path
            raise ValueError(f"{name} cannot be built from the tensors in {folder}. {error}")
        if not load_config.ignore_mismatched_sizes:
            refuse_mismatches(mismatches)
    return result


@contextmanager
def _finalizing(weights: Any, model: Any, report: Any) -> Iterator[None]:

    def initialize_missing(*_: Any) -> None:
        # Its ZeRO-3 branches gather all missing parameters at once, and some models' compute on rank 0 alone.
        with override_zero3_flag(False):
            model.initialize_weights()

    vars(model)["_initialize_missing_keys"] = initialize_missing
    try:
        with weights.finalizing(model, report.missing_keys | {name for name, *_ in report.mismatched_keys}):
            yield
    finally:
        del vars(model)["_initialize_missing_keys"]
