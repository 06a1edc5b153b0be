# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sequence-parallel attention for transformers models.

A forward on a slice gets a SequenceMask in place of each mask. The model hands it to its layers, and activation
checkpointing keeps it for backward, so each call of the attention function brings all that it needs. Calls without
one, from any other model in the process, go straight to the function that was registered before.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.hf_internals.attention import Pattern
from deepspeed.utils import logger

from . import one_graph
from .exchange import HeadExchange
from .kernels import VARLEN_ARGUMENTS, BlockMask, attend_to_one_document, make_kernel
from .layout import Layout, SliceTag, gather_sequence, tag_of

_seen_configs = WeakIdKeyDictionary()


class SequenceMask(BlockMask):
    """The mask of the whole sequence, in linear memory. transformers passes any BlockMask on without looking in."""

    shape = (0, 0, 0, 0)
    ndim = 4

    def __init__(self, layout: Layout, pattern: Pattern, implementation: str, owner: str) -> None:
        if pattern.kind == "unknown":
            raise ValueError(f"{owner} masks its attention with {pattern.value}, which sequence parallelism cannot "
                             "work out for the whole sequence. Train this model without it.")
        self.layout, self.owner = layout, owner
        self.kernel = make_kernel(hf_attention.mask_kind(implementation), layout, pattern)

    def __repr__(self) -> str:
        return f"SequenceMask({self.owner})"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _MaskIsOpaque(f"{vars(self).get('owner')} works on its attention mask itself, outside the registered "
                            "attention function, where sequence parallelism cannot help it. Train it without.")

    __getattr__ = __getitem__ = __invert__ = __eq__ = __ne__ = __lt__ = __add__ = __radd__ = to = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: tuple = (), kwargs: dict | None = None) -> NoReturn:
        values = torch.utils._pytree.tree_leaves((args, kwargs))
        next(value for value in values if isinstance(value, cls))._refuse()


class _MaskIsOpaque(ValueError, AttributeError):
    """An AttributeError too, so that hasattr works."""


def attend(core: Callable, module: nn.Module, qkv_BHsD: tuple, mask: SequenceMask, args: tuple,
           kwargs: dict) -> torch.Tensor:
    """Attention over the whole sequence. Takes a slice as B H s D and returns it as B s H D."""
    query, key, value = qkv_BHsD
    layout, length = mask.layout, query.shape[2]
    if not length == key.shape[2] == layout.length // layout.size:
        raise ValueError(f"{type(module).__name__} has {length} queries and {key.shape[2]} keys for a slice of "
                         f"{layout.length // layout.size} tokens. Sequence parallelism needs self-attention with an "
                         "empty cache. To decode, call generate().")
    heads = HeadExchange(layout.group, query.shape[1], key.shape[1])
    if getattr(module, "attn_temperature_tuning", False):
        query = _at_whole_sequence_temperature(module, query, layout.rank * length)
    kwargs = {name: heads.own_heads(argument) for name, argument in kwargs.items() if name != "position_ids"}
    output_BShD = mask.kernel(core, _OwnHeads(module, heads), heads.to_heads(query, key, value), args, kwargs)
    return heads.to_slices(output_BShD)


def attend_with_own_mask(core: Callable, group: Any, module: nn.Module, qkv_BHsD: tuple, mask: Any, args: tuple,
                         kwargs: dict) -> tuple[torch.Tensor, Any]:
    """The exchange alone: `core` gets the caller's mask, and the whole sequence's position_ids."""
    heads = HeadExchange(group, qkv_BHsD[0].shape[1], qkv_BHsD[1].shape[1])
    kwargs = {name: heads.own_heads(argument) for name, argument in kwargs.items()}
    kwargs["position_ids"] = gather_sequence(kwargs["position_ids"], group, dim=-1)
    output_BShD, weights = core(_OwnHeads(module, heads), *heads.to_heads(*qkv_BHsD), mask, *args, **kwargs)
    return heads.to_slices(output_BShD).flatten(2), weights


