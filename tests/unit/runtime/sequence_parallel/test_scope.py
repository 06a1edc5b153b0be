# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sequence parallelism belongs to the model being trained, and a model that it cannot serve is named."""

import copy
import io
import os
import types
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, device, engine_config, engine_step, packed_batch, padded_batch, plain_step,
                         random_batch, saved, sgd_engine, tiny_config, tiny_model)
from unit.util import logged_warnings

from . import scripts
from .test_kernels import stand_ins


def start(model, interface):
    """The engine, and a script for it."""
    if interface == "block":
        return scripts.block_engine(model), scripts.through_the_block
    return scripts.ulysses_engine(model, engine_config(3),
                                  disable_in_eval=interface == "off in eval"), scripts.through_the_adapter


def bert():
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(tiny_config("bert")).eval().to(device())


def own_batch():
    return padded_batch(dist.get_rank(), "..." + "x" * (8 + dist.get_rank()))


def vision_language_model(kind):
    torch.manual_seed(0)
    vision = dict(hidden_size=8,
                  intermediate_size=8,
                  num_hidden_layers=1,
                  num_attention_heads=2,
                  image_size=8,
                  patch_size=4)
    text = tiny_config("gemma3_text",
                       head_dim=8,
                       sliding_window=3,
                       layer_types=["sliding_attention", "full_attention"])
    config = {
        "llava":
        lambda: transformers.LlavaConfig(
            vision_config=vision, text_config=tiny_config("llama"), image_token_index=95, vision_feature_layer=-1),
        "gemma3":
        lambda: transformers.Gemma3Config(vision_config=dict(vision, vision_use_head=False),
                                          text_config=text,
                                          image_token_index=95,
                                          mm_tokens_per_image=4),
    }[kind]()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="sdpa")
    for name, param in model.named_parameters():
        if "projector" in name:
            nn.init.normal_(param)
        # The loss does not depend on these, so their updates are rounding errors.
        param.requires_grad_(not name.endswith("k_proj.bias"))
    return model


class Distillation(nn.Module):

    def __init__(self):
        super().__init__()
        self.teacher, self.student, self.encoder = tiny_model().requires_grad_(False), tiny_model(), bert()

    def forward(self, **batch):
        return self.student(**batch)


@pytest.mark.parametrize("interface", ["block", "adapter"])
class TestOtherModels(DistributedTest):

    def test_they_are_unaffected_on_any_one_rank(self, interface):
        model = tiny_model()
        others = [bert(), tiny_model().to(device()), type(model)(model.config).to(device())]
        want = [other(**own_batch())[-1] for other in others[1:]] + [others[0](own_batch()["input_ids"])[0]]
        engine, script = start(model, interface)
        engine_step(engine, [packed_batch(0, [5, 19])], script)
        if dist.get_rank() == 1:
            got = [other(**own_batch())[-1] for other in others[1:]] + [others[0](own_batch()["input_ids"])[0]]
            torch.testing.assert_close(got, want, rtol=0, atol=0)

    def test_a_copy_is_an_ordinary_model(self, interface):
        model = tiny_model()
        scripts.block_engine(model, 0) if interface == "block" else scripts.register(model)
        file = io.BytesIO()
        twins = [copy.deepcopy(model)] if interface == "adapter" else []
        if interface == "block":
            # The engine's own hooks cannot be pickled.
            model._forward_hooks.clear(), model._forward_pre_hooks.clear()
        torch.save(model, file)
        twins.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        model.lm_head.weight.data.zero_()
        for twin in twins:
            torch.testing.assert_close(
                twin.to(device())(**own_batch()).loss,
                tiny_model().to(device())(**own_batch()).loss)

    def test_inside_the_engines_module(self, interface):
        plain, model = Distillation().to(device()), Distillation()
        model.config = model.student.config
        engine, script = start(model, interface)
        torch.testing.assert_close(script(engine, random_batch(0)), plain(**random_batch(0)).loss)
        batch = random_batch(dist.get_rank())
        torch.testing.assert_close(model.teacher(**batch).loss, plain.teacher(**batch).loss)
        torch.testing.assert_close(model.encoder(batch["input_ids"])[0], plain.encoder(batch["input_ids"])[0])

    def test_a_reference_model_that_is_given_a_loaders_slice(self, interface):
        batch, reference = padded_batch(0, "...." + "x" * 20), tiny_model("mistral", sliding_window=5).to(device())
        want = reference(**batch).logits
        engine, _ = start(tiny_model(), interface)
        (mine, ) = scripts.adapter(scripts.on_rank_0(batch))
        torch.testing.assert_close(reference(**mine).logits, scripts.my_slice(want))
        reference.config._attn_implementation = "flash_attention_2"
        with stand_ins():
            got = reference(**mine).logits
        torch.testing.assert_close(got, scripts.my_slice(want), atol=1e-4, rtol=1e-4)

    def test_each_model_that_is_given_the_same_slice_is_checked(self, interface):
        engine, _ = start(tiny_model(), interface)
        (mine, ) = scripts.adapter(scripts.on_rank_0(random_batch(0)))
        tiny_model().to(device())(**mine)
        rope = dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)
        with pytest.raises(ValueError, match="LlamaAttention was given a slice"):
            tiny_model("llama", rope_parameters=rope).to(device())(**mine)

    @pytest.mark.parametrize("kind", ["llava", "gemma3"])
    def test_a_vision_tower_and_an_image_across_the_border(self, interface, kind):
        batch = random_batch(0, length=23)
        batch["input_ids"].clamp_(max=90)[:, 10:14] = 95
        batch["pixel_values"] = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(device())
        if kind == "gemma3":
            batch["token_type_ids"] = (batch["input_ids"] == 95).long()
        want = plain_step(vision_language_model(kind), [batch])
        engine, script = start(vision_language_model(kind), interface)
        assert_same_step(engine_step(engine, [batch], script), want)

    @pytest.mark.parametrize("use_cache", [False, True])
    def test_generate_after_training(self, interface, use_cache):
        plain = tiny_model()
        plain_step(plain, [random_batch(0)])
        engine, script = start(tiny_model(), interface)
        engine_step(engine, [random_batch(0)], script)
        prompt = {key: own_batch()[key] for key in ("input_ids", "attention_mask")}
        options = dict(max_new_tokens=4, do_sample=False, use_cache=use_cache)
        assert torch.equal(engine.module.generate(**prompt, **options), plain.generate(**prompt, **options))


