# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""transformers' activation checkpointing, under its old and new names."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The attribute in which a layer keeps the function that checkpoints it.
FUNCTION = "_gradient_checkpointing_func"


def turn_on(model: "PreTrainedModel") -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def turn_off(model: "PreTrainedModel") -> None:
    (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()


def is_on(model: nn.Module) -> bool:
    return any(layer.gradient_checkpointing for layer in layers(model))


def is_inside_forward(layer: nn.Module) -> bool:
    """Whether its forward calls the checkpoint. In older releases its __call__ does."""
    return type(layer).__call__ is nn.Module.__call__


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
