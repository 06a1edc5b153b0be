# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a decoder layer in tiles on both sides of its attention call, as it is written, whatever its architecture.

A first pass stops each tile at the call and keeps only what attention needs. Attention then runs once for the slice.
A second pass runs each tile to its end, and is handed its part of attention's output at the call.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from deepspeed.utils.patching import Patch
from deepspeed.runtime.backward_passes import first_order_only

from ..attention.strategy import AttentionKernel, AttentionPlan, plan_attention
from ..context import SequenceContext, use_context
from .tiled_call import Keep, RandomState, TiledCall

# In a context's cache: what an attention call on a tile goes to, with its queries, keys and values and its kernel.
STAND_IN = "attention_stand_in"
# More groups of heads would save little, and give each kernel less to do at once.
_HEAD_GROUPS = 8

Tensors = Sequence[torch.Tensor]
StandIn = Callable[[Tensors, AttentionKernel], torch.Tensor]
Span = tuple[int, int]


class Shortcut(NamedTuple):
    """A module whose output only attention reads, so that the second pass can do with zeros of its width."""
    module: nn.Module
    features: int
    dtype: torch.dtype


class _AtAttention(BaseException):
    """Ends a tile's first pass. No layer's `except Exception` stops it."""


@contextmanager
def standing_in(context: SequenceContext, stand_in: StandIn) -> Iterator[None]:
    with use_context(context), Patch(context.cache, **{STAND_IN: stand_in}):
        yield


def taking(shortcuts: Iterable[Shortcut], is_before_attention: Callable[[], bool], value: float = 0.0) -> ExitStack:

    def forward(shortcut: Shortcut, own: Callable, hidden: torch.Tensor, /, *args: object, **kwargs: object) -> Any:
        if not is_before_attention():
            return own(hidden, *args, **kwargs)
        return hidden.new_full((*hidden.shape[:-1], shortcut.features), value, dtype=shortcut.dtype)

    with ExitStack() as stack:
        for one in shortcuts:
            stack.enter_context(Patch(vars(one.module), forward=functools.partial(forward, one, one.module.forward)))
        return stack.pop_all()


