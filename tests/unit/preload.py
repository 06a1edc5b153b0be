# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What CPU ranks need, loaded once in the server that they are forked from."""

import gc
import importlib
import os

# OpenMP threads do not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
# Imports make hardly any garbage, and the search for it is slow.
gc.disable()
common = importlib.import_module("unit.common")

for name in (
        "hypothesis.strategies",
        "peft",
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen2.modeling_qwen2",
        # deepspeed.initialize imports these on first use, which takes seconds.
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.sequence_parallel.ulysses_sp",
        "deepspeed.runtime.superoffload.superoffload_stage3",
        "deepspeed.runtime.zero.muon.muon_optimizer",
):
    importlib.import_module(name)
if not os.environ.get(common.LAZY_OPS_VARIABLE):
    common.build_ops()
    # init_distributed reads it. The first read runs the compiler, to see which ops can be built.
    assert importlib.import_module("deepspeed.ops").__compatible_ops__
# Each engine collects garbage, and would walk through all of this and copy its pages.
gc.freeze()
gc.enable()
