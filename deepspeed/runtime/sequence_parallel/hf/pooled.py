# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A model that gives one result for a whole sequence, such as a reward model, when it is called with a slice.

Token ids are small, so every rank gathers them and runs the head as under Trainer. Only the body runs on the slice.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist

from ..context import SequenceContext
from ..data.keys import LABEL_KEYS, is_per_token, is_whole_media
from ..data.replicas import Replicas
from ..data.segments import length_before_slicing
from ..data.tags import BatchTag
from ..loss.token_mean import mean_over_ranks, weighted, weighted_result
from .whole_batch import ReplicaRun

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _OneGroup(Replicas):

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(dist.get_world_size(group))
        self._group = group

    @property
    def group(self) -> ProcessGroup:
        return self._group


class PooledForward:
    """One call.

    Args:
        on_slice: as for WholeBatchForward.
    """

    def __init__(self, group: ProcessGroup, on_slice: Callable) -> None:
        self.run = ReplicaRun(_OneGroup(group), "a pooled head", script_counts_labels=False, in_step=True)
        self._on_slice = on_slice
        self._own_outputs: dict = {}

    @torch.compiler.disable(recursive=False)
    def on_slice(self, part: "PreTrainedModel", forward: Callable, tag: BatchTag, inputs: dict) -> Any:
        output = self._on_slice(part, forward, tag, inputs)
        self._own_outputs = dict(output)
        return output

    @torch.compiler.disable
    def finish(self, output: Any, weight: torch.Tensor | None) -> Any:
        """What is per token stays the slice's. The rest is the same on all ranks, and each takes a share of it."""
        for key in list(output):
            if key in self._own_outputs:
                output[key] = self._own_outputs[key]
            elif torch.is_tensor(output[key]) and output[key].is_floating_point():
                whole = mean_over_ranks(output[key], self.run.replicas.group).to(output[key].dtype)
                output[key] = (weighted if key == "loss" else weighted_result)(whole, weight)
        return output


@torch.compiler.disable
def whole_inputs(context: SequenceContext, inputs: dict, tag: BatchTag | None) -> dict:
    """The batch as it was before the loader padded and sliced it. A collective."""
    valid_BS, layout = context.attention_mask, context.layout
    # A head finds the last token by the padding's id, which the loader does not know.
    length = layout.seq_length if tag is None else length_before_slicing(context)
    whole = {
        key: context.gather(value)[:, :length]
        for key, value in inputs.items() if key not in (*LABEL_KEYS, "position_ids") and not is_whole_media(key)
        and is_per_token(value, len(valid_BS), layout.slice_length)
    }
    positions = context.position_ids[..., :length] if context.has_own_positions else None
    return {**inputs, **whole, "position_ids": positions}