class TestImages(DistributedTest):

    def test_the_ranks_compare_their_shapes_in_the_one_all_gather_of_a_forward(self):
        engine = scripts.block_engine(vision_language_model("llava"), stage=0)
        (batch, ) = engine.shard_loader(scripts.on_rank_0(random_batch(0)))
        with mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as all_gather:
            engine(**batch)
        assert all_gather.call_count == 1
        with pytest.raises(ValueError, match="media of different shapes"):
            engine(**batch, pixel_values=torch.zeros(1 + dist.get_rank(), 3, 8, 8, device=device()))


def logits_of_a_slice(model, batch):
    return model(**{key: scripts.my_slice(batch[key]) for key in ("input_ids", "position_ids")}).logits


class TestSlicesCutByHand(DistributedTest):
    """On 0.20.3 every model in the process took them."""

    # Ranks that were alone are out of step afterwards.
    reuse_dist_env = False

    @pytest.mark.world_size([2, 4])
    def test_a_reference_model_and_a_teacher_of_whole_sequences(self):
        # Every slice of the first batch is a document, and some of the second are.
        batches = [packed_batch(0, [6] * 4), packed_batch(1, [6, 11, 7]), random_batch(2)]
        reference, teacher = (tiny_model().to(device()).eval() for _ in range(2))
        want = [reference(**batch).logits for batch in batches]
        own = random_batch(dist.get_rank(), length=5 + dist.get_rank())
        own_logits = teacher(**own).logits
        engine, _ = start(tiny_model(), "adapter")
        reference(**own)
        with logged_warnings() as warnings:
            for batch, logits in zip(batches, want, strict=True):
                torch.testing.assert_close(teacher(**own).logits, own_logits, rtol=0, atol=0)
                got = logits_of_a_slice(reference, batch)
                torch.testing.assert_close(got, scripts.my_slice(logits), rtol=1e-4, atol=1e-4)
        assert ["is given slices" in text for text in warnings] == [True] * (dist.get_rank() == 0)

    def test_a_model_registered_by_name_in_eval_mode_without_an_engine(self, tmp_path):
        folder, batch = str(saved(tiny_model(), tmp_path)), random_batch(0)
        want = tiny_model().to(device())(**batch).logits
        UlyssesSPAttentionHF.register_with_transformers(folder, "sdpa", 2, 1)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device())
        torch.testing.assert_close(logits_of_a_slice(model, batch), scripts.my_slice(want))

    def test_a_first_rank_that_is_alone_goes_on_and_a_late_slice_is_refused(self):
        os.environ["DS_LONE_RANK_TIMEOUT"] = "0.2"
        reference, batch = tiny_model().to(device()), random_batch(0)
        want = reference(**batch).logits
        engine, _ = start(tiny_model(), "adapter")
        if dist.get_rank() == 0:
            torch.testing.assert_close(logits_of_a_slice(reference, batch), scripts.my_slice(want))
        dist.barrier()
        if dist.get_rank() == 1:
            with pytest.raises(RuntimeError, match="another rank has stopped waiting.*register_with_transformers"):
                logits_of_a_slice(reference, batch)

    def test_slices_after_many_whole_sequences_are_refused(self):
        reference, batch = tiny_model().to(device()), random_batch(0)
        engine, _ = start(tiny_model(), "adapter")
        for _ in range(16):
            reference(**batch)
        if dist.get_rank() == 1:
            with pytest.raises(RuntimeError, match="seems to be given a slice.*register_with_transformers"):
                logits_of_a_slice(reference, batch)

    def test_under_the_block_there_is_a_warning(self):
        engine, _ = start(tiny_model(), "block")
        with logged_warnings() as warnings:
            scripts.all_hand_sliced(tiny_model().to(device()), random_batch(0))
        assert sum("not sequence-parallel" in text for text in warnings) == dist.get_rank()


