# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Entries that a module puts in its state dict and does not read back, such as the scales of a 4-bit weight."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from deepspeed.runtime.zero.utils import ZeRORuntimeException


def restore_unexpected_keys(module: nn.Module, saved: dict, strict: bool) -> AbstractContextManager:
    """A context for module.load_state_dict(saved), in which such entries are loaded too. No collective.

    Args:
        strict: without it nothing is done, since the weights that the entries belong to may be absent.

    Raises:
        ZeRORuntimeException: an entry differs from the module's own, which cannot be written.
    """

    def restore(_module: nn.Module, keys: _IncompatibleKeys) -> None:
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


def _is_alike(own: torch.Tensor, saved: object) -> bool:
    return torch.is_tensor(saved) and (own.shape, own.dtype) == (saved.shape, saved.dtype)
