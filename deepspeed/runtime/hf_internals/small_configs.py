# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers config small, by the names that its keys have across architectures.

Head counts, expert counts, tying and the kind of RoPE stay. Windows and thresholds come down to fit a short sequence.
"""

import copy
import importlib.metadata
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from .models import LENGTH_DEPENDENT_ROPE

if TYPE_CHECKING:
    from transformers import PretrainedConfig

VOCABULARY = 160
# Lower ids are left for special tokens.
FIRST_WORD = 64

_DEPTH = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(de|en)coder_layers|depth")
_HIDDEN = re.compile(r"hidden_size|n_embd|d_model|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim|dim"
                     r"|adapter_in(_dim|put_size)")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_HEAD_WIDTH = re.compile(r"head_dim|head_size|kv_channels|d_head|attention_head_dim")
_ANY_WIDTH = re.compile(r"hidden_size|d_model|(dim|width|channels)$")
_RANDOM = re.compile(r"drop|jitter")
_SPECIAL_TOKEN = re.compile(r"token_(ids?|index)$|^(pad|bos|eos|unk|mask)_index$")
# The most that a whole number under such a key keeps.
_AT_MOST = {
    r"vocab(_size|$)": VOCABULARY,
    r"(moe|expert).*(intermediate|hidden|dim)|^mamba_n_heads$|d_state|state_size|chunk_size": 8,
    r"intermediate|ffn_(dim|hidden)|d_ff|dff|n_inner|d_inner|mlp_dim|ff_dim|feed_forward_size": 32,
    r"lora_rank|hidden_size_per_layer_input|^(linear|kda)_(key_|value_)?head_dim$|^mamba_head_dim$": 16,
    r"(sliding|attention)_window(_size)?$|^window_size$|^local_attention$": 6,
    r"^floor_scale$|^index_(block_size|compression|kpool)$|^mm_tokens_per_image$": 4,
    r"^index_topk$|^indexer_budget$|^block_size$|compressed_attention$|rel_extent$|^keep_window_size$": 8,
    r"^index_pool_size$": 16,
    r"^index_(topk_blocks|num_local_tokens|num_sink_tokens)$": 2,
    r"^num_kv_shared_layers$": 2,
    r"^first_k_dense_replace$|^num_dense_layers$|^max_window_layers$": 1,
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
# Length-dependent RoPE changes beyond this, which the batches of a check exceed.
_SHORT_CONTEXT = 12


def narrowed(config: "PretrainedConfig", head_width: int) -> Iterator[dict]:
    """The config's values with narrow layers, in the ways that some model accepts, the most faithful first."""
    values, seen = config.to_dict(), []
    values.pop("quantization_config", None)
    for way in ("keep heads", "narrow heads", "keep hidden size", "keep proportions"):
        start = copy.deepcopy(values)
        if way == "keep proportions":
            _divide_widths(start)
        if (result := _with_fitting_towers(_narrowed(start, way, head_width, {}), values)) not in seen:
            seen.append(result)
            yield result


def in_dtype(dtype: torch.dtype | str) -> dict:
    """The keyword with which from_pretrained loads a model in that dtype."""
    return {"torch_dtype" if importlib.metadata.version("transformers").startswith("4.") else "dtype": dtype}


def limit_experts(config: "PretrainedConfig", most: int) -> None:
    values = vars(config)
    values.update({key: min(values[key], most) for key in _EXPERTS if _is_count(values.get(key))})


def choose_all_experts(config: "PretrainedConfig") -> bool:
    """Make a text model's routers send each token to every expert. Returns whether that changed anything."""
    values = vars(config)
    count = next((values[key] for key in _EXPERTS if _is_count(values.get(key))), 0)
    keys = [key for key in _CHOSEN_EXPERTS if _is_count(values.get(key)) and values[key] < count]
    values.update(dict.fromkeys(keys, count))
    if keys and _is_count(values.get("n_group")):
        values["topk_group"] = values["n_group"]
    return bool(keys)


def depth_of(values: dict) -> int:
    """The most layers of any part."""
    return max([
        *(value for key, value in values.items() if _DEPTH.fullmatch(str(key)) and _is_count(value)),
        *(depth_of(value) for value in values.values() if isinstance(value, dict))
    ],
               default=0)


def first_layers(values: dict, count: int) -> dict:
    """A copy of a config's values with at most `count` layers in each part, and its per-layer lists cut to fit."""
    depths = {value for key, value in values.items() if _DEPTH.fullmatch(str(key)) and _is_count(value)}

    def cut(key: object, value: object) -> Any:
        if isinstance(value, dict):
            by_layer = "layer" in str(key) and all(str(index).isdigit() for index in value)
            return {
                index: item
                for index, item in value.items() if int(index) < count
            } if by_layer else first_layers(value, count)
        if _DEPTH.fullmatch(str(key)) and _is_count(value):
            return min(value, count)
        if isinstance(value, (list, tuple, str)) and len(value) in depths and (not isinstance(value, str)
                                                                               or "pattern" in str(key)):
            return value[:count]
        if key == "deepstack_visual_indexes" and isinstance(value, (list, tuple)):
            return list(range(min(len(value), count)))
        if isinstance(value, list) and "layer" in str(key) and all(map(_is_count, value)):
            return [index for index in value if index < count]
        return value

    return {key: cut(key, value) for key, value in values.items()}


def _is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool)


