# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The block's loss, in tiles, and the logits that it does not compute."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.config import DeepSpeedConfigError
from unit.common import DistributedTest
from unit.oracle import (VOCABULARY, assert_same_step, assert_same_update, device, engine_step, model_loss,
                         packed_batch, plain_step, random_batch, tiny_model, token_mean)
from unit.util import TensorsMade, fp16_on_any_cpu, logged_warnings
from unit.versions import keeping_documents_apart

from . import scripts

TILES = dict(tiled_loss=5)
MODELS = {
    "plain": tiny_model,
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "bias": lambda: tiny_model("phi"),
    "soft cap": lambda: tiny_model("gemma3_text", head_dim=8, final_logit_softcapping=2.0),
    "multiplied": lambda: tiny_model("cohere", logit_scale=0.3),
    "divided": lambda: tiny_model("granite", logits_scaling=3.0),
    "router loss": lambda: tiny_model("mixtral", num_local_experts=4, output_router_logits=True, intermediate_size=40),
    "frozen head": lambda: scripts.with_lora(tiny_model()),
    "LoRA on the head": lambda: scripts.with_lora(tiny_model(), target_modules=["lm_head", "q_proj"]),
    "LoRA on the head alone": lambda: scripts.with_lora(tiny_model(), target_modules=["lm_head"]),
    "a saved copy of the head": lambda: scripts.with_lora(tiny_model(), modules_to_save=["lm_head"]),
}


