# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Convolutions, recurrences, and eager and indexed attention, against plain PyTorch on each document alone."""

import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from deepspeed import comm as dist
from deepspeed import sequence_parallel_log_probs
from deepspeed.runtime.hf_internals.names import warn_once
from deepspeed.runtime.sequence_parallel.context import gather_sequence
from deepspeed.runtime.sequence_parallel.hf.adapters import indexed_attention
from deepspeed.verify.documents import each_document_alone
from deepspeed.verify.oracle import labelled_tokens
from unit.common import DistributedTest
from unit.oracle import (device, engine_config, engine_step, packed_batch, padded_batch, plain_step, random_batch,
                         tiny_model)
from unit.util import TensorsMade, logged_warnings

from . import scripts
from .families import (FAMILIES, GATHERED, assert_each_alone, assert_loss_of_each_alone, assert_same_gradients,
                       batches, checkpointed, family, only_real_labels, with_lora_everywhere)

ONE_OF_EACH = ["qwen3_5_text", "nemotron_h", "jamba", "gpt_oss", "deepseek_v32", "minimax", "bloom"]


class TestFamilies(DistributedTest):

    @pytest.mark.parametrize("kind", FAMILIES)
    def test_plain_packed_and_padded_batches(self, kind):
        assert assert_each_alone(lambda: checkpointed(family(kind))) == GATHERED.get(kind, [])

    @pytest.mark.parametrize("kind", ONE_OF_EACH)
    def test_lora_and_reentrant_checkpoints(self, kind):
        assert_each_alone(lambda: with_lora_everywhere(checkpointed(family(kind), reentrant=True)))

    @pytest.mark.world_size(3)
    @pytest.mark.parametrize("kind", [*ONE_OF_EACH, "kimi_linear", "qwen4_text"])
    def test_a_size_that_divides_no_heads(self, kind):
        assert_each_alone(lambda: family(kind))

    @pytest.mark.world_size(3)
    def test_slices_that_are_shorter_than_the_convolution(self):
        assert_each_alone(lambda: family("lfm2", conv_L_cache=6), [random_batch(0, length=5), packed_batch(1, [2, 4])])

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v32", "minimax"])
    @pytest.mark.parametrize("key", ["seq_idx", "cu_seq_lens_q"])
    def test_a_collators_marks_and_the_default_cache(self, kind, key):
        batch = packed_batch(0, [5, 11, 7])
        marks = dict(seq_idx=(batch["position_ids"] == 0).cumsum(1).int() - 1,
                     cu_seq_lens_q=torch.tensor([0, 5, 16, 23], dtype=torch.int32))
        marked = dict(input_ids=batch["input_ids"], labels=batch["labels"], **{key: marks[key]})
        torch.testing.assert_close(
            scripts.through_the_block(scripts.block_engine(family(kind, use_cache=True)), marked),
            each_document_alone(family(kind).to(device()), batch))

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v32", "minimax"])
    def test_a_hole_in_one_slice_is_as_on_one_device(self, kind):
        batch = padded_batch(0, "xxxx..xxxxxxxxxxxxxxxxxx")
        batch["labels"][:, :7] = -100
        torch.testing.assert_close(scripts.through_the_block(scripts.block_engine(family(kind)), batch),
                                   family(kind).to(device())(**batch).loss)

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma2"])
    def test_register_with_transformers(self, kind):
        batch = only_real_labels(packed_batch(0, [5, 11, 8]))
        want = plain_step(family(kind), [batch], each_document_alone)
        engine = scripts.ulysses_engine(family(kind), engine_config(3))
        assert_same_gradients(engine_step(engine, [batch], scripts.through_the_adapter), want)

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "bloom"])
    def test_a_reference_model_and_generation(self, kind):
        batch, reference = random_batch(0), family(kind).to(device())
        ids, options = batch["input_ids"], dict(max_new_tokens=3, do_sample=False, use_cache=True)
        want = reference(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        engine = scripts.block_engine(family(kind), stage=1)
        (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
        torch.testing.assert_close(sequence_parallel_log_probs(reference, mine)[:, :-1], want)
        assert torch.equal(engine.module.generate(ids, **options), reference.generate(ids, **options))

    def test_a_cache_is_refused(self):
        engine = scripts.block_engine(family("qwen3_5_text"))
        (mine, ) = engine.shard_loader(scripts.on_rank_0(random_batch(0)))
        with pytest.raises(ValueError, match="cannot keep a cache"):
            engine(**mine, cache=object())

    def test_a_model_that_numbers_its_tokens_by_their_ids(self):
        batch = padded_batch(0, "...." + "x" * 19, "x" * 9 + "." * 14)
        batch["input_ids"] = batch["input_ids"].clamp(min=2).masked_fill(batch["attention_mask"] == 0, 1)
        batch = only_real_labels(batch)
        del batch["position_ids"]
        make = functools.partial(tiny_model,
                                 "roberta",
                                 is_decoder=True,
                                 hidden_dropout_prob=0,
                                 attention_probs_dropout_prob=0)
        assert_same_gradients(engine_step(scripts.block_engine(make()), [batch], scripts.through_the_block),
                              plain_step(make(), [batch]))


class TestEagerFunction(DistributedTest):
    # It looks at what transformers had before any model was sequence-parallel.
    reuse_dist_env = False

    def test_destroy_gives_the_eager_function_back(self):
        model = family("gemma2")
        file = sys.modules[type(model).__module__]
        before = file.eager_attention_forward
        engine = scripts.block_engine(model, stage=0)
        assert file.eager_attention_forward is not before
        engine.destroy()
        assert file.eager_attention_forward is before


class TestOneRank(DistributedTest):
    """A size of 1, on two replicas."""

    @pytest.mark.parametrize("kind", [*ONE_OF_EACH, "lfm2", "llama"])
    def test_one_replica_packs_and_the_other_does_not(self, kind):

        def make():
            return checkpointed(family(kind)) if kind in FAMILIES else tiny_model(kind, use_cache=True)

        steps = batches()[:2]
        want = plain_step(make(), steps, each_document_alone, lr=64, weights=list(map(labelled_tokens, steps)))
        engine = scripts.block_engine(make(), size=1, lr=64)
        assert_same_gradients(engine_step(engine, engine.shard_loader([steps[dist.get_rank()]])), want)

    def test_evaluation_keeps_the_cache_of_a_single_document(self):
        batch, plain = batches()[dist.get_rank()], family("qwen3_5_text").to(device())
        engine = scripts.block_engine(family("qwen3_5_text"), size=1)
        engine.eval()
        with torch.no_grad():
            output = engine(**batch, use_cache=True)
            torch.testing.assert_close(output.loss, each_document_alone(plain, batch))
        assert ("cache" in output) == (dist.get_rank() == 0)

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v32", "minimax"])
    def test_a_replica_that_has_no_batch(self, kind):
        batch = batches()[1]
        want = plain_step(family(kind), [batch], each_document_alone, lr=64)
        engine = scripts.block_engine(family(kind), size=1, lr=64, zero=dict(reduce_bucket_size=1))
        assert_same_gradients(engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch))), want)

    def test_a_batch_without_positions_after_a_packed_one(self):
        model, ids = checkpointed(family("lfm2"), reentrant=True), batches()[0]["input_ids"]
        want = plain_step(family("lfm2"), [dict(input_ids=ids, labels=ids)])
        engine = scripts.block_engine(model, size=1)
        with torch.no_grad():
            engine(**batches()[1])
        assert_same_gradients(engine_step(engine, [dict(input_ids=ids, labels=ids)]), want)

    def test_a_hidden_mixer_of_the_users_own(self):
        batch = batches()[1]
        torch.testing.assert_close(
            scripts.block_engine(with_own(TokenShift), size=1)(**batch).loss,
            each_document_alone(with_own(TokenShift).to(device()), batch))

    def test_the_weights_of_attention(self):
        batch, model = packed_batch(0, [5, 19]), tiny_model(attention="eager")
        want = copy.deepcopy(model).to(device())(**batch, output_attentions=True).attentions
        got = scripts.block_engine(model, size=1)(**batch, output_attentions=True, use_cache=True).attentions
        torch.testing.assert_close(got, want)

    def test_a_layer_in_one_graph_without_packing(self):
        batch, model = batches()[0], family("lfm2")
        want = family("lfm2").to(device())(**batch).loss
        engine = scripts.block_engine(model, stage=0, size=1)
        model.model.layers[0].compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(engine(**batch).loss, want)

    def test_a_packed_encoder_decoder_is_refused(self):
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            transformers.T5Config(vocab_size=96, d_model=8, d_ff=8, num_layers=1, num_heads=1))
        with pytest.raises(ValueError, match="encoder-decoder model, whose packed documents"):
            scripts.block_engine(model, size=1)(**packed_batch(0, [5, 19]))

    def test_a_mask_of_the_users_own_is_followed(self):
        batch = packed_batch(0, [5, 19])
        batch["attention_mask"] = torch.ones(1, 1, 24, 24, dtype=torch.bool, device=device()).tril()
        torch.testing.assert_close(
            scripts.block_engine(tiny_model(), size=1)(**batch).loss,
            tiny_model().to(device())(**batch).loss)


