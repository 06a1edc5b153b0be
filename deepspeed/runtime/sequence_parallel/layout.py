# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What is known about the whole sequence behind a slice: its positions, its padding and its documents.

Shapes: B rows, S tokens in the whole sequence, s tokens in a slice.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals.attention import Pattern

from .small_messages import gather_messages, pack, unpack

_Function = TypeVar("_Function", bound=Callable)


def gather_sequence(tensor: torch.Tensor, group: Any, dim: int = 1) -> torch.Tensor:
    """All ranks' slices, joined along `dim`. It carries no gradient."""
    parts = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather_into_tensor(parts.view(-1), tensor.detach().contiguous().view(-1), group=group)
    return torch.cat(parts.unbind(), dim)


def own_slice(tensor: torch.Tensor, group: Any, dim: int = 1) -> torch.Tensor:
    return tensor.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]


def on_the_host(function: _Function) -> _Function:
    """Tensors that name no device go to the CPU, also after torch.set_default_device."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return cast(_Function, run)


class Layout:
    """The same on every rank of `group`. Its tensors are on the host, so that no layer waits for the device.

    Args:
        position_ids: the whole sequence's, on the device.
        valid_BS: False at padding.
        marked_BS: True where the batch itself says that a document starts.
        gaps_split: a jump forward in the positions starts a document, as in transformers when there is no mask.
    """

    def __init__(self, group: Any, position_ids: torch.Tensor, positions_BS: torch.Tensor, valid_BS: torch.Tensor,
                 marked_BS: torch.Tensor, gaps_split: bool) -> None:
        self.group, self.position_ids, self.valid_BS = group, position_ids, valid_BS
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.length = valid_BS.shape[1]
        # That of a 4-D mask in the batch, which takes the place of the model's own, window and all.
        self.given_pattern: Pattern | None = None
        self.index_BS = torch.arange(self.length).expand_as(valid_BS)
        # The latest real token before each token, or -1.
        before_BS = torch.where(valid_BS, self.index_BS, -1).cummax(1).values.roll(1, 1)
        before_BS[:, 0] = -1
        step_BS = positions_BS - positions_BS.gather(1, before_BS.clamp(min=0))
        lowest_B1 = torch.where(valid_BS, positions_BS, positions_BS.max()).amin(1, keepdim=True)
        restarts_BS = step_BS != 1 if gaps_split else (step_BS < 0) | ((step_BS == 0) & (positions_BS == lowest_B1))
        begins_BS = (restarts_BS | marked_BS) & valid_BS & (before_BS >= 0)
        self._document = _runs(begins_BS)
        first_BS = torch.where(valid_BS & (begins_BS | (before_BS < 0)), self.index_BS, 0).cummax(1).values
        # Where a token lies in its document, for chunked attention.
        self._offset_BS = positions_BS if gaps_split and begins_BS.any() else self.index_BS - first_BS

    @staticmethod
    @on_the_host
    def describe(rows: int, position_ids: torch.Tensor, inputs: dict) -> torch.Tensor:
        """This rank's message for `join`. `inputs` may hold attention_mask, seq_idx and cu_seq_lens_q."""
        shape = (rows, position_ids.shape[-1])
        zeros = position_ids.new_zeros(shape, dtype=torch.long)
        mask, documents = inputs.get("attention_mask"), inputs.get("seq_idx")
        mine = [zeros + 1 if mask is None else mask != 0, zeros if documents is None else documents]
        mine += position_ids.reshape(-1, *position_ids.shape[-2:]).unbind()
        return pack(torch.stack([row.to(zeros).expand(shape) for row in mine]).cpu())

    @classmethod
    @on_the_host
    def gather(cls, group: Any, rows: int, position_ids: torch.Tensor, inputs: dict, *, gaps_split: bool) -> "Layout":
        messages = gather_messages(cls.describe(rows, position_ids, inputs), group, position_ids.device)
        return cls.join(messages, group, rows, position_ids, inputs, gaps_split=gaps_split)

    @classmethod
    @on_the_host
    def join(cls, messages: list[torch.Tensor], group: Any, rows: int, position_ids: torch.Tensor, inputs: dict, *,
             gaps_split: bool) -> "Layout":
        shape = torch.Size((2 + position_ids.shape[:-2].numel(), rows, position_ids.shape[-1]))
        whole = torch.cat([unpack(message, shape) for message in messages], dim=2)
        valid_BS, documents_BS, positions_BS = whole[:3]
        if position_ids.ndim == 3 and len(position_ids) != 4:
            # Positions on three axes show no order. With four, the first is the text's.
            positions_BS = torch.arange(whole.shape[2]).expand_as(valid_BS)
        marked_BS = documents_BS != documents_BS.roll(1, 1)
        if (borders := inputs.get("cu_seq_lens_q")) is not None:
            borders = borders.long().cpu().flatten()
            marked_BS.view(-1)[borders[borders < marked_BS.numel()]] = True
        on_device = (whole[2:] if position_ids.ndim == 3 else whole[2]).to(position_ids.device, non_blocking=True)
        return cls(group, on_device, positions_BS, valid_BS.bool(), marked_BS, gaps_split)

    def key_ranges(self, pattern: Pattern) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query sees the real tokens from the first result up to, but not including, the second."""
        start_BS, stop_BS = self._ranges(pattern)
        return start_BS.maximum(self._document[0]), stop_BS.minimum(self._document[1])

    def _ranges(self, pattern: Pattern) -> tuple[torch.Tensor, torch.Tensor]:
        (kind, value), index = pattern, self.index_BS
        if kind in ("and", "or"):
            # Every range holds its own query, so a union is a range too.
            starts, stops = (torch.stack(ends) for ends in zip(*map(self._ranges, value), strict=True))
            return (starts.amax(0), stops.amin(0)) if kind == "and" else (starts.amin(0), stops.amax(0))
        if kind == "block":
            blocks_BS = value.cpu()
            if blocks_BS.shape[1] != self.length:
                blocks_BS = gather_sequence(value, self.group).cpu()
            return _runs((blocks_BS != blocks_BS.roll(1, 1)) | (blocks_BS < 0))
        if kind == "chunk":
            return index - self._offset_BS % value, index - self._offset_BS % value + value
        if kind == "around":
            return index - value, index + value + 1
        start = index - value + 1 if kind == "behind" else torch.zeros_like(index)
        return start, index + 1 if kind == "causal" else torch.full_like(index, self.length)


def _runs(begins_BS: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token, where its run starts and stops."""
    length = begins_BS.shape[1]
    index = torch.arange(length)
    following_BS = torch.where(begins_BS, index, length).roll(-1, 1)
    following_BS[:, -1] = length
    return torch.where(begins_BS, index, 0).cummax(1).values, following_BS.flip(1).cummin(1).values.flip(1)


@dataclass(eq=False)
class SliceTag:
    """Rides on the ids, positions and labels of a slice, for code that is handed nothing else from its batch.

    Args:
        group: None if the slice is the whole sequence.
        inputs: the rest of the batch, without the tensors that carry the tag.
        made: the keys that the loader added to it.
        model_is_checked: a sequence-parallel forward made the tag, and has seen to the rest of its model.
    """
    group: Any
    inputs: dict
    made: frozenset[str] = frozenset()
    layout: Layout | None = None
    model_is_checked: bool = False
    masks: dict = field(default_factory=dict)

    def put_on(self, tensor: torch.Tensor) -> None:
        # The storage keeps it through detach() and views, and the tensor shows it to torch.compile.
        vars(tensor)["ds_slice"] = vars(tensor.untyped_storage())["ds_slice"] = self

    def __reduce__(self) -> tuple:
        # A process group cannot be pickled or copied with the tensor.
        return type(None), ()


def tag_of(tensor: Any) -> SliceTag | None:
    if not torch.is_tensor(tensor):
        return None
    tag = getattr(tensor, "ds_slice", None)
    if tag is not None or torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return tag
    return getattr(tensor.untyped_storage(), "ds_slice", None)
