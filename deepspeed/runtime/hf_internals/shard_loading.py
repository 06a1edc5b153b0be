# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts a loader of shards in the place of transformers' ZeRO-3 loader, in which rank 0 reads and sends everything."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from . import loader_v4, loader_v5, loading, names, stock_loader

_pending = ExitStack()
_awaited: list[Any] = []


def _loader() -> Any:
    return loader_v4 if names.is_version_4() else loader_v5


def missing_hook() -> str | None:
    return names.first_missing({**_loader().hooks(), **loading.SWITCH_HOOKS})


@contextmanager
def installed(weights: Any, when_done: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`weights` is a PretrainedWeights. Without a hook transformers' loader stays."""
    _pending.close()
    if missing := missing_hook():
        names.warn_fallback(missing, "from_pretrained reads the whole checkpoint, and rank 0 sends the weights")
        loader = stock_loader.broadcast_load_errors(when_done)
    else:
        base = names.model_base_class()
        loader = mock.patch.multiple(base, **_loader().replacements(base, weights, when_done))
    with loader:
        yield


@contextmanager
def install_until_loaded(weights: Any) -> Iterator[None]:
    """Like installed, but it lasts beyond a context that ends without an error, until the model has its weights."""

    def when_done() -> None:
        # The constructor may have loaded a part of the model.
        if not weights.is_constructing:
            _pending.close()

    _pending.enter_context(installed(weights, when_done))
    try:
        yield
    except BaseException:
        _pending.close()
        raise


def constructing_for_stock_loader(weights: Any) -> Any:
    """A context for the model's constructor, where a hook is missing."""
    return stock_loader.gather_for_tying(weights, _pending.close)


def install_for_quantized(weights: Any) -> None:
    """Like until_loaded, for a model that is being built with no zero.Init. It may be called many times for one."""
    if _awaited:
        return
    if missing := missing_hook():
        return names.warn_fallback(missing, "each rank loads the whole of a quantized model")
    _pending.enter_context(installed(weights, _pending.close))
    _awaited.append(weights)
    _pending.callback(_awaited.clear)
