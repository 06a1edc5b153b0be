# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What is known here of the inside of peft."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from peft import PeftModel


def is_peft_model(model: object) -> bool:
    """Whether it is peft's wrapper. This does not import peft."""
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def has_adapter(model: nn.Module) -> bool:
    """Whether it is a PeftModel, or a transformers model that has loaded an adapter itself."""
    return is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False) is True


def base_model(model: Any) -> nn.Module:
    """The model inside a PeftModel, or else itself. Raises ValueError for prompt learning, which cannot be merged."""
    if not is_peft_model(model):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("A prompt-learning adapter cannot be merged. Save it with merge_adapter=False.")
    return model.get_base_model()


def saved_parameters(model: "PeftModel") -> list[str]:
    """The names of those that save_pretrained reads: the adapters', and the embeddings if they have been changed."""
    peft, state = sys.modules["peft"], model.state_dict(keep_vars=True)
    chosen: set[int] = set()
    for adapter in model.peft_config.keys() - set(_prompt_adapters(model)):
        # Adapters that compute what they save fail on placeholders. They are found by name.
        with suppress(RuntimeError, IndexError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            chosen.update(map(id, peft.get_peft_model_state_dict(model, state, adapter).values()))
    return [
        name for name, param in model.named_parameters()
        if id(param) in chosen or not set(model.peft_config).isdisjoint(name.split("."))
    ]


def run_prompt_forward(model: "PeftModel") -> None:
    """For the ranks that do not save: peft runs a forward to save a learnt prompt, and ZeRO-3 needs all for one."""
    for adapter in _prompt_adapters(model):
        if not model.peft_config[adapter].inference_mode:
            model.get_prompt_embedding_to_save(adapter)


def _prompt_adapters(model: "PeftModel") -> list[str]:
    return [name for name, config in model.peft_config.items() if config.is_prompt_learning]


def adapter_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Each outermost module of peft's in a base model: the prefix of its keys, itself, and the one it replaced."""
    for name, child in model._modules.items():
        if isinstance(child, sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer):
            yield f"{prefix}{name}.", child, child.get_base_layer()
        elif isinstance(child, sys.modules["peft.utils.other"].AuxiliaryTrainingWrapper):
            yield f"{prefix}{name}.", child, child.original_module
        elif child is not None:
            yield from adapter_layers(child, f"{prefix}{name}.")


def merged_state(wrapper: Any) -> dict[str, torch.Tensor]:
    """The state dict of a whole adapter layer with its adapter merged in. It uses the layer up."""
    if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
        merged = wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        wrapper.merge()
        merged = wrapper.get_base_layer()
    state = merged.state_dict()
    # A wrapper may hold others.
    for prefix, inner, _ in adapter_layers(merged):
        state.update({prefix + key: tensor for key, tensor in merged_state(inner).items()})
    return state
