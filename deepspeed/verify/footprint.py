# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the full model's weights, gradients and optimizer state take on each rank."""

from typing import NamedTuple

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig

_Offload = DeepSpeedZeroOffloadOptimizerConfig | DeepSpeedZeroOffloadParamConfig | None
# Numbers of fp32 state for each parameter. Any other optimizer is counted as Adam.
_STATES = {"sgd": 1, "lion": 1, "adagrad": 1}


class MemoryUse(NamedTuple):
    """`place` is "device", "host" or "NVMe"."""
    bytes: int
    place: str


def estimate_memory(parameters: int, config: DeepSpeedConfig, ranks: int, *, is_16_bit: bool) -> dict[str, MemoryUse]:
    """What each rank holds. Activations, buckets and the layers that ZeRO-3 has gathered are left out."""
    zero, itemsize = config.zero_config, 2 if is_16_bit else 4

    def part(bytes_per_parameter: float, sharded_from: int, offload: _Offload) -> MemoryUse:
        if zero.stage < sharded_from:
            return MemoryUse(int(parameters * bytes_per_parameter), "device")
        place = {"cpu": "host", "nvme": "NVMe"}.get(offload.device if offload else "", "device")
        return MemoryUse(int(-(-parameters // ranks) * bytes_per_parameter), place)

    is_offloaded = part(0, 2, zero.offload_optimizer).place != "device"
    # ZeRO steps on an fp32 copy. Stage 3 makes none of fp32 weights that lie where the optimizer does.
    has_copy = is_16_bit or zero.stage in (1, 2) or is_offloaded or part(0, 3, zero.offload_param).place != "device"
    states = _STATES.get(str(config.optimizer_name).lower(), 2) + has_copy
    offloaded_share = zero.offload_optimizer.ratio if is_offloaded and zero.stage == 3 else 1
    parts = {
        "weights": part(itemsize, 3, zero.offload_param),
        "gradients": part(4 if is_offloaded or config.grad_accum_dtype == "fp32" else itemsize, 2,
                          zero.offload_optimizer),
        "optimizer": part(4 * states * offloaded_share, 1, zero.offload_optimizer)
    }
    if offloaded_share < 1:
        parts["rest of the optimizer"] = part(4 * states * (1 - offloaded_share), 1, None)
    if zero.stage == 3 and zero.zero_hpz_partition_size > 1:
        parts["hpZ's weights"] = MemoryUse(parameters * itemsize // zero.zero_hpz_partition_size, "device")
    return parts
