# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""engine.save_pretrained writes what from_pretrained opens, and no other way writes empty weights without a word."""

import contextlib
import copy
import json
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM

import deepspeed
from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.runtime.saving import safetensors_file, weights
from unit.common import DistributedTest
from unit.oracle import (assert_same_weights, device, engine_config, engine_step, random_batch, saved, sgd_engine,
                         tiny_config, tiny_model, whole_weights)
from unit.runtime.saving.scripts import Net, engine_of, full_disk, on_rank_0, plain, train
from unit.runtime.saving.test_checkpoints import names, snapshots
from unit.util import let_accelerate_see_the_ranks, logged_warnings

OFFLOAD = dict(offload_optimizer=dict(device="cpu"), offload_param=dict(device="cpu"))
GATHER = dict(stage3_gather_16bit_weights_on_model_save=True)


def stored(folder):
    return {
        key: value
        for path in folder.glob("*.safetensors")
        for key, value in safetensors.torch.load_file(path).items()
    }


def assert_same_files(folder, reference_folder):
    torch.testing.assert_close(stored(folder), stored(reference_folder), rtol=0, atol=0)
    for path in reference_folder.glob("*config.json"):
        assert json.loads((folder / path.name).read_text()) == json.loads(path.read_text())


def with_lora(tmp_path, tied=False, rows=None, **options):
    model = AutoModelForCausalLM.from_pretrained(saved(tiny_model(tie_word_embeddings=tied), tmp_path / "base"))
    torch.manual_seed(1)
    model.resize_token_embeddings(rows)
    return peft.get_peft_model(model,
                               peft.LoraConfig(**{
                                   "target_modules": ["q_proj"],
                                   **options
                               }, init_lora_weights=False))


