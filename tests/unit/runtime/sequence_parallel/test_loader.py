# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""UlyssesSPDataLoaderAdapter."""

import copy
import io
import itertools
import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
from deepspeed.runtime.sequence_parallel.engine import ensure_groups
from deepspeed.runtime.sequence_parallel.context import gather_sequence
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from unit.common import DistributedTest
from unit.oracle import assert_same_step, engine_config, engine_step, plain_step, tiny_model, token_mean
from unit.util import logged_warnings

from . import scripts


def adapter(loader):
    ensure_groups(2)
    return scripts.adapter(loader)


def numbered(number, rows=1, length=4):
    ids = torch.full((rows, length), number)
    return dict(input_ids=ids, labels=ids + 100)


def numbers(batches):
    """The number of each batch, or None for one without labels."""
    labelled = [(whole(batch["shift_labels"]) != -100).any() for batch in batches]
    return [int(batch["input_ids"][0, 0]) if has else None for batch, has in zip(batches, labelled, strict=True)]


def whole(tensor, dim=1):
    return gather_sequence(tensor, mpu.get_sequence_parallel_group(), dim).cpu()


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({
            key: row[0]
            for key, row in numbered(20 * self.epoch + n).items()
        } for n in range(dist.get_rank(), 12, 2))


class Batched(list):

    def __getitems__(self, indices):
        assert indices
        return [self[index] for index in indices]


class Stateful:
    """Keeps its own place, as torchdata's loader does."""

    def __init__(self):
        self.place, self.reads = 0, 0

    def __iter__(self):
        while self.place < 6:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield numbered(2 * self.place + dist.get_rank())

    def state_dict(self):
        return dict(place=self.place)

    def load_state_dict(self, state):
        self.place = state["place"]


def samples(kind=list):
    return kind({key: row[0] for key, row in numbered(number).items()} for number in range(12))


