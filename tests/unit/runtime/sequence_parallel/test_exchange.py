# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What sequence parallelism sends, copies and waits for in a step."""

from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.attention.heads import HeadExchange
from deepspeed.runtime.sequence_parallel.data.messages import gather_messages, pack, unpack
from deepspeed.sequence.layer import register_all_to_all_group
from deepspeed.utils import safe_get_full_fp32_param
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, device, engine_step, packed_batch, plain_step, random_batch, tiny_model)
from unit.util import TensorsMade

from . import scripts


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(-2**40, 2**40), st.integers(0, 1), st.integers(1, 9)), min_size=1))
def test_packed_values_come_back_and_are_never_longer(runs):
    values = torch.cat([start + step * torch.arange(length) for start, step, length in runs])
    assert torch.equal(unpack(pack(values), values.shape), values)
    assert len(pack(values)) <= min(len(values), 4 * len(runs))


def step_of(layers, batch):
    """A function for a forward and backward, after a first one that checks the model."""
    engine = scripts.block_engine(tiny_model(num_hidden_layers=layers), 0, gradient_accumulation_steps=9)
    (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
    mine.pop("window_place")
    engine(**mine)
    return lambda: engine.backward(engine(**mine).loss)


class TestCommunication(DistributedTest):

    @pytest.mark.parametrize("layers", [1, 3])
    def test_four_exchanges_for_a_layer_and_one_small_gather_for_a_forward(self, layers):
        step = step_of(layers, packed_batch(0, [300, 5, 207]))
        with (mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as
              exchange, mock.patch.object(dist, "all_gather_into_tensor",
                                          wraps=dist.all_gather_into_tensor) as gather):
            step()
        assert (exchange.call_count, gather.call_count) == (4 * layers, 1)
        # Queries and outputs have 32 features, and keys and values 16. Each goes there and back.
        assert sum(call.args[1].numel() for call in exchange.call_args_list) == layers * 256 * 2 * (32 + 16 + 16 + 32)
        assert gather.call_args.args[1].numel() <= 256

    @pytest.mark.parametrize("collective", ["all_reduce", "all_to_all_single", "all_gather_into_tensor"])
    def test_a_collective_cannot_keep_the_graph_alive(self, collective):
        """A back end's thread holds a collective's tensors for a while after it, as the mock does."""
        step = step_of(1, random_batch(0))
        with mock.patch.object(dist, collective, wraps=getattr(dist, collective)) as spy:
            step()
        held = [arg for call in spy.call_args_list for arg in call.args if torch.is_tensor(arg)]
        assert held and [tensor.grad_fn for tensor in held] == [None] * len(held)

    def test_no_layer_waits_for_the_device(self):

        def waits(layers):
            step = step_of(layers, packed_batch(0, [5, 12, 7]))
            lists, tolist = [], torch.Tensor.tolist
            with torch.profiler.profile() as profile, mock.patch.object(torch.Tensor, "tolist",
                                                                        lambda x: lists.append(1) or tolist(x)):
                step()
            names = Counter(event.name for event in profile.events())
            return len(lists), names["aten::_local_scalar_dense"], names["aten::nonzero"]

        assert waits(1) == waits(3)

    @pytest.mark.slow
    def test_more_layers_make_no_more_graphs(self):

        def graphs(layers):
            torch._dynamo.reset()
            batches, counter = [random_batch(0)], CompileCounterWithBackend("aot_eager")
            engine = scripts.block_engine(tiny_model(num_hidden_layers=layers), 0)
            engine.compile(backend=counter)
            assert_same_step(engine_step(engine, batches, scripts.through_the_block),
                             plain_step(tiny_model(num_hidden_layers=layers), batches))
            return sorted(
                str(graph.graph).count("target=torch.ops.deepspeed.dim_zero_all_to_all") for graph in counter.graphs)

        few, many = graphs(1), graphs(3)
        assert (few[-1], many[-1]) == (2, 6) and few[:-1] == many[:-1]

    @pytest.mark.parametrize("rows", [1, 2])
    def test_each_number_is_copied_once_on_each_side_at_most(self, rows):
        register_all_to_all_group(dist.get_world_group())
        heads = HeadExchange(dist.get_world_group(), 8, 4)
        qkv = [torch.randn(rows, count, 6, 16, device=device(), requires_grad=True) for count in (8, 4, 4)]
        with TensorsMade() as seen:
            heads.scatter_heads(*qkv)
        copied = sum(torch.Size(shape).numel() for name, shape in seen.made if name in ("aten::cat", "aten::clone"))
        assert copied == sum(tensor.numel() for tensor in qkv)

    @pytest.mark.parametrize("lengths", [(0, 3), (255, 1), (2, 256), (900, 300)], ids=str)
    def test_messages_of_any_length(self, lengths):
        want = [torch.arange(length) * (rank + 1) for rank, length in enumerate(lengths)]
        torch.testing.assert_close(gather_messages(want[dist.get_rank()], dist.get_world_group(), device()), want)

    def test_more_documents_than_the_first_message_holds(self):
        batches = [packed_batch(0, [2, 3] * 40 + [200])]
        assert_same_step(engine_step(scripts.block_engine(tiny_model(), 0), batches, scripts.through_the_block),
                         plain_step(tiny_model(), batches))


class TestPersistentParameters(DistributedTest):

    def test_one_gather_after_a_step(self):
        plain, batches = tiny_model(), [random_batch(0)]
        engine = scripts.block_engine(tiny_model(), lr=0.1, zero=dict(stage3_param_persistence_threshold=100))
        for _ in range(2):
            engine.backward(scripts.through_the_block(engine, batches[0]))
            with TensorsMade() as seen:
                engine.step()
            plain_step(plain, batches, lr=0.1)
            assert sum("allgather" in name for name, _ in seen.made) == 1
        assert_same_step(engine_step(engine, batches, scripts.through_the_block), plain_step(plain, batches, lr=0.1))

    def test_autocast_does_not_round_them(self):
        engine = scripts.block_engine(tiny_model(),
                                      zero=dict(stage3_param_persistence_threshold=10**4),
                                      torch_autocast=dict(enabled=True, dtype="bfloat16"))
        engine.backward(scripts.through_the_block(engine, random_batch(0)))
        engine.step()
        weight = engine.module.lm_head.weight
        assert torch.equal(weight, safe_get_full_fp32_param(weight))
