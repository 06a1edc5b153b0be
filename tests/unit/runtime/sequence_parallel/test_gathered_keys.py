# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention with its queries split: exact for every kernel and pattern, with even work and none of it repeated."""

import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from deepspeed import comm as dist
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.sequence_parallel.attention.balance import share_queries
from deepspeed.runtime.sequence_parallel.attention.gathered_keys import choose_ulysses_size
from deepspeed.runtime.sequence_parallel.attention.kernels import LayerView, make_kernel
from deepspeed.runtime.sequence_parallel.config import read_sequence_parallel_config
from deepspeed.runtime.sequence_parallel.data import replicas
from unit.common import DistributedTest
from unit.oracle import assert_same_step, engine_step, packed_batch, plain_step, random_batch, tiny_model

from .scripts import block_engine, through_the_block
from .test_attention import MODELS
from .test_kernels import (SINKS, SOFTCAP, check, dense_attention, flash_stand_in, flash_varlen_stand_in, random_case,
                           seen_by)
from .test_varlen import flash_on_the_cpu


@pytest.mark.parametrize("seed", range(40))
def test_the_parts_have_even_work_and_every_query_once(seed):
    draw = random.Random(seed)
    parts, length = draw.choice([2, 3, 4, 8]), 24 * 256
    starts = torch.tensor([0, *draw.sample(range(1, length), draw.choice([0, 1, 5, 200]))])
    index = torch.arange(length)
    cost = (index - torch.zeros_like(index).index_put(
        (starts, ), starts).cummax(0).values + 1).clamp(max=draw.choice([100, 3000, length]))
    spans = share_queries(cost, parts)
    assert torch.equal(torch.cat([index[low:high] for own in spans for low, high in own]).sort().values, index)
    loads = [sum(cost[low:high].sum() for low, high in own) for own in spans]
    assert max(loads) <= 1.07 * sum(loads) / parts


def test_even_work_moves_no_token():
    assert share_queries(torch.arange(400) % 50 + 1, 4) == [[(0, 100)], [(100, 200)], [(200, 300)], [(300, 400)]]


@pytest.mark.parametrize("heads, key_heads, size, node_size, want", [(32, 8, 8, 8, 8), (16, 2, 8, 8, 8),
                                                                     (32, 8, 32, 8, 8), (16, 2, 16, 8, 2),
                                                                     (28, 4, 8, 8, 4), (2, 2, 4, None, 2),
                                                                     (9, 3, 2, 2, 1)])
def test_the_size_alone_picks_a_split(heads, key_heads, size, node_size, want):
    assert choose_ulysses_size(heads, key_heads, size, node_size) == want


@pytest.mark.parametrize("keys, message", [(dict(ulysses_size=3), "divisor of the size, 4"),
                                           (dict(ulysses_size=2, attention_strategy="ulysses"), "left out"),
                                           (dict(head_groups=0), "head_groups is 0")])
def test_a_wrong_split_is_refused(keys, message):
    with pytest.raises(DeepSpeedConfigError, match=message):
        read_sequence_parallel_config(dict(sequence_parallel=dict(size=4, **keys)))


def flash_function(module, query, key, value, _, cu_seq_lens_q=None, sliding_window=None, **options):
    pattern = dict(causal=module.is_causal, window_size=(-1 if sliding_window is None else sliding_window - 1, -1))
    if cu_seq_lens_q is None:
        tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return flash_stand_in(*tensors, **pattern), None
    lengths = (cu_seq_lens_q, options["cu_seq_lens_k"], options["max_length_q"], options["max_length_k"])
    tensors = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return flash_varlen_stand_in(*tensors, *lengths, **pattern)[None], None


class TestAnySpan(DistributedTest):
    world_size = 1
    backend = "gloo"

    def compare(self, kind, function, *, has_padding):
        """Returns how many cases could be split."""
        count = 0
        for seed in range(120):
            context, pattern, seen = random_case(seed)
            length, valid = context.layout.seq_length, context.attention_mask
            has_holes = (valid.int().diff().abs().sum(1) + valid[:, 0] + valid[:, -1] > 2).any()
            low, high = sorted(random.Random(seed).sample(range(length + 1), 2))
            kernel = make_kernel(kind, context, pattern)
            # Flash attention counts a window in real tokens.
            if kernel.ranges is None or (kind == "flash" and has_holes):
                continue
            count += 1
            torch.manual_seed(seed)
            query, key, value = qkv = [torch.randn(2, heads, length, 4, requires_grad=True) for heads in (4, 2, 2)]
            layer, keys = LayerView(torch.nn.Module(), None, 2), slice(*kernel.ranges.keys_of((low, high)))
            layer.is_causal = pattern.has("causal")
            own = [query[:, :, low:high], key[:, :, keys], value[:, :, keys]]
            outputs = (kernel.for_queries((low, high))(function, layer, own, (),
                                                       {}), dense_attention(*qkv, seen).transpose(1, 2)[:, low:high])
            counts = (valid[:, low:high] | has_padding)[..., None, None]
            got, want = ([out * counts, *torch.autograd.grad((out * counts).sin().sum(), qkv)] for out in outputs)
            torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4, msg=lambda text, seed=seed: f"{seed}: {text}")
        return count

    def test_sdpa(self):
        assert self.compare("sdpa", sdpa_attention_forward, has_padding=True) > 90

    def test_sdpa_with_torchs_flash_kernel(self):
        with flash_on_the_cpu() as operator:
            self.compare("sdpa", sdpa_attention_forward, has_padding=True)
        assert operator.call_count > 50

    def test_flash(self):
        assert self.compare("flash", flash_function, has_padding=False) > 30

    def test_flex(self):

        def function(_, query, key, value, mask):
            return dense_attention(query, key, value, seen_by(mask)).transpose(1, 2), None

        assert self.compare("flex", function, has_padding=True) > 90


