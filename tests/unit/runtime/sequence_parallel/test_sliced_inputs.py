# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A script that slices its batch by hand and reads `.loss`."""

import functools

import peft
import pytest
import torch
import transformers
from torch import nn

import deepspeed
from deepspeed import comm as dist
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, device, engine_config, engine_step, packed_batch, padded_batch, plain_step,
                         random_batch, sgd_engine, tiny_config, tiny_model)
from unit.util import logged_warnings
from unit.versions import before, keeping_documents_apart

from . import scripts
from .scripts import my_slice


def as_a_tuple(engine, batch):
    return engine(input_ids=my_slice(batch["input_ids"]), labels=my_slice(batch["labels"]), return_dict=False)[0]


def all_positional(engine, batch):
    return engine(my_slice(batch["input_ids"]), None, None, None, None, my_slice(batch["labels"])).loss


def with_a_token_count(engine, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    return engine(my_slice(batch["input_ids"]), labels=my_slice(batch["labels"]), num_items_in_batch=count).loss


def from_embeddings(engine, batch):
    embeddings = engine.module.get_input_embeddings()(my_slice(batch["input_ids"]))
    return engine(inputs_embeds=embeddings, labels=my_slice(batch["labels"])).loss


def shifted_but_no_positions(engine, batch):
    shard = scripts.shard(batch)
    loss = engine(shard["input_ids"], labels=shard["shift_labels"], shift_labels=shard["shift_labels"]).loss
    return deepspeed.sequence_parallel_loss(loss, shard["shift_labels"])


class Wrapper(nn.Module):

    def __init__(self):
        super().__init__()
        self.inner = tiny_model()
        self.config = self.inner.config

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class CallsBackbone(Wrapper):

    def forward(self, ids, targets):
        logits = self.inner.lm_head(self.inner.model(ids).last_hidden_state)
        return nn.functional.cross_entropy(logits[0], targets[0])


class OwnLoss(transformers.Qwen2ForCausalLM):

    def forward(self, input_ids, labels=None, **kwargs):
        logits = super().forward(input_ids, position_ids=kwargs["position_ids"]).logits
        return {"loss": nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])}


class OwnArguments(transformers.Qwen2ForCausalLM):

    def forward(self, tokens, targets):
        return nn.functional.cross_entropy(self.lm_head(self.model(tokens).last_hidden_state)[0], targets[0])


def lora_model():
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


class DropsShiftLabels(transformers.Qwen2ForCausalLM):

    def forward(self, input_ids, labels=None, position_ids=None, **kwargs):
        output = super().forward(input_ids, position_ids=position_ids)
        loss = self.loss_function(output.logits, labels, self.config.vocab_size)
        return type(output)(loss=loss, logits=output.logits)


def model_that_drops_shift_labels():
    torch.manual_seed(0)
    return DropsShiftLabels(tiny_config())


