# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A loader that is made before the engine must not put every rank on the first device."""

import pytest
import torch

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.sequence_parallel.engine import ensure_groups
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from unit.common import DistributedTest


class TestBeforeTheEngine(DistributedTest):
    # The first test would choose the device for the second.
    reuse_dist_env = False
    backend = "simulated"
    set_device = False

    @pytest.mark.parametrize("place", ["host", "device"])
    def test_the_loader_chooses_the_ranks_device(self, place):
        group, rank = ensure_groups(2).get_sequence_parallel_group(), dist.get_rank()
        target = "cpu" if place == "host" else get_accelerator().device_name(rank)
        loader = UlyssesSPDataLoaderAdapter([dict(input_ids=torch.full((1, 4), rank))], rank, group, 2, target)
        assert [batch["input_ids"].tolist() for batch in loader] == [[[0, 0]], [[1, 1]]]
        assert get_accelerator().current_device_name() == get_accelerator().device_name(rank)
