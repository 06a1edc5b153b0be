# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Images and video, and heads that give one result for a whole sequence."""

from unittest import mock

import pytest
import torch
import transformers

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.hf_internals.attention import Pattern
from deepspeed.runtime.sequence_parallel.attention.patterns import key_ranges
from deepspeed.runtime.sequence_parallel.data.documents import context_of_one_rank
from deepspeed.verify.oracle import labelled_tokens
from unit.common import DistributedTest
from unit.oracle import device, engine_step, model_loss, padded_batch, plain_step, random_batch, saved, tiny_config
from unit.util import TensorsMade, logged_warnings

from . import scripts, trainers
from .families import DELTA, assert_same_gradients, checkpointed
from .test_scope import vision_language_model

IMAGE, VIDEO = 3, 4


def qwen(kind="qwen3_vl"):
    torch.manual_seed(0)
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
    text = tiny_config().to_diff_dict() | dict(head_dim=8, rope_parameters=rope)
    vision = dict(depth=2, hidden_size=16, intermediate_size=8, num_heads=2, patch_size=2, out_hidden_size=32,
                  num_position_embeddings=16, initializer_range=0.2)  # yapf: disable
    del text["model_type"], text["layer_types"]
    (text.update(DELTA) if kind == "qwen3_5" else vision.update(deepstack_visual_indexes=[0, 1]))
    config = transformers.AutoConfig.for_model(kind,
                                               text_config=text,
                                               vision_config=vision,
                                               image_token_id=IMAGE,
                                               video_token_id=VIDEO)
    return checkpointed(transformers.AutoModelForImageTextToText.from_config(config))


def media_batch(*rows):
    """In a row, each run of "i" is an image, each "vv.vv" a video of two frames, and "." text."""
    generator = torch.Generator().manual_seed(len(rows[0]))
    kinds = torch.tensor([[".iv".index(mark) for mark in row] for row in rows])
    ids = torch.where(kinds > 0, kinds + IMAGE - 1, torch.randint(10, 90, kinds.shape, generator=generator))
    batch = dict(input_ids=ids, labels=ids.masked_fill(kinds > 0, -100), mm_token_type_ids=kinds)
    images = [[1, 2, 2 * len(run)] for row in rows for run in row.split(".") if "i" in run]
    videos = [[2, 2, 4]] * "".join(rows).count("vv.vv")
    for patches, key, grid in (("pixel_values", "image_grid_thw", images), ("pixel_values_videos", "video_grid_thw",
                                                                            videos)):
        if grid:
            batch[key] = torch.tensor(grid)
            batch[patches] = torch.randn(int(batch[key].prod(1).sum()), 24, generator=generator)
    return {key: value.to(device()) for key, value in batch.items()}


MEDIA = {
    "images and video": (".iii..vv.vv.iiiii..ii..", "..vv.vv.....i.........."),
    "one image in the first slice": (".iiii..................", ),
    "a video alone": (".........vv.vv.........", ),
    "text": ("." * 23, ),
}


def assert_replicas_are_exact(make, batches, **options):
    """Each replica gets one of the batches."""
    size = dist.get_world_size() // len(batches)
    want = plain_step(make(), batches, lr=64, weights=list(map(labelled_tokens, batches)))
    engine = scripts.block_engine(make(), size=size, lr=64, **options)
    replica, rank = divmod(dist.get_rank(), size)
    got = engine_step(engine, engine.shard_loader([batches[replica]] * (rank == 0)))
    torch.testing.assert_close(got.losses, [want.losses[replica]], rtol=1e-5, atol=0)
    assert_same_gradients(got, want)
    return engine


