# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""loss.backward() in place of engine.backward(loss), with gradient accumulation."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from unit.common import DistributedTest
from unit.oracle import assert_same_step, engine_config, engine_step, plain_step, random_batch, sgd_engine, tiny_model


def with_penalties(model, batch):
    output = model(**batch, output_hidden_states=True)
    return output.loss + output.logits.square().mean() + output.hidden_states[1].abs().mean()


LOSSES = {
    "the model's": lambda model, batch: model(**batch).loss,
    "from a tuple": lambda model, batch: model(**batch, return_dict=False)[0],
    "from the logits": lambda model, batch: model(**batch).logits.square().mean(),
    "from several outputs": with_penalties,
}


class Halves(nn.Module):
    """Returns one tensor twice, and two results of one node, of which only one is behind the others."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(96, 8), nn.Linear(4, 1)

    def forward(self, input_ids, **_):
        left, right = (whole := self.embed(input_ids)).chunk(2, dim=2)
        self.kept = left * left
        score = self.head(self.kept).mean()
        return dict(score=score, again=score, halves=[left, right], whole=whole)


def from_halves(model, batch):
    output = model(**batch)
    return output["score"] + sum(half.square().mean() for half in output["halves"])


class TestPlainBackward(DistributedTest):

    @staticmethod
    def check(make, stage, loss_of, backward=torch.Tensor.backward):
        batches = [random_batch(seed) for seed in range(3)]
        engine = sgd_engine(make(), engine_config(stage, gradient_accumulation_steps=3))
        assert_same_step(engine_step(engine, batches, loss_of, backward), plain_step(make(), batches, loss_of))

    @pytest.mark.parametrize("stage", [1, 2, 3])
    @pytest.mark.parametrize("loss", LOSSES)
    def test_a_gradient_that_passes_several_outputs_is_divided_once(self, loss, stage):
        self.check(tiny_model, stage, LOSSES[loss])

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("backward", [torch.Tensor.backward, None], ids=["plain", "the engine's"])
    def test_outputs_that_share_a_node(self, backward, stage):
        self.check(Halves, stage, from_halves, backward)

    @pytest.mark.parametrize("make, loss_of", [(tiny_model, with_penalties), (Halves, from_halves)])
    def test_an_engine_with_a_step_of_its_own_divides_at_its_outputs(self, make, loss_of):
        with mock.patch("deepspeed.runtime.zero.per_parameter.support._unsupported_feature", lambda _: "ZenFlow"):
            self.check(make, 2, loss_of)

    def test_an_unused_output_beside_a_used_one(self):
        self.check(Halves, 2, lambda model, batch: model(**batch)["score"])

    def test_a_later_backward_that_passes_no_output(self):

        def loss_of(model, batch):
            score, net = model(**batch)["score"], getattr(model, "module", model)
            return score, net.kept.mean()

        batch = random_batch(0)
        engine = sgd_engine(Halves(), engine_config(2, gradient_accumulation_steps=2))
        losses, ways = iter(loss_of(engine,
                                    batch)), iter([lambda loss: loss.backward(retain_graph=True), engine.backward])
        got = engine_step(engine, [batch] * 2, lambda *_: next(losses), lambda loss: next(ways)(loss))
        assert_same_step(got, plain_step(Halves(), [0, 1], lambda model, index: loss_of(model, batch)[index]))

    def test_the_engine_may_take_over_a_retained_graph(self):
        batch = random_batch(0)
        engine = sgd_engine(tiny_model(), engine_config(2, gradient_accumulation_steps=2))
        loss = engine(**batch).loss
        ways = iter([lambda _: loss.backward(retain_graph=True), engine.backward])
        assert_same_step(engine_step(engine, [batch] * 2, lambda *_: loss, lambda loss: next(ways)(loss)),
                         plain_step(tiny_model(), [batch] * 2))

    def test_the_graph_goes_with_the_outputs(self):
        engine = sgd_engine(tiny_model(), engine_config(2, gradient_accumulation_steps=2))
        output = engine(**random_batch(0))
        marker = output.logits.grad_fn.metadata["marker"] = torch.zeros(1)
        marker = weakref.ref(marker)
        output.loss.backward(retain_graph=True)
        del output
        gc.collect()
        assert marker() is None
