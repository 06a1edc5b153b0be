# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A save keeps ranks out of collectives while one is at the disk, and uses no point-to-point traffic."""

import contextlib
import datetime
import os
import time
from unittest import mock

import pytest
import torch

from deepspeed import comm as dist
from deepspeed.comm import host_sync
from deepspeed.comm.errors import all_gather_or_raise
from deepspeed.runtime.saving import safetensors_file, weights
from unit.common import DistributedTest
from unit.oracle import engine_config, sgd_engine, tiny_model
from unit.runtime.sequence_parallel.scripts import with_lora

COLLECTIVES = "all_gather all_gather_into_tensor all_gather_object all_reduce barrier broadcast".split()
POINT_TO_POINT = "gather gather_object scatter send recv isend irecv all_to_all all_to_all_single".split()


@contextlib.contextmanager
def watched(folder, slow_rank):
    """Fails if another rank has entered more collectives than `slow_rank` while that is at the disk."""
    logs, leads = [folder / f"{rank}.log" for rank in range(2)], []
    logs[dist.get_rank()].touch()
    dist.barrier()

    def counted(function):

        def call(*args, **kwargs):
            with logs[dist.get_rank()].open("a") as log:
                log.write(".")
            return function(*args, **kwargs)

        return call

    def slow(function):

        def call(*args, **kwargs):
            if dist.get_rank() == slow_rank:
                time.sleep(0.02)
                leads.append(logs[1 - slow_rank].stat().st_size - logs[slow_rank].stat().st_size)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in COLLECTIVES:
            stack.enter_context(mock.patch.object(dist.comm.cdb, name, counted(getattr(dist.comm.cdb, name))))
        for name in POINT_TO_POINT:
            stack.enter_context(mock.patch.object(torch.distributed, name, side_effect=AssertionError(name)))
        for owner, name in ((os, "fsync"), (torch, "save"), (safetensors_file.SafetensorsFile, "write")):
            stack.enter_context(mock.patch.object(owner, name, slow(getattr(owner, name))))
        yield
    assert logs[slow_rank].stat().st_size and (dist.get_rank() != slow_rank or max(leads) <= 0)


@contextlib.contextmanager
def group_timeout(seconds):
    store = host_sync.get_store()
    before = store.timeout
    store.set_timeout(datetime.timedelta(seconds=seconds))
    try:
        yield
    finally:
        store.set_timeout(before)


class TestWaiting(DistributedTest):

    @pytest.mark.parametrize("method, arguments, adapter, slow_rank", [
        ("save_pretrained", [], False, 0),
        ("save_pretrained", [], True, 0),
        ("save_16bit_model", ["model.safetensors"], False, 0),
        ("save_16bit_model", ["model.bin"], False, 0),
        ("save_checkpoint", [], False, 0),
        ("save_checkpoint", [], False, 1),
    ])
    def test_no_rank_is_in_a_collective_while_another_writes(self, tmp_path, method, arguments, adapter, slow_rank):
        model = tiny_model(num_hidden_layers=1)
        engine = sgd_engine(
            with_lora(model) if adapter else model,
            engine_config(zero=dict(stage3_gather_16bit_weights_on_model_save=True)))
        with watched(tmp_path, slow_rank), mock.patch.object(weights, "BUFFER_BYTES", 8000):
            # The second replaces the first, which takes more steps.
            for _ in range(2):
                getattr(engine, method)(tmp_path / "out", *arguments)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_write_may_outlast_the_groups_timeout(self, tmp_path, stage):
        engine, fsync, delays = sgd_engine(tiny_model(), engine_config(stage)), os.fsync, [3]

        def slow_fsync(descriptor):
            time.sleep(delays.pop() if delays else 0)
            fsync(descriptor)

        with group_timeout(2), mock.patch("os.fsync", slow_fsync):
            engine.save_pretrained(tmp_path)
        assert (tmp_path / "model.safetensors.index.json").exists()


class TestAbsent(DistributedTest):
    # The ranks' counts of barriers differ afterwards.
    reuse_dist_env = False

    def test_a_rank_that_is_not_working_is_named(self):
        if dist.get_rank() == 0:
            with group_timeout(0.4), pytest.raises(RuntimeError, match=r"saving has waited .* ranks \[1\]"):
                all_gather_or_raise("saving")
        dist.barrier()
