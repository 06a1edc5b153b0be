# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An AttentionStrategy of a user's own gets every kernel, with its documents, padding and window."""

import pytest
import torch

from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.sequence_parallel.attention import register_attention_strategy
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, each_document_alone, engine_step, model_loss, packed_batch, padded_batch,
                         plain_step, random_batch, tiny_model)

from .scripts import block_engine, register, shard, through_the_block


class GatherEverything:
    calls = 0

    def attend(self, query, key, value, context, kernel):
        self.calls += 1
        return context.slice(kernel(*(context.gather(tensor, 2) for tensor in (query, key, value))))


class TestOwnStrategy(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("kind", ["packed", "padded", "window"])
    def test_it_is_exact(self, kind):
        batch = padded_batch(0, "xxxxxxxxx...", "xxxxxxxxxxxx") if kind == "padded" else packed_batch(0, [5, 12, 7])
        options = dict(kind="mistral", sliding_window=4 if kind == "window" else None)
        want = plain_step(tiny_model(**options), [batch], model_loss if kind == "padded" else each_document_alone)

        register_attention_strategy("gather", strategy := GatherEverything())
        engine = block_engine(tiny_model(**options), keys=dict(attention_strategy="gather"))
        assert_same_step(engine_step(engine, [batch], through_the_block), want)
        assert strategy.calls == 2

    def test_one_graph_is_refused(self):
        register_attention_strategy("gather", GatherEverything())
        model = tiny_model()
        register(model)
        engine = block_engine(model, stage=0, keys=dict(attention_strategy="gather"))
        with pytest.raises(Exception, match="another attention_strategy"):
            torch.compile(engine.module, backend="eager", fullgraph=True)(**shard(random_batch(0)))

    @pytest.mark.parametrize("name, message", [("ring", "must be one of ulysses"), (2, "must be a name")])
    def test_an_unknown_one_is_refused(self, name, message):
        with pytest.raises(DeepSpeedConfigError, match=message):
            block_engine(tiny_model(), keys=dict(attention_strategy=name))


@pytest.mark.parametrize("strategy", [GatherEverything, object()], ids=["a class", "no method"])
def test_what_is_no_strategy_is_refused(strategy):
    with pytest.raises(TypeError, match="needs an instance with the method attend"):
        register_attention_strategy("mine", strategy)