SOURCES = {
    "sampler":
    lambda: DataLoader(samples(), sampler=DistributedSampler(samples())),
    "batched":
    lambda: DataLoader(samples(Batched), sampler=DistributedSampler(samples())),
    "torch's generator":
    lambda: DataLoader(samples()[dist.get_rank()::2], shuffle=True),
    "own generator":
    lambda: DataLoader(samples()[dist.get_rank()::2], shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stream":
    lambda: DataLoader(Stream()),
    "list":
    lambda: [numbered(number) for number in range(dist.get_rank(), 12, 2)],
}


class TestBatches(DistributedTest):

    def test_any_shapes_in_any_order(self):

        def batch_of(rank):
            torch.manual_seed(rank)
            rows, length = 1 + rank, 7 - 3 * rank
            batch = dict(input_ids=torch.randint(9, (rows, length)),
                         labels=torch.randint(9, (rows, length)),
                         features=torch.randn(rows, length, 3).bfloat16(),
                         image_mask=torch.rand(rows, length) > 0.5,
                         reward=torch.randn(rows),
                         table=torch.randn(rows, 5),
                         count=torch.tensor(rank),
                         names=[f"sample {rank}"] * rows)
            return dict(reversed(batch.items())) if rank else batch

        source = batch_of(dist.get_rank())
        for rank, got in enumerate(adapter([source])):
            want = batch_of(rank)
            rows, length = want["input_ids"].shape
            assert got.pop("names") == want["names"] and "labels" not in got
            for key in ("reward", "table", "count"):
                assert torch.equal(got[key].cpu(), want[key])
            for key in ("input_ids", "features"):
                assert torch.equal(whole(got[key])[:, :length], want[key])
            assert torch.equal(whole(got["image_mask"].long())[:, :length].bool(), want["image_mask"])
            assert whole(
                got["shift_labels"]).tolist() == [row[1:] + [-100] * (2 - rank) for row in want["labels"].tolist()]
            assert whole(got["position_ids"]).tolist() == [[[0, 1, 2, 3, 4, 5, 6, 6], [0, 1, 2, 3]][rank]] * rows
            assert "attention_mask" not in got if rank else whole(got["attention_mask"]).tolist() == [[1] * 7 + [0]]
        assert rank == 1 and source.keys() == batch_of(0).keys()

    def test_positions_on_several_axes(self):
        positions = torch.arange(3 * 2 * 6).view(3, 2, 6)
        (got, ) = adapter(scripts.on_rank_0(dict(numbered(1, 2, 6), position_ids=positions)))
        assert torch.equal(whole(got["position_ids"], 2), positions)

    @pytest.mark.parametrize("options", [
        dict(),
        dict(return_flash_attn_kwargs=True, return_seq_idx=True),
        dict(return_flash_attn_kwargs=True, return_position_ids=False),
        dict(return_seq_idx=True, return_position_ids=False, return_tensors="np"), "left", "right"
    ],
                             ids=str)
    def test_the_collators_of_transformers(self, options):
        torch.manual_seed(0)
        documents = [torch.randint(1, 96, (length, )).tolist() for length in (5, 11, 7)]
        if isinstance(options, dict):
            collate = transformers.DataCollatorWithFlattening(**options)
        else:
            tokenizer = transformers.GPT2Tokenizer(vocab={"<pad>": 0},
                                                   merges=[],
                                                   pad_token="<pad>",
                                                   padding_side=options)
            collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        batch = collate([dict(input_ids=ids, labels=[-100] + ids[1:]) for ids in documents])
        model = tiny_model(use_cache=True)
        separate = [
            dict.fromkeys(("input_ids", "labels"), torch.tensor([ids], device=scripts.device())) for ids in documents
        ]
        want = plain_step(copy.deepcopy(model), [separate], token_mean)
        assert_same_step(
            engine_step(scripts.ulysses_engine(model, engine_config(0)), [batch], scripts.through_the_adapter), want)

    @pytest.mark.parametrize("bad, message", [
        (dict(labels=torch.ones(1, 4)), "dict with input_ids.*keys .'labels'"),
        (torch.ones(1, 4), "the type Tensor"),
        (dict(input_ids=torch.ones(1, 4)), r"ranks \[1\] have no labels"),
        (dict(input_ids=[[1, 2]]), "is a list. Give the loader a collate_fn"),
        (dict(numbered(1), labels=torch.ones(
            1, 3)), r"labels must have one value for each of the 1 x 4 tokens.*\(1, 3\)"),
        (dict(numbered(1), attention_mask=torch.ones(1, 1, 4, 4)), "Mark packed documents with position_ids"),
    ])
    def test_a_bad_batch_on_one_rank_raises_on_all(self, bad, message):
        with pytest.raises(ValueError, match=message):
            list(adapter([numbered(dist.get_rank()), bad if dist.get_rank() else numbered(2)]))

    @pytest.mark.world_size(4)
    def test_a_loader_that_fails_in_another_replica(self):

        def batches():
            yield numbered(dist.get_rank())
            if dist.get_rank() == 3:
                raise OSError("the disk is gone")

        with pytest.raises(OSError if dist.get_rank() == 3 else ValueError, match="the disk is gone"):
            list(adapter(batches()))


class TestEpochs(DistributedTest):

    def test_each_iter_starts_an_epoch_and_next_goes_on(self):
        loader = adapter(SOURCES["list"]())
        assert len(loader) == 12 and numbers([next(loader), next(loader), next(loader)]) == [0, 1, 2]
        batches = iter(loader)
        assert numbers(list(itertools.islice(batches, 5))) + numbers(list(batches)) == list(range(12))
        assert numbers(list(loader)) == list(range(12))
        assert numbers([next(loader) for _ in range(12)]) == list(range(12))
        with pytest.raises(StopIteration):
            next(loader)
        assert numbers([next(loader)]) == [0]

    def test_set_epoch_and_dataset(self):
        source = SOURCES["sampler"]()
        loader = adapter(source)
        first = numbers(list(loader))
        loader.set_epoch(1)
        second = numbers(list(loader))
        assert first != second and sorted(first) == sorted(second) == list(range(12))
        assert loader.dataset is source.dataset and loader.sampler.epoch == 1

    @pytest.mark.world_size(4)
    @pytest.mark.parametrize("counts, want", [((3, 1, 0, 2), ([0, 10, 1, 2], [30, None, 31, None])),
                                              ((1, 1, 0, 0), ([0, 10], [None, None]))])
    def test_different_numbers_of_batches(self, counts, want):
        rank = dist.get_rank()
        loader = adapter([numbered(10 * rank + n) for n in range(counts[rank])])
        assert numbers(list(loader)) == want[rank // 2] and len(loader) == len(want[0])

    @pytest.mark.world_size(4)
    def test_one_group_on_its_own(self):
        group, rank = ensure_groups(2).get_sequence_parallel_group(), dist.get_rank()
        if rank < 2:
            loader = UlyssesSPDataLoaderAdapter([numbered(rank)],
                                                rank,
                                                group,
                                                2,
                                                scripts.device(),
                                                with_other_replicas=False)
            assert numbers(list(loader)) == [0, 1]

    @pytest.mark.world_size(4)
    def test_one_group_on_its_own_without_saying_so(self):
        ensure_groups(2)
        rank = dist.get_rank()
        made_by_all = adapter([numbered(rank)])
        # A bar on one rank alone is no other place in the script.
        assert len(list(iter(tqdm(made_by_all) if rank == 0 else made_by_all))) == 2
        with mock.patch.dict(os.environ, DS_LONE_RANK_TIMEOUT="0.5"), logged_warnings() as warnings:
            for _ in range(2 if rank < 2 else 0):
                assert numbers(list(made_by_all)) == numbers(list(adapter([numbered(rank)]))) == [0, 1]
        assert sum("Not all replicas" in text for text in warnings) == (3 if rank < 2 else 0)
        # Other loaders still keep the replicas in step.
        assert len(list(adapter([numbered(rank)] * (1 + rank // 2)))) == 4

    def test_all_ranks_tell_accelerate_of_the_same_last_step(self):
        source = DataLoaderShard(samples()[dist.get_rank():5:2])
        assert [source.gradient_state.end_of_dataloader for _ in adapter(source)] == [False] * 4 + [True]

    def test_a_resume_in_another_order_is_refused(self):
        loader, shuffled = adapter(SOURCES["list"]()), adapter(SOURCES["list"]()[::1 if dist.get_rank() else -1])
        next(loader)
        shuffled.load_state_dict(loader.state_dict())
        with pytest.raises(ValueError, match="do not give the batches that they gave before"):
            next(shuffled)

    def test_one_state_serves_ranks_that_shuffle_alike(self):
        loader, resumed = (adapter(SOURCES["own generator"]()) for _ in range(2))
        list(loader)
        next(loader)
        state = [loader.state_dict()]
        dist.broadcast_object_list(state, src=0)
        resumed.load_state_dict(state[0])
        assert numbers(list(resumed)) == numbers(list(loader.iter))

    @pytest.mark.parametrize("skipped", [3, 4])
    @pytest.mark.parametrize("source", SOURCES)
    def test_skip_first_batches(self, source, skipped):

        def epoch(skip):
            torch.manual_seed(dist.get_rank())
            loader = adapter(SOURCES[source]())
            loader.set_epoch(1)
            return numbers(list(skip_first_batches(loader, skip) if skip else loader))

        assert epoch(skipped) == epoch(0)[skipped:]

    @pytest.mark.parametrize("taken", [0, 3, 4, 12])
    @pytest.mark.parametrize("source", SOURCES)
    def test_state_dict(self, source, taken):
        torch.manual_seed(dist.get_rank())
        loader = adapter(SOURCES[source]())
        list(loader)
        loader.set_epoch(1)
        batches = iter(loader)
        list(itertools.islice(batches, taken))
        file = io.BytesIO()
        torch.save(dict(loader=loader.state_dict(), random=torch.get_rng_state()), file)
        want = numbers(list(batches))
        loader.set_epoch(2)
        want += numbers(list(loader))

        saved, resumed = torch.load(io.BytesIO(file.getvalue())), adapter(SOURCES[source]())
        torch.set_rng_state(saved["random"])
        resumed.load_state_dict(saved["loader"])
        got = numbers(list(resumed))
        resumed.set_epoch(2)
        assert got + numbers(list(resumed)) == want and len(got) == 12 - taken

    def test_a_loader_with_its_own_state_is_not_read_again(self):
        loader, source = adapter(Stateful()), Stateful()
        list(itertools.islice(iter(loader), 7))
        resumed = adapter(source)
        resumed.load_state_dict(loader.state_dict())
        assert numbers([next(resumed), next(resumed)]) == [9, 10] and source.reads == 2
        again = adapter(Stateful())
        again.load_state_dict(resumed.state_dict())
        assert numbers(list(again)) == [11, 12, 13]

    def test_a_state_for_another_size(self):
        loader = adapter(SOURCES["list"]())
        next(loader)
        with pytest.raises(ValueError, match="size of 4, not 2"):
            loader.load_state_dict(dict(loader.state_dict(), size=4))


class TestWarning(DistributedTest):

    @pytest.mark.parametrize("identical", [False, True])
    def test_identical_data(self, identical):
        loader = adapter([numbered(n + (0 if identical else dist.get_rank())) for n in range(3)])
        with logged_warnings() as warnings:
            assert len([*loader, *loader]) == 12
        assert sum("DistributedSampler" in text for text in warnings) == (identical and dist.get_rank() == 0)
