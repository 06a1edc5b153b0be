# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The oracle's loss for packed and padded batches: plain PyTorch on each document alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.utils.method_patching import MethodPatch

from .oracle import Batch, token_mean


def split_documents(batch: Batch) -> list[Batch]:
    """A [1, length] batch for each document, without padding. One starts where the position_ids are 0."""
    return [{
        key: tensor.flatten(0, 1)[None, places]
        for key, tensor in batch.items() if key != "attention_mask"
    } for places in _places_of_documents(batch)]


def each_document_alone(model: Any, batch: Batch) -> torch.Tensor:
    """A loss for `plain_step`. A router's balancing loss is still that of all the batch's tokens together."""
    if batch["labels"].ndim == 1:
        samples = split_documents({key: tensor for key, tensor in batch.items() if key != "labels"})
        pairs = zip(samples, batch["labels"].split(1), strict=True)
        return torch.stack([model(**sample, labels=label).loss for sample, label in pairs]).mean()
    if not getattr(models.text_config(model.config), "output_router_logits", False):
        return token_mean(model, split_documents(batch))
    backbone, places = models.path_to_backbone(model)[-1], _places_of_documents(batch)
    shape = batch["input_ids"].shape

    def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        rows = torch.cat([part.flatten(0, -2) for part in parts])
        return rows.new_zeros(shape.numel(), rows.shape[1]).index_copy(0, torch.cat(places), rows)

    def one_by_one(forward: Any, /, *args: object, **kwargs: object) -> Any:
        inputs: dict = dict(zip(models.forward_parameters(backbone), args, strict=False), **kwargs)
        inputs["attention_mask"] = None
        per_token = {key: value for key, value in inputs.items() if getattr(value, "shape", ())[:2] == shape}
        outputs = [
            forward(**inputs | {
                key: value.flatten(0, 1)[None, own]
                for key, value in per_token.items()
            }) for own in places
        ]
        output = outputs[0]
        if output.get("router_logits"):
            output["router_logits"] = tuple(map(joined, zip(*(one.router_logits for one in outputs), strict=True)))
        output["last_hidden_state"] = joined([one.last_hidden_state for one in outputs]).unflatten(0, shape)
        return output

    with MethodPatch(backbone, "forward", one_by_one):
        return model(**batch).loss


def _places_of_documents(batch: Batch) -> list[torch.Tensor]:
    """For each document, its real tokens' places in the flattened batch."""
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().nonzero()[:, 0]
    return list(real.tensor_split((batch["position_ids"].flatten()[real] == 0).nonzero()[1:, 0].tolist()))


@torch.no_grad()
def attends_across_documents(model: nn.Module, packed: Batch, **options: bool) -> bool:
    """Whether a change to the first document of a packed batch changes the others' logits. `options` go to forward."""
    ids = packed["input_ids"].clone()
    ids[:, :9] = ids[:, :9].flip(1)
    first, second = (model(**{
        **packed, "input_ids": tokens,
        "labels": None
    }, **options).logits[:, 9:] for tokens in (packed["input_ids"], ids))
    return bool((first - second).norm() > 1e-5 * first.norm())
