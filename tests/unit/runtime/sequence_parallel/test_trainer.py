# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The real Trainer under sequence parallelism, against the same Trainer in one plain process."""

import dataclasses
import os
import sys
import types
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, pad
from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm

from deepspeed import comm as dist
from deepspeed import sequence_parallel_log_probs, sequence_parallel_loss
from unit.common import DistributedTest
from unit.oracle import assert_same_update, device, plain_step, tiny_model, whole_weights
from unit.util import TensorsMade, fp16_on_any_cpu, logged_warnings
from unit.versions import since

from .families import FAMILIES
from .trainers import (LR, ROUTES, alone, arguments, check, forget_accelerate, model_folder, moved, token_lists,
                       tokenizer, trained, with_known_values, with_lora)


def samples(count, **options):
    return [dict(input_ids=ids) for ids in token_lists(count, **options)]


def collate(rows):
    """Pads on the left."""
    length = max(len(row["input_ids"]) for row in rows)
    ids = torch.tensor([[-1] * (length - len(row["input_ids"])) + row["input_ids"] for row in rows])
    mask = (ids >= 0).long()
    return dict(input_ids=ids.clamp(min=0), labels=ids.masked_fill(mask.cumsum(1) <= 1, -100), attention_mask=mask)


class Stream(torch.utils.data.IterableDataset):

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def maker(folder, dataset=None, kind=transformers.Trainer, change=lambda model: model, args=None, **more):
    dataset = samples(11) if dataset is None else dataset

    def make(values):
        given = (args or transformers.TrainingArguments)(**values)
        model = change(transformers.AutoModelForCausalLM.from_pretrained(folder))
        return kind(model, given,
                    **dict(data_collator=collate, train_dataset=dataset, eval_dataset=samples(7, seed=1)) | more)

    return make


def squared_loss(outputs, labels, num_items_in_batch):
    losses = cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch / 10


class OwnLoss(transformers.Trainer):
    """A mean over sequences, with a penalty on the hidden states, a penalty on a weight, and a random factor."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs, output_hidden_states=True)
        losses = cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none").sum(1) / 10
        size = (outputs.hidden_states[1].square().mean(-1) * inputs["attention_mask"]).sum(1)
        return (losses + size / 100).mean() * torch.rand(()).item() + self.model.model.norm.weight.square().sum() / 100


@dataclasses.dataclass
class FusedOutput:
    loss: torch.Tensor
    token_accuracy: torch.Tensor


def flat_error(got, want):
    got, want = (torch.cat([tensor.flatten() for tensor in step.update.values()]) for step in (got, want))
    return float((got - want).norm() / want.norm())


class WithValues(torch.nn.Module):
    """A script's own module around the model."""

    def __init__(self, model, head):
        super().__init__()
        self.model, self.config, self.head = model, model.config, with_known_values(head)

    def forward(self, input_ids, attention_mask, labels):
        outputs, labelled = self.model(input_ids, attention_mask, output_hidden_states=True), labels != -100
        losses = cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none").sum(1)
        values = self.head(outputs.hidden_states[-1])[..., 0]
        return dict(loss=((losses + (values.square() * labelled).sum(1)) / labelled.sum(1)).mean())