class TestImagesAndVideo(DistributedTest):

    @pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
    @pytest.mark.parametrize("media", MEDIA)
    def test_a_step_is_exact(self, kind, media):
        assert_replicas_are_exact(lambda: qwen(kind), [media_batch(*MEDIA[media])])

    @pytest.mark.world_size(3)
    def test_on_three_ranks_with_a_frozen_tower(self):

        def make():
            model = qwen()
            model.model.visual.requires_grad_(False)
            return scripts.with_lora(model, target_modules=["q_proj"])

        assert_replicas_are_exact(make, [media_batch(*MEDIA["images and video"])])

    def test_under_trainer(self, tmp_path):
        folder, rows = saved(qwen(), tmp_path / "model"), [row for rows in MEDIA.values() for row in rows]

        def make(values):
            return transformers.Trainer(transformers.AutoModelForImageTextToText.from_pretrained(folder),
                                        transformers.TrainingArguments(**values, remove_unused_columns=False),
                                        train_dataset=rows,
                                        data_collator=lambda rows: media_batch(*rows))

        trainers.check(tmp_path, make)

    def test_each_image_is_encoded_once_and_no_rank_embeds_all(self):
        batch, patches = media_batch(".iiiiii..iii..iii" + "." * 41), []
        engine = scripts.block_engine(qwen())
        engine.module.model.visual.register_forward_pre_hook(lambda _, args: patches.append(len(args[0])))
        with TensorsMade() as seen:
            scripts.through_the_block(engine, batch)
        shapes = {shape for _, shape in seen.made}
        assert patches == [24] and (1, 29, 32) in shapes and (1, 58, 32) not in shapes

    def test_where_images_cannot_be_shared_out_each_rank_takes_its_rows(self):
        with mock.patch("deepspeed.runtime.hf_internals.media.GRID_ARGUMENTS", set()):
            assert_replicas_are_exact(qwen, [media_batch(*MEDIA["images and video"])])

    def test_without_token_types_the_error_names_them(self):
        batch = media_batch(*MEDIA["a video alone"])
        del batch["mm_token_type_ids"]
        with pytest.raises(ValueError, match="needs mm_token_type_ids"):
            scripts.through_the_block(scripts.block_engine(qwen()), batch)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("pair", [("text", "images and video"), ("a video alone", "one image in the first slice")],
                             ids=["text", "video"])
    def test_replicas_with_different_media(self, pair, stage):
        assert_replicas_are_exact(qwen, [media_batch(*MEDIA[name]) for name in pair], stage=stage)

    @pytest.mark.world_size(4)
    def test_a_sliced_replica_without_images_for_several_steps(self):
        batches = [media_batch(*MEDIA[name]) for name in ("images and video", "text")]
        engine = assert_replicas_are_exact(qwen, batches)
        # By now ZeRO-3 fetches ahead.
        for step in range(4):
            mine = batches[(dist.get_rank() // 2 + step) % 2 if step % 3 else 1]
            engine_step(engine, engine.shard_loader([mine] * (dist.get_rank() % 2 == 0)))

    def test_a_replica_without_images_for_a_tower_of_fixed_size(self):
        batches = [random_batch(seed, length=23) for seed in range(2)]
        for batch in batches:
            batch["input_ids"].clamp_(max=90)
        batches[1]["input_ids"][:, 10:14] = 95
        batches[1]["pixel_values"] = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(device())
        assert_replicas_are_exact(lambda: vision_language_model("llava"), batches)


def test_a_block_of_tokens_with_a_gap_is_refused():
    ids = torch.zeros(1, 6, dtype=torch.long)
    context = context_of_one_rank(dict(input_ids=ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]])),
                                  gaps_split=False)
    start, stop = key_ranges(context, Pattern("block", torch.tensor([[0, 0, -1, 0, 0, -1]])))
    assert (start.tolist(), stop.tolist()) == ([[0, 0, 2, 3, 3, 5]], [[2, 2, 3, 5, 5, 6]])
    with pytest.raises(ValueError, match="must lie next to each other"):
        key_ranges(context, Pattern("block", torch.tensor([[0, -1, 0, 0, 0, -1]])))


def classifier(kind="qwen2", **overrides):
    torch.manual_seed(0)
    values = dict(num_labels=3, pad_token_id=7) | overrides
    return checkpointed(transformers.AutoModelForSequenceClassification.from_config(tiny_config(kind, **values)))


def samples(labels, *rows):
    """Some end in the first slice, and some at the very end, where the loader adds padding of another id."""
    batch = padded_batch(len(labels), *(rows or ["x" * 23, "x" * 9 + "." * 14, "...." + "x" * 19])[:len(labels)])
    ids = batch["input_ids"].clamp(min=8).masked_fill(batch["attention_mask"] == 0, 7)
    return dict(input_ids=ids, attention_mask=batch["attention_mask"], labels=torch.tensor(labels, device=device()))


NO_DROPOUT = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
HEADS = {
    "last token": ({}, [2, 0, 1]),
    "regression": (dict(num_labels=1), [0.5, -1.0, 2.0]),
    "a hybrid": (dict(kind="qwen3_5_text", **DELTA), [2, 0]),
    "first token": (dict(kind="bert", **NO_DROPOUT), [2, 0, 1]),
    "all layers on whole documents": (dict(kind="megatron-bert", **NO_DROPOUT), [2, 0, 1]),
    "trigrams": (dict(kind="mobilebert",
                      embedding_size=16,
                      intra_bottleneck_size=16,
                      normalization_type="layer_norm",
                      **NO_DROPOUT), [2, 0, 1]),
    "mean": (dict(kind="modernbert", classifier_pooling="mean", bos_token_id=1, eos_token_id=2), [2, 0, 1]),
}


