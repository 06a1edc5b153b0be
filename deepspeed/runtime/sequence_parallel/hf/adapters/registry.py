# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The seam for kinds of layer that need more than their slice."""

from typing import Protocol

from torch import nn

from deepspeed.utils.patching import Handle, Handles


class LayerAdapter(Protocol):
    """Makes one kind of module give, on a slice, its part of what it gives on the whole sequence.

    An adapter answers for all that is inside a module which it matches: a convolution or a recurrence in there is no
    longer refused, and gets no other such adapter. Of two for one module, the later is used. One that mends less
    sets `mixes_tokens = False`.
    """

    def matches(self, module: nn.Module) -> bool:
        """Whether `module` is of this kind. The same answer on every rank. Modules inside a match are not asked."""

    def install(self, module: nn.Module) -> Handle:
        """Change `module`, usually with `wrap_forward`, and return what undoes that. No collective."""


_adapters: list[LayerAdapter] = []


def register_layer_adapter(adapter: LayerAdapter) -> Handle:
    """Use `adapter` in every sequence-parallel model. Call it on every rank, before `deepspeed.initialize`.

    Returns:
        A handle whose `remove()` takes it out again, from each model's next forward on.

    Raises:
        TypeError: if it is a class, or lacks `matches` or `install`.
    """
    if isinstance(adapter, type) or not all(callable(getattr(adapter, name, None)) for name in ("matches", "install")):
        raise TypeError(f"register_layer_adapter needs an instance with the methods matches(module) and "
                        f"install(module), but was given {adapter!r}.")
    if any(adapter is other for other in _adapters):
        return Handles()
    _adapters.append(adapter)
    return Handles(lambda: _adapters.remove(adapter))


def registered_adapters() -> tuple[LayerAdapter, ...]:
    return tuple(_adapters)


def mixes_tokens(adapter: LayerAdapter) -> bool:
    return getattr(adapter, "mixes_tokens", True)