def narrow_head():
    return torch.nn.Sequential(torch.nn.Linear(32, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def normed_head():
    return torch.nn.Sequential(Qwen2RMSNorm(32), torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))


class TestTraining(DistributedTest):

    @pytest.mark.parametrize("route", ROUTES)
    def test_two_epochs_with_a_short_last_batch(self, tmp_path, route):
        check(tmp_path,
              maker(model_folder(tmp_path)),
              route,
              num_train_epochs=2,
              warmup_steps=2,
              eval_strategy="epoch",
              gradient_checkpointing=True,
              include_num_input_tokens_seen=True)

    @pytest.mark.parametrize("stage", [0, 1, 2])
    def test_other_stages_with_clipping(self, tmp_path, stage):
        check(tmp_path, maker(model_folder(tmp_path)), stage=stage, max_grad_norm=0.5)

    def test_lora(self, tmp_path):
        check(tmp_path, maker(model_folder(tmp_path), change=with_lora), eval_strategy="epoch", label_names=["labels"])

    @pytest.mark.parametrize("route", ROUTES)
    @pytest.mark.parametrize("loss", ["stock", "function", "smoothing"])
    def test_no_loss_holds_more_than_a_tile_of_logits(self, tmp_path, route, loss):
        make = maker(model_folder(tmp_path), compute_loss_func=squared_loss if loss == "function" else None)
        options = dict(label_smoothing_factor=0.2 * (loss == "smoothing"), max_steps=1)
        block = dict(tiled_loss=3, tiled_mlp=4, offload_checkpoints=True)
        trainer = check(tmp_path, make, route, block=block, **options)
        with TensorsMade() as seen:
            trainer.training_step(trainer.model_wrapped, collate(samples(2)), torch.tensor(9, device=device()))
        assert seen.most_logits() == 3

    def test_without_the_tiled_loss(self, tmp_path):
        check(tmp_path, maker(model_folder(tmp_path)), block=dict(tiled_loss=False))

    @pytest.mark.parametrize("route", ROUTES)
    def test_a_loss_of_the_scripts_own(self, tmp_path, route):
        check(tmp_path, maker(model_folder(tmp_path), kind=OwnLoss), route, stage=2)

    def test_a_value_head_in_a_module_of_the_scripts_own(self, tmp_path):
        check(tmp_path,
              maker(model_folder(tmp_path), change=lambda model: WithValues(model, normed_head())),
              max_steps=2)

    @pytest.mark.parametrize("accuracy", [False, True])
    def test_a_fused_loss_like_ligers_gets_this_ranks_tokens(self, tmp_path, accuracy):
        """Liger needs a GPU. This has the names and the arguments of its 0.8.7."""
        library, lengths = types.ModuleType("liger_kernel.transformers.model.loss_utils"), []

        def fused(hidden, weight, target, count=None, ignore_index=-100, softcap=None, return_token_accuracy=False):
            lengths.append(len(hidden))
            logits, labelled = hidden @ weight.T, (target != ignore_index).sum()
            loss = cross_entropy(logits, target, reduction="sum") / (labelled if count is None else count)
            return FusedOutput(loss, (logits.argmax(1) == target).sum() / labelled) if return_token_accuracy else loss

        def forward(model, input_ids, attention_mask, labels, **kwargs):
            hidden = model.model(input_ids=input_ids, attention_mask=attention_mask)[0].view(-1, 32)
            result = library.fixed_fused_linear_cross_entropy(hidden,
                                                              model.lm_head.weight,
                                                              pad(labels[:, 1:], (0, 1), value=-100).flatten(),
                                                              kwargs.get("num_items_in_batch"),
                                                              -100,
                                                              None,
                                                              return_token_accuracy=accuracy)
            return dict(loss=result.loss + result.token_accuracy if accuracy else result)

        def with_fused_loss(model):
            model.forward = types.MethodType(forward, model)
            return model

        library.fixed_fused_linear_cross_entropy = fused
        rows = [dict(input_ids=[3, 4, 5, 6] * 10)] * 2
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, library.__name__, library)
            check(tmp_path, maker(model_folder(tmp_path), rows, change=with_fused_loss))
        assert lengths == [80, 40]

    @pytest.mark.parametrize("dtype", ["bf16", "fp16"])
    def test_16_bits_err_as_without_sequence_parallelism(self, tmp_path, dtype):
        make, errors = maker(model_folder(tmp_path), compute_loss_func=squared_loss), []
        with alone():
            *_, want = trained(make, arguments(tmp_path, "plain", max_steps=1), lambda _: None)
        for route, samples_on_a_rank in (("none", 1), ("block", 2)):
            forget_accelerate()
            config = {dtype: dict(enabled=True, **dict(loss_scale=64) if dtype == "fp16" else {})}
            values = arguments(tmp_path,
                               route,
                               max_steps=1,
                               config=config,
                               use_cpu=device().type == "cpu",
                               per_device_train_batch_size=samples_on_a_rank,
                               **{dtype: True})
            with fp16_on_any_cpu():
                errors.append(flat_error(trained(make, values, lambda _: None)[2], want))
        assert errors[1] < 2 * errors[0] < 0.5, errors

    def test_neftune_has_the_noise_of_the_whole_sequence(self, tmp_path):
        make = maker(model_folder(tmp_path), [dict(input_ids=list(range(3, 67)))] * 4)
        trainer = make(arguments(tmp_path, "block", stage=1, max_steps=1, neftune_noise_alpha=5.0))
        bounds = []
        with mock.patch.object(torch.Tensor, "uniform_", lambda noise, low, high: bounds.append(high) or noise):
            trainer.train()
        assert float(bounds[0]) == pytest.approx(5 / (64 * 32)**0.5)

    def test_a_second_trainer_on_the_model(self, tmp_path):

        def again(first):
            forget_accelerate()
            args = dataclasses.replace(first.args)
            transformers.Trainer(first.model, args, data_collator=collate, train_dataset=samples(8)).train()

        check(tmp_path, maker(model_folder(tmp_path)), then=again)

    def test_adafactor(self, tmp_path):
        check(tmp_path, maker(model_folder(tmp_path)), optim="adafactor")

    def test_a_wrong_chat_template_is_pointed_out(self, tmp_path):
        rows = [dict(input_ids=[1, 2, 3, 4], labels=[-100] * 4)] * 4
        make = maker(model_folder(tmp_path), rows, data_collator=None)
        with logged_warnings() as told:
            make(arguments(tmp_path, "block")).train()
        assert any("had no labels" in text for text in told) == (dist.get_rank() == 0)

    def test_the_forks_own_functions_take_whole_batches(self, tmp_path):

        class Own(transformers.Trainer):

            def compute_loss(self, model, inputs, **_):
                if self.deepspeed is None:
                    return model(**inputs).loss * 2
                labels = inputs["labels"][:, 1:]
                mean = -sequence_parallel_log_probs(model, inputs).sum() / (labels != -100).sum()
                return mean + sequence_parallel_loss(model(**inputs).loss, labels)

        check(tmp_path, maker(model_folder(tmp_path), kind=Own))

    @since("4.53", "packed documents under sdpa")
    def test_flattened_documents(self, tmp_path):

        def without_cache(model):
            model.config.use_cache = False
            return model

        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        check(tmp_path,
              maker(model_folder(tmp_path), change=without_cache, data_collator=collator),
              eval_strategy="epoch")

    def test_a_collator_that_differs_between_ranks(self, tmp_path):

        def on_rank_0(rows):
            return collate(
                rows if torch.distributed.GroupMember.WORLD.rank() == 0 or "RANK" not in os.environ else rows[:1])

        check(tmp_path, maker(model_folder(tmp_path), data_collator=on_rank_0))

    def test_a_stream_of_unequal_batches_that_ends(self, tmp_path):
        check(tmp_path,
              maker(model_folder(tmp_path), Stream(samples(7))),
              max_steps=4,
              include_num_input_tokens_seen=True)

    @pytest.mark.parametrize("kind, overrides", [
        ("gemma3_text", dict(final_logit_softcapping=3.0, sliding_window=4, head_dim=8)),
        ("mixtral", dict(output_router_logits=True, router_aux_loss_coef=0.5, num_local_experts=4)),
        ("granite", dict(logits_scaling=2.0)),
    ])
    def test_other_heads_and_losses(self, tmp_path, kind, overrides):
        check(tmp_path, maker(model_folder(tmp_path, kind, **overrides)), max_steps=2)

    @pytest.mark.parametrize("kind, head", [("qwen2", "SequenceClassification"), ("qwen2", "TokenClassification"),
                                            ("bert", "SequenceClassification"), ("bert", "MaskedLM")])
    @since("5.0", "these heads and encoders with the attention registry")
    def test_heads_that_do_not_generate(self, tmp_path, kind, head):
        folder = model_folder(tmp_path,
                              kind,
                              classifier_dropout=0.0,
                              hidden_dropout_prob=0.0,
                              attention_probs_dropout_prob=0.0)

        def is_new(name, _):
            return name.startswith(("score", "classifier", "bert.pooler"))

        def label(rows):
            batch = tokenizer().pad(rows, return_tensors="pt")
            ids = batch["input_ids"]
            per_token = (ids if head == "MaskedLM" else ids % 2).masked_fill(ids == 0, -100)
            return dict(batch, labels=ids[:, 0] % 2 if head == "SequenceClassification" else per_token)

        def make(values):
            given = transformers.TrainingArguments(**values)
            model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
            for name, param in model.named_parameters():
                # A key's bias has no gradient but for rounding.
                param.requires_grad_(not name.endswith("key.bias"))
            return transformers.Trainer(with_known_values(model, is_new), given, label, samples(7))

        check(tmp_path,
              make,
              max_steps=1,
              then=lambda trainer: trainer.predict(samples(3)).predictions,
              gathers=head == "MaskedLM")

    @pytest.mark.slow
    def test_torch_compile(self, tmp_path):

        def compiled(model):
            if "RANK" in os.environ:
                model.compile(backend="aot_eager")
            return model

        check(tmp_path, maker(model_folder(tmp_path, num_hidden_layers=1), samples(2), change=compiled), stage=2)


