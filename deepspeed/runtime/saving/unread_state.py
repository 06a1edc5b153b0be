# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Entries that a module puts in its state dict and does not read back, such as the scales of a 4-bit weight."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from deepspeed.runtime.zero.utils import ZeRORuntimeException


def restored(module: nn.Module, saved: dict[str, Any], strict: bool) -> Any:
    """A context for a load of `saved`. Without `strict` the weights that the entries belong to may be absent."""

    def restore(_module: nn.Module, keys: Any) -> None:
        if not keys.unexpected_keys or keys.missing_keys:
            return
        state = module.state_dict()
        unread = [key for key in keys.unexpected_keys if torch.is_tensor(state.get(key))]
        if len(unread) < len(keys.unexpected_keys):
            # torch raises, and should name only the keys that are at fault.
            keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not torch.is_tensor(state.get(key))]
            return
        # Some are the module's own tensors. Others are made for the occasion, and must be right already.
        for key in unread:
            if _is_alike(state[key], saved[key]):
                state[key].copy_(saved[key])
        state = module.state_dict()
        for key in unread:
            if not (_is_alike(state[key], saved[key]) and torch.equal(state[key].cpu(), saved[key].cpu())):
                raise ZeRORuntimeException(f"{key} differs between the checkpoint and the model, which cannot load "
                                           "it. Start from the same weights, with the same quantization config.")
        keys.unexpected_keys.clear()

    return module.register_load_state_dict_post_hook(restore) if strict else nullcontext()


def _is_alike(own: torch.Tensor, saved: Any) -> bool:
    return torch.is_tensor(saved) and (own.shape, own.dtype) == (saved.shape, saved.dtype)
