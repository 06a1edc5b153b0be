# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One vector for each sequence, from the hidden states of its slices."""

from collections.abc import Mapping
from typing import Any

import torch

from ..context import gather_sequence, own_slice
from ..data.keys import LOSS_WEIGHT
from ..data.tags import tag_in
from ..loss.all_reduce import SumOfShares
from ..loss.token_mean import default_group, weighted_result

_MODES = ("mean", "last", "first")


def sequence_parallel_pool(hidden_states: torch.Tensor, batch: Mapping[str, Any], mode: str = "mean") -> torch.Tensor:
    """The embedding of each whole sequence, the same on every rank of the group. A differentiable collective.

    A loss that is made from it is ready for ``engine.backward``. A sample that is all padding gives zeros.

    Args:
        hidden_states: (batch size, slice length, hidden size), a model's output for `batch`.
        batch: this rank's slice, as ``engine.shard_loader`` gives it. Its ``attention_mask`` tells the padding.
        mode: the ``"mean"`` of the tokens that are no padding, or the ``"last"`` or ``"first"`` of them.

    Returns:
        (batch size, hidden size), in the dtype of `hidden_states`.

    Raises:
        ValueError: for another mode, or if the hidden states are not one vector for each token of the slice.
    """
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}. It must be one of {', '.join(_MODES)}.")
    mask_Bs, tag = batch.get("attention_mask"), tag_in(batch)
    if hidden_states.ndim != 3 or (mask_Bs is not None and mask_Bs.shape != hidden_states.shape[:2]):
        raise ValueError(f"hidden_states has the shape {tuple(hidden_states.shape)}. Pass a vector for each token of "
                         "the batch's slice, such as the model's last_hidden_state.")
    group = tag.group if tag else default_group() if LOSS_WEIGHT in batch or _takes_hand_slices() else None
    if mask_Bs is None:
        mask_Bs = hidden_states.new_ones(hidden_states.shape[:2])
    real_BS = (mask_Bs != 0).to(hidden_states.device, torch.uint8)
    real_BS = (real_BS if group is None else gather_sequence(real_BS, group)).bool()
    counts_BS = real_BS.cumsum(1)
    used_BS = real_BS if mode == "mean" else real_BS & (counts_BS == (1 if mode == "first" else counts_BS[:, -1:]))
    used_Bs = used_BS if group is None else own_slice(used_BS, group)
    total_BD = torch.where(used_Bs[..., None], hidden_states, 0).sum(1, dtype=torch.float32)
    total_BD = total_BD if group is None else SumOfShares.apply(total_BD, group)
    pooled_BD = (total_BD / used_BS.sum(1, keepdim=True).clamp(min=1)).to(hidden_states.dtype)
    return weighted_result(pooled_BD, batch.get(LOSS_WEIGHT, tag.inputs.get(LOSS_WEIGHT) if tag else None))


def _takes_hand_slices() -> bool:
    """Otherwise a batch that is not from a loader is whole."""
    # It imports torch._dynamo, which a job without sequence parallelism should not wait for.
    from .model import SequenceParallelModel

    return any(not model.settings.loader_only and (model.model.training or not model.settings.disable_in_eval)
               for model in SequenceParallelModel.all())