class TestEvaluation(DistributedTest):

    @pytest.mark.parametrize("interface", ["block", "adapter", "off in eval"])
    def test_padded_slices(self, interface):
        batch = padded_batch(0, "." * 13 + "x" * 10, "x" * 7 + "." * 16)
        engine, script = start(tiny_model(), interface)
        engine.eval()
        with torch.no_grad():
            torch.testing.assert_close(script(engine, batch), tiny_model().to(device())(**batch).loss)

    @pytest.mark.parametrize("interface", ["block", "off in eval"])
    def test_padded_whole_sequences(self, interface):
        engine, _ = start(tiny_model(), interface)
        engine.eval()
        torch.testing.assert_close(engine(**own_batch()).logits, tiny_model().to(device())(**own_batch()).logits)


class TestRegistering(DistributedTest):
    # They look at what transformers had before any model was registered.
    reuse_dist_env = False

    @pytest.mark.world_size(4)
    def test_again_with_any_size(self):
        batches, model = [packed_batch(0, [5, 19])], tiny_model()
        want = plain_step(tiny_model(), batches)
        for size in (2, 2, 4):
            mpu = scripts.register(model, size)
        assert_same_step(engine_step(sgd_engine(model, engine_config(3), mpu=mpu), batches, scripts.all_hand_sliced),
                         want)

    def test_by_name_it_goes_to_the_engines_model(self, tmp_path):
        folder, batches = str(saved(tiny_model(), tmp_path)), [padded_batch(0, "...." + "x" * 20)]
        want = plain_step(tiny_model(), batches)
        mpu = UlyssesSPAttentionHF.register_with_transformers(folder, "sdpa", 2, 1)
        model, teacher = (transformers.AutoModelForCausalLM.from_pretrained(folder).to(device()) for _ in range(2))
        expected = tiny_model().to(device())(**own_batch()).loss
        torch.testing.assert_close(teacher(**own_batch()).loss, expected)
        engine = sgd_engine(model, engine_config(3), mpu=mpu)
        assert_same_step(engine_step(engine, batches, scripts.all_hand_sliced), want)
        torch.testing.assert_close(teacher.train()(**own_batch()).loss, expected)

    def test_by_name_without_an_engine(self, tmp_path):
        folder, batch = str(saved(tiny_model(), tmp_path)), padded_batch(0, "...." + "x" * 20)
        want = tiny_model().to(device())(**batch).logits
        UlyssesSPAttentionHF.register_with_transformers(folder, "sdpa", 2, 1)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device()).train()
        got = model(**{key: scripts.my_slice(tensor) for key, tensor in batch.items()}).logits
        torch.testing.assert_close(got, scripts.my_slice(want))

    def test_only_the_named_attention_is_wrapped(self):
        functions, name = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, "kernels-community/flash-attn2"
        sdpa, kernel = functions["sdpa"], functions["flash_attention_2"]
        model = types.SimpleNamespace(config=tiny_config())
        model.config._attn_implementation = name
        with mock.patch.object(transformers.modeling_flash_attention_utils, "lazy_import_flash_attention",
                               lambda name: functions.register(name, kernel)):
            UlyssesSPAttentionHF.register_with_transformers(model, name, 2, 1)
        assert functions["sdpa"] is sdpa and functions[name] is not kernel

    def test_an_old_engine_that_is_destroyed_late(self):
        batch, model = random_batch(0), tiny_model()
        first, second = (scripts.ulysses_engine(model, engine_config(0)) for _ in range(2))
        first.destroy()
        torch.testing.assert_close(scripts.hand_sliced(second, batch), tiny_model().to(device())(**batch).loss)

    def test_destroy_leaves_transformers_as_it_was(self):
        functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        sdpa, model = functions["sdpa"], tiny_model()
        engine = scripts.block_engine(model, stage=0)
        scripts.through_the_block(engine, random_batch(0))
        engine.destroy()
        assert functions["sdpa"] is sdpa and not {"forward", "generate", "_loss_function", "_call_impl"
                                                  } & vars(model).keys()

    def test_a_second_engine_without_the_block_averages_over_all_ranks(self):
        batches = [random_batch(seed) for seed in range(2)]
        want = plain_step(tiny_model(), batches)
        want.losses = [want.losses[dist.get_rank()]]
        first = scripts.block_engine(tiny_model())
        assert_same_step(engine_step(sgd_engine(tiny_model(), engine_config(2)), [batches[dist.get_rank()]]), want)
        assert_same_step(engine_step(first, batches[:1], scripts.through_the_block),
                         plain_step(tiny_model(), batches[:1]))


