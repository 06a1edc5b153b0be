# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Names the models that would train wrongly on slices. Each check gives the same answer on every rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models

from .attention import Route, refuse_token_arguments


def refuse_unfit_model(path: list[Any], *, allow_token_mixing: bool) -> None:
    """`path` leads from the model to its backbone."""
    model, backbone = path[0], path[-1]
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model, and sequence parallelism has no cross-attention. "
                         "Train it without.")
    if not allow_token_mixing:
        refuse_token_mixing(model)
    refuse_unwrapped_implementation(hf_attention.implementation(backbone.config), name)
    if "position_ids" not in models.forward_parameters(backbone):
        raise ValueError(f"{type(backbone).__name__} takes no position_ids, so it cannot be told where a slice lies. "
                         "Train it without sequence parallelism.")


def refuse_token_mixing(model: Any) -> None:
    mixers = _token_mixers(models.path_to_backbone(model)[-1])
    if mixers and not models.accelerate_allows_token_mixing():
        raise ValueError(
            f"{type(model).__name__} mixes tokens outside attention, in {', '.join(mixers)}. Each rank would start "
            "such a layer afresh on its slice, so train this model without sequence parallelism. If you have made "
            "these layers exchange their state between ranks, set allow_token_mixing.")


def refuse_virtual_tokens(root: nn.Module) -> None:
    if models.adds_virtual_tokens(root):
        raise ValueError("peft's prompt learning would put its virtual tokens before every slice. With sequence "
                         "parallelism, use an adapter such as LoRA.")


def refuse_unwrapped_implementation(implementation: str | None, name: str) -> None:
    if not hf_attention.is_registered(implementation):
        raise ValueError(f"{name} uses the attention implementation {implementation!r}, which sequence parallelism "
                         'cannot wrap. Load the model with attn_implementation="sdpa", "flex_attention" or a flash '
                         "attention.")


def _token_mixers(backbone: Any) -> list[str]:
    found: dict[type, str] = {}
    for name, module in backbone.named_modules():
        if isinstance(module,
                      (nn.RNNBase, nn.RNNCellBase)) or (isinstance(module, nn.Conv1d) and module.kernel_size != (1, )):
            parent = backbone.get_submodule(name.rpartition(".")[0])
            found.setdefault(type(parent), f"{name} (a {type(module).__name__} in {type(parent).__name__})")
    return [*found.values(), *(f"layers of type {kind}" for kind in models.unusual_layer_types(backbone.config))]


@contextmanager
def every_attention_wrapped(backbone: nn.Module, group: Any) -> Iterator[None]:
    """Watches one forward. An attention layer that runs without reaching the exchange has seen only its slice."""
    calls: list[nn.Module] = []
    calls_before: dict[nn.Module, int] = {}

    def observe(core: Callable, module: nn.Module, query: Any, kwargs: dict) -> None:
        refuse_token_arguments(core, module, query, kwargs, group)
        calls.append(module)

    def refuse(name: str) -> None:
        raise ValueError(f"{name} computes attention without the function that is registered with transformers, so "
                         "sequence parallelism cannot wrap it. Remove any patch that replaces its attention, or train "
                         "this model without sequence parallelism.")

    def watch(name: str, layer: nn.Module) -> None:
        undo.enter_context(layer.register_forward_pre_hook(lambda *_: calls_before.update({layer: len(calls)})))
        undo.enter_context(
            layer.register_forward_hook(lambda *_: refuse(f"{name} ({type(layer).__name__})")
                                        if len(calls) == calls_before[layer] else None))

    with ExitStack() as undo:
        for name, layer in models.attention_layers(backbone).items():
            watch(name, layer)
        undo.callback(setattr, Route, "observer", Route.observer)
        Route.observer = observe
        yield
    if not calls:
        refuse(type(backbone).__name__)