class TestSavePretrained(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("config", [
        *(engine_config(stage) for stage in range(4)),
        engine_config(zero=OFFLOAD, bf16=dict(enabled=True)),
        engine_config(zero=dict(stage3_param_persistence_threshold=100), sequence_parallel=dict(size=3)),
    ],
                             ids=["0", "1", "2", "3", "offload", "sp"])
    def test_after_a_step(self, tmp_path, config):
        model = tiny_model(tie_word_embeddings=True)
        model.model.layers[0].requires_grad_(False)
        engine, batches = sgd_engine(model, config), [random_batch(0)]
        engine_step(engine, list(engine.shard_loader(batches))[:1] if "sequence_parallel" in config else batches)
        with mock.patch.object(weights, "BUFFER_BYTES", 1000), logged_warnings() as warnings:
            engine.save_pretrained(tmp_path, max_shard_size="20KB")
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert_same_weights(loaded, model)
        assert not any(report.values()) and not warnings and loaded.dtype == model.dtype
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and len(list(tmp_path.glob("model-*"))) > 1

    @pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "resnet", "bert"])
    def test_writes_what_the_plain_model_would(self, tmp_path, kind):
        if kind in ("mixtral", "gpt_oss"):
            model = tiny_model(kind, "eager", num_local_experts=4, head_dim=8)
        elif kind == "bert":
            model = transformers.BertForMaskedLM(tiny_config("bert", hidden_size=12, intermediate_size=7))
            model.bert.embeddings.bfloat16()
        else:
            model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=3, hidden_sizes=[5], depths=[1]))
        reference = saved(model, tmp_path / "plain")
        with mock.patch.object(safetensors_file, "CHUNK_BYTES", 100):
            deepspeed.initialize(model=model, config=engine_config())[0].save_pretrained(tmp_path / "ours")
        assert_same_files(tmp_path / "ours", reference)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("options",
                             [{}, dict(rows=100), dict(use_dora=True, modules_to_save=["lm_head"])],
                             ids=str)
    def test_an_adapter(self, tmp_path, stage, options):
        model = with_lora(tmp_path, **options)
        reference = saved(model, tmp_path / "plain")
        sgd_engine(model, engine_config(stage)).save_pretrained(tmp_path / "ours")
        assert names(tmp_path / "ours") == names(reference)
        assert_same_files(tmp_path / "ours", reference)

    def test_a_prompt_learning_adapter(self, tmp_path):
        model = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        reference, engine = saved(model, tmp_path / "plain"), sgd_engine(model, engine_config())
        engine.save_pretrained(tmp_path / "ours")
        assert_same_files(tmp_path / "ours", reference)
        with pytest.raises(ValueError, match="cannot be merged"):
            engine.save_pretrained(tmp_path / "merged", merge_adapter=True)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("options", [
        dict(tied=True, use_dora=True),
        dict(tied=True, modules_to_save=["lm_head"]),
        dict(tied=True, target_modules=["embed_tokens", "v_proj"]),
    ],
                             ids=str)
    def test_a_merged_model(self, tmp_path, stage, options):
        model, batch = with_lora(tmp_path, **options).to(device()), random_batch(0)
        want, before = model(**batch).logits, whole_weights(model)
        sgd_engine(model, engine_config(stage)).save_pretrained(tmp_path / "ours", merge_adapter=True)
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
        assert not any(report.values()) and loaded.config.tie_word_embeddings == ("use_dora" in options)
        assert (loaded.to(device())(**batch).logits - want).norm() < 1e-4 * want.norm()
        torch.testing.assert_close(whole_weights(model), before, rtol=0, atol=0)

    def test_merging_unties_one_pair_of_several(self, tmp_path):
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(tiny_config("bert"))
        model.cls.predictions.bias.data.normal_()
        lora = peft.LoraConfig(target_modules=["word_embeddings"], init_lora_weights=False)
        model, ids = peft.get_peft_model(model, lora).to(device()).eval(), random_batch(0)["input_ids"]
        want = model(ids).logits
        sgd_engine(model, engine_config()).save_pretrained(tmp_path, merge_adapter=True)
        got = transformers.BertForMaskedLM.from_pretrained(tmp_path).to(device())(ids).logits
        assert (got - want).norm() < 1e-4 * want.norm()

    def test_a_compiled_model(self, tmp_path):
        model = tiny_model()
        model.model.layers[0] = torch.compile(model.model.layers[0])
        sgd_engine(torch.compile(model), engine_config()).save_pretrained(tmp_path / "ours")
        assert_same_files(tmp_path / "ours", saved(tiny_model(), tmp_path / "plain"))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_model_that_overrides_the_method(self, tmp_path, stage):

        class Custom(transformers.Qwen2ForCausalLM):

            def save_pretrained(self, path):
                super().save_pretrained(path)

        model = Custom.from_pretrained(saved(tiny_model(), tmp_path / "plain"))
        sgd_engine(model, engine_config(stage)).save_pretrained(tmp_path / "ours")
        dist.barrier()
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), tiny_model())

    def test_a_merged_model_is_not_put_under_its_adapter(self, tmp_path):
        engine = sgd_engine(with_lora(tmp_path), engine_config())
        engine.save_pretrained(tmp_path / "out")
        with pytest.raises(Exception, match="holds an adapter"):
            engine.save_pretrained(tmp_path / "out", merge_adapter=True)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_full_disk(self, tmp_path, stage):
        engine = sgd_engine(tiny_model(), engine_config(stage, GATHER))
        saves = [
            engine.save_pretrained, engine.save_16bit_model,
            lambda path: engine.save_16bit_model(path, "a.safetensors")
        ]
        for save in saves:
            save(tmp_path)
        before = {name: (tmp_path / name).read_bytes() for name in names(tmp_path)}
        engine_step(engine, [random_batch(0)])
        for save in saves:
            with full_disk(rank=0), pytest.raises(Exception, match=str(tmp_path)):
                save(tmp_path)
        assert {name: (tmp_path / name).read_bytes() for name in names(tmp_path)} == before

    @pytest.mark.parametrize("old_writer", ["transformers", "engine"])
    @pytest.mark.parametrize("rows", [96, 100])
    def test_every_moment_of_a_save_over_another(self, tmp_path, old_writer, rows):
        old, new, folder = tiny_model(), tiny_model(vocab_size=rows, initializer_range=0.2), tmp_path / "out"
        new.lm_head.weight.data += 1
        candidates = [whole_weights(old), whole_weights(new)]
        saved(old, folder) if old_writer == "transformers" else sgd_engine(old,
                                                                           engine_config()).save_pretrained(folder)
        engine = sgd_engine(new, engine_config())
        with snapshots(folder, tmp_path / "moments") if dist.get_rank() == 0 else contextlib.nullcontext():
            engine.save_pretrained(folder, max_shard_size="60KB")
        found = set()
        for moment in [*(tmp_path / "moments").iterdir(), folder] if dist.get_rank() == 0 else [folder]:
            got = whole_weights(AutoModelForCausalLM.from_pretrained(moment))
            is_new = got["lm_head.weight"].mean().item() > 0.5
            torch.testing.assert_close(got, candidates[is_new], rtol=0, atol=0)
            found.add(is_new)
        assert found == {True, dist.get_rank() > 0}
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert {name
                for name in names(folder)
                if "index" not in name and "config" not in name} == set(index["weight_map"].values())

    def test_calls_that_0_20_3_passed_on_to_the_model(self, tmp_path):
        reference = saved(tiny_model(), tmp_path / "plain")
        engines = [sgd_engine(tiny_model(), engine_config(stage)) for stage in (2, 3)]
        state = engines[1]._zero3_consolidated_16bit_state_dict()
        on_rank_0(lambda: engines[0].save_pretrained(tmp_path / "0"))
        on_rank_0(lambda: engines[0].save_pretrained(tmp_path / "1", variant="a"))
        on_rank_0(lambda: engines[1].save_pretrained(tmp_path / "2", state_dict=state))
        with zero.GatheredParameters(engines[1].parameters()):
            on_rank_0(lambda: engines[1].save_pretrained(tmp_path / "3"))
        for number in range(4):
            assert_same_files(tmp_path / str(number), reference)

    @pytest.mark.parametrize("stage", [1, 3])
    def test_save_16bit_model_as_safetensors(self, tmp_path, stage):
        train(engine_of(Net(), stage, zero=GATHER)).save_16bit_model(tmp_path, "net.safetensors")
        assert names(tmp_path) == ["net.safetensors"]
        torch.testing.assert_close(stored(tmp_path), plain(1))


