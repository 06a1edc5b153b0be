# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""After load_checkpoint, shard_loader goes on where training was."""

import collections
import itertools
import random

import pytest
import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.data.packing import PackingSampler
from unit.common import DistributedTest
from unit.oracle import engine_config, tiny_model, whole_weights
from unit.util import logged_warnings

# A document is one token, repeated. Two of them are there twice.
TOKENS = [*range(3, 25), 3, 24]
DOCUMENTS = [torch.full((4 + token % 5, ), token) for token in TOKENS]


def padded(documents):
    ids = pad_sequence(documents, batch_first=True)
    return dict(input_ids=ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100))


def packed(documents):
    ids, positions = torch.cat(documents)[None], torch.cat([torch.arange(len(one)) for one in documents])[None]
    return dict(input_ids=ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100))


def own_share():
    return DOCUMENTS[dist.get_rank()::dist.get_world_size()]


def own_batches():
    return [padded([document]) for document in own_share()]


class Stateful:

    def __init__(self):
        self.batches, self.next = own_batches(), 0

    def __iter__(self):
        while self.next < len(self.batches):
            self.next += 1
            yield self.batches[self.next - 1]
        self.next = 0

    def state_dict(self):
        return dict(next=self.next)

    def load_state_dict(self, state):
        self.next = state["next"]


def sampled(rows=1, collate=padded, kind=DataLoader):
    return kind(DOCUMENTS, batch_size=rows, sampler=DistributedSampler(DOCUMENTS), collate_fn=collate)


SOURCES = {
    "list":
    own_batches,
    "sampler":
    sampled,
    "two rows":
    lambda: sampled(2),
    "flattened":
    lambda: sampled(2, packed),
    "global generator":
    lambda: DataLoader(own_share(), shuffle=True, collate_fn=padded),
    "own generator":
    lambda: DataLoader(own_share(), shuffle=True, collate_fn=padded, generator=torch.Generator().manual_seed(1)),
    "packing":
    lambda: DataLoader(DOCUMENTS, batch_sampler=PackingSampler(map(len, DOCUMENTS), 16), collate_fn=packed),
    "stateful":
    Stateful,
    "accelerate":
    lambda: sampled(kind=DataLoaderShard),
}


def engine_of(size, accumulation, seed=0, dropout=0.0):
    model = tiny_model(num_hidden_layers=1, attention_dropout=dropout, pad_token_id=0).train()
    config = engine_config(2, sequence_parallel=dict(size=size), gradient_accumulation_steps=accumulation)
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
                                  config=config)[0]
    torch.manual_seed(seed + dist.get_rank())
    return engine


def train(engine, batches, then=lambda: None):
    """Returns the labels that this rank has had."""
    labels = []
    for batch in batches:
        engine.backward(engine(**batch).loss)
        engine.step()
        labels.append([label for label in batch["shift_labels"].flatten().tolist() if label >= 0])
        then()
    return labels


def counted(labels):
    of_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, labels)
    return collections.Counter(label for steps in of_ranks for step in steps for label in step)


def saving(engine, folder, stops):
    """A `then` that saves after these numbers of batches."""
    counter = itertools.count(1)
    return lambda: (number := next(counter)) in stops and engine.save_checkpoint(folder, number)


def two_epochs(engine, source, style, then=lambda: None, after_epoch=lambda: None):
    own, labels = SOURCES[source](), []
    loader = engine.shard_loader(own)
    for epoch in range(engine.completed_epochs, 2):
        loader = engine.shard_loader(own) if style == "anew" else loader
        if style == "set_epoch":
            loader.set_epoch(epoch)
        labels += train(engine, loader, then)
        after_epoch()
    return labels


def every_label():
    return collections.Counter(label for document in DOCUMENTS for label in document[1:].tolist())


