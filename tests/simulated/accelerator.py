# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""DeepSpeed's and accelerate's view of the simulated device."""

import contextlib
import functools

import accelerate
import torch

from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from . import BACKEND, DEVICE, device


def _tensor_type(dtype):
    return property(lambda self: functools.partial(torch.tensor, dtype=dtype, device=DEVICE))


class SimulatedAccelerator(CPU_Accelerator):
    """Answers as CUDA's does wherever DeepSpeed branches. The ops and the memory figures are the CPU's."""

    def __init__(self):
        super().__init__()
        self._name, self._communication_backend_name = DEVICE, BACKEND

    Stream = property(lambda self: functools.partial(torch.Stream, device=DEVICE))
    Event = property(lambda self: functools.partial(torch.Event, device=DEVICE))
    BFloat16Tensor, HalfTensor, FloatTensor, DoubleTensor, ByteTensor, IntTensor, LongTensor = map(
        _tensor_type, (torch.bfloat16, torch.half, torch.float, torch.double, torch.uint8, torch.int, torch.long))
    pin_memory = DeepSpeedAccelerator.pin_memory

    def is_synchronized_device(self):
        return False

    def use_host_timers(self):
        return True

    def is_fp16_supported(self):
        return True

    def device_name(self, device_index=None):
        return DEVICE if device_index is None else f"{DEVICE}:{device_index}"

    def device(self, device_index=None):
        return torch.device(DEVICE, device_index)

    def device_count(self):
        return device.COUNT

    def set_device(self, device_index):
        device.set_device(device_index)

    def current_device(self):
        return device.current_device()

    def current_device_name(self):
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor):
        return tensor.device.type == DEVICE

    def set_rng_state(self, new_state, device_index=None):
        torch.set_rng_state(new_state)

    def stream(self, stream):
        return contextlib.nullcontext()

    def current_stream(self, device_index=None):
        return torch.Stream(device=DEVICE)

    default_stream = current_stream

    def _torch_pin_memory(self, tensor):
        if not tensor.is_cpu:
            raise RuntimeError(f"Only a tensor on the cpu can be pinned, and this one is on {tensor.device}.")
        return tensor.clone()

    def create_op_builder(self, op_name):
        # It would carry collectives past the back end.
        return None if op_name == "ShareMemCommBuilder" else super().create_op_builder(op_name)


def _set_accelerates_device(state):
    state.device = state.device or torch.device(DEVICE, state.local_process_index)
    device.set_device(state.device)


def register():
    set_accelerator(SimulatedAccelerator())
    # accelerate has a closed list of devices.
    accelerate.PartialState._prepare_backend = lambda *_, **__: (BACKEND, accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = _set_accelerates_device