class TestExact(DistributedTest):

    @pytest.mark.world_size(3)
    @pytest.mark.parametrize("stage", [0, 3])
    def test_three_ranks_and_two_rows(self, stage):
        sizes = dict(hidden_size=48, num_attention_heads=6, num_key_value_heads=3, tie_word_embeddings=True)
        batch = random_batch(0, rows=2, prompt=9)
        batch["labels"][1, 16:20] = -100
        want = plain_step(tiny_model("llama", **sizes), [batch])
        engine = scripts.ulysses_engine(tiny_model("llama", **sizes), engine_config(stage), rows=2)
        assert_same_step(engine_step(engine, [batch], scripts.hand_sliced), want)

    @pytest.mark.parametrize("script", [
        scripts.all_hand_sliced, as_a_tuple, all_positional, with_a_token_count, from_embeddings,
        shifted_but_no_positions
    ])
    def test_ways_to_call(self, script):
        batches = [random_batch(0, prompt=4)]
        want = plain_step(tiny_model(), batches)
        assert_same_step(engine_step(scripts.ulysses_engine(tiny_model(), engine_config(0)), batches, script), want)

    @pytest.mark.parametrize("build", [Wrapper, lora_model, model_that_drops_shift_labels])
    def test_wrapped_and_unusual_models(self, build):
        batches = [random_batch(0)]
        want = plain_step(build(), batches)
        engine = scripts.ulysses_engine(build(), engine_config(3))
        assert_same_step(engine_step(engine, batches, scripts.hand_sliced), want)

    def test_without_an_mpu(self):
        batches = [random_batch(0, prompt=4)]
        want = plain_step(tiny_model(), batches)
        model = tiny_model()
        scripts.register(model)
        assert_same_step(engine_step(sgd_engine(model, engine_config(3)), batches, scripts.hand_sliced), want)

    @pytest.mark.parametrize("disable_in_eval", [False, True])
    def test_evaluation(self, disable_in_eval):
        batch = random_batch(dist.get_rank() if disable_in_eval else 0)
        want = tiny_model().to(device())(**batch).loss
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3), disable_in_eval=disable_in_eval)
        engine.eval()
        with torch.no_grad():
            got = engine(batch["input_ids"], labels=batch["labels"]).loss if disable_in_eval else scripts.hand_sliced(
                engine, batch)
        torch.testing.assert_close(got, want)

    @pytest.mark.parametrize("script", [scripts.public_function, scripts.hand_sliced])
    def test_a_loss_function_that_is_set_later(self, script):

        def for_shards(logits, **kwargs):
            return nn.functional.cross_entropy(logits[0], kwargs["shift_labels"][0])

        def naming_them(logits, shift_labels, **_):
            return for_shards(logits, shift_labels=shift_labels)

        batches = [random_batch(0, prompt=4)]
        want = plain_step(tiny_model(), batches)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(0))
        engine.module.loss_function = naming_them if script is scripts.hand_sliced else for_shards
        assert_same_step(engine_step(engine, batches, script), want)

    @pytest.mark.parametrize("subclass", [False, True])
    def test_a_module_that_calls_the_backbone(self, subclass):

        def build():
            torch.manual_seed(0)
            return OwnArguments._from_config(tiny_config()) if subclass else CallsBackbone()

        def loss_of(engine, batch):
            shard = scripts.shard(batch)
            return deepspeed.sequence_parallel_loss(engine(shard["input_ids"], shard["shift_labels"]),
                                                    shard["shift_labels"])

        batches = [random_batch(0)]
        want = plain_step(build(), batches, lambda model, b: model(b["input_ids"][:, :-1], b["labels"][:, 1:]))
        assert_same_step(engine_step(scripts.ulysses_engine(build(), engine_config(3)), batches, loss_of), want)

    def test_the_whole_mask_beside_a_slice(self):
        batches = [padded_batch(0, "...." + "x" * 20)]
        if before("4.53"):
            # There, padding that has nothing before it attends to the whole row, future included.
            batches[0]["labels"][:, :5] = -100
        want = plain_step(tiny_model(), batches)

        def script(engine, batch):
            mine = {key: my_slice(tensor) for key, tensor in batch.items()}
            return engine(**{**mine, "attention_mask": batch["attention_mask"]}).loss

        assert_same_step(engine_step(scripts.ulysses_engine(tiny_model(), engine_config(0)), batches, script), want)

    @pytest.mark.parametrize("additive", [False, True])
    def test_a_causal_mask_of_pairs_of_tokens(self, additive):
        batches = [padded_batch(0, "...." + "x" * 20)]
        batches[0]["labels"][:, :5] = -100
        want = plain_step(tiny_model(), batches)

        def script(engine, batch):
            mine = {key: my_slice(tensor) for key, tensor in batch.items()}
            seen = mine["attention_mask"].bool()[:, None, None].expand(-1, 1, 12, -1).tril()
            return engine(**{**mine, "attention_mask": torch.where(seen, 0.0, -1e9) if additive else seen}).loss

        engine = scripts.ulysses_engine(tiny_model(sliding_window=None), engine_config(0))
        assert_same_step(engine_step(engine, batches, script), want)

    def test_a_causal_mask_of_pairs_replaces_a_window_as_on_one_device(self):

        def mask(length):
            return torch.full((1, 1, length, length), torch.finfo(torch.float32).min, device=device()).triu(1)

        batches = [random_batch(0)]
        want = plain_step(tiny_model("mistral", sliding_window=4), [dict(batches[0], attention_mask=mask(24))])
        engine = scripts.ulysses_engine(tiny_model("mistral", sliding_window=4), engine_config(0))
        script = functools.partial(scripts.all_hand_sliced, functools.partial(engine, attention_mask=mask(12)))
        assert_same_step(engine_step(engine, batches, lambda _, batch: script(batch)), want)

    @pytest.mark.slow
    def test_compiled(self):
        batches = [packed_batch(0, [5, 12, 7])]
        want = plain_step(keeping_documents_apart(tiny_model()), batches)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(0))
        engine.compile(backend="aot_eager")
        assert_same_step(engine_step(engine, batches, scripts.all_hand_sliced), want)

    def test_says_once_that_the_loss_is_whole(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(0))
        with logged_warnings() as warnings:
            for seed in range(2):
                scripts.hand_sliced(engine, random_batch(seed))
        assert sum("do not weight it" in text for text in warnings) == (dist.get_rank() == 0)


