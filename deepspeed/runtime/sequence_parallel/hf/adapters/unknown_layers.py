# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the layers of a user's own that mix tokens with bare tensor operations, which no structure shows.

In its first forward each is tried on two short sequences that end in the same token.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed.runtime.hf_internals import mixers, models
from deepspeed.runtime.zero.hooks import gather_once
from deepspeed.utils.method_patching import MethodPatch, call_original
from deepspeed.utils.patching import Patch

from ...context import SequenceContext, current_context, use_context
from .layer_call import LayerCall, aside, on_any_rank, without_zero_weights

_ROUNDING = 1e-5
_LIBRARIES = ("torch.", "transformers.", "peft.", "deepspeed.", "bitsandbytes.", "liger_kernel.")


def unknown_layers(module: nn.Module, known: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost parts of `module` whose forward comes from no library, and that hold nothing `known`."""
    for child in module.children():
        is_own = not (getattr(type(child).forward, "__module__", None) or "").startswith(_LIBRARIES)
        # Experts round differently when they get other tokens beside the last.
        if is_own and known.isdisjoint(
                child.modules()) and not (mixers.holds_attention(child) or models.holds_a_router(child)):
            yield child
        elif child not in known and not models.is_tower(child):
            yield from unknown_layers(child, known)


def try_at_first_call(module: nn.Module, report: Callable[[nn.Module, bool], None]) -> MethodPatch:
    """`report` is told whether it mixes tokens, and may replace its forward before that call goes on."""

    @torch.compiler.disable
    def first_call(forward: Callable, /, *args: object, **kwargs: object) -> Any:
        if (context := current_context()) is None:
            return forward(*args, **kwargs)
        patch.remove()
        report(module, _mixes_tokens(module, context, LayerCall(context, forward, args, kwargs)))
        return module.forward(*args, **kwargs)

    patch = MethodPatch(module, "forward", first_call, call_original)
    return patch


def _mixes_tokens(module: nn.Module, context: SequenceContext, call: LayerCall) -> bool:
    # An expert gets a list of tokens, and not on every rank.
    if not any(dim == 1 and value.ndim > 2 for _, value, dim in call.arguments()):
        return False
    inner = list(module.modules())[1:]
    with aside(), use_context(None), ExitStack() as stack:
        for part in (module, *inner):
            stack.enter_context(Patch(vars(part), training=False))
        differs = gather_once.call(inner, functools.partial(_last_token_differs, module, call), ())
    return on_any_rank(context, bool(differs))


def _last_token_differs(module: nn.Module, call: LayerCall) -> torch.Tensor:
    try:
        with ExitStack() as stack, without_zero_weights(module), _NoCollectives():
            # The weights are gathered already, and a script's hooks should not see made-up tokens.
            for part in module.modules():
                stack.enter_context(Patch(vars(part), _forward_pre_hooks={}, _forward_hooks={}))
            first, again, other = (tree_leaves(call(call.trial_values(variant)))[0][:, -1] for variant in (0, 0, 1))
        return (first - other).norm() > 4 * (first - again).norm() + _ROUNDING * first.norm()
    except Exception:
        # It passes its state between the ranks itself, or takes only the input that it expects.
        return torch.tensor(False, device="cpu")


class _NoCollectives(TorchDispatchMode):

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"{func} is a collective.")
        return func(*args, **(kwargs or {}))
