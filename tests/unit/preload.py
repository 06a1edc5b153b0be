# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What CPU ranks need, loaded once in the server that they are forked from."""

import gc
import importlib
import os

# OpenMP threads do not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
common = importlib.import_module("unit.common")

for name in (
        "peft",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen2.modeling_qwen2",
        # deepspeed.initialize imports these two on first use, which takes seconds.
        "deepspeed.runtime.superoffload.superoffload_stage3",
        "deepspeed.runtime.zero.muon.muon_optimizer",
):
    importlib.import_module(name)
if not os.environ.get(common.LAZY_OPS_VARIABLE):
    common.build_ops()
# Each engine collects garbage, and would walk through all of this and copy its pages.
gc.freeze()