def attend_in_one_graph(core: Callable, module: nn.Module, qkv_BHsD: tuple, args: tuple, kwargs: dict) -> torch.Tensor:
    """For a sequence that one_graph has found to be a single document, which needs no mask."""
    heads = HeadExchange(one_graph.TRACE.group, qkv_BHsD[0].shape[1], qkv_BHsD[1].shape[1])
    kwargs = {name: heads.own_heads(argument) for name, argument in kwargs.items() if name != "position_ids"}
    layer, qkv_BhSD = _OwnHeads(module, heads), heads.to_heads(*qkv_BHsD)
    return heads.to_slices(attend_to_one_document(core, one_graph.TRACE.kind, layer, qkv_BhSD, args, kwargs))


def _at_whole_sequence_temperature(module: nn.Module, query_BHsD: torch.Tensor, offset: int) -> torch.Tensor:
    """The layer has scaled its queries by their places in the slice."""
    index = torch.arange(query_BHsD.shape[2], device=query_BHsD.device)
    applied, wanted = models.query_temperature(module, index), models.query_temperature(module, index + offset)
    if applied is None or wanted is None:
        return query_BHsD
    return (query_BHsD * (wanted / applied)[:, None]).to(query_BHsD.dtype)


def refuse_token_arguments(core: Callable, module: nn.Module, query_BHsD: torch.Tensor, kwargs: dict,
                           group: Any) -> None:
    """A tensor that the attention function reads must be given per head: any other covers only the slice."""
    heads = HeadExchange(group, query_BHsD.shape[1], 1)
    for name in inspect.signature(core).parameters.keys() & kwargs.keys() - {"position_ids", *VARLEN_ARGUMENTS}:
        if torch.is_tensor(kwargs[name]) and kwargs[name].ndim and heads.head_dim_of(kwargs[name]) is None:
            raise ValueError(f"{type(module).__name__} gives its attention {name}, of shape "
                             f"{tuple(kwargs[name].shape)}, which sequence parallelism cannot work out for the whole "
                             "sequence. Train this model without it.")


class _OwnHeads:
    """An attention layer as its attention function should see it on this rank. The layer itself is not changed."""

    def __init__(self, module: nn.Module, heads: HeadExchange) -> None:
        self._module, self._heads = module, heads
        self.name, self.num_key_value_groups = type(module).__name__, heads.queries_per_key

    def __getattr__(self, name: str) -> Any:
        return self._heads.own_heads(getattr(self._module, name))


def mask_from_arguments(module: nn.Module, query_BHsD: torch.Tensor, own_mask: Any, kwargs: dict, tag: SliceTag,
                        implementation: str) -> SequenceMask:
    """For a slice whose model made its own mask. The layer's arguments then have to say what that mask meant."""
    config, name = getattr(module, "config", None), type(module).__name__
    if not tag.model_is_checked and (models.rope_depends_on_length(config) or models.unusual_layer_types(config)):
        _refuse_unregistered(name)
    if tag.layout is None:
        inputs = tag.inputs or {**kwargs, "attention_mask": _real_tokens(own_mask)}
        unmasked = "attention_mask" in tag.made or "attention_mask" not in inputs
        gaps_split = unmasked and hf_attention.splits_at_gaps(module, kwargs)
        tag.layout = Layout.gather(tag.group, len(query_BHsD), kwargs["position_ids"], inputs, gaps_split=gaps_split)
    if tag.layout.given_pattern is not None and not models.narrows_a_given_mask(config):
        if implementation not in tag.masks:
            tag.masks[implementation] = SequenceMask(tag.layout, tag.layout.given_pattern, implementation, name)
        return tag.masks[implementation]
    untold = ["attention_chunk_size"] + ([] if hf_attention.tells_its_window(config, kwargs) else ["sliding_window"])
    if any(0 < (getattr(config, key, None) or 0) < tag.layout.length for key in untold):
        _refuse_unregistered(name)
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    parts = [Pattern("causal" if causal else "all")]
    if window := kwargs.get("sliding_window"):
        parts.append(Pattern("around", window - 1))
    if (key := (implementation, causal, window)) not in tag.masks:
        tag.masks[key] = SequenceMask(tag.layout, Pattern("and", parts), implementation, name)
    return tag.masks[key]


def _real_tokens(mask: Any) -> torch.Tensor | None:
    """A real token always sees itself."""
    if not torch.is_tensor(mask) or mask.ndim == 2:
        return mask if torch.is_tensor(mask) else None
    own_Bs = mask[:, 0].diagonal(dim1=1, dim2=2)
    return own_Bs == 0 if own_Bs.is_floating_point() else own_Bs


