# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How an adapter gets between a module and its callers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.backward_passes import in_backward
from deepspeed.runtime.hf_internals.names import is_pretrained_model
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Handle

from ...context import SequenceContext, current_context
from .. import fullgraph
from ..recomputation import carried_context


def wrap_forward(module: nn.Module, on_slice: Callable[..., Any]) -> Handle:
    """Have `on_slice(context, forward, *args, **kwargs)` run in place of the module's forward when it gets a slice.

    That holds in a recomputation too. With whole sequences, as in `generate`, the module runs unchanged.

    `on_slice` may call `forward` and the module's parts many times, and ranks need not agree on how often: ZeRO-3
    gathers the weights inside a layer once for all of the calls. Every rank must use the same weights.

    Args:
        on_slice: gets the SequenceContext, the module's own forward, and the arguments of the call.

    Returns:
        What `LayerAdapter.install` returns.
    """
    wrapper = _OnSlices(module, on_slice)
    return MethodPatch(module, "forward", wrapper.call, wrapper.traced)


class _OnSlices:

    def __init__(self, module: nn.Module, on_slice: Callable[..., Any]) -> None:
        self._module, self._on_slice = module, on_slice
        self._had_a_slice = False
        # That of the latest forward, if any like it will do for the recomputation.
        self._plain: SequenceContext | None = None

    @torch.compiler.disable(recursive=False)
    def call(self, forward: Callable, /, *args: object, **kwargs: object) -> Any:
        if (context := self._find_context(args, kwargs)) is None:
            return forward(*args, **kwargs)
        if is_pretrained_model(self._module):
            return self._on_slice(context, forward, *args, **kwargs)
        return self._in_one_gather(context, forward, args, kwargs)

    def traced(self, forward: Callable, /, *args: object, **kwargs: object) -> Any:
        """A whole model in one graph refuses its adapters by name. In a layer's graph, the break is torch's error."""
        if fullgraph.TRACE.group is None and not fullgraph.TRACE.is_plain:
            return self.call(forward, *args, **kwargs)
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _find_context(self, args: tuple, kwargs: dict) -> SequenceContext | None:
        context = current_context() or carried_context(args, kwargs)
        if not in_backward():
            self._plain = context if context and context.is_plain else None
            self._had_a_slice = context is not None if torch.is_grad_enabled() else self._had_a_slice or bool(context)
        elif context is None and self._plain is not None:
            return self._plain
        elif context is None and self._had_a_slice:
            raise RuntimeError(
                f"{type(self._module).__name__} is run again in backward by a checkpoint that starts inside its "
                "decoder layer's forward, or hides that layer's attention mask and position_ids, so sequence "
                "parallelism cannot tell which batch it is for. Checkpoint whole decoder layers with "
                "transformers' own activation checkpointing or torch's checkpoint_wrapper, or wrap their forward "
                "after deepspeed.initialize.")
        return context

    @torch.compiler.disable
    def _in_one_gather(self, context: SequenceContext, forward: Callable, args: tuple, kwargs: dict) -> Any:
        inner = list(self._module.modules())[1:]

        def run(*values: object) -> Any:
            named = dict(zip(kwargs, values[len(args):], strict=True))
            with gather_once.muted(inner):
                return context.call_with_gathers(
                    lambda: self._on_slice(context, forward, *values[:len(args)], **named))

        return gather_once.call(inner, run, (*args, *kwargs.values()))
