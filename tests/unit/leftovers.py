# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Undoes what any ordinary test leaves in a rank, so that the next one of its class can have the same process.

Process groups stay, since NCCL takes seconds to make one. It imports nothing that the test has not imported.
"""

import os
import sys
from unittest import mock

import torch


def _forget_the_mpu(groups):
    groups.mpu = groups.mesh_device = None


def _forget_what_was_logged(logging):
    """Otherwise a check that there is no warning could not fail."""
    logging.warning_once.cache_clear()
    logging._log_dist_once_cached.cache_clear()


def _forget_the_accelerator(state):
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


_RESETS = {
    "deepspeed.utils.groups": _forget_the_mpu,
    "deepspeed.utils.logging": _forget_what_was_logged,
    "deepspeed.runtime.hf_internals.names": lambda names: names.warn_once.cache_clear(),
    "deepspeed.runtime.sequence_parallel.compat.registration": lambda registration: registration._latest.remove(),
    "transformers.integrations.deepspeed": lambda integration: integration.unset_hf_deepspeed_config(),
    "accelerate.state": _forget_the_accelerator,
}


def call_and_reset(test, kwargs):
    random_state = torch.get_rng_state()
    with mock.patch.dict(os.environ):
        test(**kwargs)
    torch.set_rng_state(random_state)
    for name, reset in _RESETS.items():
        if name in sys.modules:
            reset(sys.modules[name])