class LayerPasses:
    """One call of a layer. It keeps nothing but its inputs, and backward runs it again.

    Args:
        call: its function takes a tile of each input. The first is the hidden states, (B, s, hidden size).
        dims: the dimension in which each input has the tokens.
    """

    def __init__(self, call: TiledCall, dims: list[int], context: SequenceContext, shortcuts: list[Shortcut]) -> None:
        self._call, self._dims, self._context, self._shortcuts = call, dims, context, shortcuts

    def __call__(self, inputs: Tensors) -> torch.Tensor:
        tensors = [*inputs, *self._call.params]
        link = _Link(self, (kept := Keep.apply(*tensors)).grad_fn)
        return _AfterAttention.apply(link, _UpToAttention.apply(link, kept, *tensors), tensors)

    @torch.no_grad()
    def values(self, tensors: Tensors) -> torch.Tensor:
        inputs, weights = self._call.split([tensor.detach() for tensor in tensors])
        start, output = RandomState(inputs[0]), None
        with self._call.using(weights):
            plan, parts = self._first_pass(inputs)
            attended = plan.attend(_emptying(parts))
            with self._second_pass(plan, start) as finish:
                for span in self._spans(inputs):
                    tile = finish(self._tiles(inputs, span), [part.narrow(1, *span) for part in attended])
                    if output is None:
                        output = tile.new_empty((*inputs[0].shape[:2], *tile.shape[2:]))
                    output.narrow(1, *span).copy_(tile)
        assert output is not None
        return output

    def start_gradients(self, tensors: Tensors, needed: Sequence[bool],
                        grad: torch.Tensor) -> Callable[[], list[torch.Tensor | None]]:
        """Takes `grad` back to attention's output. Returns what takes it the rest of the way, without holding it."""
        inputs, weights = self._call.split([tensor.detach() for tensor in tensors])
        for weight, need in zip(weights, needed[len(inputs):], strict=True):
            weight.requires_grad_(need)
        with self._call.replaying(), self._call.using(weights):
            start = RandomState(inputs[0])
            plan, parts = self._first_pass(inputs, with_graph=True)
            count, part_grads, anchor = len(parts), list[torch.Tensor | None](), grad.new_empty(0).requires_grad_()
            with torch.enable_grad():
                attended = plan.attend(_Source.apply(anchor, parts, part_grads) for _ in range(count))
            sums = _Sums(inputs, self._dims, weights, needed)
            with self._second_pass(plan, start) as finish:
                for span in self._spans(inputs):
                    tiles = sums.leaves(self._tiles(inputs, span))
                    own = [part.detach().narrow(1, *span) for part in attended]
                    with torch.enable_grad():
                        output = finish(tiles, [part.requires_grad_() for part in own])
                    found = sums.add([output], [grad.narrow(1, *span)], tiles, span, own)
                    # Attention's output becomes its gradient, tile by tile.
                    for part, part_grad in zip(own, found, strict=True):
                        part.detach().copy_(part_grad)

        def go_on() -> list[torch.Tensor | None]:
            roots, grads = [get_gradient_edge(part) for part in attended], [part.detach() for part in attended]
            attended.clear()
            with self._call.replaying(), self._call.using(weights):
                sums.add(roots, grads, [], (0, 0), [anchor])
                del grads
                for span in self._spans(inputs):
                    tiles = sums.leaves(self._tiles(inputs, span))
                    with torch.enable_grad():
                        packed = zip(plan.pack(*self._up_to_attention(tiles)[0]), part_grads, strict=True)
                        pairs = [(part, whole.narrow(1, *span)) for part, whole in packed
                                 if part.requires_grad and whole is not None]
                    sums.add([part for part, _ in pairs], [part_grad for _, part_grad in pairs], tiles, span, [])
            return sums.totals

        return go_on

    def _first_pass(self, inputs: Tensors, *, with_graph: bool = False) -> tuple[AttentionPlan, list[torch.Tensor]]:
        """`with_graph` is for a kernel whose arguments, such as sinks, are computed from weights."""
        plan, wholes = None, list[torch.Tensor]()
        for span in self._spans(inputs):
            with torch.set_grad_enabled(with_graph and plan is None):
                qkv, kernel = self._up_to_attention(self._tiles(inputs, span))
            qkv = [tensor.detach() for tensor in qkv]
            plan = plan or plan_attention(qkv, self._context, kernel, self._context.split.head_groups or _HEAD_GROUPS)
            for index, part in enumerate(plan.pack(*qkv)):
                if index == len(wholes):
                    wholes.append(part.new_empty((len(part), inputs[0].shape[1], *part.shape[2:])))
                wholes[index].narrow(1, *span).copy_(part)
        assert plan is not None
        return plan, wholes

    def _up_to_attention(self, tiles: Tensors) -> tuple[Tensors, AttentionKernel]:
        calls = []

        def stop(qkv: Tensors, kernel: AttentionKernel) -> torch.Tensor:
            calls.append((qkv, kernel))
            raise _AtAttention

        with standing_in(self._context, stop), suppress(_AtAttention):
            self._call.function(*tiles)
        return calls.pop()

    @contextmanager
    def _second_pass(self, plan: AttentionPlan, start: RandomState) -> Iterator[Callable[..., torch.Tensor]]:
        """Up to attention, dropout draws what it drew in the first pass, from `start`. After it, new numbers."""
        waiting: list[Tensors] = []

        def hand_over(*_: object) -> torch.Tensor:
            start.swap()
            return plan.unpack(waiting.pop())

        def finish(tiles: Tensors, attended: Tensors) -> torch.Tensor:
            waiting.append(attended)
            start.swap()
            return self._call.function(*tiles)

        with standing_in(self._context, hand_over), taking(self._shortcuts, lambda: bool(waiting)):
            yield finish

    def _spans(self, inputs: Tensors) -> Iterator[Span]:
        return ((start, length) for _, start, length in self._call.spans(inputs[0]))

    def _tiles(self, inputs: Tensors, span: Span) -> list[torch.Tensor]:
        return [tensor.narrow(dim, *span).contiguous() for tensor, dim in zip(inputs, self._dims, strict=True)]


