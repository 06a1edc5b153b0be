# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The kinds of batch that fine-tuning scripts make. Their lengths are odd, so that slices need padding."""

from typing import Any

import torch

from deepspeed.runtime.hf_internals.small_configs import FIRST_WORD, VOCABULARY

KINDS = ("plain", "packed", "padded", "prompt-masked")


def make_batch(kind: str, model: Any, seed: int, extra: int) -> dict[str, torch.Tensor]:
    """`extra` makes it longer, so that ranks and micro-steps differ."""
    # Embeddings may have rows for images or prompts, which the head does not predict.
    words = min(len(model.get_input_embeddings().weight), VOCABULARY)
    length = 29 + 2 * extra
    ids = torch.randint(min(FIRST_WORD, words // 2), words, (2, length), generator=torch.Generator().manual_seed(seed))
    index = torch.arange(length).expand_as(ids)
    if kind == "plain":
        return dict(input_ids=ids, labels=ids.clone())
    if kind == "packed":
        positions = torch.cat([torch.arange(tokens) for tokens in (9, length - 13, 4)])[None]
        return dict(input_ids=ids[:1], labels=ids[:1].masked_fill(positions == 0, -100), position_ids=positions)
    if kind == "padded":
        mask = torch.stack((index[0] >= 5, index[1] < length - 11)).long()
        # A row's first real token would be predicted from padding.
        return dict(input_ids=ids,
                    labels=ids.masked_fill(mask * mask.cumsum(1) <= 1, -100),
                    attention_mask=mask,
                    position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    # The first slice has no labels at all.
    return dict(input_ids=ids, labels=ids.masked_fill(index < length * 2 // 3 + seed % 3, -100))


def documents_of(packed: dict) -> list[dict]:
    starts = (packed["position_ids"][0] == 0).nonzero()[1:, 0]
    return [
        dict(zip(packed, parts, strict=True))
        for parts in zip(*(tensor.tensor_split(starts, 1) for tensor in packed.values()), strict=True)
    ]


@torch.no_grad()
def documents_see_each_other(model: Any, packed: dict, **options: Any) -> bool:
    ids = packed["input_ids"].clone()
    ids[:, :5] = ids[:, :5].flip(1)
    first, second = (model(input_ids=tokens, position_ids=packed["position_ids"], **options).logits[:, 9:]
                     for tokens in (packed["input_ids"], ids))
    return bool((first - second).norm() > 1e-5 * first.norm())
