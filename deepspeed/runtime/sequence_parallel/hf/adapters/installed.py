# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The adapters of one model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from deepspeed.runtime.hf_internals import mixers as hf_mixers
from deepspeed.runtime.hf_internals import models
from deepspeed.utils.patching import Handles, Patch

from ...attention.kernels import VARLEN_ARGUMENTS
from ..recomputation import reenter_around
from .gathered import GatheredLayer, is_gathered
from .gathered_backbone import GatheredBackbone
from .indexed_attention import IndexedAttention
from .recurrent import RecurrentLayer
from .registry import LayerAdapter, mixes_tokens, registered_adapters
from .unknown_layers import try_at_first_call, unknown_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Match(NamedTuple):
    adapter: LayerAdapter
    module: nn.Module


def _outermost_matches(adapters: list[LayerAdapter], modules: list[nn.Module]) -> list[Match]:
    """`modules` has each parent before its children. The last adapter that matches a module gets it."""
    found, inside = [], set[nn.Module]()
    for module in modules:
        matching = (adapter for adapter in reversed(adapters) if module not in inside and adapter.matches(module))
        if (adapter := next(matching, None)) is not None:
            found.append(Match(adapter, module))
            inside.update(module.modules())
    return found


def _inside(matches: list[Match]) -> set[nn.Module]:
    return {inner for _, module in matches for inner in module.modules()}


