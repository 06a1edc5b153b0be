# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Ends the prefetches that ZeRO-3 began for a backward that has not come, when a script wants those weights."""

import weakref
from collections.abc import MutableMapping, Sequence

import torch

# Those of the engines: each maps a parameter to the handle of its gather.
_registries: "weakref.WeakValueDictionary[int, MutableMapping]" = weakref.WeakValueDictionary()


def track(registry: MutableMapping) -> None:
    _registries[id(registry)] = registry


def finish(params: Sequence[torch.Tensor]) -> None:
    """No collective. One handle serves many parameters, so all of an engine's end together."""
    for registry in list(_registries.values()):
        if registry and any(param in registry for param in params):
            while registry:
                registry.popitem()[1].wait()