def _narrowed(values: dict, way: str, head_width: int, special: dict[int, int]) -> dict:
    for key, value in values.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, dict) and not key.startswith("rope_"):
            values[key] = _narrowed(value, way, head_width, special)
        elif _RANDOM.search(key) and isinstance(value, float):
            values[key] = 0.0
        elif _SPECIAL_TOKEN.search(key):
            values[key] = _renumbered(value, special)
        elif limit := next((limit for pattern, limit in _AT_MOST.items() if re.search(pattern, key)), None):
            values[key] = _at_most(value, limit)
    if way in ("keep heads", "narrow heads"):
        _narrow_hidden_size(values, head_width, keep_heads=way == "keep heads")
    if _is_count(values.get("mamba_d_head")) and "mamba_expand" in values:
        inner = values.get("mamba_d_ssm") or values["mamba_expand"] * values["hidden_size"]
        values["mamba_d_head"] = inner // values["mamba_n_heads"]
    _shrink_images(values)
    if values.get("axial_pos_embds_dim"):
        values["axial_pos_embds_dim"] = [values["hidden_size"] // 2] * 2
    _shorten_context(values)
    values.update({
        key: new
        for key, new in dict(use_cache=False, dtype="float32", torch_dtype="float32").items() if key in values
    })
    return values


def _shrink_images(values: dict) -> None:
    if not _is_count(patch := values.get("patch_size")):
        return
    if "image_size" in values:
        values["image_size"] = _at_most(values["image_size"], 4 * patch)
    if "window_size" in values and "spatial_merge_size" in values:
        # Such a window is given in pixels.
        values["window_size"] = 2 * patch * values["spatial_merge_size"]


def _with_fitting_towers(narrow: dict, wide: dict) -> dict:
    """What a tower or its projector hands to the text model stays as wide as that."""
    before, after = ((values.get("text_config") or {}).get("hidden_size") for values in (wide, narrow))
    for part in (narrow, *(narrow[key] for key in narrow if key != "text_config" and isinstance(narrow[key], dict))):
        part.update({
            key: after
            for key, value in part.items()
            if after and (key == "out_hidden_size" or (value == before and _ANY_WIDTH.search(str(key))))
        })
    return narrow


def _divide_widths(values: dict) -> None:
    """Divide all widths alike, for a config that ties them together by sums and products."""
    places = list(_widths(values))
    # Twice the divisor, since RoPE needs even heads.
    divisor = max(1, math.gcd(32, *(holder[key] for holder, key in places)) // 2)
    for holder, key in places:
        holder[key] //= divisor


def _widths(values: dict) -> Iterator[tuple[Any, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _widths(value)
        elif _ANY_WIDTH.search(str(key)) and isinstance(value, list):
            yield from ((value, index) for index, item in enumerate(value) if _is_count(item))
        elif _ANY_WIDTH.search(str(key)) and _is_count(value) and value >= 32:
            yield values, key


def _at_most(value: object, limit: int) -> Any:
    if isinstance(value, list):
        return [_at_most(item, limit) for item in value]
    return min(value, limit) if _is_count(value) else value


def _renumbered(value: object, special: dict[int, int]) -> Any:
    if isinstance(value, list):
        return [_renumbered(item, special) for item in value]
    return special.setdefault(value, 4 + len(special) % (FIRST_WORD - 4)) if _is_count(value) and value >= 4 else value


def _narrow_hidden_size(values: dict, head_width: int, *, keep_heads: bool) -> None:
    sizes = [value for key, value in values.items() if _HIDDEN.fullmatch(str(key)) and _is_count(value)]
    hidden = values["hidden_size"] if _is_count(values.get("hidden_size")) else max(sizes, default=0)
    heads = next((values[key] for key in _HEADS if _is_count(values.get(key))), 1)
    widths = [key for key, value in values.items() if _HEAD_WIDTH.fullmatch(str(key)) and _is_count(value)]
    if keep_heads and (widths or "kv_lora_rank" in values):
        narrow = (unit := math.lcm(heads, 8)) * -(-64 // unit)
    else:
        # RoPE turns pairs of dimensions, also where it covers only a part of each head.
        share = (_ropes(values)[0].get("partial_rotary_factor") or values.get("rotary_pct") or 1)
        width = next((width for width in range(max(head_width, 64 // heads // 8 * 8), 129, 8)
                      if int(width * share) in range(4, 129, 2)), 16)
        narrow = heads * width
        if narrow < hidden:
            values.update(dict.fromkeys(widths, width))
            _fit_rope(values, int(width * share) // 2)
            if "rotary_dim" in values:
                values["rotary_dim"] = _at_most(values["rotary_dim"], width // 2)
    if narrow < hidden:
        values.update({
            key: narrow
            for key, value in values.items() if _HIDDEN.fullmatch(str(key)) and value == hidden
        })


def _ropes(values: dict) -> list[dict]:
    """Each dict that may describe RoPE. Some models have one for each kind of layer."""
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    return [*([part for part in rope.values() if isinstance(part, dict)] or [rope] * bool(rope)), values]


def _fit_rope(values: dict, pairs: int) -> None:
    for rope in _ropes(values):
        for key in rope.keys() & {"short_factor", "long_factor"}:
            rope[key] = [rope[key][index * len(rope[key]) // pairs] for index in range(pairs)]
        if sections := rope.get("mrope_section"):
            rope["mrope_section"] = [(pairs + index) // len(sections) for index in range(len(sections))]


def _shorten_context(values: dict) -> None:
    ropes = _ropes(values)
    if LENGTH_DEPENDENT_ROPE.search(str(ropes[:-1])):
        holders = [rope for rope in ropes if "original_max_position_embeddings" in rope]
        for rope in holders:
            rope["original_max_position_embeddings"] = _SHORT_CONTEXT
        values["max_position_embeddings"] = _SHORT_CONTEXT * (1 if "dynamic" in str(ropes[0]) else 8)
    elif len(ropes) == 1:
        for key in values.keys() & {"max_position_embeddings", "n_positions", "max_seq_len"}:
            values[key] = _at_most(values[key], 256)