@pytest.mark.parametrize("data", ["plain", "packed", "padded"])
class TestModels(DistributedTest):
    world_size = 4
    backend = "gloo"

    @pytest.mark.parametrize("model, attention, keys", [
        (MODELS["window on some layers"], "sdpa", dict(ulysses_size=2, head_groups=2)),
        (MODELS["chunks and temperature"], "sdpa", dict(attention_strategy="gathered_keys")),
        (MODELS["narrow values"], "flash_attention_2", dict(ulysses_size=2)),
        (SINKS, "eager", dict(head_groups=2)),
        (SINKS, "flash_attention_3", {}),
        (SOFTCAP, "flex_attention", dict(ulysses_size=2)),
    ], ids=["window", "chunks", "latent", "sinks", "flash with sinks", "softcap"])  # yapf: disable
    def test_it_is_exact(self, data, model, attention, keys):
        check(model, data, attention, **keys)


class PairsComputed(TorchDispatchMode):
    """Counts the pairs of a query and a key, for each head, that the CPU's kernel computes in forward."""
    pairs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            (rows, heads, queries, _), keys = args[0].shape, args[1].shape[2]
            self.pairs += rows * heads * (queries * (queries + 1) // 2 if args[4:5] == (True, ) else queries * keys)
        return func(*args, **(kwargs or {}))


class TestPastTheHeadCount(DistributedTest):
    world_size = 4
    backend = "gloo"

    @pytest.mark.parametrize("heads", [2, 6, 8])
    @pytest.mark.parametrize("lengths", [[512], [300, 12, 150, 50]], ids=["one document", "packed"])
    def test_no_work_is_repeated_and_it_is_even(self, heads, lengths):
        sizes = dict(num_attention_heads=heads, hidden_size=8 * heads, num_hidden_layers=1)
        batches = [packed_batch(0, lengths)]
        want, engine = plain_step(tiny_model(**sizes), batches), block_engine(tiny_model(**sizes), stage=0)
        with PairsComputed() as counted:
            got = engine_step(engine, batches, through_the_block)
        assert_same_step(got, want)
        dist.all_gather_object(pairs := [0] * 4, counted.pairs)
        assert sum(pairs) == heads * sum(length * (length + 1) // 2 for length in lengths)
        assert max(pairs) <= 1.1 * sum(pairs) / 4

    def test_documents_within_a_node_send_nothing_to_another(self):
        batches = [packed_batch(0, [5, 7, 7, 5])]
        want = plain_step(tiny_model(), batches)
        with mock.patch.object(replicas.socket, "gethostname", lambda: f"node {dist.get_rank() // 2}"):
            engine = block_engine(tiny_model(), stage=0)
        loss = through_the_block(engine, batches[0]).item()
        (mine, ) = engine.shard_loader(batches if dist.get_rank() == 0 else [])
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            engine.backward(engine(**mine).loss)
        other_node = slice(2, 4) if dist.get_rank() < 2 else slice(2)
        assert exchange.call_count == 12 and all(call.args[3][other_node] == [0, 0] for call in exchange.mock_calls)
        assert loss == pytest.approx(float(want.losses[0]), rel=1e-5)

    def test_a_part_of_padding_alone_keeps_in_step(self):
        batch = random_batch(0, length=8)
        batch["attention_mask"] = (batch["position_ids"] >= 6).long()
        batch["labels"] = batch["labels"].masked_fill(batch["position_ids"] < 7, -100)
        kind, sizes = SINKS
        want = plain_step(tiny_model(kind, "eager", **sizes), [batch])
        engine = block_engine(tiny_model(kind, "eager", **sizes))
        assert_same_step(engine_step(engine, [batch], through_the_block), want)
