# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts a loader of shards in the place of transformers' ZeRO-3 loader, in which rank 0 reads and sends everything."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from . import loader_v4, loader_v5, names

_pending = ExitStack()


@contextmanager
def installed(weights: Any, when_done: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`weights` is a PretrainedWeights."""
    _pending.close()
    loader: Any = loader_v4 if names.is_version_4() else loader_v5
    for (module, path), arguments in loader.HOOKS.items():
        names.need(module, path, arguments)
    base = names.model_base_class()
    with mock.patch.multiple(base, **loader.replacements(base, weights, when_done)):
        yield


@contextmanager
def until_loaded(weights: Any) -> Iterator[None]:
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
