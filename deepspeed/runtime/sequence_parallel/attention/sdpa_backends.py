# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps sdpa away from its math back end, which builds a sequence x sequence matrix, and from cuDNN's planning."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is the fastest on some GPUs, but plans for about a second for each new shape. It gets this many.
_MOST_SHAPES = 4
_cudnn_shapes: set[tuple[int, ...]] = set()
_PROBE_LENGTH = 128


class Backends:
    """Those that one forward and its recomputation may use.

    Args:
        shape: the batch size and length of its calls, if they all have the same.
    """

    def __init__(self, device: torch.device, shape: tuple[int, ...] | None) -> None:
        self._allowed: list[SDPBackend] = []
        switches = torch.backends.cuda
        if device.type != "cuda" or not switches.cudnn_sdp_enabled():
            return
        if shape is not None and len(_cudnn_shapes) < _MOST_SHAPES:
            _cudnn_shapes.add(shape)
        others = {
            SDPBackend.FLASH_ATTENTION: switches.flash_sdp_enabled(),
            SDPBackend.EFFICIENT_ATTENTION: switches.mem_efficient_sdp_enabled(),
            SDPBackend.MATH: switches.math_sdp_enabled()
        }
        # If the script allows nothing but cuDNN, the list stays empty and that stands.
        if shape not in _cudnn_shapes:
            self._allowed = [backend for backend, enabled in others.items() if enabled]

    def chosen(self) -> AbstractContextManager:
        return sdpa_kernel(self._allowed) if self._allowed else nullcontext()


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which sdpa takes it."""
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def is_fused(qkv_BhSD: list[torch.Tensor], dropout: float) -> bool:
    """Whether sdpa has a kernel for such heads that needs memory only in proportion to the length."""
    return _is_fused(*_describe(qkv_BhSD), dropout)


def has_flash(qkv_BhSD: list[torch.Tensor], dropout: float) -> bool:
    """Whether the flash kernel that is built into torch takes such heads."""
    return _has_flash(*_describe(qkv_BhSD), dropout)


def may_have_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def _describe(qkv_BhSD: list[torch.Tensor]) -> tuple:
    """Constants, so that torch.compile can ask while it traces."""
    query, key, value = qkv_BhSD
    return query.device, compute_dtype(query), bool(query.shape[1] != key.shape[1]), int(query.shape[3]), int(
        value.shape[3])


def _probes(device: torch.device, dtype: torch.dtype, grouped: bool, head_size: int,
            value_head_size: int) -> list[torch.Tensor]:
    """Some GPUs have a forward kernel and no backward one. These need gradients, so both passes choose alike."""
    return [
        torch.empty((1, heads, _PROBE_LENGTH, size), device=device, dtype=dtype, requires_grad=True)
        for heads, size in ((2, head_size), (2 - grouped, head_size), (2 - grouped, value_head_size))
    ]


@torch.compiler.assume_constant_result
def _is_fused(device: torch.device, dtype: torch.dtype, grouped: bool, head_size: int, value_head_size: int,
              dropout: float) -> bool:
    # Other devices replace sdpa as a whole, and cannot be asked.
    if device.type not in ("cpu", "cuda"):
        return True
    query, key, value = _probes(device, dtype, grouped, head_size, value_head_size)
    # It raises if no back end fits.
    was_enabled = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        return torch._fused_sdp_choice(query, key, value, None, dropout, True,
                                       enable_gqa=grouped) != SDPBackend.MATH.value
    finally:
        torch.backends.cuda.enable_math_sdp(was_enabled)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, dtype: torch.dtype, grouped: bool, head_size: int, value_head_size: int,
               dropout: float) -> bool:
    query, key, value = _probes(device, dtype, grouped, head_size, value_head_size)
    # sdpa pads other head sizes before it calls the kernel.
    return head_size % 8 == 0 and torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(query, key, value, None, dropout, True, grouped))
