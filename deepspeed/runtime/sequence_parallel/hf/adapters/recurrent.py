# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Layers that mix tokens only through transformers' kernels for short convolutions, delta rules and Mamba scans."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import mixers
from deepspeed.runtime.hf_internals.code import globals_used
from deepspeed.utils.patching import Handle, Patch

from ...context import SequenceContext, SliceLayout
from .gathered import on_whole_documents
from .layer_call import TRIAL_TOKENS, LayerCall, aside, on_any_rank, without_zero_weights
from .mixer_kernels import KernelOnSlice
from .wrapping import wrap_forward


class RecurrentLayer:
    """The layer's own code runs on the slice, and its kernels exchange what they need with the other ranks."""

    def matches(self, module: nn.Module) -> bool:
        return bool(mixers.kernels_of(module)) and not mixers.holds_attention(module)

    def install(self, module: nn.Module) -> Handle:
        return wrap_forward(module, _Layer(module).on_slice)


class _Layer:

    def __init__(self, module: nn.Module) -> None:
        self._module, self._kernels = module, mixers.kernels_of(module)
        # By the layer's mode, on which its path and its hub kernels depend.
        self._is_fit: dict[bool, bool] = {}
        self._findings: dict[bool, dict] = {True: {}, False: {}}

    def on_slice(self, context: SequenceContext, forward: Callable, /, *args: object, **kwargs: object) -> Any:
        if context.is_plain:
            # A replica that packs cannot use a fused kernel, which would give its gradients in another order.
            with self._without_fused_kernels() if dist.get_world_size() > 1 else nullcontext():
                return forward(*args, **kwargs)
        if (mode := self._module.training) not in self._is_fit:
            is_unfit = not self._keeps_tokens_apart(context, LayerCall(context, forward, args, kwargs))
            self._is_fit[mode] = not on_any_rank(context, is_unfit)
        if not self._is_fit[mode]:
            return on_whole_documents(self._module, context, forward, *args, **kwargs)
        output, missed = self._run(context, lambda: forward(*args, **kwargs), self._findings[mode])
        if missed:
            raise ValueError(f"{type(self._module).__name__} no longer calls {', '.join(sorted(missed))}, so it has "
                             "seen only its slice. Choose its kernels before deepspeed.initialize.")
        return output

    def _run(self, context: SequenceContext, forward: Callable[[], Any],
             findings: dict | None) -> tuple[Any, set[str]]:
        """The layer's output, and those of its kernels that it has not called."""
        missed = set(self._kernels)

        def on_slice(name: str, kernel: Callable, /, *args: object, **kwargs: object) -> Any:
            missed.discard(name)
            return getattr(KernelOnSlice(context, kernel, findings), name)(*args, **kwargs)

        with self._without_fused_kernels() as stack:
            for name, holder in self._kernels.items():
                stack.enter_context(Patch(holder, **{name: functools.partial(on_slice, name, holder[name])}))
            return forward(), missed

    def _without_fused_kernels(self) -> ExitStack:
        stack = ExitStack()
        for name, holder in globals_used(self._module, *mixers.FUSED_LAYERS).items():
            stack.enter_context(Patch(holder, **{name: lambda *_, **__: None}))
        return stack

    def _keeps_tokens_apart(self, context: SequenceContext, call: LayerCall) -> bool:
        """Whether the kernels are all that mixes. If each token is a document, the last must not depend on the others.

        That fails if a hub kernel has replaced the whole layer, or if it also has a recurrence of its own.
        """
        index = torch.arange(TRIAL_TOKENS + 1, device="cpu")
        apart = replace(context,
                        layout=SliceLayout(0, 1, TRIAL_TOKENS),
                        cu_seqlens=index,
                        attention_mask=index[None, :-1] >= 0)

        def last_token(variant: int) -> torch.Tensor | None:
            # With a call for each document, whose rounding depends on no other.
            output, missed = self._run(apart, lambda: call(call.trial_values(variant)), None)
            return None if missed else tree_leaves(output)[0][:, -1]

        with aside(), without_zero_weights(self._module), ExitStack() as stack:
            # No dropout, as LoRA may have.
            for inner in list(self._module.modules())[1:]:
                stack.enter_context(Patch(vars(inner), training=False))
            try:
                first, second = last_token(0), last_token(1)
            except (TypeError, ValueError):
                # It calls a function of that name in some other way.
                return False
            return first is not None and second is not None and torch.equal(first, second)