class ModelAdapters:
    """Those of layers stay installed until `remove()`, since a checkpoint runs layers again in backward.

    Those of the models on `path`, which leads from the model to its backbone, are installed for each call, around
    whichever forward it has by then.

    A token mixer that no registered adapter matches gets one of the fork's, unless `allow_token_mixing` says that it
    needs none. Without `has_slices`, for a sequence-parallel size of 1, only packed documents have to be kept apart.
    """

    def __init__(self, path: list["PreTrainedModel"], *, has_slices: bool, allow_token_mixing: bool) -> None:
        self._path, self._has_slices, self._allow_token_mixing = path, has_slices, allow_token_mixing
        # A multimodal model's towers see whole images, and it is the text's config that tells them apart.
        self._text_model = next(part for part in path if part.config is path[-1].config)
        self._handles = Handles()
        self._forwards: dict[nn.Module, object] = {}
        # Whether each layer of the user's own that has been tried mixes tokens.
        self._tried: dict[nn.Module, bool] = {}
        self._on_trial: list[nn.Module] = []
        self._has_run = False
        self._match()

    def _match(self) -> None:
        self._adapters = registered_adapters()
        self._modules = list(self._text_model.modules())
        backbone, layers = self._path[-1], [module for module in self._modules if module not in self._path]
        self.on_models = [
            Match(adapter, part) for adapter in self._adapters for part in self._path if adapter.matches(part)
        ]
        mixers = self._match_mixers(layers)
        self.gathers_backbone = any(module is backbone for _, module in mixers)
        self.on_layers = [
            match for adapter in self._adapters
            if not mixes_tokens(adapter) and (self._has_slices or not getattr(adapter, "needs_slices", True))
            for match in _outermost_matches([adapter], layers)
        ] + mixers
        if not self._has_slices:
            self.on_models = []
        if self.gathers_backbone:
            self.on_layers, self.on_models, mixers = [], mixers + self.on_models, []
        self.in_mixers = _inside(mixers)
        self.has_mixers = bool(self.covered_modules())
        whole = [match.module for match in mixers if isinstance(match.adapter, GatheredLayer)]
        whole += [part for adapter, part in self.on_models if mixes_tokens(adapter)]
        unsliced = {inner for module in whole for inner in module.modules()}
        # Those whose attention function gets a slice.
        self.sliced_attention = [
            layer for layer in models.attention_layers(backbone).values() if layer not in unsliced
        ]

    def _match_mixers(self, layers: list[nn.Module]) -> list[Match]:
        """One for each token mixer: a second would take the sequence that the first has gathered for a slice."""
        backbone = self._path[-1]
        found = _outermost_matches(list(filter(mixes_tokens, self._adapters)), layers)
        if not self._has_slices:
            # They are written for a process group.
            found = [Match(GatheredLayer({module}), module) for _, module in found]
        has_whole_adapter = self._has_slices and any(mixes_tokens(adapter) for adapter, _ in self.on_models)
        self._finds_mixers = not (self._allow_token_mixing or models.accelerate_allows_token_mixing()
                                  or has_whole_adapter)
        if not self._finds_mixers:
            return found if self._has_slices else []
        adapted = _inside(found)
        found += [Match(GatheredLayer({one}), one) for one in layers if self._tried.get(one) and one not in adapted]
        adapted = _inside(found)
        text = set(models.text_modules(backbone).values())
        found += _outermost_matches([RecurrentLayer(), IndexedAttention()],
                                    [one for one in layers if one in text and adapted.isdisjoint(one.modules())])
        adapted = _inside(found)
        parts = hf_mixers.parts_that_need_whole_documents(backbone, adapted)
        if backbone in parts:
            return [Match(GatheredBackbone(backbone, generates=self._path[0].can_generate()), backbone)]
        gathered = _outermost_matches([GatheredLayer(parts)], layers)
        inside = _inside(gathered)
        return [match for match in found if match.module not in inside] + gathered

    def covered_modules(self) -> set[nn.Module]:
        """Those in which an adapter answers for any mixing of tokens."""
        return self.in_mixers.union(*(part.modules() for adapter, part in self.on_models if mixes_tokens(adapter)))

    def gathered_parts(self) -> list[str]:
        """The classes of the layers that have run on whole documents, or "backbone" if all do."""
        if self.gathers_backbone:
            return ["backbone"]
        return sorted({type(module).__name__ for module in self.in_mixers if is_gathered(module)})

    def trying_unknown_layers(self) -> ExitStack:
        """The block for a first forward. A layer that is found to mix tokens gets an adapter on the spot."""

        def report(module: nn.Module, mixes: bool) -> None:
            self._tried[module] = mixes
            if mixes:
                self._install_again()

        with ExitStack() as stack:
            self._on_trial = self._unknown_layers()
            stack.callback(setattr, self, "_on_trial", [])
            for module in self._on_trial:
                stack.enter_context(try_at_first_call(module, report))
            self._has_run = True
            return stack.pop_all()

    @property
    def has_unknown_layers(self) -> bool:
        return bool(self._unknown_layers())

    def _unknown_layers(self) -> list[nn.Module]:
        if self._has_run or not self._finds_mixers:
            return []
        known = self.covered_modules().union(self._tried, (module for _, module in self.on_layers))
        found = list(unknown_layers(self._path[-1], known))
        self._has_run = not found
        return found

    @torch.compiler.disable
    def inputs_for(self, entry: "PreTrainedModel", inputs: dict) -> dict:
        """Mixers get the documents from the context, and transformers' torch kernels raise if they are told too."""
        if not self.has_mixers:
            return inputs
        if models.cache_in(inputs) is not None:
            raise ValueError(f"{type(entry).__name__} mixes tokens outside attention, and cannot keep a cache for a "
                             "slice. Call it without one. To decode, call generate().")
        parameters = models.forward_parameters(self._path[-1])
        dropped = {"seq_idx", *VARLEN_ARGUMENTS, *({"position_ids"} - set(parameters))}
        kept = {key: value for key, value in inputs.items() if key not in dropped}
        return kept | ({"use_cache": False} if "use_cache" in parameters else {})

    def overlaps_a_mixer(self, module: nn.Module) -> bool:
        """Whether `module` is an adapted token mixer, holds one or lies inside one."""
        return bool(self.in_mixers) and not self.in_mixers.isdisjoint(module.modules())

    def is_at_work_in(self, module: nn.Module) -> bool:
        """Whether `module` overlaps a layer that has an adapter, or that this forward tries."""
        adapted = {*(layer for _, layer in self.on_layers), *self._on_trial}
        return self.gathers_backbone or self.overlaps_a_mixer(module) or not adapted.isdisjoint(module.modules())

    def unfit_for_fullgraph(self) -> str:
        """The adapters that a whole model in one graph would have to do without, if there are any."""
        needed = [*self.on_layers, *(match for match in self.on_models if mixes_tokens(match.adapter))]
        names = sorted({type(adapter).__name__ for adapter, _ in needed})
        return f"a layer that needs the adapter {', '.join(names)}" if names else ""

    def install(self) -> None:
        with self._handles.removed_on_error():
            for adapter, module in self.on_layers:
                if not callable(getattr(handle := adapter.install(module), "remove", None)):
                    raise TypeError(f"{type(adapter).__name__}.install must return a handle with a remove method, as "
                                    f"wrap_forward does, but returned {handle!r}.")
                self._handles.add(handle.remove)
            mixers = [module for adapter, module in self.on_layers if mixes_tokens(adapter)]
            self._handles.add(*reenter_around(mixers, self._path[-1]))
        self._forwards = {module: vars(module).get("forward") for _, module in self.on_layers}

    def refresh(self) -> bool:
        """Again, if the registry, the model's layers or an adapted layer's forward has changed. Whether one has."""
        if self._adapters == registered_adapters() and self._modules == list(self._text_model.modules()) and all(
                vars(module).get("forward") is forward for module, forward in self._forwards.items()):
            return False
        self._has_run = False
        self._install_again()
        return True

    def _install_again(self) -> None:
        self.remove()
        self._match()
        self.install()

    def remove(self) -> None:
        self._handles.remove()

    @torch.compiler.disable
    def for_call(self, entry: "PreTrainedModel", forward: Callable) -> tuple[Callable, ExitStack]:
        """What to call in place of `entry`'s `forward`, and the block in which to call it."""
        reached = self._path[self._path.index(entry):]
        outermost = {id(match.adapter): match for match in reversed(self.on_models) if match.module in reached}
        with ExitStack() as stack:
            if outermost:
                stack.enter_context(Patch(vars(entry), forward=forward))
                for adapter, part in reversed(outermost.values()):
                    stack.callback(adapter.install(part).remove)
                forward = entry.forward
            return forward, stack.pop_all()
