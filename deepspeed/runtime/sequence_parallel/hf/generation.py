# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""`generate` for a batch that all ranks of a group have. Each takes some of the samples, as whole sequences."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import models
from deepspeed.utils.patching import Patch

from ..context import gather_sequence
from ..data.messages import checksum_of, gather_messages
from ..data.replicas import Replicas

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PER_SAMPLE = ("input_ids", "attention_mask", "labels", "position_ids")


def generate_in_shares(model: "PreTrainedModel", generate: Callable, replicas: Replicas, kwargs: dict) -> Any:
    """The tokens that `generate(**kwargs)` gives in one process, also when it samples. A collective of the group."""

    def setting(name: str) -> Any:
        configs = (kwargs.get("generation_config"), model.generation_config)
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    # Anything else, such as images or a logits processor, may have to see all samples.
    is_plain = all(key in (*_PER_SAMPLE, "generation_config") or isinstance(value, (int, float, str, type(None)))
                   for key, value in kwargs.items())
    gives_one_row_each = (setting("num_beams") or 1) == (setting("num_return_sequences") or 1) == 1
    # These frequencies follow the longest sample of the batch.
    is_plain &= not models.rope_depends_on_length(models.text_config(model.config))
    ids, padding = kwargs.get("input_ids"), setting("pad_token_id")
    if not (is_plain and gives_one_row_each) or setting("return_dict_in_generate") or ids is None or padding is None:
        return generate(**kwargs)
    group, checksum = replicas.group, checksum_of(*map(kwargs.get, _PER_SAMPLE))
    if not all(torch.equal(theirs, checksum) for theirs in gather_messages(checksum, group, ids.device)):
        return generate(**kwargs)
    share = -(-len(ids) // replicas.size)
    # A rank without a sample of its own repeats the last, since ZeRO-3 needs it in every forward.
    own = (torch.arange(share, device=ids.device) + dist.get_rank(group) * share).clamp(max=len(ids) - 1)
    inputs = {key: value[own] if key in _PER_SAMPLE and value is not None else value for key, value in kwargs.items()}
    with Patch(torch, multinomial=functools.partial(_as_in_the_whole_batch, torch.multinomial, own, len(ids))):
        tokens = generate(**inputs)
    lengths = gather_sequence(tokens.new_tensor([tokens.shape[1]]), group, 0).tolist()
    # The rank that went on the longest has drawn what one process would have.
    replicas.share_random_state(source=lengths.index(max(lengths)))
    padded = torch.nn.functional.pad(tokens, (0, max(lengths) - tokens.shape[1]), value=int(padding))
    return gather_sequence(padded, group, 0)[:len(ids)]


def _as_in_the_whole_batch(multinomial: Callable, own: torch.Tensor, samples: int, probabilities: torch.Tensor, /,
                           *args: object, **kwargs: object) -> torch.Tensor:
    """The ranks share a random state, so each draws for all samples, or equal prompts would get equal completions."""
    if probabilities.ndim != 2 or len(probabilities) != len(own):
        return multinomial(probabilities, *args, **kwargs)
    whole = probabilities.new_ones((samples, probabilities.shape[1]))
    whole[own] = probabilities
    return multinomial(whole, *args, **kwargs)[own]
