# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Enters a forward's context again when activation checkpointing runs a decoder layer in backward."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.hf_internals import checkpointing
from deepspeed.runtime.zero.hooks import checkpointed
from deepspeed.utils.method_patching import MethodPatch, call_original
from deepspeed.utils.patching import Patch

from ..context import SequenceContext, context_of, current_context, use_context


def checkpoints_reenter(layers: Iterable[nn.Module], context: SequenceContext) -> ExitStack:
    """For one forward: what transformers checkpoints in `layers` takes `context` along."""
    with ExitStack() as stack:
        for layer in layers:
            if (checkpoint := vars(layer).get(checkpointing.FUNCTION)) is not None:
                stack.enter_context(
                    Patch(vars(layer), **{checkpointing.FUNCTION: functools.partial(_checkpoint, checkpoint,
                                                                                    context)}))
        return stack.pop_all()


def _checkpoint(checkpoint: Callable, context: SequenceContext, function: Callable, /, *args: object,
                **kwargs: object) -> Any:
    # Any other function may keep what is saved.
    is_torchs = getattr(checkpoint, "func", None) is torch.utils.checkpoint.checkpoint and "context_fn" not in getattr(
        checkpoint, "keywords", ())
    # With a size of 1 another replica may have no context, and so reduce its gradients in another order.
    is_torchs &= context.layout.size > 1
    # A script's own checkpoint function may look for the layer in function.__self__ or function.func.__self__.
    if isinstance(function, functools.partial):
        function = functools.partial(_in_context(function.func, context, is_torchs), *function.args,
                                     **function.keywords)
    else:
        function = _in_context(function, context, is_torchs)
    return checkpoint(function, *args, **kwargs)


def _in_context(function: Callable, context: SequenceContext, is_torchs: bool) -> Callable:

    def run(*args: object, **kwargs: object) -> Any:
        # A compiled graph has its own recomputation.
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with use_context(context), checkpointed.inside() if is_torchs else nullcontext():
            return function(*args, **kwargs)

    if hasattr(function, "__self__"):
        run.__self__ = function.__self__  # type: ignore[attr-defined]
    return run


def reenter_around(modules: list[nn.Module], backbone: nn.Module) -> list[MethodPatch]:
    """For checkpoints other than transformers': the layers around `modules` find the context in their arguments."""
    adapted = set(modules)
    return [
        MethodPatch(layer, "forward", _reenter, call_original) for layer in (backbone.modules() if adapted else ())
        if layer is not backbone and not isinstance(layer, nn.ModuleList) and not adapted.isdisjoint(layer.modules())
    ]


@torch.compiler.disable(recursive=False)
def _reenter(forward: Callable, /, *args: object, **kwargs: object) -> Any:
    with use_context(current_context() or carried_context(args, kwargs)):
        return forward(*args, **kwargs)


@torch.compiler.disable
def carried_context(args: tuple, kwargs: dict) -> SequenceContext | None:
    """A layer's attention mask and its position_ids carry it."""
    return next(filter(None, map(context_of, (*args, *kwargs.values()))), None)
