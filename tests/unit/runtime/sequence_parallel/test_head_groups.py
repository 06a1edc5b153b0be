# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention for a few heads at a time: the same step, the same bytes, and exchanges that run beside the kernels."""

from unittest import mock

import pytest
import torch

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.attention import head_groups
from deepspeed.runtime.sequence_parallel.attention.all_to_all import AllToAll
from unit.common import DistributedTest
from unit.oracle import assert_same_step, device, engine_step, packed_batch, plain_step, random_batch, tiny_model

from .scripts import block_engine, on_rank_0, through_the_block
from .test_kernels import SINKS, check


def llama(heads, key_heads):
    return tiny_model("llama", hidden_size=4 * heads, num_attention_heads=heads, num_key_value_heads=key_heads)


def events_of_a_step(engine):
    """Each start of an exchange with its bytes, each wait, and each kernel, in forward and backward."""
    events, start, sdpa = [], dist.all_to_all_single, torch.nn.functional.scaled_dot_product_attention

    def started(received, sent, *args, **kwargs):
        events.append(sent.nbytes)
        work = start(received, sent, *args, **kwargs)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def kernel(*args, **kwargs):
        events.append("kernel")
        (output := sdpa(*args, **kwargs)).register_hook(lambda _: events.append("kernel"))
        return output

    (mine, ) = engine.shard_loader(on_rank_0(random_batch(0)))
    with (mock.patch.object(dist, "all_to_all_single",
                            started), mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", kernel)):
        engine.backward(engine(**mine).loss)
    return events


class TestHeadGroups(DistributedTest):

    @pytest.mark.parametrize("heads, key_heads, groups", [(16, 8, 3), (14, 2, 4), (16, 4, 64), (7, 1, 2)])
    def test_it_is_exact(self, heads, key_heads, groups):
        batches = [packed_batch(0, [5, 12, 7], [20, 4])]
        want = plain_step(llama(heads, key_heads), batches)
        engine = block_engine(llama(heads, key_heads), keys=dict(head_groups=groups, attention_strategy="ulysses"))
        assert_same_step(engine_step(engine, batches, through_the_block), want)

    def test_each_group_gets_its_own_sinks(self):
        check(SINKS, "packed", "eager", head_groups=2, attention_strategy="ulysses")

    def test_an_exchange_is_under_way_during_every_kernel(self):
        under_way, during = 0, []
        for event in events_of_a_step(block_engine(llama(8, 2), stage=0, keys=dict(head_groups=4))):
            during += [under_way] * (event == "kernel")
            under_way += isinstance(event, int) - (event == "wait")
        assert len(during) == 2 * 2 * 4 and min(during) >= 1

    def test_no_key_head_is_sent_again(self):
        one, four = (events_of_a_step(block_engine(llama(8, 2), stage=0, keys=dict(head_groups=count)))
                     for count in (1, 4))
        assert sum(filter(int.__instancecheck__, one)) == sum(filter(int.__instancecheck__, four))

    def test_only_large_slices_get_groups_by_default(self):
        assert events_of_a_step(block_engine(llama(8, 2), stage=0)).count("kernel") == 4
        with mock.patch.object(head_groups, "_GROUP_BYTES", 1):
            assert events_of_a_step(block_engine(llama(8, 2), stage=0)).count("kernel") == 16

    def test_an_uneven_exchange_has_a_second_derivative(self):
        rank = dist.get_rank()
        counts = ([1, 2], [1, 3]) if rank == 0 else ([3, 0], [2, 0])
        sent = torch.arange(1.0, 4.0, device=device()).add(3 * rank).requires_grad_()
        received = AllToAll(sent, dist.get_world_group(), counts).wait()
        assert received.tolist() == [[1, 4, 5, 6], [2, 3]][rank]
        (first, ) = torch.autograd.grad(received.pow(3).sum(), sent, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), sent)[0], 6 * sent)
