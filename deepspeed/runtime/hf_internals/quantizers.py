# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which quantized checkpoints can go into shards as they are read, and how such a load is noticed."""

import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torch import nn

from deepspeed.utils.patching import Patch

from .names import MODELING, warn_fallback, warn_once

if TYPE_CHECKING:
    from transformers.quantizers import HfQuantizer


def around_preprocessing(make_context: Callable[[], AbstractContextManager]) -> None:
    """From now on, a from_pretrained with a quantizer under ZeRO-3 preprocesses its model inside `make_context()`.

    transformers makes no zero.Init there, and calls nothing else of DeepSpeed's. So the load is noticed by the
    parameters that it makes. Until the constructor has returned, only that call's own quantizer is changed.
    """

    def check(*_: object) -> None:
        if not getattr(sys.modules.get(MODELING), "_is_quantized", False):
            return
        if (quantizer := _current_quantizer()) is None:
            return warn_fallback("hf_quantizer in from_pretrained", "each rank loads the whole of a quantized model")
        if "preprocess_model" in vars(quantizer):
            return

        def preprocess_model(*args: object, **kwargs: object) -> object:
            # It may make parameters too, so the patch stays until it ends.
            try:
                with make_context():
                    return type(quantizer).preprocess_model(quantizer, *args, **kwargs)
            finally:
                patch.remove()

        patch = Patch(quantizer, preprocess_model=preprocess_model).install()

    nn.modules.module.register_module_parameter_registration_hook(check)


def _current_quantizer() -> "HfQuantizer | None":
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (MODELING, "from_pretrained"):
            if (quantizer := frame.f_locals.get("hf_quantizer")) is not None:
                return quantizer
    return None


def loads_into_shards(quantizer: "HfQuantizer", state_dict: dict | None, *, even_if_quantized: bool) -> bool:
    """Whether this checkpoint can be sharded as it is read. If not, it warns once.

    Most quantizers pack whole weights, and keep a part of each outside its parameter.

    Args:
        even_if_quantized: also if the weights stay quantized, provided that they are ordinary parameters.
    """
    config = quantizer.quantization_config
    method = getattr(config.quant_method, "value", config.quant_method)
    if getattr(config, "dequantize", False):
        # Others unpack the whole model after it is loaded.
        is_possible = method in ("fp8", "mxfp4") or "dequantize" in getattr(quantizer, "get_load_operations", dict)()
    else:
        is_possible = even_if_quantized and method == "fp8"
    if is_possible and quantizer.pre_quantized and state_dict is None:
        return True
    can_dequantize = quantizer.pre_quantized and not getattr(config, "dequantize", True)
    warn_once(f"Each rank loads the whole {method} model, and deepspeed.initialize shards it." + (
        " With dequantize=True in its quantization_config it is sharded as it loads." if can_dequantize else ""))
    return False


def without_dequantize_conversions(model: nn.Module) -> AbstractContextManager:
    """A context for saving. In some versions a dequantized model remembers conversions that must not be undone."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    operations = (operation for conversion in conversions for operation in getattr(conversion, "operations", ()))
    if getattr(model, "hf_quantizer", None) is None and any(hasattr(each, "hf_quantizer") for each in operations):
        # transformers then takes those of the model's type.
        return Patch(model, _weight_conversions=None)
    return nullcontext()