class TestPooled(DistributedTest):

    @pytest.mark.parametrize("head", HEADS)
    def test_every_sample_of_a_step_weighs_the_same(self, head):
        options, labels = HEADS[head]
        steps = [samples(labels), samples(labels[:1])]
        want = plain_step(classifier(**options), steps, weights=[len(labels), 1])
        engine = scripts.block_engine(classifier(**options), gradient_accumulation_steps=2)
        got = engine_step(engine, engine.shard_loader(scripts.on_rank_0(*steps)))
        torch.testing.assert_close(got.losses, want.losses, rtol=1e-5, atol=0)
        assert_same_gradients(got, want)

    def test_a_loss_of_the_scripts_own_on_the_rewards(self):

        def preference(model, batch):
            output = model(**batch, output_hidden_states=True)
            assert output.hidden_states[-1].shape[1] == batch["input_ids"].shape[1]
            return -torch.nn.functional.logsigmoid(output.logits[0] - output.logits[1]).mean()

        batch = samples([0, 0])
        del batch["labels"]
        want = plain_step(classifier(num_labels=1), [batch], preference)
        engine = scripts.block_engine(classifier(num_labels=1))
        assert_same_gradients(engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch)), preference), want)

    def test_slices_that_were_cut_by_hand(self):
        batch = samples([2, 0], "x" * 24, "x" * 9 + "." * 15)
        want = plain_step(classifier(), [batch])
        engine = scripts.ulysses_engine(classifier(), scripts.engine_config(3))
        mine = {key: scripts.my_slice(value) if value.ndim > 1 else value for key, value in batch.items()}
        assert_same_gradients(engine_step(engine, [mine], model_loss), want)

    def test_a_replica_that_has_no_batch(self):
        batch = samples([0.5, -1.0])
        engine = scripts.block_engine(classifier(num_labels=1), size=1)
        assert_same_gradients(engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch))),
                              plain_step(classifier(num_labels=1), [batch]))

    def test_labels_that_are_not_per_sample(self):
        with pytest.raises(ValueError, match="a row for each of the 2 samples"):
            scripts.through_the_block(scripts.block_engine(classifier()), dict(samples([2, 0]), labels=[1]))

    @pytest.mark.parametrize("mode", ["mean", "last", "first"])
    def test_embeddings(self, mode):

        def make():
            torch.manual_seed(0)
            return transformers.AutoModel.from_config(tiny_config())

        def plain_pool(hidden, batch, _):
            rows = [row[mask.bool()] for row, mask in zip(hidden, batch["attention_mask"], strict=True)]
            return torch.stack([dict(mean=row.mean(0), last=row[-1], first=row[0])[mode] for row in rows])

        def contrast(pool):
            return lambda model, batch: pool(model(**batch).last_hidden_state, batch, mode).prod(0).square().mean()

        batch = samples([0, 0, 0])
        del batch["labels"]
        want = plain_step(make(), [batch], contrast(plain_pool))
        engine = scripts.block_engine(make())
        with logged_warnings() as warnings:
            got = engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch)),
                              contrast(deepspeed.sequence_parallel_pool))
        assert_same_gradients(got, want)
        assert not warnings
        with pytest.raises(ValueError, match="sequence_parallel_pool"):
            engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch)),
                        contrast(lambda hidden, *_: hidden.mean(1)))


class TestPooledWithoutSlices(DistributedTest):
    # A model that an earlier test has registered would take any batch for a slice.
    reuse_dist_env = False

    @pytest.mark.parametrize("pools", [False, True], ids=["logits", "embeddings"])
    def test_a_filler_without_labels_counts_for_nothing(self, pools):

        def size_of(model, batch):
            output = model(**batch, output_hidden_states=True)
            return (deepspeed.sequence_parallel_pool(output.hidden_states[-1], batch)
                    if pools else output.logits).norm()

        batch = samples([0, 0])
        del batch["labels"]
        want = plain_step(classifier(), [batch], size_of)
        engine = scripts.block_engine(classifier(), size=1)
        assert_same_gradients(engine_step(engine, engine.shard_loader(scripts.on_rank_0(batch)), size_of), want)

    def test_the_pool_of_a_whole_batch_stays_on_its_rank(self):
        engine, hidden = scripts.block_engine(classifier()), torch.randn(2, 5 + dist.get_rank(), 8, device=device())
        torch.testing.assert_close(deepspeed.sequence_parallel_pool(hidden, {}), hidden.mean(1))
        engine.destroy()


@pytest.mark.parametrize("shape, mode, message", [((2, 4, 8), "max", "mode is 'max'"), ((2, 5, 8), "mean", "shape")])
def test_what_cannot_be_pooled(shape, mode, message):
    with pytest.raises(ValueError, match=message):
        deepspeed.sequence_parallel_pool(torch.zeros(shape), dict(attention_mask=torch.ones(2, 4)), mode)
