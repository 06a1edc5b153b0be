# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a model on a slice gets in place of each attention mask."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NoReturn

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals.attention import Pattern

from ..attention.kernels import make_kernel
from ..attention.patterns import key_ranges
from ..context import SequenceContext, current_context
from ..data.keys import on_the_host
from ..data.segments import Segment

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# In a context's cache: an attention call that gets no SequenceMask has all that it needs.
HAS_ORDINARY_MASKS = "has_ordinary_masks"


def sequence_masks(path: list["PreTrainedModel"],
                   context: SequenceContext,
                   owner: str,
                   *,
                   dense: bool = False) -> AbstractContextManager:
    """A block in which the models on `path` get a SequenceMask for each mask that they ask transformers for.

    Args:
        dense: for a size of 1, give them ordinary masks, with which eager attention returns its weights.
    """
    implementation = hf_attention.implementation(path[-1].config) or ""
    # Flash attention takes no 4-D mask, and its layers keep their windows.
    override = context.mask_override if hf_attention.mask_kind(implementation) != "flash" else None

    @torch.compiler.disable
    def make(config: "PretrainedConfig", mask_function: Callable) -> object:
        # There is no context inside a part that runs on whole documents.
        if current_context() is None or not any(config is part.config for part in path):
            return None
        pattern = Pattern(override) if override else hf_attention.read_pattern(mask_function)
        if context.layout.size == 1 and pattern.kind == "unknown" and hf_attention.separates_documents(mask_function):
            context.cache[HAS_ORDINARY_MASKS] = True
            return None
        mask = SequenceMask(context, pattern, implementation, owner)
        if not (dense and mask.kind == "additive"):
            return mask
        context.cache[HAS_ORDINARY_MASKS] = True
        like = torch.empty(0, dtype=path[-1].dtype, device=context.position_ids.device)
        return mask.of_segment(Segment(slice(None), 0, context.layout.seq_length), context.attention_mask, like)

    return hf_attention.masks_made_by(implementation, make)


class SequenceMask(BlockMask):
    """The mask of the whole sequence, in linear memory. transformers passes any BlockMask on without looking in.

    The model hands it to the layers that have its pattern, and any kind of activation checkpointing keeps it for
    backward. So it also brings the context to each attention call.
    """

    shape = (0, 0, 0, 0)
    ndim = 4

    def __init__(self, context: SequenceContext, pattern: Pattern, implementation: str, owner: str) -> None:
        if pattern.kind == "unknown":
            raise ValueError(f"{owner} masks its attention with {pattern.value}, which sequence parallelism cannot "
                             "work out for the whole sequence. Train this model without it.")
        self.ds_context, self.owner = context, owner
        self.pattern, self.kind = pattern, hf_attention.mask_kind(implementation)
        self.kernel: Callable[..., torch.Tensor] = make_kernel(self.kind, context, pattern)

    @property
    def looks_ahead(self) -> bool:
        """Whether it lets some tokens see later ones, as those of an image."""
        return self.pattern.has("block")

    def of_segment(self, segment: Segment, valid_BS: torch.Tensor, like: torch.Tensor) -> object:
        """The mask that transformers would make for these tokens alone, for the dtype and device of `like`."""
        if self.kind in ("flash", None):
            return None if valid_BS.all() else valid_BS.to(like.device)
        start_BS, stop_BS = (segment.of(ends).to(like.device) - segment.start
                             for ends in on_the_host(key_ranges)(self.ds_context, self.pattern))
        valid_BS, index_S = valid_BS.to(like.device), torch.arange(valid_BS.shape[1], device=like.device)
        seen_BQK = (start_BS[..., None] <= index_S) & (index_S < stop_BS[..., None]) & valid_BS[:, None]
        if self.kind == "flex":
            return create_block_mask(lambda sample, _, query, key: seen_BQK[sample, query, key], len(valid_BS), None,
                                     len(index_S), len(index_S), like.device)
        if self.kind == "sdpa":
            return seen_BQK[:, None]
        return torch.where(seen_BQK[:, None], like.new_zeros(()), torch.finfo(like.dtype).min)

    def __repr__(self) -> str:
        return f"SequenceMask({self.owner})"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _MaskIsOpaque(f"{vars(self).get('owner')} works on its attention mask itself, outside the registered "
                            "attention function, where sequence parallelism cannot help it. Train it without.")

    __getattr__ = __getitem__ = __invert__ = __eq__ = __ne__ = __lt__ = __add__ = __radd__ = to = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, _: object, __: object, args: tuple = (), kwargs: dict | None = None) -> NoReturn:
        values = torch.utils._pytree.tree_leaves((args, kwargs))
        next(value for value in values if isinstance(value, cls))._refuse()


class SelectionMask(SequenceMask):
    """In the place of the mask that a layer makes from its indexer's choice."""

    def __init__(self, context: SequenceContext, kernel: Callable[..., torch.Tensor], owner: str) -> None:
        self.ds_context, self.kernel, self.owner = context, kernel, owner


class _MaskIsOpaque(ValueError, AttributeError):
    """An AttributeError too, so that hasattr works."""
