# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Stands in transformers' attention registry, and sends the calls on slices through an AttentionStrategy.

Calls from any other model in the process go straight to the function that was registered before.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.utils import logger
from deepspeed.utils.patching import Handles, Patch

from ..attention.balance import Span
from ..attention.kernels import LayerView, MaskedKernel
from ..attention.strategy import HeadSelection, get_attention_strategy
from ..context import SequenceContext, context_of
from ..data.loader import epoch_start_hooks
from ..data.tags import BatchTag, tag_of
from ..memory.layer_passes import STAND_IN
from . import fullgraph
from .adapters.query_temperature import QUERY_TRANSFORM, QueryTemperature, at_global_temperature
from .mask import HAS_ORDINARY_MASKS, SequenceMask
from .unmasked_layers import context_for_plain_model, kernel_from_arguments


class SliceFinder(Protocol):
    """Tells whether a layer of a model that is not sequence-parallel has been given a slice without a tag."""

    def __call__(self, module: nn.Module, position_ids: torch.Tensor, is_self_attention: bool) -> ProcessGroup | None:
        """The group over which its sequence is split, if it is."""


class AttentionDispatcher:
    """The one for the process, since transformers has one registry. It is in there while it has users."""

    def __init__(self) -> None:
        self.find_slice: SliceFinder | None = None
        self._users: dict[object, str | None] = {}
        self._functions: dict[str, Callable] = {}
        self._eager_functions: set[Callable] = set()
        self._handles = Handles()
        self._seen_configs = WeakIdKeyDictionary()

    def acquire(self,
                user: object,
                implementation: str | None,
                type_with_mixers: str | None = None,
                eager_layers: Iterable[nn.Module] = ()) -> None:
        """Intercept an implementation, at least until `release(user)`. `user` is any token.

        Args:
            type_with_mixers: the user's model type, if it has adapted token mixers. A plain copy would lack those.
            eager_layers: layers with eager attention. They find it in their own file, and not in the registry.
        """
        if not self._users:
            epoch_start_hooks.append(self._intercept_all)
            self._handles.add(lambda: epoch_start_hooks.remove(self._intercept_all), self._functions.clear,
                              self._eager_functions.clear)
        self._users[user] = type_with_mixers
        self._intercept(implementation or "")
        for holder, name in hf_attention.eager_functions(eager_layers):
            if holder[name] not in self._eager_functions:
                self._eager_functions.add(
                    ours := self._wrap("eager", functools.partial(dict(holder).__getitem__, name)))
                self._handles.add(Patch(holder, **{name: ours}).install())

    def release(self, user: object) -> None:
        self._users.pop(user, None)
        if not self._users:
            self._handles.remove()

    def _intercept_all(self) -> None:
        """Another model that is given a loader's slice may use any implementation."""
        for implementation in list(hf_attention.registry()):
            self._intercept(implementation)

    def _intercept(self, implementation: str) -> None:
        registry = hf_attention.registry()
        # The program may have registered another function since.
        if not hf_attention.is_registered(implementation) or registry[implementation] is self._functions.get(
                implementation):
            return
        self._handles.add(hf_attention.intercept(implementation, lambda find: self._wrap(implementation, find)))
        self._functions[implementation] = registry[implementation]

    def _wrap(self, implementation: str, find_function: Callable[[], Callable]) -> Callable:

        def attention(module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
                      attention_mask: object, *args: object, **kwargs: object) -> tuple:
            function, qkv = find_function(), (query, key, value)
            # A view comes from a wrapper inside the strategy, with whole sequences.
            if isinstance(module, LayerView):
                return function(module, *qkv, attention_mask, *args, **kwargs)
            if fullgraph.TRACE.group is not None:
                return fullgraph.attend(function, module, qkv, args, kwargs), None
            if isinstance(attention_mask, SequenceMask):
                return _attend(function, module, qkv, attention_mask.ds_context, attention_mask.kernel, args, kwargs)
            context = context_of(kwargs.get("position_ids"))
            if context is not None and HAS_ORDINARY_MASKS in context.cache:
                return function(module, *qkv, attention_mask, *args, **kwargs)
            if context is None:
                tag = self._tag_for(module, query, key, kwargs.get("position_ids"))
                if tag is None or tag.group is None:
                    return function(module, *qkv, attention_mask, *args, **kwargs)
                self._refuse_without_adapters(module)
                context = context_for_plain_model(module, query, attention_mask, kwargs, tag)
                if QueryTemperature().matches(module) and QUERY_TRANSFORM not in vars(module):
                    qkv = (at_global_temperature(module, query, context), key, value)
            kernel = kernel_from_arguments(module, kwargs, context, implementation)
            return _attend(function, module, qkv, context, kernel, args, kwargs)

        return attention

    def _refuse_without_adapters(self, module: nn.Module) -> None:
        model_type = getattr(getattr(module, "config", None), "model_type", None)
        if model_type and model_type in self._users.values():
            raise ValueError(
                f"A {model_type} model that is not sequence-parallel was given a slice, but the one that "
                "is needs LayerAdapters. Call it through deepspeed.sequence_parallel_log_probs, pass it to "
                "UlyssesSPAttentionHF.register_with_transformers, or give it the whole sequence.")

    def _tag_for(self, module: nn.Module, query: torch.Tensor, key: torch.Tensor,
                 positions: object) -> BatchTag | None:
        if not isinstance(positions, torch.Tensor):
            return None
        if tag := tag_of(positions):
            return tag
        is_self_attention = query.shape[2] == key.shape[2] and not positions.is_meta and positions.numel() > 0
        if self.find_slice is not None and (group := self.find_slice(module, positions, is_self_attention)):
            return BatchTag(group, {})
        if is_self_attention and not torch.compiler.is_compiling():
            self._warn_if_given_a_slice(module, positions)
        return None

    def _warn_if_given_a_slice(self, module: nn.Module, positions: torch.Tensor) -> None:
        """Looks at each model's first call only, since it waits for the device."""
        config = getattr(module, "config", None)
        if not hasattr(config, "__weakref__") or config in self._seen_configs:
            return
        self._seen_configs[config] = True
        # Some models count from 2.
        if positions[..., 0].min() > 2:
            logger.warning(
                f"{type(module).__name__} was given position_ids that start late, as a slice's do, but its model "
                "is not sequence-parallel and attends only within its input. For slices, pass that model to "
                "UlyssesSPAttentionHF.register_with_transformers too.")


