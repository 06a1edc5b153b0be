# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts a loader of shards in the place of transformers' ZeRO-3 loader, in which rank 0 reads and sends everything."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from deepspeed.utils.patching import Patch

from . import loader_v4, loader_v5, loading, names, stock_loader

if TYPE_CHECKING:
    from deepspeed.runtime.zero.loading.pretrained_weights import PretrainedWeights

# The patches of a load that no frame of ours encloses. The load's end removes them, or else the next load does.
_pending = ExitStack()


def _loader() -> ModuleType:
    return loader_v4 if names.is_version_4() else loader_v5


def missing_hook() -> str | None:
    """The name in transformers for lack of which its own loader must be used, or None."""
    return names.first_missing({**_loader().hooks(), **loading.ZERO3_FLAG_HOOKS})


@contextmanager
def installed(weights: "PretrainedWeights", when_done: Callable[[], None] = lambda: None) -> Iterator[None]:
    """A context in which from_pretrained loads through `weights`, and calls `when_done` as each load ends."""
    _pending.close()
    if missing := missing_hook():
        names.warn_fallback(missing, "from_pretrained reads the whole checkpoint, and rank 0 sends the weights")
        loader = stock_loader.broadcast_load_errors(when_done)
    else:
        base = names.model_base_class()
        loader = Patch(base, **_loader().replacements(base, weights, when_done))
    with loader:
        yield


@contextmanager
def install_until_loaded(weights: "PretrainedWeights") -> Iterator[None]:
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


def constructing_for_stock_loader(weights: "PretrainedWeights") -> AbstractContextManager:
    """A context for the model's constructor, where a hook is missing."""
    return stock_loader.gather_for_tying(weights, _pending.close)