class WithMemory(nn.Module):

    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.memory = mlp, nn.GRU(32, 32, batch_first=True)

    def forward(self, hidden):
        return self.mlp(self.memory(hidden)[0])


class ChannelsFirst(nn.Module):

    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.blur = mlp, nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.Tanh())

    def forward(self, hidden):
        return self.mlp(self.blur(hidden.mT).mT)


class TokenShift(nn.Module):
    """Nothing in its structure shows that it mixes tokens."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.mix = mlp, nn.Parameter(torch.full((32, ), 0.1))

    def forward(self, hidden):
        return self.mlp(torch.lerp(hidden, nn.functional.pad(hidden, (0, 0, 1, -1)), self.mix))


class StartsAtZero(TokenShift):

    def __init__(self, mlp):
        super().__init__(mlp)
        nn.init.zeros_(self.mix)


class NoisyGate(TokenShift):

    def forward(self, hidden):
        return self.mlp(hidden * self.mix + 1e-9 * torch.randn_like(hidden))


class OwnExchange(TokenShift):

    def forward(self, hidden):
        last = gather_sequence(hidden[:, -1:], dist.get_world_group())[:, :1] * dist.get_rank()
        return self.mlp(torch.lerp(hidden, torch.cat((last, hidden[:, :-1]), 1), self.mix))


def with_own(kind):
    model = tiny_model()
    for layer in model.model.layers:
        layer.mlp = kind(layer.mlp)
    return checkpointed(model)


class TestWithoutAnAdapter(DistributedTest):

    @pytest.mark.parametrize("kind", [WithMemory, ChannelsFirst, TokenShift, StartsAtZero])
    def test_a_users_own_layer_is_exact_with_one_warning(self, kind):
        warn_once.cache_clear()
        with logged_warnings() as warnings:
            assert assert_each_alone(lambda: with_own(kind), keys=dict(tiled_mlp=4)) == [kind.__name__]
        assert sum("memory does not fall" in text for text in warnings) == (dist.get_rank() == 0)

    def test_a_layer_that_treats_each_token_by_itself_stays_on_its_slice(self):
        assert assert_each_alone(lambda: with_own(NoisyGate)) == []

    def test_a_layer_that_asks_the_other_ranks_itself_is_left_alone(self):
        engine, batch = scripts.block_engine(with_own(OwnExchange)), random_batch(0)
        torch.testing.assert_close(scripts.through_the_block(engine, batch),
                                   with_own(TokenShift).to(device())(**batch).loss)

    def test_a_stock_mixer_that_mixes_beside_its_kernels(self):

        def make():
            model = family("lfm2")
            model.model.layers[0].conv.out_proj.register_forward_hook(lambda _, __, output: output.cumsum(1))
            return model

        assert assert_each_alone(make) == ["Lfm2ShortConv"]

    def test_a_stock_mixer_with_a_branch_that_starts_at_zero(self):

        def make():
            model = family("lfm2")
            layer = model.model.layers[0].conv
            layer.out_proj = StartsAtZero(layer.out_proj)
            return model

        assert assert_each_alone(make) == ["Lfm2ShortConv"]

    def test_a_hub_kernel_for_a_whole_layer(self):
        file = sys.modules[type(family("lfm2")).__module__]

        def make():
            model = family("lfm2")
            layer = model.model.layers[0].conv
            layer.forward = lambda hidden_states, **_: layer.out_proj(
                layer.conv(layer.in_proj(hidden_states)[..., :32].mT)[..., :hidden_states.shape[1]].mT)
            return model

        before = file.causal_conv1d_fn
        assert assert_each_alone(make) == ["Lfm2ShortConv"]
        assert file.causal_conv1d_fn is before

    def test_much_padding_between_documents_is_named(self):
        with logged_warnings() as warnings:
            scripts.through_the_block(scripts.block_engine(family("bloom")), packed_batch(0, [2] * 10 + [40]))
        assert sum("similar length" in text for text in warnings) == (dist.get_rank() == 0)

    def test_allow_token_mixing_leaves_the_layers_alone(self):
        engine = scripts.block_engine(family("lfm2"), keys=dict(allow_token_mixing=True))
        assert "forward" not in vars(engine.module.model.layers[0].conv)


class TestMemory(DistributedTest):

    @pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "deepseek_v32", "qwen4_text"])
    def test_nothing_is_made_for_all_pairs_of_tokens(self, kind):
        batch, model = random_batch(0, length=600), family(kind, max_position_embeddings=600)
        plain, engine = copy.deepcopy(model).to(device()), scripts.block_engine(model)
        with mock.patch.object(indexed_attention, "_TILE_PAIRS", 0):
            with TensorsMade() as seen:
                engine.backward(scripts.through_the_block(engine, batch))
            assert not [made for made in seen.made if sum(size >= 300 for size in made[1]) > 1]
            assert_loss_of_each_alone(engine, plain, batch)

    @pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "jamba", "lfm2"])
    def test_no_rank_has_the_whole_sequences_hidden_states(self, kind):
        engine = scripts.block_engine(family(kind, hidden_size=40))
        with TensorsMade() as seen:
            engine.backward(scripts.through_the_block(engine, packed_batch(0, [50, 150])))
        shapes = {shape for _, shape in seen.made}
        assert (1, 100, 40) in shapes and (1, 200, 40) not in shapes