class TestSeveralReplicas(DistributedTest):
    """The plain run's batch is that of all replicas."""
    world_size = 4

    @pytest.mark.parametrize(
        "count, route",
        [(9, "block"),
         (15, "block"), pytest.param(14, "accelerate", marks=ROUTES[1].marks)])
    def test_no_sample_is_lost_or_repeated(self, tmp_path, count, route):
        check(tmp_path,
              maker(model_folder(tmp_path), samples(count)),
              route,
              eval_strategy="epoch",
              include_num_input_tokens_seen="non_padding",
              then=lambda trainer: trainer.predict(samples(5)).label_ids[:, 0].shape,
              gathers=True)

    @pytest.mark.parametrize("count", [9, 11])
    def test_a_mean_over_samples(self, tmp_path, count):

        class Mean(transformers.Trainer):

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                labels, outputs = inputs["labels"][:, 1:], model(**inputs, num_items_in_batch=num_items_in_batch)
                losses = cross_entropy(outputs.logits[:, :-1].mT, labels, reduction="none")
                return (losses.sum(1) / (labels != -100).sum(1)).mean()

        check(tmp_path, maker(model_folder(tmp_path), samples(count), Mean), stage=1)

    def test_a_filler_has_labels_to_divide_by(self, tmp_path):
        make = maker(model_folder(tmp_path), samples(9), change=lambda model: WithValues(model, narrow_head()))
        check(tmp_path, make, stage=1)

    def test_logits_of_unequal_lengths_are_not_gathered_for_metrics(self, tmp_path):
        make = maker(model_folder(tmp_path),
                     preprocess_logits_for_metrics=lambda logits, labels: logits.amax(-1) * (labels != -100),
                     compute_metrics=lambda prediction: dict(total=prediction.predictions.clip(0).sum()),
                     data_collator=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
        check(tmp_path, make, eval_strategy="epoch", max_steps=1)

    @pytest.mark.parametrize("drop_last", [False, True])
    def test_a_stream(self, tmp_path, drop_last):
        check(tmp_path,
              maker(model_folder(tmp_path), Stream(samples(13))),
              max_steps=3,
              stage=1,
              dataloader_drop_last=drop_last)

    def test_one_group_of_four(self, tmp_path):
        check(tmp_path, maker(model_folder(tmp_path)), size=4, max_steps=2)

    def test_a_loader_of_each_ranks_own_samples(self, tmp_path):

        class Own(transformers.Trainer):

            def get_train_dataloader(self):
                ranks = int(os.environ.get("WORLD_SIZE", 1))
                size = self.args.per_device_train_batch_size
                batches = [collate(rows[start:start + size]) for start in range(0, 16, size)]
                return batches[self.args.process_index::ranks]

        rows = samples(16)
        check(tmp_path, maker(model_folder(tmp_path), rows, Own), stage=1)

    @since("5.17", "this sampler")
    def test_a_sampler_that_balances_the_replicas(self, tmp_path):
        seen, rows = [], samples(16)

        def note(batch):
            seen.extend(tuple(row["input_ids"]) for row in batch)
            return collate(batch)

        values = arguments(tmp_path, "block", stage=1, train_sampling_strategy="batch_rebalance")
        trainer = maker(model_folder(tmp_path), rows, data_collator=note)(values)
        trainer.train()
        everyone = [None] * 4
        dist.all_gather_object(everyone, seen)
        assert trainer.state.global_step == 2
        assert sorted(sum(everyone, [])) == sorted(tuple(row["input_ids"]) for row in rows)


def label_log_prob(prediction):
    logits, labels = torch.tensor(prediction.predictions)[:, :-1], torch.tensor(prediction.label_ids)[:, 1:]
    return dict(metric=cross_entropy(logits.mT, labels).item())


class TestEvaluation(DistributedTest):

    @pytest.mark.parametrize("route", ROUTES)
    def test_metrics_and_predictions(self, tmp_path, route):
        check(tmp_path,
              maker(model_folder(tmp_path), compute_metrics=label_log_prob),
              route,
              eval_strategy="epoch",
              then=lambda trainer: tuple(trainer.predict(samples(5, seed=2))[:2]),
              gathers=True)

    def test_it_is_sliced(self, tmp_path):
        make = maker(model_folder(tmp_path),
                     preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
                     compute_metrics=lambda prediction: dict(total=prediction.predictions.sum()))
        trainer = check(tmp_path, make, eval_strategy="epoch", block=dict(tiled_loss=3), max_steps=1)
        with TensorsMade() as seen:
            trainer.evaluate([dict(input_ids=list(range(3, 43)))])
        assert (seen.most_logits(), seen.most_rows(48)) == (3, 20), (seen.most_logits(), seen.most_rows(48))

    def test_before_any_training(self, tmp_path):
        make = maker(model_folder(tmp_path))
        with alone():
            want = make(arguments(tmp_path, "plain")).evaluate()["eval_loss"]
        assert make(arguments(tmp_path, "block")).evaluate()["eval_loss"] == pytest.approx(want, rel=1e-5)

    def test_predict_with_generate(self, tmp_path):
        make = maker(model_folder(tmp_path),
                     kind=transformers.Seq2SeqTrainer,
                     args=transformers.Seq2SeqTrainingArguments)

        def predict(trainer):
            result = trainer.predict(samples(5, seed=2), max_new_tokens=3)
            return result.predictions, result.metrics["test_loss"]

        check(tmp_path, make, predict_with_generate=True, max_steps=1, then=predict)

    @since("5.0", "this form of RoPE's settings")
    def test_generation_with_rope_that_depends_on_the_longest_sample(self, tmp_path):
        folder = model_folder(tmp_path,
                              max_position_embeddings=20,
                              rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=100.0))
        make = maker(folder, kind=transformers.Seq2SeqTrainer, args=transformers.Seq2SeqTrainingArguments)
        rows = [dict(input_ids=list(range(3, end))) for end in (13, 60)]
        check(tmp_path,
              make,
              predict_with_generate=True,
              max_steps=1,
              then=lambda trainer: trainer.predict(rows, max_new_tokens=4).predictions)

    @since("5.27", "the kernels that these layers call")
    @pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "gpt_oss", "deepseek_v32"])
    def test_token_mixers(self, tmp_path, kind):
        folder = model_folder(tmp_path, kind, **{"attention": None} | FAMILIES[kind])
        check(tmp_path,
              maker(folder),
              gradient_checkpointing=True,
              eval_strategy="epoch",
              then=lambda trainer: trainer.predict(samples(3, seed=2)).metrics["test_loss"],
              prediction_loss_only=True)

    def test_a_step_may_generate_on_one_rank(self, tmp_path):

        class Samples(transformers.Trainer):

            def training_step(self, *args):
                if self.is_world_process_zero():
                    self.model.generate(input_ids=torch.tensor([[3, 4], [5, 6]], device=self.args.device),
                                        max_new_tokens=2)
                return super().training_step(*args)

        check(tmp_path, maker(model_folder(tmp_path), kind=Samples), stage=2, max_steps=1)

    def test_the_best_model_is_loaded_at_the_end(self, tmp_path):
        figures = []

        def second_is_best(_):
            figures.append(len(figures) % 3 == 1)
            return dict(figure=float(figures[-1]))

        make = maker(model_folder(tmp_path),
                     compute_metrics=second_is_best,
                     preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1))
        trainer = check(tmp_path,
                        make,
                        eval_strategy="steps",
                        save_strategy="steps",
                        save_steps=1,
                        load_best_model_at_end=True,
                        metric_for_best_model="figure")
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")

    def test_a_callback_may_run_the_model_on_one_rank(self, tmp_path):

        class Sample(transformers.TrainerCallback):

            def on_step_end(self, args, state, control, model, **_):
                if state.is_world_process_zero:
                    with torch.no_grad():
                        assert model(torch.tensor([[3, 4, 5]], device=args.device)).logits.shape == (1, 3, 96)

        check(tmp_path, maker(model_folder(tmp_path), callbacks=[Sample]), stage=2)


