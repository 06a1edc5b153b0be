# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""deepspeed.sequence_parallel_log_probs."""

import copy

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed import sequence_parallel_log_probs
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_update, device, engine_config, engine_step, packed_batch,
                         padded_batch, plain_step, random_batch, tiny_model)
from unit.util import TensorsMade, logged_warnings
from unit.versions import keeping_documents_apart

from . import scripts

TILES = dict(tiled_loss=5)


def plain_log_probs(model, batch, temperature=1.0):
    logits = model(**{**batch, "labels": None}).logits / temperature
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return -nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


def pair(seed):
    """A chosen and a rejected answer. The second lies in the first slice alone."""
    batch = padded_batch(seed, "x" * 23, "x" * 9 + "." * 14)
    batch["labels"][(batch["position_ids"] < 4) | (batch["attention_mask"] == 0)] = -100
    return batch


def dpo(log_probs, policy, reference, batch):
    with torch.no_grad():
        before = log_probs(reference, batch)
    chosen, rejected = (log_probs(policy, batch) - before).sum(1)
    return -nn.functional.logsigmoid(0.1 * (chosen - rejected))


def frozen():
    return tiny_model(rms_norm_eps=0.1).requires_grad_(False).to(device()).eval()


class TestDPO(DistributedTest):

    @pytest.mark.parametrize("stage, kind", [(0, "module"), (2, "module"), (3, "module"), (3, "engine"),
                                             (3, "engine with the block")])
    def test_with_a_frozen_reference(self, stage, kind):
        plain, reference = tiny_model(tie_word_embeddings=True), frozen()
        engine = scripts.block_engine(tiny_model(tie_word_embeddings=True),
                                      stage,
                                      keys=TILES,
                                      lr=0.1,
                                      gradient_accumulation_steps=2)
        if kind != "module":
            block = dict(sequence_parallel=dict(size=2, **TILES)) if "block" in kind else {}
            reference = deepspeed.initialize(model=reference, config=engine_config(**block))[0]
        for step in range(3):
            pairs = [pair(2 * step), pair(2 * step + 1)]
            with TensorsMade() as seen, logged_warnings() as warnings:
                got = engine_step(engine, engine.shard_loader(pairs[dist.get_rank()::2]),
                                  lambda engine, batch: dpo(sequence_parallel_log_probs, engine, reference, batch))
            assert_same_step(
                got, plain_step(plain,
                                pairs,
                                lambda model, batch: dpo(plain_log_probs, model, frozen(), batch),
                                lr=0.1))
            assert seen.most_logits() == 5 and not any("weight" in text for text in warnings)

    @pytest.mark.world_size(4)
    def test_two_replicas(self):
        pairs, engine = [pair(0), pair(1)], scripts.block_engine(tiny_model(), size=2, keys=TILES)
        mine = [pairs[dist.get_rank() // 2]] * (dist.get_rank() % 2)
        got = engine_step(engine, engine.shard_loader(mine),
                          lambda engine, batch: dpo(sequence_parallel_log_probs, engine, frozen(), batch))
        assert_same_update(
            got, plain_step(tiny_model(), pairs, lambda model, batch: dpo(plain_log_probs, model, frozen(), batch)))

    def test_lora_with_its_adapter_off_as_the_reference(self):

        def loss_of(log_probs, policy, model, batch):
            with torch.no_grad(), model.disable_adapter():
                before = log_probs(policy, batch)
            return (log_probs(policy, batch) - before).sum(1).diff().sigmoid().sum()

        def make():
            return scripts.with_lora(tiny_model(), target_modules=["q_proj", "lm_head"])

        engine = scripts.block_engine(make(), keys=TILES)
        got = engine_step(engine, engine.shard_loader(scripts.on_rank_0(pair(0))),
                          lambda engine, batch: loss_of(sequence_parallel_log_probs, engine, engine.module, batch))
        assert_same_step(
            got, plain_step(make(), [pair(0)], lambda model, batch: loss_of(plain_log_probs, model, model, batch)))


class TestValues(DistributedTest):

    def test_soft_capped_packed_and_tempered(self):
        batch = packed_batch(0, [5, 18], [20, 3])
        model = tiny_model("gemma3_text", head_dim=8, final_logit_softcapping=2.0).to(device())
        want = nn.functional.pad(plain_log_probs(keeping_documents_apart(copy.deepcopy(model)), batch, 0.7), (0, 1))
        engine = scripts.block_engine(model, keys=TILES)
        (mine, ) = engine.shard_loader(scripts.on_rank_0(batch))
        torch.testing.assert_close(sequence_parallel_log_probs(engine, mine, temperature=0.7), want)
        torch.testing.assert_close(sequence_parallel_log_probs(engine, mine, temperature=0.7, gather=False),
                                   scripts.my_slice(want))

    def test_a_loss_for_each_token_with_advantages_from_the_batch(self):
        batch = dict(random_batch(0, prompt=5), advantages=torch.linspace(-1, 2, 24, device=device())[None])

        def loss_of(engine, batch):
            terms = batch.pop("advantages") * sequence_parallel_log_probs(engine, batch, gather=False)
            return deepspeed.sequence_parallel_loss(-terms.sum(), batch["shift_labels"], reduction="sum")

        engine = scripts.block_engine(tiny_model(), keys=TILES)
        assert_same_step(
            engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch)), loss_of),
            plain_step(tiny_model(), [batch],
                       lambda model, batch: -(batch["advantages"] * plain_log_probs(model, batch)).sum() / 19))

    def test_a_whole_sequence_in_evaluation(self):
        batch, engine = random_batch(dist.get_rank()), scripts.block_engine(tiny_model())
        engine.eval()
        with torch.no_grad():
            for model in (engine, tiny_model().to(device())):
                torch.testing.assert_close(sequence_parallel_log_probs(model, batch),
                                           plain_log_probs(tiny_model().to(device()), batch))

    @pytest.mark.parametrize("change, message", [(dict(temperature=0), "must be above 0"),
                                                 (dict(batch=dict(input_ids=None)), "has no labels"),
                                                 (dict(model=nn.Linear(1, 1)), "holds 0 transformers models")])
    def test_refused(self, change, message):
        with pytest.raises(ValueError, match=message):
            sequence_parallel_log_probs(**{"model": tiny_model(), "batch": random_batch(0), **change})


class TestWithoutTheBlock(DistributedTest):
    # The second needs a process without groups.
    reuse_dist_env = False

    def test_slices_cut_by_hand(self):
        batch, engine = random_batch(0), scripts.ulysses_engine(tiny_model(), engine_config())
        mine = {key: scripts.my_slice(batch[key]) for key in ("input_ids", "labels")}
        assert_same_step(
            engine_step(
                engine, [mine],
                lambda engine, mine: (sequence_parallel_log_probs(engine, mine) - sequence_parallel_log_probs(
                    frozen(), mine)).square().mean()),
            plain_step(
                tiny_model(), [batch], lambda model, batch:
                (plain_log_probs(model, batch) - plain_log_probs(frozen(), batch)).square().mean()))

    def test_no_sequence_parallelism_at_all(self):
        batch, model = random_batch(0), tiny_model().to(device())
        torch.testing.assert_close(sequence_parallel_log_probs(model, batch), plain_log_probs(model, batch))
        assert "forward" not in vars(model)