def _attend(function: Callable, module: nn.Module, qkv_BHsD: tuple, context: SequenceContext, masked_kernel: Callable,
            args: tuple, kwargs: dict) -> tuple[torch.Tensor, None]:
    """One layer's attention over the whole sequence. The output is the slice's, as B s H D."""
    query, key, value = qkv_BHsD
    if context.attention_observer is not None:
        context.attention_observer(function, module, query, kwargs)
    kernel = LayerKernel(masked_kernel, function, module, args, kwargs)
    if (stand_in := context.cache.get(STAND_IN)) is not None:
        return stand_in(qkv_BHsD, kernel), None
    if not query.shape[2] == key.shape[2] == context.layout.slice_length:
        raise ValueError(f"{type(module).__name__} has {query.shape[2]} queries and {key.shape[2]} keys for a slice "
                         f"of {context.layout.slice_length} tokens. Sequence parallelism needs self-attention with an "
                         "empty cache. To decode, call generate().")
    if (transform := getattr(module, QUERY_TRANSFORM, None)) is not None:
        query = transform(module, query, context)
    if context.layout.size == 1:
        return kernel(query, key, value), None
    return get_attention_strategy(context.strategy).attend(query, key, value, context, kernel), None


class LayerKernel:
    """The SplittableKernel of one attention call."""

    def __init__(self, masked_kernel: Callable, function: Callable, module: nn.Module, args: tuple,
                 kwargs: dict) -> None:
        self._masked_kernel, self._call = masked_kernel, (function, module, args, kwargs)
        self.ranges = masked_kernel.ranges if isinstance(masked_kernel, MaskedKernel) else None

    def __call__(self,
                 query: torch.Tensor,
                 key: torch.Tensor,
                 value: torch.Tensor,
                 heads: HeadSelection | None = None) -> torch.Tensor:
        function, module, args, kwargs = self._call
        layer = LayerView(module, heads, query.shape[1] // key.shape[1] if heads is None else heads.queries_per_key)
        selected = {name: layer.select(argument) for name, argument in kwargs.items() if name != "position_ids"}
        return self._masked_kernel(function, layer, [query, key, value], args, selected)

    def for_queries(self, queries: Span) -> "LayerKernel":
        assert isinstance(self._masked_kernel, MaskedKernel)
        return LayerKernel(self._masked_kernel.for_queries(queries), *self._call)


DISPATCHER = AttentionDispatcher()