class TestRefused(DistributedTest):

    def test_slices_of_different_lengths(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3))
        with pytest.raises(ValueError, match="rank 0: 1 x 12 tokens.*rank 1: 1 x 11 tokens.*multiple of 2"):
            scripts.hand_sliced(engine, random_batch(0, length=23))

    def test_labels_that_one_rank_did_not_slice(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3))
        ids = random_batch(0)["input_ids"]
        with pytest.raises(ValueError, match="rank 1: 1 x 12 tokens, labels of another shape"):
            engine(my_slice(ids), labels=ids if dist.get_rank() else my_slice(ids))

    def test_a_loss_function_that_would_shift_again(self):
        model = tiny_model()
        model.loss_function = lambda logits, labels, **_: nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])
        engine = scripts.ulysses_engine(model, engine_config(0))
        with pytest.raises(RuntimeError, match="takes shift_labels.*sequence_parallel_loss"):
            scripts.hand_sliced(engine, random_batch(0))

    def test_a_loss_of_the_models_own_without_logits(self):
        engine = scripts.ulysses_engine(OwnLoss._from_config(tiny_config()), engine_config(0))
        with pytest.raises(RuntimeError, match="OwnLoss did not compute its loss with a loss_function"):
            scripts.hand_sliced(engine, random_batch(0))

    def test_a_mask_of_pairs_of_tokens(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(0))
        with pytest.raises(ValueError, match="attention_mask of another shape.*not with a 4-D mask"):
            engine(my_slice(random_batch(0)["input_ids"]), attention_mask=torch.ones(1, 1, 12, 12, device=device()))

    def test_the_borders_of_a_slice(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(0))
        with pytest.raises(ValueError, match="cu_seq_lens_q must.*whole sequence, not of a slice"):
            engine(my_slice(random_batch(0)["input_ids"]), cu_seq_lens_q=torch.tensor([0, 12]))

    def test_a_mask_of_pairs_that_is_too_small_to_show_the_window(self):
        engine = scripts.ulysses_engine(tiny_model("mistral", sliding_window=12), engine_config(0))
        mask = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device()).tril()
        with pytest.raises(ValueError, match="does not show whether that window is meant"):
            engine(my_slice(random_batch(0)["input_ids"]), attention_mask=mask)

    def test_a_mask_of_pairs_on_one_rank_only(self):
        engine = scripts.ulysses_engine(tiny_model("mistral", sliding_window=4), engine_config(0))
        mask = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device()).tril()
        with pytest.raises(ValueError, match="rank 1: 1 x 12 tokens, attention_mask in 4 dimensions"):
            engine(my_slice(random_batch(0)["input_ids"]), attention_mask=mask if dist.get_rank() else mask[:, 0, -1])
