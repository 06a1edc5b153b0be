# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a forward on a slice knows about the whole sequence.

Shapes, here and in the sub-packages: B is the batch size, S the tokens in the whole sequence, and s those in a slice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_flatten, tree_unflatten

from deepspeed import comm as dist
from deepspeed.utils.patching import Patch
from deepspeed.runtime.backward_passes import first_order_only

from .config import AttentionSplit
from .timing import ExchangeTimer

_ANCHORS = "gather_anchors"
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class SliceLayout:
    """Which tokens each rank holds: `size` slices of equal length, in the order of the ranks."""
    rank: int
    size: int
    seq_length: int

    @property
    def slice_length(self) -> int:
        return self.seq_length // self.size

    @property
    def start(self) -> int:
        """The index in the whole sequence of this rank's first token."""
        return self.rank * self.slice_length


@dataclass(frozen=True, eq=False)
class SequenceContext:
    """One forward on a slice. Apart from `layout.rank`, it says the same on every rank of `group`.

    Its tensors are on the host, so that no layer waits for the device, except for `position_ids` and `loss_weight`.

    Attributes:
        group: not to be used if `layout.size` is 1, which only the fork's own adapters meet.
        cu_seqlens: where each document starts among the B * S tokens, and then B * S. Each sample starts one.
            Padding belongs to the document before it, or at the start of a sample to the one after it.
        attention_mask: (B, S), False at padding.
        position_ids: the whole sequence's, (B, S) or (axes, B, S).
        chunk_positions: (B, S), the positions by which transformers puts tokens into chunks of attention.
        loss_weight: the factor for the loss's gradient that `engine.shard_loader` gave the batch, if it did.
        has_own_positions: the collator or the caller supplied the position_ids.
        has_equal_shapes: all ranks passed the model tensors of the same shapes, also those that are not per token.
        mask_override: "causal" or "all" if the batch had a 4-D mask, which takes the place of the model's own.
        is_plain: one rank has all of it, with one document in each sample, so layers can run as they are.
        strategy: the name of the AttentionStrategy.
        split: what the config tells the fork's own strategies.
        timer: for the waits of exchanges, if the engine reports them.
        attention_observer: is shown each attention call, while a model's first forward is checked.
        cache: for what layers derive from the context, such as attention plans. Its values must not hold the context.
    """
    group: ProcessGroup
    layout: SliceLayout
    cu_seqlens: torch.Tensor
    attention_mask: torch.Tensor
    position_ids: torch.Tensor
    chunk_positions: torch.Tensor
    loss_weight: torch.Tensor | None = None
    has_own_positions: bool = True
    has_equal_shapes: bool = False
    mask_override: str | None = None
    is_plain: bool = False
    strategy: str = "ulysses"
    split: AttentionSplit = AttentionSplit()
    timer: ExchangeTimer | None = None
    attention_observer: Callable[..., None] | None = None
    cache: dict = field(default_factory=dict, init=False, repr=False)

    @property
    def document_starts(self) -> torch.Tensor:
        """`cu_seqlens` as a (B, S) mask on the host."""
        starts = torch.zeros(self.attention_mask.shape, dtype=torch.bool, device="cpu")
        starts.view(-1)[self.cu_seqlens[:-1]] = True
        return starts

    def gather(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """Join all ranks' slices along `dim`, from s to S. A collective, in forward and in backward.

        Backward sums the ranks' gradients, so each rank may go on to use any part of the result.
        """
        if self.layout.size == 1:
            return tensor
        whole, anchor = _Gather.apply(tensor, self.group, dim)
        if anchor.requires_grad and _ANCHORS in self.cache:
            self.cache[_ANCHORS].append(anchor)
        return whole

    def call_with_gathers(self, function: Callable[[], _Result]) -> _Result:
        """`function()`, whose backward reaches each `gather` in it, even on a rank that ignored what it gathered."""
        anchors: list[torch.Tensor] = []
        with Patch(self.cache, **{_ANCHORS: anchors}):
            output = function()
        if not anchors:
            return output
        leaves, structure = tree_flatten(output)
        for index, leaf in enumerate(leaves):
            if torch.is_tensor(leaf) and leaf.is_floating_point():
                leaves[index] = leaf + torch.cat(anchors).sum().to(leaf)
                break
        return tree_unflatten(leaves, structure)

    def slice(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's part along `dim`, from S to s. A copy, so that the whole tensor can be freed."""
        return tensor.chunk(self.layout.size, dim)[self.layout.rank].clone(memory_format=torch.contiguous_format)

    def attach_to(self, tensor: torch.Tensor) -> None:
        """Let an argument of the layers carry this context to their recomputation. `context_of` reads it."""
        set_tag(tensor, "ds_context", self)

    def __reduce__(self) -> tuple:
        # A process group cannot be pickled or copied with a tensor that carries it.
        return type(None), ()


_current: ContextVar[SequenceContext | None] = ContextVar("sequence_context", default=None)


def current_context() -> SequenceContext | None:
    """That of the forward which is running or being recomputed. None for whole sequences, as in `generate`."""
    return _current.get()


@contextmanager
def use_context(context: SequenceContext | None) -> Iterator[None]:
    """Make `context` the current one for a block."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def context_of(value: object) -> SequenceContext | None:
    """The context that an argument of a layer carries, if it does."""
    found = get_tag(value, "ds_context") if isinstance(value, torch.Tensor) else getattr(value, "ds_context", None)
    return found if isinstance(found, SequenceContext) else None


def set_tag(tensor: torch.Tensor, name: str, value: object) -> None:
    # The storage keeps it through detach() and views, and the tensor shows it to torch.compile.
    vars(tensor)[name] = vars(tensor.untyped_storage())[name] = value


def get_tag(tensor: torch.Tensor, name: str) -> object:
    tag = getattr(tensor, name, None)
    if tag is not None or torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return tag
    return getattr(tensor.untyped_storage(), name, None)


def gather_sequence(tensor: torch.Tensor, group: ProcessGroup, dim: int = 1) -> torch.Tensor:
    """All ranks' slices, joined along `dim`. A collective, which carries no gradient."""
    parts = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather_into_tensor(parts.view(-1), tensor.detach().contiguous().view(-1), group=group)
    return torch.cat(parts.unbind(), dim)


def reduce_scatter_sequence(tensor: torch.Tensor, group: ProcessGroup, dim: int = 1) -> torch.Tensor:
    """This rank's slice along `dim` of the sum of all ranks' tensors. A collective, which carries no gradient."""
    # gloo has no reduce_scatter before torch 2.8.
    parts = torch.stack(tensor.detach().chunk(dist.get_world_size(group), dim)).contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received.sum(0, dtype=received.dtype)


def own_slice(tensor: torch.Tensor, group: ProcessGroup, dim: int = 1) -> torch.Tensor:
    return tensor.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]


class _Gather(torch.autograd.Function):
    """Its second output is empty. What depends on that leads here in backward, and holds no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: ProcessGroup, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.group, ctx.dim = group, dim
        return gather_sequence(tensor, group, dim), tensor.new_empty(0)

    @staticmethod
    @first_order_only("a gather of the whole sequence", "Use a sequence-parallel size of 1.")
    def backward(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return reduce_scatter_sequence(grad, ctx.group, ctx.dim), None, None
