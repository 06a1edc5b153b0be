# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The kinds of batch that fine-tuning scripts make. Their lengths are odd, so that slices need padding."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from deepspeed.runtime.hf_internals.small_configs import FIRST_WORD, VOCABULARY

from .oracle import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

KINDS = ("plain", "packed", "padded", "prompt-masked")


def make_batch(kind: str, model: PreTrainedModel, seed: int, extra: int) -> Batch:
    """Random tokens on the CPU, each tensor [2, length], or [1, length] if packed.

    Args:
        kind: one of KINDS.
        extra: makes it longer, so that ranks and micro-steps differ.
    """
    # Embeddings may have entries for images or prompts, which the head does not predict.
    vocab_size = min(len(model.get_input_embeddings().weight), VOCABULARY)
    length = 29 + 2 * extra
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(min(FIRST_WORD, vocab_size // 2), vocab_size, (2, length), generator=generator)
    index = torch.arange(length).expand_as(ids)
    if kind == "plain":
        return dict(input_ids=ids, labels=ids.clone())
    if kind == "packed":
        positions = torch.cat([torch.arange(tokens) for tokens in (9, length - 13, 4)])[None]
        return dict(input_ids=ids[:1], labels=ids[:1].masked_fill(positions == 0, -100), position_ids=positions)
    if kind == "padded":
        mask = torch.stack((index[0] >= 5, index[1] < length - 11)).long()
        # A sample's first real token would be predicted from padding.
        return dict(input_ids=ids,
                    labels=ids.masked_fill(mask * mask.cumsum(1) <= 1, -100),
                    attention_mask=mask,
                    position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    # The first slice has no labels at all.
    return dict(input_ids=ids, labels=ids.masked_fill(index < length * 2 // 3 + seed % 3, -100))


def split_documents(packed: Batch) -> list[Batch]:
    """A batch for each document of a [1, length] batch, whose position_ids restart at 0."""
    starts = (packed["position_ids"][0] == 0).nonzero()[1:, 0]
    return [
        dict(zip(packed, parts, strict=True))
        for parts in zip(*(tensor.tensor_split(starts, 1) for tensor in packed.values()), strict=True)
    ]


@torch.no_grad()
def attends_across_documents(model: PreTrainedModel, packed: Batch, **options: bool) -> bool:
    """Whether a change to the first document of a packed batch changes the others' logits. `options` go to forward."""
    ids = packed["input_ids"].clone()
    ids[:, :5] = ids[:, :5].flip(1)
    first, second = (model(input_ids=tokens, position_ids=packed["position_ids"], **options).logits[:, 9:]
                     for tokens in (packed["input_ids"], ids))
    return bool((first - second).norm() > 1e-5 * first.norm())
