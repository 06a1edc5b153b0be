# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a model's checkpointed decoder layers in tiles, so that only attention's inputs and output exist whole."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from deepspeed.runtime.hf_internals import checkpointing, models
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.utils import log_dist_once
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Patch

from ..context import SequenceContext, context_of, current_context
from .layer_passes import LayerPasses, Shortcut
from .layer_trial import NotTileable, find_shortcuts
from .tiled_call import TiledCall
from .tiled_mlp import tile_length

# In the cache of a context whose forward may tile layers: those inside which something on any rank reads.
WATCHED_LAYERS = "watched_layers"
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


class TiledLayer:
    """Installed when it is made, until `remove()`. Every rank of the job decides alike whether a call is tiled.

    Args:
        is_adapted: whether a module has a LayerAdapter in it, which needs the whole slice.
    """

    def __init__(self, layer: nn.Module, tile_tokens: int | None, is_adapted: Callable[[nn.Module], bool]) -> None:
        self._layer, self._tile_tokens, self._is_adapted = layer, tile_tokens, is_adapted
        self._patch = MethodPatch(layer, "forward", self._forward)
        # The modules and trained weights that the trial saw, and what it found.
        self._tried: list = []
        self._shortcuts: list[Shortcut] = []
        self._obstacle = ""
        self._nones_after: int | None = None

    def remove(self) -> None:
        self._patch.remove()

    @property
    def is_checkpointed(self) -> bool:
        """Otherwise tiles would cost a second run of attention."""
        return self._layer.training and bool(self._layer.gradient_checkpointing)

    @property
    def has_hooks_inside(self) -> bool:
        return any(_has_other_hooks(module) for module in self._layer.modules() if module is not self._layer)

    @torch.compiler.disable(recursive=False)
    def _forward(self, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        checkpoint = vars(self._layer).get(checkpointing.FUNCTION)
        if checkpoint is None or not self.is_checkpointed:
            return forward(*args, **kwargs)
        if not checkpointing.is_inside_forward(self._layer):
            return self._inside_checkpoint(forward, *args, **kwargs)
        with Patch(vars(self._layer), **{checkpointing.FUNCTION: functools.partial(self._checkpoint, checkpoint)}):
            return forward(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _checkpoint(self, checkpoint: Callable, function: functools.partial, /, *args: Any, **kwargs: Any) -> Any:
        forward, count = functools.partial(function.func, *function.args), len(function.args)

        def inside(*own: Any, **keywords: Any) -> Any:
            return self._inside_checkpoint(forward, *own[count:], **keywords)

        # A script's own checkpoint function may look for the layer among the arguments.
        return checkpoint(functools.partial(inside, *function.args, **function.keywords), *args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _inside_checkpoint(self, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        context = self._context_if_tiled(args, kwargs)
        return forward(*args, **kwargs) if context is None else self._in_tiles(context, forward, args, kwargs)

    @torch.compiler.disable
    def _context_if_tiled(self, args: tuple, kwargs: dict) -> SequenceContext | None:
        if (context := current_context()) is None or WATCHED_LAYERS not in context.cache:
            return None
        # The recomputation has to do as the forward did, whatever hooks have gone since.
        if self not in context.cache:
            if obstacle := self._find_obstacle(context, args, kwargs):
                self._say(obstacle)
            context.cache[self] = not obstacle
        return context if context.cache[self] else None

    def _find_obstacle(self, context: SequenceContext, args: tuple, kwargs: dict) -> str:
        modules, values = list(self._layer.modules()), _flatten(args, kwargs)[0]
        shared = [value for value in values if torch.is_tensor(value) and _token_dim(value, context) is None]
        present = [
            *modules, *(one.requires_grad for one in self._layer.parameters()),
            any(one.requires_grad for one in shared)
        ]
        if self._tried != present:
            self._tried, self._obstacle, self._nones_after = present, "", None
        masks = [value for value in values if not isinstance(value, _PLAIN)]
        if self._is_adapted(self._layer):
            return "it holds a layer that has a LayerAdapter"
        if self in context.cache[WATCHED_LAYERS]:
            return "hooks or the model's outputs read what happens inside it"
        if not masks or any(context_of(mask) is not context for mask in masks):
            return "it takes a cache or other shared state, or makes its own mask"
        if not (values and torch.is_tensor(values[0]) and values[0].ndim > 2
                and values[0].shape[1] == context.layout.slice_length):
            return "its first argument is not the hidden states"
        return self._obstacle

    @torch.compiler.disable
    def _in_tiles(self, context: SequenceContext, forward: Callable, args: tuple, kwargs: dict) -> Any:
        values, structure = _flatten(args, kwargs)
        found = {index: dim for index, value in enumerate(values) if (dim := _token_dim(value, context)) is not None}
        inputs, dims = [values[index] for index in found], list(found.values())
        # The graph keeps `on_tile`, which must not keep an input that a checkpoint would offload.
        others = [None if index in found else value for index, value in enumerate(values)]
        nones_after: list[int] = []

        def call_with(*tiles: torch.Tensor) -> Any:
            given = dict(zip(found, tiles, strict=True))
            own_args, own_values = tree_unflatten([given.get(*item) for item in enumerate(others)], structure)
            return forward(*own_args, **dict(zip(names, own_values, strict=True)))

        def on_tile(*tiles: torch.Tensor) -> torch.Tensor:
            output = call_with(*tiles)
            hidden, *rest = output if type(output) is tuple else (output, )
            if not torch.is_tensor(hidden) or any(value is not None for value in rest):
                raise NotTileable("it returns more than its hidden states")
            nones_after[:] = [len(rest) if type(output) is tuple else -1]
            return hidden

        names, modules = list(kwargs), list(self._layer.modules())[1:]
        call = TiledCall(self._layer, on_tile, inputs[0], dim=1, size=tile_length(inputs[0], 1, self._tile_tokens))

        def run(*own: torch.Tensor) -> Any:
            if self._nones_after is None:
                try:
                    self._shortcuts = find_shortcuts(self._layer, call, own, dims, context)
                except NotTileable as obstacle:
                    self._obstacle, context.cache[self] = str(obstacle), False
                    self._say(self._obstacle)
                    return call_with(*own)
                (self._nones_after, ) = nones_after
            output = LayerPasses(call, dims, context, self._shortcuts)(own)
            return output if self._nones_after < 0 else (output, *[None] * self._nones_after)

        return gather_once.call(modules, run, tuple(inputs))

    def _say(self, obstacle: str) -> None:
        log_dist_once(f"{type(self._layer).__name__} runs only its MLP in tiles, since {obstacle}.",
                      ranks=[0],
                      level=logging.WARNING)


def decoder_layers(backbone: nn.Module) -> list[nn.Module]:
    """The innermost modules that transformers can checkpoint, and that have attention."""
    attention = set(models.attention_layers(backbone).values())
    return [
        layer for layer in checkpointing.layers(backbone) if layer is not backbone
        and len(checkpointing.layers(layer)) == 1 and not attention.isdisjoint(layer.modules())
    ]


def _flatten(args: tuple, kwargs: dict) -> tuple[list, Any]:
    """Only tuples are opened. A layer may write into a list or a dict."""
    return tree_flatten((args, tuple(kwargs.values())), is_leaf=lambda value: type(value) is not tuple)


def _token_dim(value: object, context: SequenceContext) -> int | None:
    if not torch.is_tensor(value):
        return None
    dims = range(min(value.ndim - 1, 1), value.ndim) if value.ndim else ()
    return next((dim for dim in dims if value.shape[dim] == context.layout.slice_length), None)


def _has_other_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return bool(module._backward_hooks or module._backward_pre_hooks) or not all(
        gather_once.is_zero_hook(hook) or models.records_outputs(hook) for hook in hooks)