class TestSaving(DistributedTest):

    @pytest.mark.parametrize("size, lora", [(2, False), (2, True), (1, False)])
    def test_no_rank_holds_the_model(self, tmp_path, size, lora):
        make = maker(model_folder(tmp_path),
                     change=with_lora if lora else lambda model: model,
                     processing_class=tokenizer())
        values = arguments(tmp_path,
                           "block" if size > 1 else "none",
                           max_steps=1,
                           save_strategy="steps",
                           save_steps=1,
                           config=dict(zero=dict(stage3_gather_16bit_weights_on_model_save=True)))
        trainer = make(values)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr("deepspeed.DeepSpeedEngine._zero3_consolidated_16bit_state_dict")
            trainer.train()
            trainer.save_model(tmp_path / "final")
        want = whole_weights(trainer.model)
        dist.barrier()
        forget_accelerate()
        for folder in (tmp_path / "final", tmp_path / "run" / "checkpoint-1"):
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model" if lora else folder)
            model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu") if lora else model
            torch.testing.assert_close(whole_weights(model), want, rtol=0, atol=0)
            assert (folder / "tokenizer.json").exists() and (folder / "training_args.bin").exists()

    def test_without_the_gather_key_there_are_weights_beside_the_checkpoint(self, tmp_path):
        trainer = maker(model_folder(tmp_path))(arguments(tmp_path, "block", max_steps=1))
        trainer.train()
        trainer.save_model(tmp_path / "final")
        assert {"model.safetensors", "global_step1"} <= set(os.listdir(tmp_path / "final"))

    @pytest.mark.slow
    @pytest.mark.parametrize("step, route", [(2, "block"), pytest.param(4, "accelerate", marks=ROUTES[1].marks)])
    @pytest.mark.parametrize("stream", [False, True])
    def test_a_resume_in_the_middle_of_a_shuffled_epoch(self, tmp_path, step, route, stream):
        make = maker(model_folder(tmp_path, attention_dropout=0.1), Stream(samples(24)) if stream else samples(11))
        whole = make(arguments(tmp_path, route, max_steps=6, save_strategy="steps", save_steps=step))
        whole.train()
        want = whole_weights(whole.model)
        forget_accelerate()
        resumed = make(arguments(tmp_path, route, max_steps=6))
        resumed.train(resume_from_checkpoint=os.fspath(tmp_path / "run" / f"checkpoint-{step}"))
        assert resumed.state.global_step == 6
        torch.testing.assert_close(whole_weights(resumed.model), want, rtol=0, atol=0)


