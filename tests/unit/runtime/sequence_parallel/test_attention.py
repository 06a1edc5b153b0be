# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Real batches and real models give plain PyTorch's step, through each of the three interfaces."""

from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.data import documents
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.verify.documents import each_document_alone
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, device, engine_config, engine_step, model_loss, packed_batch, padded_batch,
                         plain_step, random_batch, tiny_config, tiny_model)

from . import scripts

BATCHES = {
    "plain": lambda: random_batch(0, rows=2),
    "packed": lambda: packed_batch(0, [11, 1, 1, 11], [3, 17, 4]),
    "padded": lambda: padded_batch(0, "." * 13 + "x" * 11, "x" * 7 + "." * 17, "..xxxxx...xxxxxxxxxxxx.."),
    "odd": lambda: {
        key: value
        for key, value in random_batch(0, length=23).items() if key != "position_ids"
    },
}
MOE = dict(num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
LONG_ROPE = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, rope_theta=1e4)
MODELS = {
    "full": ("qwen2", {}),
    "window": ("mistral", dict(sliding_window=5)),
    "window on some layers":
    ("gemma3_text", dict(head_dim=8, sliding_window=5, layer_types=["sliding_attention", "full_attention"])),
    "chunks and temperature": ("llama4_text",
                               dict(head_dim=8,
                                    attention_chunk_size=5,
                                    no_rope_layers=[1, 0],
                                    floor_scale=4,
                                    attn_scale=0.5,
                                    moe_layers=[],
                                    intermediate_size_mlp=16)),
    "9 and 3 heads": ("llama", dict(hidden_size=72, num_attention_heads=9, num_key_value_heads=3)),
    "one head": ("llama", dict(num_attention_heads=1, num_key_value_heads=1)),
    "no key head count": ("gpt2", dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
    "narrow values": ("deepseek_v3",
                      dict(num_key_value_heads=4,
                           qk_rope_head_dim=4,
                           qk_nope_head_dim=8,
                           v_head_dim=6,
                           kv_lora_rank=8,
                           q_lora_rank=8)),
    "dynamic rope":
    ("llama", dict(max_position_embeddings=8, rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=1e4))),
    "long rope": ("phi3", dict(pad_token_id=0, original_max_position_embeddings=14, rope_parameters=LONG_ROPE)),
    "router loss": ("mixtral", MOE),
}


def build(name):
    kind, sizes = MODELS[name]
    return tiny_model(kind, **sizes)


def oracle_for(model, data):
    """Plain transformers takes the temperature from a token's place in the packed sample."""
    return each_document_alone if "temperature" in model and "packed" in data else model_loss


def check(make_model, batch, script=scripts.through_the_block, oracle=model_loss, stage=0, **config):
    """What attention sees is the same at each stage, and stage 0 takes a third of the time."""
    want = plain_step(make_model(), [batch], oracle)
    if script in (scripts.through_the_adapter, scripts.all_hand_sliced):
        engine = scripts.ulysses_engine(make_model(), engine_config(stage, **config))
    else:
        engine = scripts.block_engine(make_model(), stage, **config)
    assert_same_step(engine_step(engine, [batch], script), want)
    engine.destroy()


