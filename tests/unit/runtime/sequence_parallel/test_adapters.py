# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A LayerAdapter of a user's own, for a layer that mixes tokens outside attention."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from deepspeed import sequence_parallel_log_probs
from deepspeed.runtime.sequence_parallel.context import current_context
from deepspeed.runtime.sequence_parallel.hf.adapters import register_layer_adapter, wrap_forward
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, device, each_document_alone, engine_config, engine_step, packed_batch,
                         plain_step, random_batch, sgd_engine, tiny_model)

from .scripts import (block_engine, on_rank_0, public_function, register, shard, through_the_block, ulysses_engine,
                      with_lora)


class ConvolvedMLP(nn.Module):

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp
        self.convolution = nn.Conv1d(mlp.hidden_size, mlp.hidden_size, 3, padding=2)

    def forward(self, hidden):
        return self.mlp(self.convolution(hidden.mT).mT[:, :hidden.shape[1]])


class RunningSum(nn.Module):

    def forward(self, hidden):
        return hidden.cumsum(1) / 4


class SummingMLP(nn.Sequential):
    """Nothing in its structure shows that it mixes tokens."""


def with_running_sums(model):
    for layer in model.model.layers:
        layer.mlp = SummingMLP(RunningSum(), layer.mlp.mlp)


def by_document(context, forward, hidden):
    whole = context.gather(hidden)
    documents = whole.flatten(0, 1).split(context.cu_seqlens.diff().tolist())
    return context.slice(torch.cat([forward(document[None]) for document in documents], 1).view_as(whole))


def own_documents(context, forward, hidden):
    """Calls the layer only for the documents that reach into the slice, so the ranks call it unequally often."""
    whole, layout = context.gather(hidden), context.layout
    bounds = context.cu_seqlens.tolist()
    parts = [
        forward(whole[:, start:end])
        if start < layout.start + layout.slice_length and end > layout.start else whole[:, start:end]
        for start, end in zip(bounds, bounds[1:], strict=False)
    ]
    return context.slice(torch.cat(parts, 1))


def with_a_halo(context, forward, hidden):
    """For one document. Rank 0 has no use for what it gathers."""
    tails, rank = context.gather(hidden[:, None, -2:]), context.layout.rank
    return forward(torch.cat((tails[:, rank - 1], hidden), 1))[:, 2:] if rank else forward(hidden)


class Adapter:

    def __init__(self, on_slice=by_document, kind=ConvolvedMLP):
        self.on_slice, self.kind = on_slice, kind

    def matches(self, module):
        return isinstance(module, self.kind)

    def install(self, module):
        return wrap_forward(module, self.on_slice)


@contextlib.contextmanager
def registered(adapter):
    handle = register_layer_adapter(adapter)
    try:
        yield
    finally:
        handle.remove()


def build(change=None):
    model = tiny_model("llama")
    for layer in model.model.layers:
        layer.mlp = ConvolvedMLP(layer.mlp)
    return (change and change(model)) or model


def assert_exact(engine, batch, change=None):
    want = plain_step(build(change), [batch], each_document_alone)
    assert_same_step(engine_step(engine, [batch], through_the_block), want)


def with_checkpoints(model, reentrant=False):
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))


def with_checkpoint_wrappers(model):
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))


def with_checkpointed_forwards(model):
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


