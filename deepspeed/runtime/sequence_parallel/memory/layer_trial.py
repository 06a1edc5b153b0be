# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tries a layer on a few made-up tokens, the same on every rank, to find whether LayerPasses can run it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from deepspeed.utils.patching import Patch

from ..attention.strategy import AttentionKernel
from ..context import SequenceContext
from .layer_passes import Shortcut, Tensors, standing_in, taking
from .tiled_call import TiledCall, own_saved_tensors

_TOKENS = 4


class NotTileable(Exception):
    """Its text completes "it cannot run in tiles, since"."""


def find_shortcuts(layer: nn.Module, call: TiledCall, inputs: Tensors, dims: list[int],
                   context: SequenceContext) -> list[Shortcut]:
    """The arguments are those of LayerPasses, with the weights gathered. Raises NotTileable."""
    modules, weights = list(layer.modules()), [param.detach() for param in call.params]
    # A checkpoint around the layer must see nothing of it, since its recomputation will not repeat it.
    with _disable_current_modes(), own_saved_tensors(), torch.enable_grad(), ExitStack() as stack:
        stack.enter_context(call.replaying())
        stack.enter_context(call.using(weights))
        for module in modules:
            stack.enter_context(Patch(module, training=False))
        trial = _Trial(call.function, inputs, dims, context)
        try:
            candidates = trial.check(modules)
            if trial.can_take(candidates):
                return candidates
            found: list[Shortcut] = []
            for one in candidates:
                found += [one] if trial.can_take([*found, one]) else []
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise NotTileable(f"it fails on a tile with {error!r}") from error
    return found


class _Trial:

    def __init__(self, function: Callable[..., torch.Tensor], inputs: Tensors, dims: list[int],
                 context: SequenceContext) -> None:
        self._function, self._dims, self._context = function, dims, context
        self._tokens = [_made_up(tensor, dim) for tensor, dim in zip(inputs, dims, strict=True)]
        self._expected: list[torch.Tensor] = []
        # The inputs and the output of each attention call in the latest run.
        self._calls: list[tuple[Tensors, torch.Tensor]] = []

    def check(self, modules: list[nn.Module]) -> list[Shortcut]:
        """Returns the modules that might be shortcuts."""
        state, candidates = _state(modules), dict[nn.Module, Shortcut]()

        def note(module: nn.Module, args: tuple, output: object) -> None:
            if not self._calls and args and torch.is_tensor(output) and output.is_floating_point() and getattr(
                    args[0], "shape", ())[:-1] == output.shape[:-1]:
                candidates[module] = Shortcut(module, output.shape[-1], output.dtype)

        with ExitStack() as hooks:
            for module in modules:
                if module._parameters and not module._modules:
                    hooks.enter_context(module.register_forward_hook(note))
            whole = self._run(0, _TOKENS)
        if _state(modules) != state:
            raise NotTileable("its forward changes its own state")
        if any(tensor.requires_grad for tensor in whole):
            raise NotTileable("it uses a trained tensor that is not its own parameter")
        halves = self._run(0, _TOKENS // 2), self._run(_TOKENS // 2, _TOKENS // 2)
        if not all(_is_close(torch.cat(pair, 1), one) for one, *pair in zip(whole, *halves, strict=True)):
            raise NotTileable("a token's result depends on the other tokens of its tile")
        self._expected = self._output_and_gradients()
        return list(candidates.values())

    def can_take(self, shortcuts: list[Shortcut]) -> bool:
        return all(map(_is_close, self._output_and_gradients(shortcuts), self._expected))

    def _output_and_gradients(self, shortcuts: Sequence[Shortcut] = ()) -> list[torch.Tensor]:
        """Those of a second pass: for the hidden states and for attention's output."""
        hidden = self._tokens[0].requires_grad_()
        with taking(shortcuts, lambda: not self._calls, float("nan")):
            output = self._run(0, _TOKENS)[0]
        with standing_in(self._context, self._attend):
            grads = torch.autograd.grad(output, [hidden, self._calls[0][1]], output.detach(), materialize_grads=True)
        if len(self._calls) != 1:
            raise NotTileable("it has an activation checkpoint inside")
        return [output, *grads]

    def _attend(self, qkv: Tensors, _kernel: AttentionKernel, start: int = 0) -> torch.Tensor:
        query, _, value = qkv
        like = value.new_empty((len(query), 1, query.shape[1], value.shape[3]))
        output = _made_up(like, 1).narrow(1, start, query.shape[2]).contiguous()
        self._calls.append((qkv, output.requires_grad_(self._tokens[0].requires_grad)))
        return output.clone()

    def _run(self, start: int, length: int) -> list[torch.Tensor]:
        """The output, queries, keys and values, with the tokens in dimension 1."""
        self._calls.clear()
        tiles = [
            one.narrow(dim, start, length).contiguous() for one, dim in zip(self._tokens, self._dims, strict=True)
        ]
        with standing_in(self._context, functools.partial(self._attend, start=start)):
            output = self._function(*tiles)
        if len(self._calls) != 1:
            raise NotTileable(f"it makes {len(self._calls)} calls of the attention function")
        qkv = self._calls[0][0]
        if output.shape[:2] != tiles[0].shape[:2] or any(tensor.shape[2] != length for tensor in qkv):
            raise NotTileable("it does not have one query, key and output for each token")
        return [output, *(tensor.transpose(1, 2) for tensor in qkv)]


def _made_up(like: torch.Tensor, dim: int) -> torch.Tensor:
    """With _TOKENS in `dim`. All samples are alike, so that their number does not matter."""
    shape = [*[1] * dim, _TOKENS, *like.shape[dim + 1:]]
    if like.is_floating_point() or like.is_complex():
        values = torch.randn(shape, generator=torch.Generator("cpu").manual_seed(dim), device="cpu")
    else:
        values = torch.arange(_TOKENS, device="cpu").view(*shape[:dim + 1], *[1] * len(shape[dim + 1:])).expand(shape)
    return values.to(like.device, like.dtype).expand(*like.shape[:dim], *shape[dim:]).contiguous()


def _state(modules: list[nn.Module]) -> list[tuple]:
    return [(name, id(value), value._version) for module in modules
            for name, value in (*vars(module).items(), *module._buffers.items()) if torch.is_tensor(value)]


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Kernels round differently for another number of tokens."""
    is_16_bit = found.element_size() < 4 or torch.is_autocast_enabled(found.device.type)
    return bool((found - expected).float().norm() <= (0.03 if is_16_bit else 0.003) * expected.float().norm())
