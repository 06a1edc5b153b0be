# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""transformers' activation checkpointing, under its old and new names."""

from typing import Any

from torch import nn

# The attribute in which a layer keeps the function that checkpoints it.
FUNCTION = "_gradient_checkpointing_func"


def turn_on(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def turn_off(model: Any) -> None:
    (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