def with_own_attention():
    model = tiny_model()
    layer = model.model.layers[1].self_attn
    layer.forward = types.MethodType(lambda self, hidden_states, **_: (hidden_states.cumsum(1), None), layer)
    return model


def with_a_gru():
    model = tiny_model()
    model.model.layers[0].memory = nn.GRU(4, 4)
    return model


def with_a_mask_of_its_own():
    model = tiny_model()
    model.model.layers[0].register_forward_pre_hook(lambda _, args, kwargs: kwargs["attention_mask"][:, :, :4],
                                                    with_kwargs=True)
    return model


def with_a_bias_for_each_pair():
    model = tiny_model()
    bias = torch.zeros(1, 4, 12, 12, device=device())
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda _, args, kwargs:
                                                              (args, dict(kwargs, position_bias=bias)),
                                                              with_kwargs=True)
    return model


class OwnHead(transformers.Qwen2PreTrainedModel):

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.Qwen2Model(config)

    def forward(self, input_ids, **kwargs):
        return dict(logits=self.model(input_ids, **kwargs).last_hidden_state.amax(1))


def with_a_bidirectional_layer():
    model = tiny_model()
    model.model.layers[1].self_attn.is_causal = False
    return model


UNFIT = {
    "Qwen2Attention is bidirectional but has a causal mask":
    with_a_bidirectional_layer,
    "layers.1.self_attn .Qwen2Attention. computes attention without":
    with_own_attention,
    "Qwen2ForCausalLM works on its attention mask itself":
    with_a_mask_of_its_own,
    "Qwen2Attention gives its attention position_bias":
    with_a_bias_for_each_pair,
    "prompt learning":
    lambda: peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


class TestRefused(DistributedTest):

    @pytest.mark.parametrize("interface", ["block", "adapter"])
    @pytest.mark.parametrize("message", UNFIT)
    def test_by_name(self, interface, message):
        with pytest.raises(ValueError, match=message):
            engine, script = start(UNFIT[message](), interface)
            script(engine, random_batch(0))

    def test_an_implementation_that_is_chosen_after_training(self):
        engine, batch = scripts.block_engine(tiny_model()), random_batch(0)
        want = scripts.through_the_block(engine, batch)
        engine.module.set_attn_implementation("eager")
        torch.testing.assert_close(scripts.through_the_block(engine, batch), want)
        engine.module.config._attn_implementation = "paged|eager"
        with pytest.raises(ValueError, match="Qwen2ForCausalLM uses the attention implementation 'paged"):
            scripts.through_the_block(engine, batch)

    def test_positions_that_the_model_would_count_from_its_mask(self):
        batch = padded_batch(0, "...." + "x" * 20)
        del batch["position_ids"]
        with pytest.raises(ValueError, match="OPTForCausalLM numbers its tokens.*Put position_ids"):
            scripts.through_the_block(scripts.block_engine(tiny_model("opt", ffn_dim=8, word_embed_proj_dim=32)),
                                      batch)

    def test_a_result_for_the_whole_sequence(self):
        engine = scripts.block_engine(OwnHead(tiny_config()))
        (mine, ) = engine.shard_loader(scripts.on_rank_0(dict(input_ids=random_batch(0)["input_ids"])))
        with pytest.raises(ValueError, match="OwnHead gives one result.*sequence_parallel_pool"):
            engine(**mine)

    def test_token_mixing_can_be_allowed(self):
        config = engine_config(sequence_parallel=dict(size=2, allow_token_mixing=True))
        engine, *_ = deepspeed.initialize(model=with_a_gru(), config=config)
        torch.testing.assert_close(scripts.through_the_block(engine, random_batch(0)),
                                   tiny_model().to(device())(**random_batch(0)).loss)
