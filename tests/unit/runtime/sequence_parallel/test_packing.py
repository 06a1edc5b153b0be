# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""PackingSampler: every document once, full packs, even work in each step, and the same order after a resume."""

import itertools
import random
from unittest import mock

import numpy
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from deepspeed import PackingSampler
from deepspeed import comm as dist
from deepspeed.comm.world import World
from deepspeed.runtime.sequence_parallel.data import packing
from unit.common import DistributedTest
from unit.oracle import tiny_model

from .scripts import block_engine
from .trainers import arguments, forget_accelerate, model_folder


def long_tailed(seed, count, most):
    draw = random.Random(seed)
    return [min(2 + int(most / 16 * draw.lognormvariate(0, 1.5)), most) for _ in range(count)]


def as_rank(rank, ranks):
    return mock.patch.object(packing, "find_world", lambda: World(rank, ranks, ""))


@pytest.mark.parametrize("seed", range(10))
def test_packs_are_full_and_steps_are_even(seed):
    lengths, replicas = long_tailed(seed, 3000, 4096), 2 + seed % 3
    with as_rank(0, replicas):
        packs = list(PackingSampler(numpy.array(lengths), 4096, seed=seed))
    assert sorted(itertools.chain(*packs)) == list(range(3000)) and len(packs) % replicas == 0
    tokens, costs = (torch.tensor([sum(lengths[index]**power for index in pack) for pack in packs])
                     for power in (1, 2))
    assert tokens.max() <= 4096 and tokens.float().mean() > 0.95 * 4096
    assert costs.view(-1, replicas).amax(1).sum() * replicas < 1.02 * costs.sum()


@pytest.mark.parametrize("count", [0, 1, 3, 50])
def test_the_ranks_shares_give_the_steps_in_order(count):
    sampler, shares = PackingSampler(long_tailed(0, count, 64), 64), []
    sampler.set_sequence_parallel_size(3, shard=False)
    with as_rank(0, 6):
        whole = list(sampler)
    sampler.set_sequence_parallel_size(3, shard=True)
    for rank in range(6):
        with as_rank(rank, 6):
            shares.append(list(sampler))
            assert len(sampler) == len(shares[-1])
    for replica in range(2):
        in_turn = itertools.chain(*itertools.zip_longest(*shares[3 * replica:3 * replica + 3]))
        assert list(filter(None, in_turn)) == whole[replica::2]


def test_only_the_seed_and_the_epoch_decide_the_order():
    first, second = (PackingSampler(long_tailed(0, 200, 64), 64) for _ in range(2))
    before = random.getstate()
    assert list(first) == list(first) == list(second) and random.getstate() == before
    second.set_epoch(1)
    assert list(first) != list(second) and sorted(first) == sorted(second)


@pytest.mark.parametrize("length", [0, 65])
def test_a_document_that_fits_no_pack_is_named(length):
    with pytest.raises(ValueError, match=f"Item 1 has {length} tokens"):
        PackingSampler([3, length], 64)


@pytest.mark.parametrize("max_tokens", ["9", None, 2.5])
def test_a_budget_that_is_no_count_is_named(max_tokens):
    with pytest.raises(ValueError, match="max_tokens is"):
        PackingSampler([1], max_tokens)


LENGTHS = long_tailed(1, 60, 32)
# The first token says which it is.
DOCUMENTS = [dict(input_ids=[index] * length) for index, length in enumerate(LENGTHS)]


def loader():
    return DataLoader(DOCUMENTS,
                      batch_sampler=PackingSampler(LENGTHS, 32),
                      collate_fn=transformers.DataCollatorWithFlattening())


def expected(size, epoch):
    (sampler := PackingSampler(LENGTHS, 32)).set_sequence_parallel_size(size, shard=False)
    sampler.set_epoch(epoch)
    return list(sampler)[dist.get_rank() // size::dist.get_world_size() // size]


class TestReplicas(DistributedTest):
    world_size = 4

    def test_shard_loader_gives_the_steps_and_resumes(self):
        engine = block_engine(tiny_model(), stage=0, size=2)

        def first_documents(batches):
            return [int(batch["input_ids"][0, 0]) for batch in batches]

        (batches := engine.shard_loader(loader())).set_epoch(3)
        whole = first_documents(batches)
        assert dist.get_rank() % 2 or whole == [pack[0] for pack in expected(2, 3)]
        start = first_documents(itertools.islice(batches, 3))
        (resumed := engine.shard_loader(loader())).load_state_dict(batches.state_dict())
        assert start + first_documents(resumed) == whole

    @pytest.mark.parametrize("size", [1, 2])
    def test_trainer_gives_the_steps(self, tmp_path, size):
        seen = []

        class PackingTrainer(transformers.Trainer):

            def get_train_dataloader(self):
                return self.accelerator.prepare(loader())

            def compute_loss(self, model, inputs, **options):
                seen.append(inputs["input_ids"][inputs["position_ids"] == 0].tolist())
                return super().compute_loss(model, inputs, **options)

        forget_accelerate()
        folder = model_folder(tmp_path)
        values = arguments(tmp_path,
                           "block",
                           size=size,
                           per_device_train_batch_size=1,
                           num_train_epochs=2,
                           accelerator_config=dict(even_batches=size > 1))
        given = transformers.TrainingArguments(**values)
        PackingTrainer(transformers.AutoModelForCausalLM.from_pretrained(folder), given).train()
        forget_accelerate()
        assert seen == expected(size, 0) + expected(size, 1)
