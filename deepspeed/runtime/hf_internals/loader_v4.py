# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""transformers 4's loader, run on tensors without values. It renames and reports, and the reading comes afterwards."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed.runtime.zero.sharding.zero_parameter import has_shard
from deepspeed.utils.patching import Patch

from . import quantizers
from .loading import is_sharded_load, is_zero3, override_zero3_flag, raise_on_mismatches, size_mismatch
from .names import MODELING, Hooks, warn_once
from .ties import tied_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from deepspeed.runtime.zero.loading.pretrained_weights import PretrainedWeights
    from deepspeed.runtime.zero.loading.shared_checkpoint import CheckpointTensor

# Those of a call of transformers' loader, by name.
Arguments = dict[str, Any]


def hooks() -> Hooks:
    """The names in transformers that this loader needs."""
    return {
        (MODELING, "PreTrainedModel._load_pretrained_model"): "model state_dict checkpoint_files",
        (MODELING, "PreTrainedModel._initialize_missing_keys"): "self",
        (MODELING, "PreTrainedModel._initialize_weights"): "self module",
        (MODELING, "PreTrainedModel._load_from_tf"): "model",
        (MODELING, "PreTrainedModel._load_from_flax"): "model",
        (MODELING, "_load_state_dict_into_zero3_model"): "model_to_load state_dict",
        (MODELING, "_load_state_dict_into_meta_model"): "model",
    }


def replacements(base: "type[PreTrainedModel]", weights: "PretrainedWeights",
                 when_done: Callable[[], None]) -> dict[str, object]:
    """New methods for `base`, by name, which load through `weights` and call `when_done` as the load ends."""

    def replace(name: str, replacement: Callable) -> classmethod:
        original = vars(base)[name].__func__

        @functools.wraps(original)
        def choose(cls: type, *args: object, **kwargs: object) -> Any:
            method = functools.partial(original, cls)
            arguments = inspect.signature(method).bind(*args, **kwargs).arguments
            try:
                if (quantizer := arguments.get("hf_quantizer")) is None:
                    if is_sharded_load(arguments["model"]):
                        return replacement(weights, method, arguments)
                elif is_zero3() and quantizers.loads_into_shards(
                        quantizer, arguments["state_dict"], even_if_quantized=False):
                    return _load_dequantized(weights, method, arguments)
                return method(*args, **kwargs)
            finally:
                when_done()

        return classmethod(choose)

    methods = dict(_load_pretrained_model=_load, _load_from_tf=_load_whole, _load_from_flax=_load_whole)
    return {name: replace(name, replacement) for name, replacement in methods.items()}


def _load_whole(weights: "PretrainedWeights", load: Callable, arguments: Arguments) -> Any:
    """The converters of other frameworks know nothing of shards, and go through a whole state dict."""
    warn_once("Each rank holds the whole model while it loads a TensorFlow or Flax checkpoint. To avoid that, load it "
              "once without DeepSpeed and call save_pretrained.")
    model = arguments["model"]
    with weights.gather_on_access():
        _initialize(model, model.state_dict().keys())
    weights.finalize_on_call(model, "tie_weights", model)
    with weights.gathered(model):
        return load(**arguments)


def _load_dequantized(weights: "PretrainedWeights", load: Callable, arguments: Arguments) -> Any:
    """The model is on the meta device, and transformers assigns its parameters one at a time."""
    assign_from_file = sys.modules[MODELING]._load_state_dict_into_meta_model

    def assign_shards(*args: object, **kwargs: object) -> Any:
        with weights.shard_on_assignment():
            return assign_from_file(*args, **kwargs)

    assigning = Patch(sys.modules[MODELING], _load_state_dict_into_meta_model=assign_shards)
    with weights.propagate_errors(), override_zero3_flag(False), assigning:
        report = load(**arguments)
    weights.finalize_on_call(arguments["model"], "tie_weights", arguments["model"])
    return report