def _emptying(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    while tensors:
        yield tensors.pop(0)


class _Sums:
    """The gradients of the `needed` inputs and weights, over all tiles and passes."""

    def __init__(self, inputs: Tensors, dims: list[int], weights: Tensors, needed: Sequence[bool]) -> None:
        self._dims, self._weights, self._needed = dims, weights, needed
        # A 16-bit sum would drop the later tiles of a long sequence.
        dtypes = [tensor.dtype for tensor in inputs] + [torch.promote_types(w.dtype, torch.float32) for w in weights]
        self.totals: list[Any] = [
            torch.zeros_like(tensor, dtype=dtype) if need else None
            for tensor, dtype, need in zip((*inputs, *weights), dtypes, needed, strict=True)
        ]

    def leaves(self, tiles: Tensors) -> list[torch.Tensor]:
        return [tile.detach().requires_grad_(need) for tile, need in zip(tiles, self._needed, strict=False)]

    def add(self, outputs: list, grads: Tensors, tiles: Tensors, span: Span, others: Tensors) -> Sequence[Any]:
        """Runs backward from `outputs`. Returns the gradients of `others`, which it does not sum."""
        sources = [*enumerate(tiles), *enumerate(self._weights, len(self._dims))]
        sources = [(index, tensor) for index, tensor in sources if self._needed[index]]
        if not outputs:
            return []
        with torch.autocast(grads[0].device.type, enabled=False):
            found = torch.autograd.grad(outputs, [*(tensor for _, tensor in sources), *others],
                                        grads,
                                        allow_unused=True)
        for (index, _), part in zip(sources, found, strict=False):
            if part is not None:
                total = self.totals[index]
                (total.narrow(self._dims[index], *span) if index < len(self._dims) else total).add_(part)
        return found[len(sources):]


class _Source(torch.autograd.Function):
    """The first of `parts`, whose gradient goes to `grads`. A leaf would live as long as its graph."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, parts: list[torch.Tensor], grads: list) -> torch.Tensor:
        ctx.grads, ctx.index = grads, len(grads)
        grads.append(None)
        return parts.pop(0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.grads[ctx.index] = grad
        return grad.new_empty(0), None, None


class _Link:
    """What the layer's two nodes share. They are two so that autograd frees the output's gradient between them."""

    def __init__(self, passes: LayerPasses, keeper: Any) -> None:
        self.passes, self.keeper = passes, keeper
        self.needed: Sequence[bool] = ()
        self.unfinished: list[Callable[[], list[torch.Tensor | None]]] = []


class _UpToAttention(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, link: _Link, kept: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.link, link.needed = link, ctx.needs_input_grad[2:]
        return torch.empty_like(kept)

    @staticmethod
    @first_order_only("tiled layers", 'Set "tiled_layers" to false in sequence_parallel.')
    def backward(ctx: Any, empty: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, empty, *ctx.link.unfinished.pop()()


class _AfterAttention(torch.autograd.Function):

    @staticmethod
    def forward(ctx: Any, link: _Link, _: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        ctx.link = link
        return link.passes.values(tensors)

    @staticmethod
    @first_order_only("tiled layers", 'Set "tiled_layers" to false in sequence_parallel.')
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        link = ctx.link
        link.unfinished.append(link.passes.start_gradients(link.keeper.saved_tensors, link.needed, grad))
        return None, grad.new_empty(0, dtype=torch.float32), None
