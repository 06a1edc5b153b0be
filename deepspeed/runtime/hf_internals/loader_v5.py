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
from typing import TYPE_CHECKING, Any

import torch

from deepspeed.runtime.zero.sharding.zero_parameter import has_shard
from deepspeed.utils.patching import Patch

from . import quantizers
from .loading import is_sharded_load, is_zero3, override_zero3_flag, raise_on_mismatches, size_mismatch
from .names import MODELING, Hooks, model_base_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter
    from transformers.modeling_utils import LoadStateDictConfig

    from deepspeed.runtime.zero.loading.pretrained_weights import PretrainedWeights
    from deepspeed.runtime.zero.loading.shared_checkpoint import CheckpointTensor

_CORE = "transformers.core_model_loading"


def hooks() -> Hooks:
    """The names in transformers that this loader needs."""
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


def replacements(base: "type[PreTrainedModel]", weights: "PretrainedWeights",
                 when_done: Callable[[], None]) -> dict[str, object]:
    """New methods for `base`, by name, which load through `weights` and call `when_done` as the load ends."""
    load, finalize = base._load_pretrained_model, getattr(base, _finalizer())

    @functools.wraps(load)
    def load_shards(model: "PreTrainedModel", state_dict: dict | None, checkpoint_files: list[str] | None,
                    load_config: "LoadStateDictConfig", *args: object, **kwargs: object) -> Any:

        def load_from(tensors: dict | None, files: list[str] | None = None) -> Any:
            return load(model, tensors, files, load_config, *args, **kwargs)

        try:
            if (quantizer := load_config.hf_quantizer) is None:
                into_shards = is_sharded_load(model)
            else:
                into_shards = is_zero3() and quantizers.loads_into_shards(
                    quantizer, state_dict, even_if_quantized=weights.in_user_init)
            if into_shards:
                return _load(weights, load_from, model, state_dict, checkpoint_files, load_config)
            return load_from(state_dict, checkpoint_files)
        except BaseException:
            when_done()
            raise

    @functools.wraps(finalize)
    def finalize_shards(model: "PreTrainedModel", load_config: "LoadStateDictConfig", *args: object,
                        **kwargs: object) -> Any:
        try:
            if not is_sharded_load(model):
                return finalize(model, load_config, *args, **kwargs)
            with _finalizing(weights, model, report=(*args, *kwargs.values())[0]):
                result = finalize(model, load_config, *args, **kwargs)
            if load_config.hf_quantizer is not None:
                weights.finalize_on_call(load_config.hf_quantizer, "postprocess_model", model)
            return result
        finally:
            when_done()

    return {"_load_pretrained_model": staticmethod(load_shards), _finalizer(): staticmethod(finalize_shards)}


@dataclass
class _LazyTensor:
    """What transformers does to a checkpoint's tensor before it converts or places it, done to none."""
    tensor: "CheckpointTensor"
    dtype: torch.dtype

    def __getitem__(self, _everything: object) -> "_LazyTensor":
        return self

    @property
    def shape(self) -> torch.Size:
        return self.tensor.spec.shape

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> "_LazyTensor":
        return replace(self, dtype=dtype or self.dtype)

    def read(self) -> torch.Tensor:
        return self.tensor.full_tensor().to(dtype=self.dtype)


def _load(weights: "PretrainedWeights", load_from: Callable, model: "PreTrainedModel", state_dict: dict | None,
          files: list[str] | None, load_config: "LoadStateDictConfig") -> Any:
    core = sys.modules[_CORE]
    set_param, collect = core.set_param_for_module, core.WeightConverter.materialize_tensors
    load_file = functools.partial(sys.modules[MODELING].load_state_dict, weights_only=load_config.weights_only)
    converted_from = [None]
    mismatches = []

    def read_for_conversion(converter: "WeightConverter") -> dict:
        groups = collect(converter)
        converted_from[0] = next(iter(groups.values()))[0].tensor
        # A read may be a collective, and 5.0's order differs between processes.
        read = {pattern: [lazy.read() for lazy in groups[pattern]] for pattern in sorted(groups)}
        return {pattern: read[pattern] for pattern in groups}

    def place(model: "PreTrainedModel", name: str, value: Any, *args: object, **kwargs: object) -> None:
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        target: Any = getattr(module, key, None)
        is_lazy = isinstance(value, _LazyTensor)
        origin: Any = value.tensor if is_lazy else converted_from[0]
        report: tuple = (*args, *kwargs.values())
        mismatched, missing = report[:2] if _is_5_0() else (report[0].mismatched_keys, report[0].missing_keys)
        if load_config.hf_quantizer is not None and isinstance(target, torch.nn.Parameter) and target.is_meta:
            # Such a model is built on the meta device, and the checkpoint has a say in its shapes and dtypes.
            set_param(model, name, torch.empty(value.shape, dtype=value.dtype, device="meta"), *args, **kwargs)
            if (placed := getattr(module, key)) is not target:
                return weights.shard_and_load(placed, origin if is_lazy else value)
        if torch.is_tensor(target) and value.shape != target.shape:
            mismatched.add((name, value.shape, target.shape))
            mismatches.append(size_mismatch(name, origin, value.shape, target.shape))
        elif has_shard(target):
            weights.load_param(target, origin if is_lazy else value)
            vars(target)["_is_hf_initialized"] = True
        elif key == "_extra_state":
            # set_param knows of it only since 5.4.
            module.set_extra_state((value.read() if is_lazy else value).to(weights.device))
        else:
            value = (value.read() if is_lazy else value).to(weights.device)
            return set_param(model, name, value, *args, **kwargs)
        missing.discard(name)

    with ExitStack() as stack:
        tensors = stack.enter_context(weights.open_checkpoint(files, state_dict, load_file))
        stack.enter_context(override_zero3_flag(False))
        stack.enter_context(Patch(core, set_param_for_module=place))
        stack.enter_context(Patch(core.WeightConverter, materialize_tensors=read_for_conversion))
        result = load_from({key: _LazyTensor(tensor, tensor.spec.dtype) for key, tensor in tensors.items()})
        if errors := (result[0] if isinstance(result, tuple) else result).conversion_errors:
            name, error = next(iter(errors.items()))
            folder = load_config.pretrained_model_name_or_path
            raise ValueError(f"{name} cannot be built from the tensors in {folder}. {error}")
        if not load_config.ignore_mismatched_sizes:
            raise_on_mismatches(mismatches)
    return result


@contextmanager
def _finalizing(weights: "PretrainedWeights", model: "PreTrainedModel", report: Any) -> Iterator[None]:

    def initialize_missing(*_: object) -> None:
        # Its ZeRO-3 branches gather all missing parameters at once, and some models' compute on rank 0 alone.
        with override_zero3_flag(False):
            model.initialize_weights()

    missing = report.missing_keys | {name for name, *_ in report.mismatched_keys}
    with Patch(model, _initialize_missing_keys=initialize_missing), weights.finalizing(model, missing):
        yield
