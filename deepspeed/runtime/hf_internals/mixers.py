# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The layers of a transformers model that mix tokens outside its attention function, and their kernels."""

import itertools
from typing import TYPE_CHECKING

from torch import nn

from . import attention, models
from .code import globals_used, names_used

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Each kernel, and the helper through which a layer may call it.
_KERNELS = {
    "causal_conv1d_fn": "causal_conv1d_forward",
    "torch_chunk_gated_delta_rule": None,
    "chunk_kimi_delta_attention": None,
    "mamba2_chunk_scan": "mamba2_scan_forward",
    "mamba_selective_scan": "mamba_scan_forward",
}
# Each does a whole layer in one call. If it returns None, the layer goes on to the kernels above.
FUSED_LAYERS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
# Turns an indexer's choice into a mask of all queries and keys.
SELECTION_MASK = "build_attention_mask_from_topk"
# Each takes a vector for every token and the counts of real tokens, and makes an indexer's keys.
INDEXER_KEYS = ("prepare_indexer_keys", "prepare_compression_groups")
# What an attention layer may take, if it is to be run on other tokens than its model has prepared.
_PER_TOKEN_ARGUMENTS = {
    "hidden_states", "position_embeddings", "position_ids", "attention_mask", "conv_mask", "cache", "past_key_value",
    "past_key_values", "use_cache", "cache_position", "output_attentions"
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_WRAPPERS = ("peft.", "torch.distributed.", "torch._dynamo.")


def kernels_of(module: nn.Module) -> dict[str, dict]:
    """The convolution and scan kernels that a layer's own code calls, each with the globals that hold it."""
    used = names_used(module)
    holders = {name: used.get(name) or used.get(helper or name) for name, helper in _KERNELS.items()}
    return {name: holder for name, holder in holders.items() if holder and callable(holder.get(name))}


def has_token_indexer(layer: nn.Module) -> bool:
    """Whether an attention layer sees the tokens that a known kind of indexer, its own or an earlier one, chooses."""
    if not globals_used(layer, SELECTION_MASK):
        return False
    if (indexer := getattr(layer, "indexer", None)) is None:
        return "prev_topk_indices" in models.forward_parameters(layer)
    return len(globals_used(indexer, *INDEXER_KEYS)) == 1


def holds_attention(module: nn.Module) -> bool:
    return any(map(models.uses_the_registry, models.attention_layers(module).values()))


def convolutions_and_rnns(backbone: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in models.text_modules(backbone).items()
        if isinstance(module, (nn.RNNBase,
                               nn.RNNCellBase)) or (isinstance(module, nn.Conv1d) and module.kernel_size != (1, ))
    }


def parts_that_need_whole_documents(backbone: "PreTrainedModel", adapted: set[nn.Module]) -> set[nn.Module]:
    """The smallest parts around all mixing of tokens outside `adapted`. Each takes and gives a vector per token.

    It is the backbone itself if that makes its masks or positions in a way of its own.
    """
    if any(_embeds_neighbours(child) and child not in adapted for child in backbone.children()):
        return {backbone}
    layers = [layer for layer in models.attention_layers(backbone).values() if layer not in adapted]
    parts = {layer for layer in layers if _works_on_pairs(layer)}
    parts.update(
        _part_around(backbone, name) for name, module in convolutions_and_rnns(backbone).items()
        if module not in adapted)
    for kind in models.unusual_layer_types(backbone.config):
        for layer in models.layers_of_type(backbone, kind) or [backbone]:
            if (adapted | parts).isdisjoint(layer.modules()):
                parts.update(models.attention_layers(layer).values() or [layer])
    covered = adapted.union(*(part.modules() for part in parts))
    rest = [layer for layer in layers if layer not in covered]
    needs_positions = (bool(rest) or not covered) and "position_ids" not in models.forward_parameters(backbone)
    if (needs_positions or not (rest or covered) or not all(map(models.uses_the_registry, rest))
            or any(part is backbone or not _can_run_apart(part) for part in parts)):
        return {backbone}
    return parts


def _embeds_neighbours(module: nn.Module) -> bool:
    """Whether it is an embedding that shifts its tokens, as one of trigrams does."""
    return type(module).__name__.endswith("Embeddings") and "pad" in names_used(module)


def _works_on_pairs(layer: nn.Module) -> bool:
    """Whether an attention layer makes a bias or a mask for its queries and keys."""
    used = names_used(layer)
    has_mask_method = any("mask" in name and callable(getattr(type(layer), name, None)) for name in used)
    is_indexed = SELECTION_MASK in used and getattr(layer, "indexer", None) is not None
    return models.uses_the_registry(layer) and ("position_bias" in used or has_mask_method or is_indexed)


def _part_around(backbone: nn.Module, name: str) -> nn.Module:
    steps = name.split(".")
    chain = [backbone.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
    chain = [part for part in chain if not type(part).__module__.startswith(_WRAPPERS)]
    if type(chain[-1]).__module__.startswith("transformers."):
        return chain[-1]
    # Below the parts of a decoder layer, the user's own code may have the tokens along any dimension.
    own = [(isinstance(parent, _CONTAINERS), part) for parent, part in itertools.pairwise(chain)
           if not isinstance(part, _CONTAINERS) and not type(part).__module__.startswith("transformers.")]
    return min(own, key=lambda pair: pair[0], default=(False, backbone))[1]


def _can_run_apart(part: nn.Module) -> bool:
    # transformers records a router's logits by hooks, which would get them for other tokens than the slice's.
    if models.holds_a_router(part):
        return False
    return not holds_attention(part) or (attention.has_mask_registry()
                                         and _PER_TOKEN_ARGUMENTS.issuperset(models.forward_parameters(part)))
