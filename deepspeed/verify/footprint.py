# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the full model's weights, gradients and optimizer state take on each rank."""

from typing import NamedTuple

# Numbers of fp32 state for each parameter. Any other optimizer is counted as Adam.
_STATES = {"sgd": 1, "lion": 1, "adagrad": 1}


class Part(NamedTuple):
    bytes: int
    place: str


def footprint(parameters: int, config: dict, ranks: int, *, is_16_bit: bool) -> dict[str, Part]:
    """It leaves out activations, buckets and the layers that ZeRO-3 has gathered."""
    zero = config.get("zero_optimization") or {}
    zero = zero if isinstance(zero, dict) else {"stage": 1}
    stage, width = zero.get("stage", 0), 2 if is_16_bit else 4
    states = _STATES.get(str((config.get("optimizer") or {}).get("type")).lower(), 2)
    # ZeRO steps on an fp32 copy. Below stage 3 that of an fp32 model is a second one too.
    states += is_16_bit or stage > 0

    def part(each: int, sharded_from: int, offload: str) -> Part:
        device = (zero.get(offload) or {}).get("device") if stage >= sharded_from else None
        count = -(-parameters // ranks) if stage >= sharded_from else parameters
        return Part(count * each, {"cpu": "host", "nvme": "NVMe"}.get(device or "", "device"))

    gradients = part(width, 2, "offload_optimizer")
    return {
        "weights": part(width, 3, "offload_param"),
        # Offloaded, they are kept in fp32.
        "gradients": gradients if gradients.place == "device" else part(4, 2, "offload_optimizer"),
        "optimizer": part(4 * states, 1, "offload_optimizer")
    }
