# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a model on a slice gets in place of each attention mask."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NoReturn

import torch
from torch.nn.attention.flex_attention import BlockMask

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals.attention import Pattern

from ..attention.kernels import make_kernel
from ..context import SequenceContext

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


def sequence_masks(path: list["PreTrainedModel"], context: SequenceContext, owner: str) -> AbstractContextManager:
    """A block in which the models on `path` get a SequenceMask for each mask that they ask transformers for."""
    implementation = hf_attention.implementation(path[-1].config) or ""
    # Flash attention takes no 4-D mask, and its layers keep their windows.
    override = context.mask_override if hf_attention.mask_kind(implementation) != "flash" else None

    @torch.compiler.disable
    def make(config: "PretrainedConfig", mask_function: Callable) -> SequenceMask | None:
        if not any(config is part.config for part in path):
            return None
        pattern = Pattern(override) if override else hf_attention.read_pattern(mask_function)
        return SequenceMask(context, pattern, implementation, owner)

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
        self.kernel: Callable[..., torch.Tensor] = make_kernel(hf_attention.mask_kind(implementation), context,
                                                               pattern)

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


class _MaskIsOpaque(ValueError, AttributeError):
    """An AttributeError too, so that hasattr works."""
