# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""torch.compile(fullgraph=True) on the whole model, which 0.20.3 allowed."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import deepspeed
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, engine_config, engine_step, packed_batch, padded_batch, plain_step,
                         random_batch, tiny_model)

from . import scripts


def compiled(how="engine", backend="eager", kind="qwen2", checkpointing=False, **sizes):
    """An engine, a script for it, and the count of graphs."""
    torch._dynamo.reset()
    model, counter = tiny_model(kind, num_hidden_layers=1, **sizes), CompileCounterWithBackend(backend)
    if checkpointing:
        # transformers' checkpointed layers set a variable, also on one device.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
    call = engine = scripts.ulysses_engine(model, engine_config(0), lr=0.1)
    if how == "engine":
        engine.compile(backend=counter, compile_kwargs=dict(fullgraph=True))
    else:
        call = torch.compile(model if how == "model" else lambda **inputs: model(**inputs),
                             backend=counter,
                             fullgraph=True)

    def script(_, batch):
        (mine, ) = scripts.adapter(scripts.on_rank_0(batch))
        return deepspeed.sequence_parallel_loss(call(**mine, labels=mine["shift_labels"]).loss, mine["shift_labels"])

    return engine, script, counter


@pytest.mark.slow
class TestOneGraph(DistributedTest):

    @pytest.mark.parametrize("how", ["engine", "model"])
    def test_it_is_exact_and_one_graph(self, how):
        plain = tiny_model(num_hidden_layers=1)
        engine, script, counter = compiled(how,
                                           "aot_eager" if how == "engine" else "eager",
                                           checkpointing=how == "model")
        # The loader pads it on the right, and the first slice has no labels.
        batches = [random_batch(0, length=23, prompt=14)]
        assert_same_step(engine_step(engine, batches, script), plain_step(plain, batches, lr=0.1))
        assert counter.frame_count == 1

    def test_what_needs_a_layout_is_refused_on_every_rank(self):
        engine, script, _ = compiled("function", kind="mistral", sliding_window=22)
        whole = padded_batch(0, "x" * 24)
        for batch, problem in [({
                **whole,
                **packed_batch(0, [4, 20])
        }, "packed documents"), (padded_batch(0, ".." + "x" * 22), "not on the right"), (whole, "a window")]:
            with pytest.raises(ValueError, match=f"{problem}.*compile each layer"):
                script(engine, batch)

    def test_so_are_labels_that_would_have_to_be_shifted(self):
        with pytest.raises(ValueError, match="labels without shift_labels.*compile each layer"):
            scripts.all_hand_sliced(compiled()[0], random_batch(0))
