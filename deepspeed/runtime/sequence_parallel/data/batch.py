# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Cuts one batch, as a collator made it, into a slice for each rank."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from .keys import (IGNORE_INDEX, LABEL_KEYS, LOSS_WEIGHT, is_per_token, is_whole_media, on_the_host, positions_fit,
                   tokens_of)
from .tags import tag_of

_ONE_PER_TOKEN = (*LABEL_KEYS, "attention_mask", "seq_idx")
_CU_SEQLENS = ("cu_seq_lens_q", "cu_seq_lens_k")


class BatchSlice(NamedTuple):
    inputs: dict
    # The keys that the collator did not supply.
    made: frozenset[str]


class ShardedBatch(NamedTuple):
    slices: list[BatchSlice]
    labelled_tokens: int | None
    checksum: int
    # The labels of one sample, if they are per sample.
    sample_labels: torch.Tensor | None = None
    # Their keys, for a loader that keeps track of them.
    documents: Sequence[int] = ()


@on_the_host
def shard_batch(batch: object, size: int, *, shifts: bool, keeps_labels: bool, pools: bool = False) -> ShardedBatch:
    """Pad a batch to a multiple of `size` tokens, and cut it into that many slices. No collective.

    The slices are on the host, and `batch` is not changed. Values that are not per token go whole into each.

    Args:
        batch: a mapping with input_ids (B, S) or inputs_embeds. It gets position_ids if it has none.
        shifts: add shift_labels, for a model that predicts the next token.
        keeps_labels: keep the unshifted labels beside them.
        pools: the labels are per sample, for a model that gives one result for each.

    Raises:
        ValueError: if it is no such mapping, is sliced already, or has a value of the wrong shape.
    """
    if pools and isinstance(batch, Mapping) and batch.get("labels") is not None:
        rest = {key: value for key, value in batch.items() if key != "labels"}
        return _with_sample_labels(shard_batch(rest, size, shifts=False, keeps_labels=True), _on_host(batch["labels"]))
    inputs = checked(batch)
    tokens = tokens_of(inputs)
    batch_size, length = tokens.shape[:2]
    given = set(inputs)
    if size > 1 and "position_ids" not in given:
        inputs["position_ids"] = positions_of(inputs, batch_size, length)
    if "position_ids" in inputs:
        inputs["position_ids"] = inputs["position_ids"].expand(*inputs["position_ids"].shape[:-2], batch_size, length)
    if shifts and "labels" in given and "shift_labels" not in given:
        inputs["shift_labels"] = _padded(inputs["labels"][:, 1:], 1, IGNORE_INDEX)
    if not keeps_labels:
        inputs.pop("labels", None)
    elif "shift_labels" in given and "labels" not in given:
        # A model computes a loss only if it has labels.
        inputs["labels"] = torch.nn.functional.pad(inputs["shift_labels"][:, :-1], (1, 0), value=IGNORE_INDEX)
    counted = inputs.get("shift_labels" if shifts else "labels")

    padding = -length % size
    if padding:
        inputs.setdefault("attention_mask", torch.ones(batch_size, length, dtype=torch.long))
    columns = {key: _cut(key, value, batch_size, length, padding, size, range(size)) for key, value in inputs.items()}
    made = frozenset(inputs.keys() - given)
    return ShardedBatch(
        [BatchSlice({
            key: column[part]
            for key, column in columns.items()
        }, made) for part in range(size)], None if counted is None else int((counted != IGNORE_INDEX).sum()),
        zlib.crc32(tokens.contiguous().view(torch.uint8).numpy()))


def _with_sample_labels(batch: ShardedBatch, labels: object) -> ShardedBatch:
    samples = len(tokens_of(batch.slices[0].inputs))
    if not isinstance(labels, torch.Tensor) or labels.shape[:1] != (samples, ):
        raise ValueError(f"This model gives one result for each sample, so labels must have a row for each of the "
                         f"{samples} samples, but is {_described(labels)}.")
    return batch._replace(slices=[BatchSlice(dict(inputs, labels=labels), made) for inputs, made in batch.slices],
                          labelled_tokens=int((labels.reshape(samples, -1) != IGNORE_INDEX).any(1).sum()),
                          sample_labels=labels[:1].clone())


