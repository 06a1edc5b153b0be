# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A stand-in for GPUs and NCCL, on which DeepSpeed takes its GPU branches. docs/verify.md says what it can see.

pytest's own process imports this package, so nothing is registered with torch before `install`.
"""

import os

DEVICE = "sim"
BACKEND = "simulated"


def install():
    """Call it in a rank, before its first backward and its process group. It cannot be undone."""
    from . import accelerator, collectives, device

    # transformers' hub kernels refuse a device that they do not know.
    os.environ["USE_HUB_KERNELS"] = "0"
    device.register()
    collectives.register()
    accelerator.register()