def _load(weights: "PretrainedWeights", load: Callable, arguments: Arguments) -> Any:
    model = arguments["model"]
    if getattr(model.config, "torchscript", False):
        # It then copies tied weights.
        weights.finalize_on_call(model, "tie_weights", model)
    load_file = functools.partial(sys.modules[MODELING].load_state_dict,
                                  weights_only=arguments.get("weights_only", True))
    with weights.open_checkpoint(arguments["checkpoint_files"], arguments["state_dict"], load_file) as tensors:
        report, stored = _match_keys(load, arguments, tensors)
        state = model.state_dict(keep_vars=True)
        # A module's extra state has no fixed shape, and is no tensor of its own.
        extra = {name: stored[name] for name in state if name in stored and name.split(".")[-1] == "_extra_state"}
        state = {name: tensor for name, tensor in state.items() if torch.is_tensor(tensor) and name not in extra}
        stored = {name: stored[name] for name in state if name in stored}
        raise_on_mismatches([
            size_mismatch(name, tensor, tensor.spec.shape, state[name].shape) for name, tensor in stored.items()
            if tensor.spec.shape != state[name].shape
        ])
        # A tied weight is read once. If both are stored, the one that the other is tied to counts.
        copies = tied_weights(model)
        chosen: dict[int, str] = {}
        for name in sorted(stored, key=lambda name: name in copies):
            chosen.setdefault(id(state[name]), name)
        missing = {name for name, tensor in state.items() if id(tensor) not in chosen}
        # This comes first, since a module's initialisation overwrites all its weights and not only the missing ones.
        with weights.gather_on_access():
            _initialize(model, missing)
        # It may have replaced some of them.
        state = model.state_dict(keep_vars=True)
        # In the files' order, which a disk reads fastest.
        position = {key: number for number, key in enumerate(tensors)}
        for name in sorted(chosen.values(), key=lambda name: position[stored[name].key]):
            if has_shard(target := state[name]):
                weights.load_param(target, stored[name])
            else:
                target.data = stored[name].full_tensor().to(weights.device, target.dtype)
        for name, tensor in extra.items():
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(tensor.full_tensor().to(weights.device))
    with weights.finalizing(model, missing):
        return report


def _match_keys(load: Callable, arguments: Arguments,
                tensors: "Mapping[str, CheckpointTensor]") -> "tuple[object, dict[str, CheckpointTensor]]":
    """What `load` returns, and the stored tensors by their names in the model."""
    model, stored = arguments["model"], {}
    specs = {key: torch.empty_like(tensor.spec, device="meta") for key, tensor in tensors.items()}
    by_spec = {id(specs[key]): tensor for key, tensor in tensors.items()}

    def record(part: nn.Module, renamed: dict[str, torch.Tensor]) -> list[str]:
        prefix = "" if part is model else f"{model.base_model_prefix}."
        stored.update({prefix + name: by_spec[id(spec)] for name, spec in renamed.items()})
        return []

    # zero.Init has seen to the modules that are kept in fp32.
    changes = dict(state_dict=specs, checkpoint_files=None, sharded_metadata=None, keep_in_fp32_regex=None)
    with Patch(sys.modules[MODELING], _load_state_dict_into_zero3_model=record):
        with Patch(model, _initialize_missing_keys=lambda *_: None):
            return load(**{**arguments, **changes}), stored


@torch.no_grad()
def _initialize(model: "PreTrainedModel", missing: Collection[str]) -> None:
    """Only the modules that hold a missing tensor. transformers would gather them all at once, and others too."""
    holders = {name.rsplit(".", depth)[0] for name in missing for depth in range(1, name.count(".") + 1)}
    for name, module in model.named_modules():
        if not (name in holders if name else missing):
            module._is_hf_initialized = True
    initialize = getattr(model, "initialize_weights", lambda: model.apply(model._initialize_weights))
    with override_zero3_flag(False):
        initialize()
        # transformers ties afterwards, so a tied head's initialisation must not be the last word on its table.
        if tables := {table for table in tied_weights(model).values() if table in missing}:
            for table in tables:
                model.get_submodule(table.rpartition(".")[0])._is_hf_initialized = False
            initialize()