def own_part(inputs: Mapping[str, Any], rank: int, size: int) -> BatchSlice:
    """One slice of a model's arguments, padded as by `shard_batch`. They keep their device and their gradient."""
    tokens = tokens_of(inputs)
    batch_size, length = tokens.shape[:2]
    whole = {key: value for key, value in inputs.items() if value is not None}
    given = set(whole)
    _check_shapes(whole, batch_size, length)
    if "position_ids" not in given:
        marks = {key: whole[key].cpu() for key in given & {"cu_seq_lens_q", "seq_idx"}}
        whole["position_ids"] = on_the_host(positions_of)(marks, batch_size, length).to(tokens.device)
    if padding := -length % size:
        whole.setdefault("attention_mask", torch.ones(batch_size, length, dtype=torch.long, device=tokens.device))
    return BatchSlice(
        {
            key: _cut(key, value, batch_size, length, padding, size, [rank])[0]
            for key, value in whole.items()
        }, frozenset(whole.keys() - given))


def unlabelled(like: BatchSlice) -> BatchSlice:
    """A slice that adds nothing to the loss, but runs the same layers."""
    blank = {key: torch.full_like(value, IGNORE_INDEX) for key, value in like.inputs.items() if key in LABEL_KEYS}
    return BatchSlice({**like.inputs, **blank}, like.made)


def checked(batch: object) -> dict:
    """Its values on the host, without those that are None. Raises ValueError as shard_batch does."""
    if not isinstance(batch, Mapping) or tokens_of(batch) is None:
        has = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"the type {type(batch).__name__}"
        raise ValueError(f"A batch must be a dict with input_ids or inputs_embeds, but this one has {has}.")
    if LOSS_WEIGHT in batch or tag_of(tokens_of(batch)) is not None:
        raise ValueError("This batch comes from a sequence-parallel loader, and is sliced already. Wrap each rank's "
                         "loader only once. With training_data=, deepspeed.initialize has done it.")
    inputs = {key: _on_host(value) for key, value in batch.items() if value is not None}
    tokens = tokens_of(inputs)
    if not torch.is_tensor(tokens) or tokens.ndim < 2 or not tokens.numel():
        raise ValueError(f"input_ids must be a tensor of shape (batch size, tokens), and not empty, but is "
                         f"{_described(tokens)}. Give the loader a collate_fn that pads or flattens its samples.")
    _check_shapes(inputs, *tokens.shape[:2])
    return inputs


def _check_shapes(inputs: dict, batch_size: int, length: int) -> None:
    misfits = [
        key for key in _ONE_PER_TOKEN if key in inputs and getattr(inputs[key], "shape", None) != (batch_size, length)
    ]
    if "position_ids" in inputs and not positions_fit(inputs["position_ids"], batch_size, length):
        misfits.append("position_ids")
    if misfits:
        hint = " Mark packed documents with position_ids, not with a mask." * ("attention_mask" in misfits)
        raise ValueError(f"{misfits[0]} must have one value for each of the {batch_size} x {length} tokens, but is "
                         f"{_described(inputs[misfits[0]])}.{hint}")


def _on_host(value: object) -> Any:
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        return torch.tensor(value)
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _described(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value,
                                                                   torch.Tensor) else f"a {type(value).__name__}"


def positions_of(inputs: dict, batch_size: int, length: int) -> torch.Tensor:
    """0, 1, 2, ... from the start of each sample, and of each document that the collator has marked."""
    index = torch.arange(length).expand(batch_size, length)
    begins = torch.zeros(batch_size * length + 1, dtype=torch.bool)
    if "cu_seq_lens_q" in inputs:
        begins[inputs["cu_seq_lens_q"].long()] = True
    begins = begins[:-1].view(batch_size, length)
    if "seq_idx" in inputs:
        begins = begins | (inputs["seq_idx"] != inputs["seq_idx"].roll(1, 1))
    return index - torch.where(begins, index, 0).cummax(1).values


def _cut(key: str, value: Any, batch_size: int, length: int, padding: int, size: int, ranks: Sequence[int]) -> list:
    if key in _CU_SEQLENS and isinstance(value, torch.Tensor):
        return [value + value // length * padding] * len(ranks)
    if key == "position_ids":
        # A higher position could change the frequencies of the rotary embedding.
        value, dim = torch.cat([value] + [value[..., -1:]] * padding, dim=-1), -1
    elif is_per_token(value, batch_size, length) and not is_whole_media(key):
        value, dim = _padded(value, padding, IGNORE_INDEX if str(key).endswith("labels") else 0), 1
    else:
        return [value] * len(ranks)
    parts = value.chunk(size, dim)
    return [parts[rank].clone(memory_format=torch.contiguous_format) for rank in ranks]


def _padded(tensor: torch.Tensor, count: int, fill: int) -> torch.Tensor:
    return torch.cat((tensor, tensor.new_full((len(tensor), count, *tensor.shape[2:]), fill)), dim=1)
