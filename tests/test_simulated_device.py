# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The simulated device computes right values, and stops at the mistakes that only a GPU would show."""

import concurrent.futures
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as functional

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm import flags
from deepspeed.runtime.sequence_parallel.attention import tiles
from simulated.collectives import counted_calls
from unit.common import DistributedTest, build_ops_once
from unit.oracle import device, engine_step, padded_batch, tiny_model
from unit.ranks import SIMULATED, Ranks
from unit.runtime.sequence_parallel import scripts


def ones(*shape, **options):
    return torch.ones(*shape, device=device(), **options)


MISTAKES = {
    "a host operand": (lambda: ones(2) + torch.ones(2), "same device.*cpu"),
    "a host weight": (lambda: torch.embedding(torch.ones(2, 2),
                                              ones(1).long()), "same device.*cpu"),
    "another rank's device": (lambda: ones(2) + torch.ones(2, device="sim:7"), "same device.*sim:7"),
    "a host tensor indexed from the device": (lambda: torch.ones(2)[ones(1).long()], "same device"),
    "a host generator": (lambda: ones(2).normal_(generator=torch.Generator()), "generator of the cpu"),
    "numpy": (lambda: ones(2).numpy(), "Tensor.cpu"),
    "pinning": (lambda: get_accelerator().pin_memory(ones(2)), "can be pinned"),
    "a stream for a host tensor": (lambda: torch.ones(2).record_stream(get_accelerator().Stream()), "record_stream"),
    "a collective on the host": (lambda: dist.all_reduce(torch.ones(2)), "No backend type .* cpu"),
    "a functional one": (lambda: functional.all_reduce(torch.ones(2), "sum", dist.get_world_group()), "No backend"),
    "host outputs": (lambda: dist.all_gather([torch.ones(1), torch.ones(1)], ones(1)), "on the cpu"),
    "strides": (lambda: dist.broadcast(ones(2, 3).T, 0), "not contiguous"),
    "int16": (lambda: dist.broadcast(ones(2, dtype=torch.int16), 0), "NCCL does not have"),
    "bitwise or": (lambda: dist.all_reduce(ones(2).int(), dist.ReduceOp.BOR), "NCCL does not have"),
}


class TestDevice(DistributedTest):
    backend = "simulated"

    @pytest.mark.parametrize("name", MISTAKES)
    def test_a_mistake_is_an_error(self, name):
        mistake, message = MISTAKES[name]
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            mistake()

    def test_the_gradient_of_a_complex_product(self):
        pairs = torch.ones(1, 2, device=device(), requires_grad=True)
        torch.view_as_real(torch.view_as_complex(pairs) * torch.tensor([2 + 3j]).to(device())).sum().backward()
        assert pairs.grad.tolist() == [[5, -1]]

    def test_what_cuda_allows(self):
        values = torch.arange(3, device=device()) * torch.tensor(2)
        assert values.device == torch.device("sim", dist.get_rank())
        assert values[torch.tensor([2, 0])].tolist() == [4, 0] and values.histc(2, 0, 5).tolist() == [2, 1]

    def test_memory_that_nobody_wrote_is_nan(self):
        assert torch.empty(5, device=device()).isnan().all()

    def test_a_new_thread_starts_on_device_0(self):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(device).result().index == 0

    def test_an_all_to_all_of_lists(self):
        rank, got = dist.get_rank(), [ones(1), ones(2)]
        dist.all_to_all(got, [ones(1 + rank) * (10 * rank + peer) for peer in range(2)])
        assert torch.cat(got).tolist() == [rank, 10 + rank, 10 + rank]

    def test_calls_carry_values_and_are_counted(self):
        rank, everyone = dist.get_rank(), [None, None]
        mine, parts = ones(1) + rank, [ones(1) * 7, ones(1) * 8]
        with counted_calls() as calls:
            dist.scatter(scattered := ones(1), None if rank else parts, 0)
            dist.gather(mine, None if rank else parts, 0)
            dist.recv(mine, 0) if rank else dist.send(scattered, 1)
            dist.all_reduce(mine)
            dist.all_gather_object(everyone, f"rank {rank}")
            dist.barrier()
        assert (scattered.item(), mine.item(), everyone) == (7 + rank, 8, ["rank 0", "rank 1"])
        assert torch.cat(parts).tolist() == ([7, 8] if rank else [1, 2])
        assert calls == {
            **dict(scatter=1, gather=1, all_reduce=1, all_gather=2, barrier=1), "recv" if rank else "send": 1
        }


def reduce_before_set_device():
    dist.all_reduce(ones(1))


def gather_objects_before_set_device():
    dist.all_gather_object([None, None], 1)


def step():
    engine_step(scripts.block_engine(tiny_model()), [padded_batch(0, "..xxxx.x")], scripts.through_the_block)


def step_with_masks_left_on_the_host():
    start = tiles.TiledAttention.__init__

    def on_the_host(self, starts, stops, valid, _device, **options):
        start(self, starts, stops, valid, torch.device("cpu"), **options)

    with mock.patch.object(tiles.TiledAttention, "__init__", on_the_host):
        step()


def vote_on_the_host():
    with mock.patch.object(flags, "get_accelerator", lambda: mock.Mock(current_device_name=lambda: "cpu")):
        assert flags.all_reduce_any([dist.get_rank() == 1], None) == [True]


@pytest.mark.multigpu
@pytest.mark.parametrize("planted, set_device, message", [
    (reduce_before_set_device, False, "Rank 1 .*all_reduce runs on sim:0, and this rank's device is sim:1"),
    (gather_objects_before_set_device, False, "Rank 1 .*all_gather runs on sim:0, and this rank's device is sim:1"),
    (step_with_masks_left_on_the_host, True, "same device"),
    (vote_on_the_host, True, "No backend type .* cpu"),
],
                         ids=lambda value: getattr(value, "__name__", ""))
def test_a_planted_mistake_passes_on_cpus_and_fails_here(planted, set_device, message):
    build_ops_once(SIMULATED)
    on_cpus = Ranks(2, "gloo", set_device=set_device)
    on_cpus.run(planted, {}, timeout=120)
    on_cpus.close()
    with pytest.raises(pytest.fail.Exception, match=f"(?s){message}"):
        Ranks(2, SIMULATED, set_device=set_device).run(planted, {}, timeout=120)