def my_batch(engine, batch):
    (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
    return mine


class TestExact(DistributedTest):

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("model", MODELS)
    def test_with_no_more_logits_than_a_tile(self, model, stage):
        batch = packed_batch(0, [11, 13], [3, 21])
        want = plain_step(keeping_documents_apart(MODELS[model]()), [batch])
        engine = scripts.block_engine(MODELS[model](), stage, keys=TILES)
        with TensorsMade() as seen:
            got = engine_step(engine, [batch], scripts.through_the_block)
        assert_same_step(got, want)
        assert seen.most_logits() == 5

    @pytest.mark.parametrize("stage", [0, 1, 2, 3])
    @pytest.mark.parametrize("size", [1, 2])
    def test_ranks_with_other_numbers_of_tiles_over_several_steps(self, size, stage):
        make = MODELS["LoRA on the head" if size == 1 else "tied"]
        plain, engine = make(), scripts.block_engine(make(), stage, size, TILES, 0.1, gradient_accumulation_steps=2)
        for step in range(4):
            samples = [random_batch(step + n, length=14 + 9 * n, prompt=12 + step * n) for n in range(4 // size)]
            got = engine_step(engine, engine.shard_loader(samples[dist.get_rank()::2]))
            assert_same_update(got, plain_step(plain, [samples], token_mean, lr=0.1))

    def test_num_items_in_batch(self):
        batch, engine = random_batch(0), scripts.block_engine(tiny_model(), keys=TILES)
        want = plain_step(tiny_model(), [dict(batch, num_items_in_batch=50)])
        assert_same_step(engine_step(engine, [dict(my_batch(engine, batch), num_items_in_batch=50)]), want)

    @pytest.mark.parametrize("stage", [0, 1, 2])
    def test_a_retained_graph(self, stage):

        def twice(loss):
            engine.backward(loss * 0.25, retain_graph=True)
            engine.backward(loss * 0.75)

        batch, engine = random_batch(0), scripts.block_engine(tiny_model(), stage, keys=TILES)
        assert_same_step(engine_step(engine, [batch], scripts.through_the_block, twice),
                         plain_step(tiny_model(), [batch]))

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_evaluation(self, mode):
        batch, engine = random_batch(0, prompt=3), scripts.block_engine(tiny_model(), 0, keys=TILES)
        engine.eval()
        want, mine = tiny_model().to(device())(**batch), my_batch(engine, batch)
        with mode(), TensorsMade() as seen:
            got = engine(**mine)
        assert seen.most_logits() == 5
        torch.testing.assert_close(got.loss, want.loss)
        torch.testing.assert_close(got.logits, scripts.my_slice(want.logits))

    @pytest.mark.slow
    @pytest.mark.parametrize("stage", [0, 3])
    def test_compiled(self, stage):
        plain, engine = MODELS["soft cap"](), scripts.block_engine(MODELS["soft cap"](), stage, keys=TILES, lr=0.1)
        engine.compile(backend="aot_eager")
        batch = random_batch(0)
        with logged_warnings() as warnings:
            for _ in range(2):
                assert_same_step(engine_step(engine, [batch], scripts.through_the_block),
                                 plain_step(plain, [batch], lr=0.1))
        assert not any("held whole" in text for text in warnings)


class TestPrecision(DistributedTest):

    @pytest.mark.parametrize("stage", [2, 3])
    @fp16_on_any_cpu()
    def test_fp16_with_a_loss_scale_keeps_small_probabilities(self, stage):

        def head_gradient(tiled):
            model = MODELS["bias"]()
            model.lm_head.bias.data[::2] = -14
            engine = scripts.block_engine(model,
                                          stage,
                                          keys=dict(tiled_loss=tiled),
                                          fp16=dict(enabled=True, loss_scale=4096))
            engine.backward(scripts.through_the_block(engine, random_batch(0, length=4)))
            return deepspeed.utils.safe_get_full_grad(model.lm_head.bias) / 4096

        got, want = head_gradient(1), head_gradient(False)
        # Unscaled, these would be 0 in fp16.
        assert ((want > 0) & (want < 2**-25)).sum() > 20
        torch.testing.assert_close(got, want, rtol=0.03, atol=0)

    @pytest.mark.parametrize(
        "precision", [dict(bf16=dict(enabled=True)),
                      dict(torch_autocast=dict(enabled=True, dtype="bfloat16"))],
        ids=["bf16", "autocast"])
    def test_many_bf16_tiles_add_up(self, precision):

        def head_gradient(tiled):
            engine = scripts.block_engine(tiny_model(), 3, keys=dict(tiled_loss=tiled), **precision)
            ids = torch.ones(1, 1200, dtype=torch.long)
            engine.backward(scripts.through_the_block(engine, dict(input_ids=ids, labels=ids)))
            return deepspeed.utils.safe_get_full_grad(engine.module.lm_head.weight)

        got, want = head_gradient(1), head_gradient(False)
        # bf16 has 8 bits. A sum in it would stop growing after 256 equal tiles of the 600.
        assert (got - want).norm() < 2**-6 * want.norm()


class TestLogitsOnRequest(DistributedTest):

    @pytest.mark.parametrize("stage", [0, 2, 3])
    @pytest.mark.parametrize("model", ["soft cap", "LoRA on the head"])
    def test_one_rank_reads_them_after_the_step(self, model, stage):
        batch, engine = random_batch(0), scripts.block_engine(MODELS[model](), stage, keys=TILES)
        want = scripts.my_slice(MODELS[model]().to(device())(**batch).logits)
        output = engine(**my_batch(engine, batch))
        engine.backward(output.loss)
        engine.step()
        if dist.get_rank() == 1:
            torch.testing.assert_close(output.logits, want)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("model", ["soft cap", "LoRA on the head"])
    def test_a_second_term_made_from_them(self, model, stage):

        def plain_loss(model, batch):
            output = model(**batch)
            return output.loss + output.logits[:, :-1].square().mean()

        def loss_of(engine, batch):
            output, labels = engine(**(mine := my_batch(engine, batch))), mine["shift_labels"]
            return output.loss + deepspeed.sequence_parallel_loss(output.logits[labels != -100].square().mean(),
                                                                  labels)

        batches, engine = [random_batch(0)], scripts.block_engine(MODELS[model](), stage, keys=TILES)
        assert_same_step(engine_step(engine, batches, loss_of), plain_step(MODELS[model](), batches, plain_loss))

    def test_they_are_those_of_the_adapter_that_was_on(self):
        batch, engine = random_batch(0), scripts.block_engine(MODELS["LoRA on the head"](), keys=TILES)
        with torch.no_grad(), engine.module.disable_adapter():
            logits = engine(**my_batch(engine, batch)).logits
        torch.testing.assert_close(logits, scripts.my_slice(tiny_model().to(device())(**batch).logits))

    def test_they_act_as_any_tensor(self):

        def halved_in_place(logits):
            logits[:, :2] = 0
            return logits.div_(2)

        batch, engine = random_batch(0), scripts.block_engine(tiny_model(), 0, keys=TILES)
        want = scripts.my_slice(tiny_model().to(device())(**batch).logits)
        for use in (lambda x: x.detach().cpu().numpy(), lambda x: x.tolist(), lambda x: copy.deepcopy(x.detach()),
                    lambda x: pickle.loads(pickle.dumps(x.detach())), lambda x: torch.cat([x, x]), lambda x: x.data,
                    lambda x: x.argmax(-1), lambda x: x.float() * 2, halved_in_place):
            torch.testing.assert_close(use(engine(**my_batch(engine, batch)).logits),
                                       use(want.clone()),
                                       rtol=1e-4,
                                       atol=1e-5)
        assert repr(engine(**my_batch(engine, batch)).logits).startswith("tensor(")


class TestModelsThatReadTheirLogits(DistributedTest):

    @pytest.mark.parametrize("reader", ["loss_function", "hook", "hook in place", "gradient hook", "edited view"])
    def test_they_get_them_with_a_warning(self, reader):

        def smoothed(logits, labels, shift_labels=None, **_):
            targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
            return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.3)

        hooks = {
            "hook": lambda _, __, logits: logits.flip(-1),
            "hook in place": lambda _, __, logits: logits.mul_(2),
            "edited view": lambda _, __, logits: logits.float()[..., 50:].mul_(0.1).ndim and logits,
            "gradient hook": lambda _, __, logits: logits.register_hook(lambda grad: 2 * grad) and None
        }

        def make():
            model = tiny_model()
            if reader in hooks:
                model.lm_head.register_forward_hook(hooks[reader])
            else:
                model.loss_function = smoothed
            return model

        batches, engine = [random_batch(0)], scripts.block_engine(make(), keys=TILES)
        with logged_warnings() as warnings:
            got = engine_step(engine, batches, scripts.through_the_block)
        assert_same_step(got, plain_step(make(), batches, model_loss))
        assert sum("held whole" in text for text in warnings) == (dist.get_rank() == 0)

    def test_a_head_whose_weight_is_computed(self):

        def make():
            model = tiny_model()
            prune.l1_unstructured(model.lm_head, "weight", 0.3)
            return model

        batches, engine = [random_batch(0)], scripts.block_engine(make(), 2, keys=TILES)
        assert_same_step(engine_step(engine, batches, scripts.through_the_block), plain_step(make(), batches))


class TestKept(DistributedTest):

    def test_plain_logits_when_it_is_off(self):
        engine = scripts.block_engine(tiny_model(), 0, keys=dict(tiled_loss="false"))
        assert type(engine(**my_batch(engine, random_batch(0))).logits) is torch.Tensor

    def test_a_kept_loss_keeps_no_weights(self):
        engine = scripts.block_engine(tiny_model(), keys=TILES)
        gathered = []
        engine.module.lm_head.forward = lambda x: gathered.append(
            weakref.ref(engine.module.lm_head.weight.untyped_storage())) or x @ engine.module.lm_head.weight.T
        gc.disable()
        try:
            loss = scripts.through_the_block(engine, random_batch(0))
            engine.backward(loss)
            engine.step()
            assert gathered and not any(storage() for storage in gathered)
        finally:
            gc.enable()


class TestRefused(DistributedTest):

    @pytest.mark.parametrize(
        "keys", [dict(tiled_loss=0), dict(tiled_mlp="often"),
                 dict(offload_checkpoints=2)], ids=str)
    def test_a_bad_key(self, keys):
        with pytest.raises(DeepSpeedConfigError, match=f"sequence_parallel.{next(iter(keys))} is .* must be true"):
            scripts.block_engine(tiny_model(), keys=keys)

    def test_fewer_logits_than_labels(self):
        engine = scripts.block_engine(tiny_model(vocab_size=VOCABULARY), 0)
        with pytest.raises(ValueError, match="Leave out logits_to_keep"):
            engine(**my_batch(engine, random_batch(0)), logits_to_keep=3)