class TestOwnAdapter(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("change", [
        None, with_checkpoints,
        functools.partial(with_checkpoints, reentrant=True), with_checkpoint_wrappers,
        functools.partial(with_lora, target_modules=["up_proj", "q_proj"])
    ],
                             ids=["plain", "checkpoints", "reentrant", "checkpoint_wrapper", "lora"])
    def test_packed_documents_are_exact(self, change):
        with registered(Adapter()):
            assert_exact(block_engine(build(change)), packed_batch(0, [5, 9, 9], [13, 10]), change)

    def test_with_a_size_of_1_its_layer_is_called_for_each_document(self):
        with registered(Adapter(None, RunningSum)):
            batch = packed_batch(0, [5, 19])
            torch.testing.assert_close(
                block_engine(build(with_running_sums), size=1)(**batch).loss,
                each_document_alone(build(with_running_sums).to(device()), batch))

    @pytest.mark.parametrize("change", [None, with_checkpoints], ids=["plain", "checkpoints"])
    def test_ranks_may_call_the_layer_unequally_often(self, change):
        with registered(Adapter(own_documents)):
            assert_exact(block_engine(build(change)), packed_batch(0, [3, 4, 3, 14]), change)

    @pytest.mark.parametrize("change", [None, with_checkpoints], ids=["plain", "checkpoints"])
    def test_a_rank_may_ignore_what_it_gathers(self, change):
        with registered(Adapter(with_a_halo)):
            assert_exact(block_engine(build(change)), random_batch(0), change)

    @pytest.mark.parametrize("kind", [SummingMLP, RunningSum], ids=["the MLP", "a part of it"])
    def test_tiled_mlp_leaves_a_mixer_whole(self, kind):
        with registered(Adapter(kind=kind)):
            engine = block_engine(build(with_running_sums), keys=dict(tiled_mlp=4))
            assert_exact(engine, packed_batch(0, [5, 19]), with_running_sums)

    def test_tiled_mlp_inside_a_mixer_makes_no_collectives(self):
        with registered(Adapter(own_documents)):
            assert_exact(block_engine(build(), keys=dict(tiled_mlp=4)), packed_batch(0, [3, 4, 3, 14]))

    @pytest.mark.parametrize("kind", [SummingMLP, RunningSum], ids=["the same layer", "a part of it"])
    def test_of_two_adapters_the_outer_or_the_later_is_used(self, kind):
        with registered(Adapter(None, kind)), registered(Adapter(kind=SummingMLP)):
            assert_exact(block_engine(build(with_running_sums)), packed_batch(0, [5, 19]), with_running_sums)

    def test_a_layer_that_is_added_after_registering(self):
        batch, model = random_batch(0), build(with_running_sums)
        want = plain_step(build(with_running_sums), [batch])
        with registered(Adapter(kind=RunningSum)):
            mpu = register(model)
            for layer in model.model.layers:
                layer.mlp[0] = RunningSum()
            assert_same_step(engine_step(sgd_engine(model, engine_config(1), mpu=mpu), [batch], public_function), want)

    def test_a_reference_model_is_adapted_or_refused(self):
        batch, reference = random_batch(0), build().to(device())
        ids = batch["input_ids"]
        want = reference(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        with registered(Adapter()):
            engine = block_engine(build(), stage=1)
            (mine, ) = engine.shard_loader(on_rank_0(batch))
            torch.testing.assert_close(sequence_parallel_log_probs(reference, mine)[:, :-1], want)
            with pytest.raises(ValueError, match="needs LayerAdapters"):
                reference(input_ids=mine["input_ids"], position_ids=mine["position_ids"])
            with_checkpoints(reference)
            with pytest.raises(ValueError, match="LayerAdapters last only for this call"):
                sequence_parallel_log_probs(reference, mine)

    def test_a_recomputation_gets_the_context_of_its_own_forward(self):
        batches = [packed_batch(0, [5, 19]), packed_batch(1, [14, 4, 6])]

        def two_forwards(loss_of):
            return lambda model, _: sum(loss_of(model, batch) for batch in batches)

        want = plain_step(build(), [None], two_forwards(each_document_alone))
        with registered(Adapter()):
            engine = block_engine(build(with_checkpoints), stage=1)
            assert_same_step(engine_step(engine, [None], two_forwards(through_the_block)), want)

    def test_a_forward_that_is_replaced_later_is_adapted_again(self):
        with registered(Adapter()):
            engine = block_engine(build())
            for layer in engine.module.model.layers:
                layer.mlp.forward = functools.partial(ConvolvedMLP.forward, layer.mlp)
            assert_exact(engine, packed_batch(0, [5, 19]))

    def test_what_the_context_says(self):
        seen = []

        def record(context, forward, hidden):
            seen.append(context)
            assert current_context() is context
            return by_document(context, forward, hidden)

        batch = packed_batch(0, [5, 9, 9], [13, 10])
        with registered(Adapter(record)):
            through_the_block(block_engine(build()), dict(batch, position_ids=batch["position_ids"] + 2))
        first, second = seen
        assert first is second and current_context() is None
        assert first.cu_seqlens.tolist() == [0, 5, 14, 24, 37, 48]
        assert first.document_starts.nonzero().tolist() == [[0, 0], [0, 5], [0, 14], [1, 0], [1, 13]]
        assert first.attention_mask.sum(1).tolist() == [23, 23]
        assert (first.layout.seq_length, first.layout.start) == (24, 12 * torch.distributed.get_rank())
        with pytest.raises(AttributeError):
            first.cu_seqlens = None

    def test_whole_sequences_pass_it_by(self):
        ids = random_batch(0)["input_ids"]
        with registered(Adapter(None)), torch.no_grad():
            engine = block_engine(build())
            engine.eval()
            torch.testing.assert_close(engine(input_ids=ids).logits, build().to(device())(input_ids=ids).logits)

    def test_destroy_takes_it_off_the_layers(self):
        model = build()
        with registered(Adapter()):
            engine = block_engine(model, stage=1)
            assert "forward" in vars(model.model.layers[0].mlp)
            engine.destroy()
        assert not [name for name, module in model.named_modules() if "forward" in vars(module)]

    def test_once_it_is_removed_the_layer_runs_on_whole_documents(self):
        with registered(Adapter(None)):
            engine = block_engine(build())
        assert_exact(engine, packed_batch(0, [5, 19]))

    def test_a_checkpoint_that_hides_the_batch_is_refused(self):
        with registered(Adapter()):
            engine = block_engine(build(with_checkpointed_forwards), stage=1)
            with pytest.raises(RuntimeError, match="Checkpoint whole decoder layers"):
                engine.backward(through_the_block(engine, random_batch(0)))

    def test_forwards_may_be_checkpointed_after_initialize(self):
        with registered(Adapter()):
            engine = block_engine(build())
            with_checkpointed_forwards(engine.module)
            assert_exact(engine, packed_batch(0, [5, 19]))

    def test_an_install_that_returns_no_handle(self):
        adapter, model = Adapter(), build()
        adapter.install = lambda module: None
        with registered(adapter), pytest.raises(TypeError, match="Adapter.install must return a handle"):
            block_engine(model)
        assert "forward" not in vars(model)

    @pytest.mark.slow
    def test_one_graph_is_refused_by_the_name_of_the_adapter(self):
        with registered(Adapter()):
            engine = ulysses_engine(build(), engine_config(0))
            with pytest.raises(Exception, match="needs the adapter Adapter"):
                torch.compile(engine.module, backend="eager", fullgraph=True)(**shard(random_batch(0)))


@pytest.mark.parametrize("adapter", [Adapter, object()], ids=["a class", "no methods"])
def test_what_is_no_adapter_is_refused(adapter):
    with pytest.raises(TypeError, match="needs an instance with the methods"):
        register_layer_adapter(adapter)
