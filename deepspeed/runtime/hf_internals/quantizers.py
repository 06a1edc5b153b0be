# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which quantized checkpoints can go into shards as they are read, and how such a load is noticed."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

from torch import nn

from .names import MODELING, warn_once


def on_construction(notice: Callable[[], None]) -> None:
    """Calls `notice` for each parameter that from_pretrained makes for a quantizer under ZeRO-3.

    transformers makes no zero.Init there, and calls nothing else of DeepSpeed's.
    """

    def check(*_: Any) -> None:
        if getattr(sys.modules.get(MODELING), "_is_quantized", False):
            notice()

    nn.modules.module.register_module_parameter_registration_hook(check)


def loads_into_shards(quantizer: Any, state_dict: Any, *, kept_too: bool) -> bool:
    """Most quantizers pack whole weights, and keep a part of each outside its parameter.

    Args:
        kept_too: also if the weights stay quantized, provided that they are ordinary parameters.
    """
    config = quantizer.quantization_config
    method = getattr(config.quant_method, "value", config.quant_method)
    if getattr(config, "dequantize", False):
        # Others unpack the whole model after it is loaded.
        is_possible = method in ("fp8", "mxfp4") or "dequantize" in getattr(quantizer, "get_load_operations", dict)()
    else:
        is_possible = kept_too and method == "fp8"
    if is_possible and quantizer.pre_quantized and state_dict is None:
        return True
    can_dequantize = quantizer.pre_quantized and not getattr(config, "dequantize", True)
    warn_once(f"Each rank loads the whole {method} model, and deepspeed.initialize shards it." + (
        " With dequantize=True in its quantization_config it is sharded as it loads." if can_dequantize else ""))
    return False


def without_dequantize_conversions(model: Any) -> Any:
    """A context for saving. In some versions a dequantized model remembers conversions that must not be undone."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    operations = (operation for conversion in conversions for operation in getattr(conversion, "operations", ()))
    if getattr(model, "hf_quantizer", None) is None and any(hasattr(each, "hf_quantizer") for each in operations):
        # transformers then takes those of the model's type.
        return mock.patch.object(model, "_weight_conversions", None)
    return nullcontext()
