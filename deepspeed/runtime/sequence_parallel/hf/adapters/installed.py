# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The adapters of one model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from deepspeed.utils.patching import Handles, Patch

from ..recomputation import reenter_around
from .registry import LayerAdapter, mixes_tokens, registered_adapters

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


class ModelAdapters:
    """Those of layers stay installed until `remove()`, since a checkpoint runs layers again in backward.

    Those of the models on `path`, which leads from the model to its backbone, are installed for each call, around
    whichever forward it has by then.
    """

    def __init__(self, path: list["PreTrainedModel"]) -> None:
        self._path = path
        # A multimodal model's towers see whole images, and it is the text's config that tells them apart.
        self._text_model = next(part for part in path if part.config is path[-1].config)
        self._handles = Handles()
        self._forwards: dict[nn.Module, object] = {}
        self._match()

    def _match(self) -> None:
        self._adapters = registered_adapters()
        self._modules = list(self._text_model.modules())
        layers = [module for module in self._modules if module not in self._path]
        # One for each token mixer: a second would take the sequence that the first has gathered for a slice.
        mixers = _outermost_matches(list(filter(mixes_tokens, self._adapters)), layers)
        self.in_mixers = {inner for _, module in mixers for inner in module.modules()}
        self.on_layers = [
            match for adapter in self._adapters if not mixes_tokens(adapter)
            for match in _outermost_matches([adapter], layers)
        ] + mixers
        self.on_models = [
            Match(adapter, part) for adapter in self._adapters for part in self._path if adapter.matches(part)
        ]

    def covered_modules(self) -> set[nn.Module]:
        """Those in which an adapter answers for any mixing of tokens."""
        return self.in_mixers.union(*(part.modules() for adapter, part in self.on_models if mixes_tokens(adapter)))

    def overlaps_a_mixer(self, module: nn.Module) -> bool:
        """Whether `module` is an adapted token mixer, holds one or lies inside one."""
        return bool(self.in_mixers) and not self.in_mixers.isdisjoint(module.modules())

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
        self.remove()
        self._match()
        self.install()
        return True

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
