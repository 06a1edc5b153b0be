# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The kinds of batch that fine-tuning scripts make. Their lengths are odd, so that slices need padding."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from deepspeed.runtime.hf_internals import media, models
from deepspeed.runtime.hf_internals.small_configs import FIRST_WORD, VOCABULARY

from .oracle import Batch

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

KINDS = ("plain", "packed", "padded", "prompt-masked")


def kinds_for(model: PreTrainedModel) -> tuple[str, ...]:
    if models.pools_a_sequence(model):
        return "plain", "padded"
    has_images = "pixel_values" in models.forward_parameters(model) and media.image_token(model.config) is not None
    return (*KINDS, "images") if has_images else KINDS


def make_batch(kind: str, model: PreTrainedModel, seed: int, extra: int) -> Batch:
    """Random tokens on the CPU, each tensor [2, length], or [1, length] if packed.

    Args:
        kind: one of `kinds_for(model)`.
        extra: makes it longer, so that ranks and micro-steps differ.
    """
    # Embeddings may have entries for images or prompts, which the head does not predict.
    vocab_size = min(len(model.get_input_embeddings().weight), VOCABULARY)
    length = 29 + 2 * extra
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(min(FIRST_WORD, vocab_size // 2), vocab_size, (2, length), generator=generator)
    if kind == "images":
        return _with_images(model, ids, generator)
    batch = _of_text(kind, ids, seed)
    if "images" in kinds_for(model):
        batch |= _token_types(model, batch["input_ids"])
    return _of_sequences(batch, model.config, generator) if models.pools_a_sequence(model) else batch


def _of_text(kind: str, ids: torch.Tensor, seed: int) -> Batch:
    """No first token has a label, so they are as many whether the model shifts them or not."""
    length = ids.shape[1]
    index = torch.arange(length).expand_as(ids)
    if kind == "plain":
        return dict(input_ids=ids, labels=ids.masked_fill(index == 0, -100))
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


def _of_sequences(batch: Batch, config: PretrainedConfig, generator: torch.Generator) -> Batch:
    """With a label for each sample. The head finds the last token by the padding's id."""
    padding = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) == 0
    return dict(batch,
                input_ids=batch["input_ids"].masked_fill(padding,
                                                         models.text_config(config).pad_token_id),
                labels=torch.randint(config.num_labels, (2, ), generator=generator)
                if config.num_labels > 1 else torch.randn(2, generator=generator))


def _with_images(model: PreTrainedModel, ids: torch.Tensor, generator: torch.Generator) -> Batch:
    """Two images in one sample, of which the second lies across its middle."""
    images, counts = media.made_up_images(models.path_to_backbone(model), generator)
    token = media.image_token(model.config)
    # A model may take the tokens of one type for a prefix, which has no gaps.
    gap = 0 if "token_type_ids" in models.forward_parameters(model) else 2
    first, second = (ids.new_full((count, ), token) for count in counts)
    text = ids[1].repeat(counts[0])[:counts[0] + 2 * gap + 1 + counts[1] % 2]
    ids = torch.cat([ids[0, :gap], first, ids[0, 2:2 + gap], second, text])[None]
    return dict(input_ids=ids, labels=ids.masked_fill(ids == token, -100), **images, **_token_types(model, ids))


def _token_types(model: PreTrainedModel, ids: torch.Tensor) -> Batch:
    keys = {"mm_token_type_ids", "token_type_ids"}.intersection(models.forward_parameters(model))
    return {key: (ids == media.image_token(model.config)).long() for key in sorted(keys)}
