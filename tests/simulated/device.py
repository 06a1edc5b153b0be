# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes the devices of device.cpp known to torch, as "sim:0" to "sim:7"."""

import contextlib
import types

import torch

from . import DEVICE, build

COUNT = 8

_kernels = torch.library.Library("aten", "IMPL")


def current_device():
    return torch.ops.simulated.get_index()


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        torch.ops.simulated.set_index(index)


@contextlib.contextmanager
def on_device(device):
    before = current_device()
    set_device(before if device is None else device)
    try:
        yield
    finally:
        set_device(before)


def _histogram(values, bins=100, min=0, max=0):
    """CUDA counts integers, which the CPU's kernel does not."""
    return torch.histc(values.cpu().double(), bins, min, max).to(values)


def _convolution(values, weight, bias, *options):
    assert weight.device == values.device
    return torch.convolution(values.cpu(), weight.cpu(), bias if bias is None else bias.cpu(),
                             *options).to(values.device)


def _convolution_backward(grad, values, weight, *options):
    grads = torch.ops.aten.convolution_backward(grad.cpu(), values.cpu(), weight.cpu(), [grad.shape[1]], *options)
    return tuple(one if one is None else one.to(values.device) for one in grads)


def register():
    torch.ops.load_library(build.library())
    torch.utils.rename_privateuse1_backend(DEVICE)
    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: COUNT,
        current_device=current_device,
        set_device=set_device,
        device=on_device,
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        is_bf16_supported=lambda: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The CPU's kernels draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state))
    torch._register_device_module(DEVICE, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # torch.accelerator then leaves the allocator alone, which has no cache and no statistics.
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    _kernels.impl("histc", _histogram, "PrivateUse1")
    _kernels.impl("convolution_overrideable", _convolution, "PrivateUse1")
    _kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