class TestSameShape(DistributedTest):

    @pytest.mark.parametrize("source, style", [("list", "anew"), ("sampler", "set_epoch"), ("sampler", "plain"),
                                               ("global generator", "anew"), ("own generator", "plain"),
                                               ("stateful", "plain"), ("accelerate", "plain")])
    def test_bit_for_bit_with_dropout(self, tmp_path, source, style):
        engine, stops = engine_of(2, 5, dropout=0.3), (2, 5, 13, 24, 31)
        want = two_epochs(engine, source, style, saving(engine, tmp_path, stops),
                          lambda: engine.completed_epochs == 1 and engine.save_checkpoint(tmp_path, "epoch"))
        for tag in (*stops, "epoch"):
            (resumed := engine_of(2, 5, seed=9, dropout=0.3)).load_checkpoint(tmp_path, tag)
            assert two_epochs(resumed, source, style) == want[24 if tag == "epoch" else tag:], tag
            torch.testing.assert_close(whole_weights(resumed.module), whole_weights(engine.module), rtol=0, atol=0)
            assert resumed.completed_epochs == 2

    def test_a_resumed_run_that_is_stopped_again(self, tmp_path):
        for source in ("sampler", "stateful"):
            want, got = train(engine := engine_of(2, 2), engine.shard_loader(SOURCES[source]())), []
            for count in (3, 0, 6, 24):
                (engine := engine_of(2, 2)).load_checkpoint(tmp_path / source)
                got += train(engine, itertools.islice(engine.shard_loader(SOURCES[source]()), count))
                engine.save_checkpoint(tmp_path / source)
            assert got == want

    @pytest.mark.parametrize("way, done", [
        *itertools.product(["state", "continue", "a generator"], [1, 23]),
        *((way, 12) for way in ("one too few", "stateful", "skip_first_batches", "list", "cycle", "resume=False",
                                "slice", "other data"))
    ])
    def test_a_script_that_finds_its_place_itself(self, tmp_path, way, done):

        def loader_of(engine):
            own = iter(own_batches()) if way == "a generator" else Stateful() if way == "stateful" else own_batches()
            return engine.shard_loader(own, resume=way != "resume=False")

        loader = loader_of(engine := engine_of(2, 1))
        batches = itertools.cycle(loader) if way == "cycle" else iter(list(loader) if way == "list" else loader)
        had = train(engine, itertools.islice(batches, done))
        engine.save_checkpoint(tmp_path, client_state=dict(loader=loader.state_dict()))
        want = train(engine, itertools.islice(batches, 24 - done))
        loader = loader_of(engine := engine_of(2, 1))
        state = engine.load_checkpoint(tmp_path)[1]
        if way == "state":
            loader.load_state_dict(state["loader"])
        elif way in ("continue", "a generator", "stateful", "one too few"):
            skipped = done - (way == "one too few")
            loader, want = (batch for number, batch in enumerate(loader) if number >= skipped), had[skipped:] + want
        elif way == "skip_first_batches":
            loader = skip_first_batches(loader, done)
        elif way == "list":
            loader = list(loader)[done:]
        elif way in ("cycle", "resume=False"):
            loader, want = itertools.islice(itertools.cycle(loader), 26), had + want + had[:2]
        elif way == "slice":
            loader = engine.shard_loader(own_batches()[(done + 1 - dist.get_rank()) // 2:])
            # Of two equal documents, it cannot be told which one this is.
            assert {
                label: count
                for label, count in counted(train(engine, loader)).items() if label not in (3, 24)
            } == {
                label: count
                for label, count in counted(want).items() if label not in (3, 24)
            }
            return
        else:
            other = [padded([torch.full((6, ), 30 + dist.get_rank())])] * 2
            loader, want = engine.shard_loader(iter(other)), [[token] * (3 - dist.get_rank())
                                                              for token in (30, 31) * 2]
        assert train(engine, loader) == want

    @pytest.mark.parametrize("habit", ["a look first", "reads ahead", "discards some", "evaluates first"])
    def test_batches_that_are_drawn_and_not_trained_on(self, tmp_path, habit):

        def batches(engine):
            loader = engine.shard_loader(own_batches())
            if habit == "a look first":
                next(iter(loader))
            elif habit == "evaluates first":
                with torch.no_grad():
                    assert len([engine(**batch).loss for batch in engine.shard_loader(own_batches()[:3])]) == 6
            elif habit == "reads ahead":
                drawn = iter(loader)
                return (batch for window in iter(lambda: list(itertools.islice(drawn, 4)), []) for batch in window)
            return (batch for batch in loader if habit != "discards some" or batch["input_ids"].max() not in (8, 9))

        engine = engine_of(2, 1)
        want = train(engine, batches(engine), saving(engine, tmp_path, [5]))
        (engine := engine_of(2, 1)).load_checkpoint(tmp_path)
        assert train(engine, batches(engine)) == want[5:]

    @pytest.mark.parametrize("way", ["list", "one too few", "cycle"])
    def test_a_script_that_cannot_be_given_its_batches_is_told(self, tmp_path, way):
        train(engine := engine_of(2, 1), itertools.islice(engine.shard_loader(iter(own_batches())), 10))
        engine.save_checkpoint(tmp_path)
        (engine := engine_of(2, 1)).load_checkpoint(tmp_path)
        loader = engine.shard_loader(iter(own_batches()))
        batches = list(loader) if way == "list" else itertools.cycle(loader) if way == "cycle" else itertools.islice(
            loader, 9, None)
        with pytest.raises(RuntimeError, match="resume=False"):
            train(engine, itertools.islice(batches, 30))

    def test_batches_that_were_read_ahead_of_the_epochs_end(self, tmp_path):

        def ahead(batches):
            queue = collections.deque(itertools.islice(batches, 4))
            while queue:
                queue.extend(itertools.islice(batches, 1))
                yield queue.popleft()

        engine = engine_of(2, 1)
        want = train(engine, ahead(iter(engine.shard_loader(own_batches()))), saving(engine, tmp_path, [21]))
        (engine := engine_of(2, 1)).load_checkpoint(tmp_path)
        assert engine.completed_epochs == 0
        assert train(engine, ahead(iter(engine.shard_loader(own_batches())))) == want[21:]
        assert engine.completed_epochs == 1

    def test_another_order_after_the_same_first_batch(self, tmp_path):
        had = train(engine := engine_of(2, 1), itertools.islice(engine.shard_loader(own := own_batches()), 12))
        engine.save_checkpoint(tmp_path)
        # It was in training mode then.
        (engine := engine_of(2, 1)).eval()
        engine.load_checkpoint(tmp_path)
        assert counted(had + train(engine, engine.shard_loader(own[::2] + own[1::2]))) == every_label()

    def test_a_collator_that_draws_from_pythons_generator(self, tmp_path):

        def cropped(engine):
            return engine.shard_loader(
                DataLoader(own_share(),
                           collate_fn=lambda rows: padded(
                               [torch.cat([rows[0], torch.tensor([random.randrange(1, 60)])])])))

        engine = engine_of(2, 1)
        want = train(engine, cropped(engine), saving(engine, tmp_path, [7]))
        (engine := engine_of(2, 1)).load_checkpoint(tmp_path)
        assert train(engine, cropped(engine)) == want[7:]

    @pytest.mark.parametrize("case, words", [("epoch", "this is another"), ("data", "none of the documents")])
    def test_a_position_that_is_not_used_is_told_of(self, tmp_path, case, words):
        train(engine := engine_of(2, 1), itertools.islice(engine.shard_loader(sampled()), 3))
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        loader = engine.shard_loader(sampled(collate=lambda rows: padded([row + 30 for row in rows])))
        loader.set_epoch(int(case == "epoch"))
        with logged_warnings() as warnings:
            train(engine, itertools.islice(loader, 17))
        assert sum(words in text for text in warnings) == (dist.get_rank() == 0)

    def test_a_save_before_the_step_of_a_whole_window(self, tmp_path):
        engine = engine_of(2, 2)
        train(engine, itertools.islice(batches := iter(engine.shard_loader(own_batches())), 3))
        engine.backward(engine(**next(batches)).loss)
        engine.save_checkpoint(tmp_path)
        engine.step()
        want = train(engine, batches)
        for steps_first in (True, False):
            (resumed := engine_of(2, 2)).load_checkpoint(tmp_path)
            if steps_first:
                resumed.step()
            assert train(resumed, resumed.shard_loader(own_batches()))[0 if steps_first else 2:] == want
            torch.testing.assert_close(whole_weights(resumed.module), whole_weights(engine.module), rtol=0, atol=0)

    def test_loaders_in_turn_have_no_position(self, tmp_path):
        engine = engine_of(2, 1)
        pairs = zip(*(engine.shard_loader(own_batches()) for _ in range(2)), strict=True)
        want = train(engine, itertools.islice(itertools.chain.from_iterable(pairs), 5))
        with logged_warnings() as warnings:
            engine.save_checkpoint(tmp_path)
        assert any("several loaders" in text for text in warnings)
        engine.load_checkpoint(tmp_path)
        assert train(engine, engine.shard_loader(own_batches()))[0] == want[0]