class TestModels(DistributedTest):

    @pytest.mark.parametrize("data", BATCHES)
    @pytest.mark.parametrize("model", MODELS)
    def test_the_block(self, model, data):
        check(lambda: build(model),
              BATCHES[data](),
              oracle=oracle_for(model, data),
              stage=3 if data == "packed" else 0)

    @pytest.mark.parametrize("data", ["packed", "padded", "odd"])
    @pytest.mark.parametrize("model", MODELS)
    def test_the_adapter(self, model, data):
        check(lambda: build(model), BATCHES[data](), scripts.through_the_adapter, oracle_for(model, data))

    @pytest.mark.parametrize("data", ["packed", "padded"])
    @pytest.mark.parametrize("model", ["window", "long rope", "router loss"])
    def test_sliced_by_hand(self, model, data):
        check(lambda: build(model), BATCHES[data](), scripts.all_hand_sliced)

    @pytest.mark.world_size([3, 4])
    @pytest.mark.parametrize("model", ["window", "9 and 3 heads", "one head", "router loss"])
    def test_more_ranks(self, model):
        check(lambda: build(model), packed_batch(0, [9, 14]))

    @pytest.mark.parametrize("model", ["full", "window", "chunks and temperature"])
    def test_packed_and_padded_with_a_cache(self, model):
        """transformers itself lets such documents see each other, so the oracle runs them one by one."""
        batch = packed_batch(0, [3, 8, 9, 4])
        batch["attention_mask"] = torch.tensor([[0] * 3 + [1] * 17 + [0] * 4], device=device())
        batch["labels"].masked_fill_(batch["attention_mask"] == 0, -100)

        def one_by_one(model, batch):
            first, second = batch["input_ids"][:, 3:11], batch["input_ids"][:, 11:20]
            return (7 * model(first, labels=first).loss + 8 * model(second, labels=second).loss) / 15

        kind, others = MODELS[model]
        check(lambda: tiny_model(kind, **others, use_cache=True), batch, oracle=one_by_one)

    @pytest.mark.parametrize("masked, use_cache", [(False, False), (True, False), (False, True)])
    @pytest.mark.parametrize("length", [23, 24])
    def test_a_gap_in_the_positions_is_a_border_only_without_mask_and_cache(self, masked, use_cache, length):
        batch = random_batch(0, length=length)
        batch["position_ids"][:, 7:] += 20
        check(lambda: tiny_model(use_cache=use_cache),
              dict(batch, attention_mask=torch.ones_like(batch["input_ids"])) if masked else batch)

    def test_a_router_loss_with_a_slice_that_has_no_labels(self):
        check(lambda: build("router loss"), random_batch(0, prompt=15), scripts.through_the_adapter, stage=3)

    def test_a_router_loss_with_a_token_count(self):
        batch = random_batch(0)
        want = plain_step(build("router loss"), [batch], lambda model, b: model(**b, num_items_in_batch=50).loss)
        engine = scripts.ulysses_engine(build("router loss"), engine_config(0))
        mine = {key: scripts.my_slice(tensor) for key, tensor in batch.items()}
        assert_same_step(engine_step(engine, [mine], lambda engine, b: engine(**b, num_items_in_batch=50).loss), want)

    def test_a_router_loss_that_the_script_adds(self):

        def script(engine, batch):
            (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
            output = engine(**mine)
            assert len(output.router_logits[0]) == 12
            return output.loss + 2 * output.aux_loss

        check(lambda: build("router loss"),
              random_batch(0),
              script,
              lambda model, b: (out := model(**b)).loss + 2 * out.aux_loss,
              stage=3)

    def test_an_encoder_that_labels_tokens(self):

        def encoder():
            torch.manual_seed(0)
            config = tiny_config("modernbert",
                                 local_attention=6,
                                 pad_token_id=0,
                                 initializer_cutoff_factor=5.0,
                                 num_labels=96)
            return transformers.AutoModelForTokenClassification.from_config(config, attn_implementation="sdpa")

        def without_the_loaders_mask(engine, batch):
            (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
            return engine(mine["input_ids"], labels=mine["labels"]).loss

        check(encoder, padded_batch(0, "x" * 23, "x" * 9 + "." * 14), stage=3)
        check(encoder, random_batch(0, length=23), without_the_loaders_mask)

    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("model", ["window on some layers", "no key head count"])
    def test_checkpointing_with_two_forwards_before_backward(self, model, reentrant):
        batches = [packed_batch(0, [5, 19]), padded_batch(1, "..." + "x" * 14)]
        want = plain_step(build(model), [batches], lambda model, batches: sum(model(**b).loss for b in batches))
        trained = build(model)
        trained.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
        engine = scripts.block_engine(trained, stage=0)
        with mock.patch.object(documents, "join_slices", wraps=documents.join_slices) as join:
            got = engine_step(engine, [batches],
                              lambda engine, batches: sum(scripts.through_the_block(engine, b) for b in batches))
        assert_same_step(got, want)
        assert join.call_count == 2

    def test_borders_that_end_in_the_first_slice(self):
        batch = packed_batch(0, [4, 5, 15])
        batch["labels"][:, 9:] = -100
        check(tiny_model, dict(batch, cu_seq_lens_q=torch.tensor([0, 4, 9])))

    def test_another_default_device(self):
        batch = BATCHES["padded"]()
        engine = scripts.block_engine(build("window"), stage=0)
        (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
        with torch.device("meta"):
            loss = engine(**mine).loss
        torch.testing.assert_close(loss, build("window").to(device())(**batch).loss)

    def test_autocast(self):
        batch = BATCHES["padded"]()
        want = plain_step(build("window"), [batch])
        engine = scripts.block_engine(build("window"), torch_autocast=dict(enabled=True, dtype="bfloat16"))
        assert_same_step(engine_step(engine, [batch], scripts.through_the_block), want, tolerance=0.1)

    def test_the_class_on_its_own(self):
        torch.manual_seed(0)
        qkv = [torch.randn(2, heads, 8, 4).to(device()) for heads in (3, 1, 1)]

        def core(module, query, key, value, mask, position_ids):
            assert position_ids.tolist() == [list(range(8))]
            output = torch.nn.functional.scaled_dot_product_attention(query,
                                                                      key,
                                                                      value,
                                                                      is_causal=True,
                                                                      enable_gqa=True)
            return output.transpose(1, 2), None

        positions = torch.arange(8, device=device())[None]
        attention = UlyssesSPAttentionHF(core, 2, 3, 4, 1, 1, dist.get_world_group(), seq_length_is_variable=True)
        mine = [tensor.chunk(2, 2)[dist.get_rank()] for tensor in qkv]
        got, _ = attention(torch.nn.Module(), *mine, None, position_ids=positions.chunk(2, 1)[dist.get_rank()])
        torch.testing.assert_close(got, core(None, *qkv, None, positions)[0].flatten(2).chunk(2, 1)[dist.get_rank()])


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.largest = max([self.largest, *sizes])
        return result


class TestMemory(DistributedTest):

    @pytest.mark.parametrize("model", ["full", "window", "chunks and temperature"])
    def test_no_tensor_has_an_entry_for_each_pair_of_tokens(self, model):
        length = 4096
        batch = packed_batch(0, [100, length - 700, 600])
        batch["attention_mask"] = (torch.arange(length, device=device()) >= 50).long()[None]
        engine = scripts.block_engine(build(model), stage=0)
        with LargestTensor() as tensors:
            engine.backward(scripts.through_the_block(engine, batch))
        # A boolean mask for one slice alone would have this many bytes.
        assert tensors.largest < (length // 2)**2 / 2