def on_a_slice(model, inputs, **_):
    labels = inputs["shift_labels"]
    return sequence_parallel_loss(cross_entropy(model(**inputs).logits.flatten(0, 1), labels.flatten()), labels)


class ForSlices(transformers.Trainer):

    def compute_loss(self, model, inputs, **_):
        return on_a_slice(model, inputs)


class TestScriptsAndErrors(DistributedTest):

    @since("5.17", "ParallelismConfig and a sequential sampler")
    @pytest.mark.parametrize("subclass", [True, False])
    def test_a_loss_that_is_written_for_slices_still_gets_them(self, tmp_path, subclass):
        rows = samples(4)
        batches = [{key: value.to(device()) for key, value in collate(part).items()} for part in (rows[:2], rows[2:])]
        want = plain_step(tiny_model(pad_token_id=0), batches, lr=LR)
        make = maker(model_folder(tmp_path), rows, ForSlices if subclass else transformers.Trainer)
        trainer = make(arguments(tmp_path, "accelerate", train_sampling_strategy="sequential"))
        if not subclass:
            trainer.compute_loss = on_a_slice
        start = whole_weights(trainer.model)
        trainer.train()
        assert_same_update(moved(start, trainer.model), want)

    def test_a_stated_global_batch_counts_replicas(self, tmp_path):
        make = maker(model_folder(tmp_path))
        check(tmp_path, make, config=dict(train_batch_size=4), max_steps=1)
        forget_accelerate()
        with pytest.raises(ValueError, match="8 != 2 . 2 . 1.*train_batch_size=4"):
            make(arguments(tmp_path, "block", config=dict(train_batch_size=8))).train()

    def test_ranks_that_change_the_batch_differently_are_refused(self, tmp_path):

        class Apart(transformers.Trainer):

            def compute_loss(self, model, inputs, **_):
                return model(**dict(inputs, input_ids=inputs["input_ids"].roll(dist.get_rank(), 1))).loss

        with pytest.raises(ValueError, match="different batches, under Apart"):
            maker(model_folder(tmp_path), kind=Apart)(arguments(tmp_path, "block", stage=1)).train()

    def test_a_loss_from_a_hook_on_an_inner_layer_is_refused(self, tmp_path):

        class Hooked(transformers.Trainer):

            def compute_loss(self, model, inputs, **_):
                found = []
                with self.model.model.layers[0].mlp.register_forward_hook(lambda *call: found.append(call[2])):
                    return model(**inputs).loss + found[0][:, -1].square().mean()

        with pytest.raises(ValueError, match="under Hooked.*output_hidden_states"):
            maker(model_folder(tmp_path), kind=Hooked)(arguments(tmp_path, "block", stage=1)).train()

    def test_a_save_model_of_the_scripts_own_is_left_alone(self, tmp_path):

        class Own(transformers.Trainer):

            def save_model(self, output_dir="mine", **options):
                return output_dir, options

        assert maker(model_folder(tmp_path), kind=Own)(arguments(tmp_path, "none")).save_model() == ("mine", {})

    def test_each_trial_of_a_search_starts_afresh(self, tmp_path):

        def make(values):
            trainer = maker(folder)(values)
            accelerate.state.AcceleratorState._reset_state()
            trainer.create_accelerator_and_postprocess()
            return trainer

        folder = model_folder(tmp_path)
        check(tmp_path, make, stage=1, max_steps=1)

    def test_a_bad_sample_raises_on_every_rank(self, tmp_path):
        with pytest.raises((KeyError, ValueError), match="input_ids"):
            maker(model_folder(tmp_path), [dict(labels=[1])] * 4)(arguments(tmp_path, "block", stage=1)).train()

    @since("5.0", "ParallelismConfig")
    def test_two_sizes_are_refused(self, tmp_path):
        values = arguments(tmp_path, "accelerate", stage=1)
        values["deepspeed"]["sequence_parallel"] = dict(size=1)
        with pytest.raises(Exception,
                           match="ParallelismConfig says 2 and sequence_parallel.size in the config says 1"):
            maker(model_folder(tmp_path))(values)