def _refuse_unregistered(name: str) -> NoReturn:
    raise ValueError(f"{name} was given a slice, but its window or positions are known only to its model. Pass that "
                     "model to UlyssesSPAttentionHF.register_with_transformers, with transformers 4.53 or later, or "
                     "give it the whole sequence.")


def _tag_for(module: Any, query: torch.Tensor, key: torch.Tensor, kwargs: dict) -> SliceTag | None:
    positions = kwargs.get("position_ids")
    if tag := tag_of(positions) or (Route.claim and Route.claim(module, kwargs)):
        return tag
    if not torch.is_tensor(positions) or query.shape[2] != key.shape[2] or positions.is_meta or not positions.numel():
        return None
    if Route.find_slices is not None and (tag := Route.find_slices(module, positions)):
        return tag
    if not torch.compiler.is_compiling():
        _warn_if_given_a_slice(module, positions)
    return None


def _warn_if_given_a_slice(module: Any, positions: torch.Tensor) -> None:
    """Looks at each model's first call only, since it waits for the device."""
    config = getattr(module, "config", None)
    if not hasattr(config, "__weakref__") or config in _seen_configs:
        return
    _seen_configs[config] = True
    # Some models count from 2.
    if positions[..., 0].min() > 2:
        logger.warning(
            f"{type(module).__name__} was given position_ids that start late, as a slice's do, but its model "
            "is not sequence-parallel and attends only within its input. For slices, pass that model to "
            "UlyssesSPAttentionHF.register_with_transformers too.")


class Route:
    """Stands in transformers' registry for one attention implementation, for as long as anything holds it."""

    _by_name: "weakref.WeakValueDictionary[str, Route]" = weakref.WeakValueDictionary()

    # Called with the layer and the attention function's arguments, while a first forward is checked.
    observer: Callable | None = None
    # Gives the tag for a layer of a model that was registered by name, until an engine has that model.
    claim: Callable[[nn.Module, dict], SliceTag | None] | None = None
    # The same for a layer of any other model, if the ranks find that they have given it slices.
    find_slices: Callable[[nn.Module, torch.Tensor], SliceTag | None] | None = None

    def __init__(self, implementation: str) -> None:
        self._function: Callable | None = None
        self._implementation = implementation

    @classmethod
    def open(cls, implementation: str) -> "Route":
        route = cls._by_name.setdefault(implementation, cls(implementation))
        # The program may have registered another function since.
        if hf_attention.registry()[implementation] is not route._function:
            weakref.finalize(route, hf_attention.intercept(implementation, route._make)).atexit = False
            route._function = hf_attention.registry()[implementation]
        return route

    def _make(self, find_core: Callable[[], Callable]) -> Callable:
        implementation = self._implementation

        def attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any,
                      **kwargs: Any) -> Any:
            core = find_core()
            if one_graph.TRACE.group is not None and not isinstance(module, _OwnHeads):
                return attend_in_one_graph(core, module, (query, key, value), args, kwargs), None
            if not isinstance(attention_mask, SequenceMask):
                tag = None if isinstance(module, _OwnHeads) else _tag_for(module, query, key, kwargs)
                if not tag or tag.group is None:
                    return core(module, query, key, value, attention_mask, *args, **kwargs)
                attention_mask = mask_from_arguments(module, query, attention_mask, kwargs, tag, implementation)
            if Route.observer is not None:
                Route.observer(core, module, query, kwargs)
            return attend(core, module, (query, key, value), attention_mask, args, kwargs), None

        return attention


class Routes:
    """Holds routes open, until it is cleared or gone."""

    _all: "weakref.WeakSet[Routes]" = weakref.WeakSet()

    def __init__(self, *implementations: str) -> None:
        self._held: dict[str, Route] = {}
        self.open(*implementations)

    def open(self, *implementations: str) -> None:
        self._held.update({name: Route.open(name) for name in implementations if hf_attention.is_registered(name)})
        self._all.add(self)

    def clear(self) -> None:
        self._held.clear()
        self._all.discard(self)

    @classmethod
    def open_the_rest(cls) -> None:
        """Another model that is given a loader's slice may use any implementation."""
        for routes in list(cls._all):
            if routes._held:
                routes.open(*hf_attention.registry())
