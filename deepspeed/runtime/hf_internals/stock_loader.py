# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""transformers' own ZeRO-3 loader, in which rank 0 reads everything, with two of its faults mended where they can be.

It is what 0.20.3 loads with, so nothing here depends on a hook.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import nn

from deepspeed import comm as dist
from deepspeed.utils.patching import Patch

from .names import MODELING, find, is_pretrained_model

if TYPE_CHECKING:
    from deepspeed.runtime.zero.loading.pretrained_weights import PretrainedWeights

_LOAD = "_load_state_dict_into_zero3_model"


def broadcast_load_errors(when_failed: Callable[[], None] = lambda: None) -> AbstractContextManager:
    """A context. Only rank 0 compares the checkpoint with the model, and the others must not go on without it."""
    if (load := find(MODELING, _LOAD)) is None:
        return nullcontext()

    def load_and_share_errors(*args: object, **kwargs: object) -> Any:
        result = load(*args, **kwargs)
        if isinstance(errors := result[0] if isinstance(result, tuple) else result, list):
            shared = [errors]
            dist.broadcast_object_list(shared, src=0)
            errors[:] = shared[0]
            if errors:
                when_failed()
        return result

    return Patch(sys.modules[MODELING], **{_LOAD: load_and_share_errors})


@contextmanager
def gather_for_tying(weights: "PretrainedWeights", when_done: Callable[[], None]) -> Iterator[None]:
    """Around the model's constructor. A load ends by tying stored weights that are equal, as all placeholders are."""
    parents: dict[nn.Module, None] = {}
    with nn.modules.module.register_module_module_registration_hook(lambda parent, *_: parents.setdefault(parent)):
        yield
    if models := list(filter(is_pretrained_model, parents)):
        outermost = max(models, key=lambda model: len(list(model.modules())))
        weights.finalize_on_call(outermost, "tie_weights", outermost, then=when_done)
