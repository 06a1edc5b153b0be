# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The FLOPs that training a transformers model needs, by the usual count: matrix products, and no recomputation."""

from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import nn

from . import models

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


class TrainingFlops:
    """For forward and backward. Towers, the scans of recurrent layers and the savings of an indexer are left out."""

    def __init__(self, model: "PreTrainedModel", backbone: "PreTrainedModel") -> None:
        config, head = backbone.config, model.get_output_embeddings()
        named = [
            *models.text_modules(backbone).items(), *(head.named_modules() if isinstance(head, nn.Module) else ())
        ]
        # A frozen weight needs no gradient of its own, which is a third of the work.
        self._per_token = sum((6 if param.requires_grad else 4) * shape.numel() * _share_used(name, config)
                              for name, module in named if not isinstance(module, nn.Embedding)
                              for param in module.parameters(recurse=False)
                              if len(shape := torch.Size(getattr(param, "ds_shape", param.shape))) > 1)
        self._is_causal = models.is_causal(backbone)
        # For each window, and whether it is a chunk: the FLOPs of a query and a key in all such layers.
        self._per_pair: Counter[tuple[int, bool]] = Counter()
        for layer in models.attention_layers(backbone).values():
            self._per_pair[_window(layer, config)] += 6 * _attention_width(layer, config)

    def of(self, lengths: torch.Tensor) -> torch.Tensor:
        """For documents with these numbers of real tokens. It stays on their device."""
        lengths = lengths.float()
        total = self._per_token * lengths.sum()
        for (window, is_chunk), flops in self._per_pair.items():
            near = lengths.clamp(max=window) if window else lengths
            if is_chunk:
                pairs = self._pairs(near) * (lengths // window) + self._pairs(lengths % window)
            else:
                pairs = self._pairs(near) + (lengths - near) * window
            total += flops * pairs.sum()
        return total

    def _pairs(self, lengths: torch.Tensor) -> torch.Tensor:
        return lengths * (lengths + 1) / 2 if self._is_causal else lengths * lengths


def _share_used(name: str, config: "PretrainedConfig") -> float:
    """By a token, of the module with this name."""
    if "experts" not in name.split("."):
        return 1
    chosen = _first(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return min((chosen or 1) / (_first(config, "n_routed_experts", "num_local_experts", "num_experts") or 1), 1)


def _attention_width(layer: nn.Module, config: "PretrainedConfig") -> int:
    """The features of a token's queries, and of its output."""
    heads = _first(layer, "num_heads") or _first(config, "num_attention_heads") or 1
    size = _first(layer, "qk_head_dim", "head_dim") or _first(config,
                                                              "head_dim") or _first(config, "hidden_size") // heads
    return heads * (size + (_first(layer, "v_head_dim") or size))


def _window(layer: nn.Module, config: "PretrainedConfig") -> tuple[int, bool]:
    kinds, index = getattr(config, "layer_types", None), getattr(layer, "layer_idx", None)
    kind = kinds[index] if kinds and index is not None and index < len(kinds) else "sliding"
    if "chunk" in kind and (chunk := _first(config, "attention_chunk_size")):
        return chunk, True
    is_sliding = "sliding" in kind and getattr(config, "use_sliding_window", True)
    return _first(config, "sliding_window") if is_sliding else 0, False


def _first(owner: object, *names: str) -> int:
    return next((value for name in names if type(value := getattr(owner, name, None)) is int and value), 0)