class TestOtherWays(DistributedTest):

    @pytest.mark.parametrize("lora", [False, True])
    def test_the_models_own_save_pretrained(self, tmp_path, lora):
        model = with_lora(tmp_path) if lora else tiny_model()
        reference, folder = saved(model, tmp_path / "plain"), tmp_path / "ours"
        engine = sgd_engine(model, engine_config())
        for options in ({}, dict(state_dict=model.state_dict())):
            with pytest.raises(RuntimeError, match="ZeRO-3 has sharded.*engine.save_pretrained"):
                model.save_pretrained(folder, **options)
        assert not folder.exists()
        with logged_warnings() as warnings:
            model.save_pretrained(folder, state_dict=engine._zero3_consolidated_16bit_state_dict())
            engine.save_checkpoint(tmp_path / "checkpoint")
            engine.load_checkpoint(tmp_path / "checkpoint")
        assert_same_files(folder, reference)
        assert not warnings

    def test_state_dict_warns_once_for_each_line(self):
        with zero.Init():
            model = tiny_model()
        with logged_warnings() as warnings:
            for _ in range(2):
                model.state_dict()
            copy.deepcopy(model).state_dict()
            with zero.GatheredParameters(model.parameters()):
                model.state_dict()
        assert len(warnings) == 2 and all(__file__ in text and "engine.save_pretrained" in text for text in warnings)

    def test_pefts_state_dict_warns(self, tmp_path):
        model = sgd_engine(with_lora(tmp_path), engine_config()).module
        with logged_warnings() as warnings:
            with zero.GatheredParameters(param for param in model.parameters() if param.requires_grad):
                peft.get_peft_model_state_dict(model)
            assert not warnings
            peft.get_peft_model_state_dict(model)
        assert len(warnings) == 1

    def test_save_16bit_model_without_its_flag(self, tmp_path):
        with logged_warnings() as warnings:
            assert engine_of(Net()).save_16bit_model(tmp_path) is False
        assert "engine.save_pretrained" in warnings[-1] and not names(tmp_path)


class TestTrainer(DistributedTest):

    @pytest.mark.parametrize("gather", [False, True])
    def test_saves_quietly_and_resumes(self, tmp_path, gather):
        let_accelerate_see_the_ranks()
        rows = [{key: value[0].cpu() for key, value in random_batch(seed).items()} for seed in range(8)]

        def run(**options):
            config = engine_config(zero=dict(stage3_gather_16bit_weights_on_model_save=gather),
                                   gradient_clipping="auto")
            arguments = transformers.TrainingArguments(tmp_path / "run",
                                                       per_device_train_batch_size=1,
                                                       max_steps=2,
                                                       save_steps=1,
                                                       learning_rate=0.1,
                                                       deepspeed=config,
                                                       report_to=[])
            trainer = transformers.Trainer(AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
                                           arguments,
                                           train_dataset=rows)
            trainer.train(**options)
            return whole_weights(trainer.model)

        saved(tiny_model(), tmp_path / "base")
        with logged_warnings() as warnings:
            want = run()
            got = run(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert not [text for text in warnings if "save" in text or "checkpoint" in text]
