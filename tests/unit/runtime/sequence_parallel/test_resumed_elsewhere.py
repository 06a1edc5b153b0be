# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""shard_loader and Trainer go on in a job of another shape, with no sample lost or repeated."""

import itertools
import shutil

import pytest
import torch

from unit.common import DistributedTest, saved_by
from unit.oracle import whole_weights
from unit.runtime.saving.scripts import on_rank_0
from unit.runtime.sequence_parallel.test_resumed_loader import (SOURCES, counted, engine_of, every_label, sampled,
                                                                saving, train)
from unit.runtime.sequence_parallel.test_trainer import maker, samples
from unit.runtime.sequence_parallel.test_trainer_checkpoints import weights
from unit.runtime.sequence_parallel.trainers import arguments, model_folder

STOPS = (2, 5)


def save_all(folder):
    """Four ranks, as two replicas with two batches in a window."""
    for source in SOURCES:
        engine = engine_of(2, 2)
        loader = engine.shard_loader(SOURCES[source]())
        labels = train(engine, itertools.islice(loader, 5), saving(engine, folder / source, STOPS))
        # A window that is open is begun again.
        on_rank_0(torch.save, {stop: counted(labels[:stop - stop % 2]) for stop in STOPS}, folder / source / "had")
    engine = engine_of(2, 6)
    loader = engine.shard_loader(sampled())
    train(
        engine, loader,
        lambda: engine.micro_steps == 6 and engine.save_checkpoint(folder / "12",
                                                                   client_state=dict(loader=loader.state_dict())))
    on_rank_0(torch.save, whole_weights(engine.module), folder / "12" / "want")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saved_by(tmp_path_factory, 4, save_all)


@pytest.mark.parametrize("world_size, size", [(3, 1), (2, 2), (4, 4)])
class TestOtherShapes(DistributedTest):

    @pytest.mark.parametrize("source", SOURCES)
    def test_no_document_is_lost_or_repeated(self, saved, tmp_path, source, world_size, size):
        had = torch.load(saved / source / "had", weights_only=False)
        for stop in STOPS:
            (engine := engine_of(size, 1)).load_checkpoint(saved / source, stop)
            loader = engine.shard_loader(SOURCES[source]())
            first = train(engine, itertools.islice(loader, 2))
            # And from there once more, with the same ranks.
            engine.save_checkpoint(tmp_path)
            (engine := engine_of(size, 1)).load_checkpoint(tmp_path)
            loader = engine.shard_loader(SOURCES[source]())
            rest = [] if engine.completed_epochs else train(engine, loader)
            assert had[stop] + counted(first + rest) == every_label()
            assert engine.completed_epochs == 1 and counted(train(engine, loader)) == every_label()

    @pytest.mark.parametrize("by_hand", [False, True])
    def test_the_same_global_batch_gives_the_same_updates(self, saved, world_size, size, by_hand):
        engine = engine_of(size, 12 * size // world_size)
        start, state = whole_weights(engine.module), engine.load_checkpoint(saved / "12")[1]
        loader = engine.shard_loader(sampled())
        if by_hand:
            loader.load_state_dict(state["loader"])
        train(engine, loader)
        got, want = ({
            name: start[name] - value
            for name, value in weights.items()
        } for weights in (whole_weights(engine.module), torch.load(saved / "12" / "want")))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)


def on_any_ranks(folder, accumulation, **options):
    make = maker(model_folder(folder), samples(24))
    return make(
        arguments(folder,
                  "block",
                  max_steps=4,
                  optim="adamw_torch",
                  adam_epsilon=0.01,
                  gradient_accumulation_steps=accumulation,
                  **options))


def save_on_two(folder):
    want = weights(on_any_ranks(folder, 2, save_strategy="steps", save_steps=2))
    on_rank_0(torch.save, want, folder / "want")


@pytest.fixture
def by_trainer(tmp_path_factory):
    return saved_by(tmp_path_factory, 2, save_on_two)


class TestTrainer(DistributedTest):
    world_size = 4

    def test_the_same_global_batch(self, by_trainer, tmp_path):
        # Trainer takes the folder's own name for a pattern.
        on_rank_0(shutil.copytree, by_trainer / "run" / "checkpoint-2", tmp_path / "checkpoint-2")
        got = weights(on_any_ranks(tmp_path, 1), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        torch.testing.assert_close(got, torch.load(by_trainer / "want"), rtol=1e-4, atol=1e-5)
