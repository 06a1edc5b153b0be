# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Each kind of attention function is told the right things about the whole sequence.

Flash attention, and the backward of flex attention, do not run on CPUs. The stand-ins here are plain torch with the
interfaces of those kernels, so they check the arguments, not the kernels.
"""

import contextlib
import importlib.util
import itertools
import random
from unittest import mock

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flex_attention as flex_integration
from transformers.masking_utils import eager_mask
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals.attention import Pattern
from deepspeed.runtime.sequence_parallel.attention.kernels import make_kernel
from deepspeed.runtime.sequence_parallel.attention.patterns import key_ranges
from deepspeed.runtime.sequence_parallel.attention.tiles import TiledAttention
from deepspeed.runtime.sequence_parallel.data.documents import make_context
from unit.common import DistributedTest, gpu_count
from unit.oracle import assert_same_step, engine_step, packed_batch, padded_batch, plain_step, random_batch, tiny_model

from . import scripts
from .test_attention import MODELS, oracle_for

SINKS = ("gpt_oss",
         dict(head_dim=8,
              sliding_window=5,
              num_local_experts=2,
              num_experts_per_tok=2,
              num_attention_heads=3,
              num_key_value_heads=1))
SOFTCAP = ("gemma2", dict(head_dim=8, sliding_window=5, attn_logit_softcapping=0.5))


def dense_attention(query, key, value, seen, scale=None, softcap=None, sinks=None, score_mod=None):
    """Tensors are (..., heads, tokens, features). A query that sees nothing gives zeros."""
    key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1]**-0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = (score_mod(scores, None, None, None, None) if score_mod else scores).masked_fill(~seen, -1e30)
    extra = scores.new_full((1, ), -1e20) if sinks is None else sinks[:, None, None]
    return torch.cat((scores, extra.expand(*scores.shape[:-1], 1)), -1).softmax(-1)[..., :-1] @ value


def aligned_at_the_end(cu_seqlens_q, cu_seqlens_k):
    """For each query and key: whether they are of one document, and how far the key lies behind."""
    (queries, keys), ends = zip(*((torch.arange(int(cu[-1]), device=cu.device), cu[1:].long())
                                  for cu in (cu_seqlens_q, cu_seqlens_k)),
                                strict=True)
    own, theirs = torch.bucketize(queries, ends[0], right=True), torch.bucketize(keys, ends[1], right=True)
    return own[:, None] == theirs, (queries - ends[0][own] + ends[1][own])[:, None] - keys


def flash_stand_in(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None):
    distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    seen = ((distance >= 0) | (not causal)) & ((distance <= window_size[0]) | (window_size[0] < 0))
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    return dense_attention(*heads_first, seen.to(q.device), softmax_scale, softcap, s_aux).transpose(1, 2)


def flash_varlen_stand_in(q,
                          k,
                          v,
                          cu_seqlens_q,
                          cu_seqlens_k,
                          max_seqlen_q,
                          max_seqlen_k,
                          softmax_scale=None,
                          causal=False,
                          window_size=(-1, -1),
                          softcap=0.0,
                          s_aux=None):
    for borders, longest in ((cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)):
        assert borders.dtype == torch.int32 and borders[0] == 0
        assert type(longest) is int and longest == borders.diff().max()
    documents = zip(*(tensor[None].split(borders.diff().tolist(), 1)
                      for tensor, borders in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))),
                    strict=True)
    return torch.cat([flash_stand_in(*qkv, softmax_scale, causal, window_size, softcap, s_aux) for qkv in documents],
                     1)[0]


def seen_by(block_mask):
    """What the flex kernel computes: all of each full block, and what mask_mod allows of each partial one."""
    rows, _, queries, keys = block_mask.shape
    own, index = (torch.arange(length, device=block_mask.kv_indices.device) for length in (queries, keys))

    def covered(counts, blocks):
        listed = torch.arange(blocks.shape[-1], device=index.device) < counts[..., None]
        return torch.zeros_like(listed).scatter(-1, blocks.long(), listed)[..., own // 128, :][..., index // 128]

    allowed = block_mask.mask_mod(
        torch.arange(rows, device=index.device)[:, None, None, None], None, own[:, None], index)
    return covered(block_mask.full_kv_num_blocks,
                   block_mask.full_kv_indices) | (covered(block_mask.kv_num_blocks, block_mask.kv_indices) & allowed)


def flex_stand_in(query, key, value, score_mod, block_mask, scale, **_):
    return dense_attention(query, key, value, seen_by(block_mask), scale, score_mod=score_mod)


@contextlib.contextmanager
def stand_ins():
    functions = (flash_stand_in, flash_varlen_stand_in, None, None, None)
    with (mock.patch.object(flash_utils, "_lazy_imports", return_value=functions),
          mock.patch.object(flex_integration, "compile_friendly_flex_attention", flex_stand_in)):
        yield


def batch_of(data):
    if data != "padded":
        return random_batch(0, rows=2) if data == "plain" else packed_batch(0, [11, 1, 11], [3, 16, 4])
    batch = padded_batch(0, "." * 13 + "x" * 11, "x" * 7 + "." * 17)
    # The kernels differ in what they give for padding itself.
    batch["labels"].masked_fill_((batch["attention_mask"] == 0) | (batch["position_ids"] == 0), -100)
    return batch


def check(model, data, attention, **keys):
    kind, sizes = model
    oracle = oracle_for("temperature" if kind == "llama4_text" else "", data)
    want = plain_step(tiny_model(kind, "eager", **sizes), [batch_of(data)], oracle)
    trained = tiny_model(kind, "eager", **sizes)
    trained.config._attn_implementation = attention
    with stand_ins():
        # Sinks are the only parameters that a kernel reads.
        engine = scripts.block_engine(trained, stage=3 if model is SINKS else 0, keys=keys)
        assert_same_step(engine_step(engine, [batch_of(data)], scripts.through_the_block), want)
    engine.destroy()


@pytest.mark.parametrize("data", ["plain", "packed", "padded"])
class TestStandIns(DistributedTest):
    backend = "gloo"

    @pytest.mark.parametrize("model", [MODELS["window on some layers"], MODELS["narrow values"], SOFTCAP],
                             ids=lambda m: m[0])
    def test_flash(self, data, model):
        check(model, data, "flash_attention_2")

    def test_flash_with_sinks(self, data):
        check(SINKS, data, "flash_attention_3")

    @pytest.mark.parametrize("model", [MODELS["9 and 3 heads"], MODELS["chunks and temperature"], SOFTCAP],
                             ids=lambda m: m[0])
    def test_flex(self, data, model):
        check(model, data, "flex_attention")

    def test_a_function_of_the_users_that_reads_sinks_from_its_layer(self, data):
        transformers.AttentionInterface.register("with_sinks", eager_attention_forward)
        transformers.AttentionMaskInterface.register("with_sinks", eager_mask)
        check(SINKS, data, "with_sinks")


class TestUnmasked(DistributedTest):

    def test_a_function_with_no_mask_gets_the_whole_positions(self):

        def attention(module, query, key, value, mask, position_ids, **_):
            documents, index = (position_ids[0] == 0).cumsum(0), torch.arange(query.shape[2], device=query.device)
            seen = (documents[:, None] == documents) & (index[:, None] >= index)
            return dense_attention(query, key, value, seen).transpose(1, 2), None

        transformers.AttentionInterface.register("my_flash", attention)
        batches = [packed_batch(0, [5, 12, 7])]
        want, model = plain_step(tiny_model(), batches), tiny_model()
        model.config._attn_implementation = "my_flash"
        assert_same_step(engine_step(scripts.block_engine(model), batches, scripts.through_the_block), want)


class TestRefused(DistributedTest):

    def test_sinks_under_sdpa(self):
        with pytest.raises(ValueError, match="GptOssAttention has attention sinks, which sdpa would leave out"):
            check(SINKS, "plain", "sdpa")


@pytest.mark.skipif(gpu_count() < 2, reason="the real kernels need a GPU for each rank")
@pytest.mark.parametrize("data", ["plain", "packed", "padded"])
class TestRealKernels(DistributedTest):
    exec_timeout = 600

    @pytest.mark.parametrize("attention, package", [("flash_attention_2", "flash_attn"),
                                                    ("flash_attention_3", "flash_attn_interface"),
                                                    ("flex_attention", "triton")])
    def test_bf16(self, data, attention, package):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
        sizes = dict(hidden_size=96,
                     head_dim=32,
                     num_attention_heads=3,
                     num_key_value_heads=1,
                     sliding_window=5,
                     initializer_range=0.1)
        want = plain_step(tiny_model("mistral", **sizes), [batch_of(data)])
        model = tiny_model("mistral", **sizes).bfloat16()
        model.set_attn_implementation(attention)
        engine = scripts.block_engine(model, bf16=dict(enabled=True))
        assert_same_step(engine_step(engine, [batch_of(data)], scripts.through_the_block), want, tolerance=0.2)


def random_case(seed):
    """A context, a pattern, and the dense mask that they mean, worked out pair by pair."""
    draw = random.Random(seed)
    length, causal = draw.choice([2, 7, 130, 300]), draw.random() < 0.8
    valid, marked = torch.ones(2, length, dtype=torch.bool), torch.zeros(2, length, dtype=torch.bool)
    for row in range(2):
        for _ in range(draw.choice([0, 1, 3])):
            start = draw.choice([0, draw.randrange(length)])
            valid[row, start:start + draw.choice([1, 20, length // 2])] = False
        marked[row, draw.choices(range(length), k=draw.choice([0, 2, 30]))] = True
    index = torch.arange(length)
    context = make_context(dist.get_world_group(), index[None], index.expand(2, -1), valid, marked, gaps_split=False)
    document, distance = (marked & valid & (valid.cumsum(1) > 1)).cumsum(1), index[:, None] - index
    seen = (document[:, :, None] == document[:, None]) & valid[:, None] & ((distance >= 0) | (not causal))
    parts = [Pattern("causal" if causal else "all")]
    if window := draw.choice([0, 1, 5, 100]):
        parts.append(Pattern("behind" if causal else "around", window))
        seen &= distance < window if causal else distance.abs() <= window
    return context, Pattern("and", parts), seen[:, None]


class TestAnyPattern(DistributedTest):
    world_size = 1
    backend = "gloo"

    @pytest.mark.parametrize("needs_mask", [False, True])
    def test_tiles(self, needs_mask):

        def kernel(query, key, value, mask, causal):
            assert mask is not None or not needs_mask
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask,
                                                                    is_causal=causal).transpose(1, 2)

        for seed in range(150):
            context, pattern, seen = random_case(seed)
            torch.manual_seed(seed)
            qkv = [torch.randn(2, 2, context.layout.seq_length, size, requires_grad=True) for size in (4, 4, 3)]
            tiles = TiledAttention(*key_ranges(context, pattern), context.attention_mask, "cpu", needs_mask=needs_mask)
            outputs = [tiles(kernel, qkv, additive=bool(seed % 2)), dense_attention(*qkv, seen).transpose(1, 2)]
            got, want = ([out, *torch.autograd.grad(out.sin().sum(), qkv, materialize_grads=True)] for out in outputs)
            torch.testing.assert_close(got,
                                       want,
                                       atol=1e-4,
                                       rtol=1e-4,
                                       msg=lambda text, seed=seed: f"seed {seed}: {text}")

    def test_a_hole_in_the_padding_costs_a_constant_amount_per_token(self):

        def kernel(query, key, value, mask, causal):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask,
                                                                    is_causal=causal).transpose(1, 2)

        def peak(length):
            index = torch.arange(length)[None]
            tiles = TiledAttention(index * 0, index + 1, index % 7 != 3, "cpu", needs_mask=False)
            qkv = [torch.ones(1, 1, length, 64, requires_grad=True) for _ in range(3)]
            with torch.profiler.profile(profile_memory=True) as profile:
                tiles(kernel, qkv, additive=True).sum().backward()
            events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

        assert peak(4096) < 4.2 * peak(1024)

    def test_block_masks(self):
        for seed in range(150):
            context, pattern, seen = random_case(seed)
            mask = make_kernel("flex", context, pattern)(lambda _, mask: (mask, None), None, [], (), {})
            assert torch.equal(seen_by(mask), seen), seed
