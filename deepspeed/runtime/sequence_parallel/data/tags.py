# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Links a loader's tensors to their batch, for code that is handed only one of them.

`sequence_parallel_loss(term, batch["shift_labels"])` finds the batch's weight this way, and a model that is called
with only some of a batch's keys finds its padding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ..context import SequenceContext, get_tag, set_tag


@dataclass(eq=False)
class BatchTag:
    """On the ids, positions and labels of a slice.

    Attributes:
        group: None if the slice is the whole sequence.
        inputs: the rest of the batch, without the tensors that carry the tag.
        made: the keys that the loader added to it.
        context: once a model that is not sequence-parallel has needed one for this batch.
    """
    group: ProcessGroup | None
    inputs: dict
    made: frozenset[str] = frozenset()
    context: SequenceContext | None = None

    def put_on(self, tensor: torch.Tensor) -> None:
        set_tag(tensor, "ds_batch", self)

    def __reduce__(self) -> tuple:
        # A process group cannot be pickled or copied with the tensor.
        return type(None), ()


def tag_of(value: object) -> BatchTag | None:
    tag = get_tag(value, "ds_batch") if isinstance(value, torch.Tensor) else None
    return tag if isinstance(tag, BatchTag) else None


def tag_in(inputs: Mapping[str, Any]) -> BatchTag | None:
    return tag_of(inputs.get("position_ids")) or tag_of(inputs.get("input_ids"))
