# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Libraries and scripts give a model another forward, before or after it becomes sequence-parallel."""

import functools
import types

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

import deepspeed
from unit.common import DistributedTest
from unit.oracle import assert_same_step, device, engine_config, engine_step, plain_step, random_batch, tiny_model

from . import scripts


def token_losses(model, hidden, labels, shift_labels):
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
    losses = nn.functional.cross_entropy(model.lm_head(hidden).mT, targets, reduction="none")
    return losses.sum() / (targets != -100).sum().clamp(min=1), losses


def fused_forward(self, input_ids=None, labels=None, **kwargs):
    """As Liger's: it calls the backbone, and takes shift_labels from its keywords."""
    hidden = self.model(input_ids=input_ids, **kwargs).last_hidden_state
    if labels is None:
        return CausalLMOutputWithPast(logits=self.lm_head(hidden))
    return CausalLMOutputWithPast(loss=token_losses(self, hidden, labels, kwargs.pop("shift_labels", None))[0])


def like_liger(model):
    model.forward = types.MethodType(fused_forward, model)


def like_trl(model):
    """It looks like the class's own, and also returns a value for each token."""

    @functools.wraps(type(model).forward)
    def forward(self, *args, labels=None, shift_labels=None, **kwargs):
        loss, losses = token_losses(self, self.model(*args, **kwargs).last_hidden_state, labels, shift_labels)
        output = CausalLMOutputWithPast(loss=loss)
        output["log_probs"] = -losses
        return output

    model.forward = types.MethodType(forward, model)


def around_the_old_one(model):
    old = model.forward
    model.forward = functools.wraps(old)(lambda *args, **kwargs: old(*args, **kwargs))


def the_class_s_own(model):
    model.forward = types.MethodType(type(model).forward, model)


def of_the_backbone_too(model):
    like_liger(model)
    the_class_s_own(model.model)


def check(engine, script, make=tiny_model):
    plain = make()
    for seed in range(2):
        batches = [random_batch(seed, prompt=5)]
        assert_same_step(engine_step(engine, batches, script), plain_step(plain, batches, lr=0.1))


class TestReplacedLater(DistributedTest):

    @pytest.mark.parametrize("replace", [like_liger, around_the_old_one, the_class_s_own, of_the_backbone_too])
    @pytest.mark.parametrize("script", [scripts.hand_sliced, scripts.through_the_adapter, scripts.through_the_block])
    def test_it_stays_exact(self, replace, script):
        engine = scripts.block_engine(tiny_model(), lr=0.1) if script is scripts.through_the_block else (
            scripts.ulysses_engine(tiny_model(), engine_config(3), lr=0.1))
        replace(engine.module)
        new = engine.module.forward
        check(engine, script)
        assert engine.module.forward is new
        engine.destroy()

    def test_inside_peft_which_calls_forward_by_name(self):

        def make():
            return scripts.with_lora(tiny_model())

        engine = scripts.ulysses_engine(make(), engine_config(3), lr=0.1)
        like_liger(engine.module.get_base_model())
        check(engine, scripts.hand_sliced, make)

    def test_one_that_cuts_the_slices_stays_outside(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3), lr=0.1)
        old = engine.module.forward
        engine.module.forward = lambda **batch: old(**{key: scripts.my_slice(tensor) for key, tensor in batch.items()})
        check(engine, lambda engine, batch: engine(**batch).loss)

    def test_so_does_one_that_cuts_them_for_the_backbone(self):
        model, ids = tiny_model().to(device()), random_batch(0)["input_ids"]
        want = model(ids).logits
        scripts.register(model)
        model.forward = lambda ids: model.lm_head(model.model(scripts.my_slice(ids))[0])
        torch.testing.assert_close(model(ids), scripts.my_slice(want), atol=1e-4, rtol=1e-4)

    def test_arguments_in_an_order_of_its_own(self):
        model, batch = tiny_model().to(device()), random_batch(0)
        want = model(**batch).logits
        scripts.register(model)
        model.forward = lambda input_ids, position_ids=None, attention_mask=None: model.lm_head(
            model.model(input_ids, attention_mask, position_ids)[0])
        got = model(scripts.my_slice(batch["input_ids"]), scripts.my_slice(batch["position_ids"]))
        torch.testing.assert_close(got, scripts.my_slice(want), atol=1e-4, rtol=1e-4)

    def test_generate_runs_a_new_forward_once(self):
        model, prompt = tiny_model().to(device()), random_batch(0, length=6)["input_ids"]
        scripts.register(model)
        the_class_s_own(model.model)
        output = model.generate(prompt, max_new_tokens=1, use_cache=True, return_dict_in_generate=True)
        assert output.past_key_values.get_seq_length() == 6

    def test_log_probs(self):
        batch, engine = random_batch(0), scripts.block_engine(tiny_model())
        want = tiny_model().to(device())(**batch).logits[:, :-1].log_softmax(2).gather(2, batch["labels"][:, 1:, None])
        like_liger(engine.module)
        (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
        torch.testing.assert_close(deepspeed.sequence_parallel_log_probs(engine, mine)[:, :-1], want[..., 0])

    def test_a_call_by_name_is_refused(self):
        model = tiny_model().to(device())
        scripts.register(model)
        like_liger(model)
        with pytest.raises(RuntimeError, match="was replaced after.*Call model"):
            scripts.hand_sliced(model.forward, random_batch(0))


@pytest.mark.parametrize("first", [False, True])
class TestWrapped(DistributedTest):

    def engine(self, replace, first):
        model = tiny_model()
        replace(model) if first else None
        engine = scripts.ulysses_engine(model, engine_config(3), lr=0.1)
        None if first else replace(model)
        return engine

    def test_given_shift_labels_as_by_sft(self, first):
        check(self.engine(like_trl, first), scripts.through_the_adapter)

    def test_values_for_each_token_without_shift_labels_are_refused_as_for_dpo(self, first):
        with pytest.raises(RuntimeError, match="returns log_probs for the tokens of its slice.*log_probs"):
            scripts.all_hand_sliced(self.engine(like_trl, first), random_batch(0))

    @pytest.mark.parametrize("calls_the_old_one", [False, True])
    def test_one_that_shifts_the_labels_itself_is_refused(self, first, calls_the_old_one):

        def replace(model):
            old = model.forward

            @functools.wraps(type(model).forward)
            def forward(input_ids, labels, **kwargs):
                kwargs.pop("shift_labels", None)
                logits = old(input_ids).logits if calls_the_old_one else model.lm_head(model.model(input_ids)[0])
                shift_labels = labels[:, 1:]
                return dict(loss=nn.functional.cross_entropy(logits[:, :-1].mT, shift_labels))

            model.forward = forward

        with pytest.raises(RuntimeError,
                           match="did not compute its loss with a loss_function that takes shift_labels"):
            scripts.hand_sliced(self.engine(replace, first), random_batch(0))
