# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The engine's reports count real tokens and the FLOPs of each document, and wait for the device only when due."""

import csv
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals.flops import TrainingFlops
from deepspeed.runtime.sequence_parallel.hf import throughput
from unit.common import DistributedTest
from unit.oracle import packed_batch, padded_batch, random_batch, tiny_model
from unit.util import RecordOps

from .scripts import block_engine, on_rank_0
from .test_attention import MODELS


def flops_of(model, *lengths):
    return TrainingFlops(model, model.model).of(torch.tensor(lengths)).item()


@pytest.mark.parametrize(
    "kind, sizes",
    [MODELS["full"], MODELS["narrow values"], ("mixtral", dict(num_local_experts=8, num_experts_per_tok=2))],
    ids=["dense", "latent", "experts"])
def test_the_count_is_torchs_less_the_masked_scores(kind, sizes):
    model = tiny_model(kind, "eager", **sizes, experts_implementation="eager")
    with FlopCounterMode(display=False) as counted:
        model(input_ids=torch.arange(20)[None]).logits.sum().backward()
    products = {operator.__name__: count for operator, count in counted.get_flop_counts()["Global"].items()}
    scores = products.pop("bmm")
    assert flops_of(model, 20) == pytest.approx(sum(products.values()) + scores * 21 / 40, rel=2e-3)


@pytest.mark.parametrize("name, seen", [("window", lambda query: min(query + 1, 5) * 2),
                                        ("window on some layers", lambda query: min(query + 1, 5) + query + 1),
                                        ("chunks and temperature", lambda query: query % 5 + 1 + query + 1)])
def test_attention_counts_by_document_and_window(name, seen):
    model = tiny_model(MODELS[name][0], **MODELS[name][1])
    pairs = sum(seen(query) for length in (3, 17) for query in range(length))
    assert flops_of(model, 3, 17) - flops_of(model, *[1] * 20) == 12 * 32 * (pairs - 2 * 20)


def train(engine, batches):
    for batch in engine.shard_loader(batches):
        engine.backward(engine(**batch).loss)
        engine.step()


class TestReports(DistributedTest):

    @pytest.mark.parametrize("size", [1, 2])
    def test_the_monitor_gets_real_tokens_and_flops(self, tmp_path, size):
        monitor = dict(enabled=True, output_path=str(tmp_path), job_name="job")
        keys = dict(report_steps=2, peak_tflops=5, tiled_mlp=True, offload_checkpoints=size > 1)
        engine = block_engine(tiny_model(), size=size, keys=keys, csv_monitor=monitor)
        with mock.patch.object(throughput, "time", SimpleNamespace(perf_counter=iter([10, 14]).__next__)):
            # With two replicas, the second has only fillers.
            train(engine, on_rank_0(packed_batch(0, [5, 12, 6]), padded_batch(1, "xxxxx...", "..xxxxxx")))
        if dist.get_rank() == 0:
            found = {
                path.stem.removeprefix("Train_Throughput_"): float(list(csv.reader(path.open()))[-1][1])
                for path in (tmp_path / "job").glob("*Throughput*")
            }
            tflops = flops_of(tiny_model(), 5, 12, 6, 5, 6) / 4 / 2 / 1e12
            assert 0.05 < found.pop("peak_memory_gib") < 50 or engine.device.type != "cpu"
            assert found.pop("label_share") == pytest.approx((20 + 14) / 34)
            assert (found.pop("exchange_share") > 0) == (size > 1)
            assert found == pytest.approx(dict(tokens_per_second=34 / 4, tflops_per_device=tflops, mfu=tflops / 5),
                                          rel=1e-5,
                                          abs=0)

    def test_a_slow_exchange_shows_in_its_share(self):
        engine, start = block_engine(tiny_model(), stage=0, keys=dict(report_steps=1)), dist.all_to_all_single
        if engine.device.type != "cpu":
            pytest.skip("a sleep on the host delays no stream")

        def slow(*args, async_op=False, **kwargs):
            work = start(*args, async_op=async_op, **kwargs)
            return work and SimpleNamespace(wait=lambda: (time.sleep(0.02), work.wait()))

        with (mock.patch.object(dist, "all_to_all_single", slow), mock.patch.object(engine.monitor, "write_events") as
              written, mock.patch.object(throughput, "time", SimpleNamespace(perf_counter=iter([1, 2]).__next__))):
            train(engine, on_rank_0(random_batch(0)))
        assert {name: value for name, value, _ in written.call_args.args[0]}["Train/Throughput/exchange_share"] >= 0.16

    def test_steps_between_reports_read_nothing_more_from_the_device(self):

        def reads(**keys):
            engine = block_engine(tiny_model(), stage=0, keys=keys)
            train(engine, on_rank_0(random_batch(0)))
            with RecordOps() as recorded:
                train(engine, on_rank_0(random_batch(1)))
            return [name for name in recorded.names if name.startswith(("c10d", "aten::_local_scalar"))]

        assert reads(report_steps=3) == reads() != reads(report_steps=2)
