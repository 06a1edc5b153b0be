# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives each trained parameter of a ZeRO-3 leaf module a gradient, in the same order on every rank.

Ranks may take different paths through a leaf. So each call adds a zero to every parameter's gradient, as its last
step in backward, and ZeRO reduces these gradients like any others.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from deepspeed.comm.flags import all_reduce_any
from deepspeed.runtime.backward_passes import at_end_of_backward, current_backward
from deepspeed.runtime.zero.hooks.routed_experts import is_leaf_by_default
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter
from deepspeed.runtime.zero.utils import apply_to_tensors_only

# On the pre-hook: the handles of the pair.
_HANDLES = "ds_leaf_handles"
_FILLER = "ds_is_filler"


def is_filler(grad: torch.Tensor) -> bool:
    """Whether it is only the zeros for a parameter that this rank has not used."""
    return hasattr(grad, _FILLER)


def attach(leaf: nn.Module) -> list[RemovableHandle]:
    """Hook `leaf`, in place of any earlier hooks from here, and return the handles.

    Call it after ZeRO's own hooks are registered: these must run inside them, while the leaf is gathered. The leaf's
    forward then raises RuntimeError if no tensor can be found in its output.
    """
    # ZeRO hooks a module once for each parent.
    for handle in [handle for hook in leaf._forward_pre_hooks.values() for handle in getattr(hook, _HANDLES, ())]:
        handle.remove()
    params: list[ZeroParameter] = []
    ends: list[torch.Tensor] = []
    may_meet_only_frozen, in_any_object = False, is_leaf_by_default(leaf)

    @torch.compiler.disable
    def before(leaf: Any, _: tuple, kwargs: dict | None = None) -> None:
        nonlocal may_meet_only_frozen
        every = cast(list[ZeroParameter], list(leaf.parameters())) if torch.is_grad_enabled() else []
        params[:] = filter(_needs_gradient, every)
        ends.clear()
        # ZeRO releases the leaf when its positional inputs have their gradients. This stands in for the others.
        if every and not leaf.ds_grads_remaining and any(map(_needs_gradient, _parts(kwargs))):
            ends.append(leaf.post_bwd_fn.apply(torch.empty((), device=every[0].device, requires_grad=True)))
        may_meet_only_frozen = 0 < len(params) < len(every) and not leaf.ds_grads_remaining
        # Backward takes nodes in the reverse order of their making, so each parameter has a node of its own.
        ends.extend(map(_Anchor.apply, params))

    @torch.compiler.disable
    def after(leaf: Any, _: tuple, output: object) -> object:
        if not torch.is_grad_enabled():
            return None
        parts = list(_parts(output, in_any_object))
        tensors = [part for part in parts if torch.is_tensor(part)]
        if params and not tensors:
            raise RuntimeError(
                f"The ZeRO-3 leaf module {type(leaf).__name__} returned a {type(output).__name__} in which no tensor "
                "can be found, so it cannot be gathered for backward. Return tensors, tuples, lists, dicts or "
                "dataclasses, or make it no leaf: see leaf_module and deepspeed.utils.unset_z3_leaf_modules.")
        needs = [tensor.requires_grad for tensor in tensors]
        if may_meet_only_frozen:
            needs = all_reduce_any(needs, params[0].ds_process_group)
        chosen = {id(tensor) for tensor, need in zip(tensors, needs, strict=True) if need}

        def join(tensor: torch.Tensor) -> torch.Tensor:
            return _Join.apply(tensor, params[:], *ends) if ends and id(tensor) in chosen else tensor

        # ZeRO's hook, which gathers the leaf for backward, does not look into objects.
        for record in parts:
            for name, value in _fields(record, in_any_object).items():
                if not chosen.isdisjoint(map(id, _parts(value))):
                    value = apply_to_tensors_only(lambda tensor: leaf.pre_bwd_fn.apply(join(tensor)), value)
                    object.__setattr__(record, name, value)
        output = apply_to_tensors_only(join, output)
        ends.clear()
        return output

    handles = [
        leaf.register_forward_pre_hook(before, with_kwargs=True),
        leaf.register_forward_hook(after, prepend=True)
    ]
    setattr(before, _HANDLES, handles)
    return handles


def _needs_gradient(value: object) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _fields(value: object, in_any_object: bool) -> dict[str, object]:
    if isinstance(value, (dict, type, nn.Module, torch.Tensor, ModuleType)):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {})) if in_any_object else {}


def _parts(value: object, in_any_object: bool = False, outer: tuple[int, ...] = ()) -> Iterator[object]:
    """`value` and all that it contains, at any depth."""
    if id(value) in outer:
        return
    yield value
    inner = _fields(value, in_any_object) or value
    if isinstance(inner, (tuple, list, dict)):
        for part in inner.values() if isinstance(inner, dict) else inner:
            yield from _parts(part, in_any_object, (*outer, id(value)))


def _set_ready(params: list[ZeroParameter], ready: bool) -> None:
    for param in params:
        param.ds_grad_is_ready = ready


class _Anchor(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, param: torch.Tensor) -> torch.Tensor:
        ctx.param, ctx.shape = param, param.shape
        return param.new_empty(())

    @staticmethod
    def backward(ctx: Any, zero: torch.Tensor) -> torch.Tensor | None:
        _set_ready([ctx.param], True)
        # The sum of two calls' zeros would look like a gradient.
        if vars(ctx.param).get("ds_filled_in") == (backward := current_backward()):
            return None
        ctx.param.ds_filled_in, filler = backward, zero.expand(ctx.shape)
        setattr(filler, _FILLER, True)
        return filler


class _Join(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, params: list[ZeroParameter], *ends: torch.Tensor) -> torch.Tensor:
        ctx.params, ctx.count = params, len(ends)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # A reentrant checkpoint in the leaf delivers gradients early, for the experts of this rank alone.
        _set_ready(ctx.params, False)
        # A backward that asks only for an input's gradient runs no anchor.
        at_end_of_backward(partial(_set_ready, ctx.params, True))
        # Not None, for which an older torch would leave the device's thread, and so its order.
        return grad, None, *[grad.new_zeros(()).real] * ctx.count
