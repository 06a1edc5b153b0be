# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The real Trainer, with ParallelismConfig(sp_backend="deepspeed") under ZeRO-3."""

import os

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from transformers.integrations import is_deepspeed_zero3_enabled

from deepspeed import comm as dist
from deepspeed import sequence_parallel_loss, zero
from unit.common import DistributedTest
from unit.oracle import (Step, assert_same_update, device, engine_config, plain_step, random_batch, saved, tiny_model,
                         token_mean, whole_weights)
from unit.util import TensorsMade, let_accelerate_see_the_ranks

LR = 0.1


def samples(count):
    batches = [random_batch(number, length=9 + number) for number in range(count)]
    return [dict(input_ids=batch["input_ids"][0].tolist(), labels=batch["labels"][0].tolist()) for batch in batches]


def collate(rows):
    """Pads on the left."""
    length = max(len(row["input_ids"]) for row in rows)
    ids = torch.tensor([[-1] * (length - len(row["input_ids"])) + row["input_ids"] for row in rows])
    mask = (ids >= 0).long()
    return dict(input_ids=ids.clamp(min=0), labels=ids.masked_fill(mask.cumsum(1) <= 1, -100), attention_mask=mask)


def on_device(batch):
    return {key: tensor.to(device()) for key, tensor in batch.items()}


def with_lora(model):
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    # Sharded layers draw other random numbers.
    for number, (_, param) in enumerate(filter(lambda item: item[1].requires_grad, model.named_parameters())):
        with zero.GatheredParameters(param, modifier_rank=0):
            param.data.copy_(0.2 * torch.randn(param.shape, generator=torch.Generator().manual_seed(number)))
    return model


def make_trainer(folder, dataset, lora=False, extra=None, **options):
    let_accelerate_see_the_ranks()
    model_folder = folder / "model"
    if not is_deepspeed_zero3_enabled():
        saved(tiny_model(), model_folder)
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    arguments = transformers.TrainingArguments(**{
        **dict(output_dir=folder / "run",
               per_device_train_batch_size=2,
               per_device_eval_batch_size=2,
               optim="sgd",
               learning_rate=LR,
               lr_scheduler_type="constant",
               max_grad_norm=0.0,
               save_strategy="no",
               disable_tqdm=True,
               train_sampling_strategy="sequential",
               dataloader_pin_memory=False,
               num_train_epochs=1),
        **options
    },
                                               parallelism_config=ParallelismConfig(
                                                   sp_backend="deepspeed",
                                                   sp_size=2,
                                                   sp_handler=handler,
                                                   dp_replicate_size=dist.get_world_size() // 2),
                                               deepspeed=dict(train_micro_batch_size_per_gpu="auto",
                                                              gradient_accumulation_steps="auto",
                                                              gradient_clipping="auto",
                                                              zero_allow_untested_optimizer=True,
                                                              **(extra or {}),
                                                              zero_optimization=dict(
                                                                  stage=3,
                                                                  reduce_bucket_size=5000,
                                                                  stage3_param_persistence_threshold=0)))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    assert model.lm_head.weight.numel() == 0
    return transformers.Trainer(model=with_lora(model) if lora else model,
                                args=arguments,
                                train_dataset=dataset,
                                eval_dataset=dataset,
                                data_collator=collate)


def moved(before, model):
    return Step([], {name: before[name] - after for name, after in whole_weights(model).items()}, None)


def plain_run(model, windows):
    """Trainer weighs each micro-batch the same."""
    before = whole_weights(model)
    for window in windows:
        plain_step(model, [on_device(collate(rows)) for rows in window], lr=LR)
    return moved(before, model)


def pairs(dataset):
    return [dataset[start:start + 2] for start in range(0, len(dataset), 2)]


class TestTrainer(DistributedTest):

    @pytest.mark.parametrize("lora, checkpointing", [(False, True), (True, False)])
    def test_two_epochs_and_evaluation(self, tmp_path, lora, checkpointing):
        dataset, plain = samples(8), with_lora(tiny_model()) if lora else tiny_model()
        want = plain_run(plain, [[rows] for rows in pairs(dataset)] * 2)
        trainer = make_trainer(tmp_path,
                               dataset,
                               lora,
                               num_train_epochs=2,
                               gradient_checkpointing=checkpointing,
                               eval_strategy="epoch")
        before = whole_weights(trainer.model)
        trainer.train()
        assert trainer.state.global_step == 8
        assert_same_update(moved(before, trainer.model), want)
        losses = [plain(**on_device(collate(rows))).loss.item() for rows in pairs(dataset)]
        assert trainer.evaluate()["eval_loss"] == pytest.approx(sum(losses) / 4, rel=1e-4)

    def test_the_blocks_memory_keys(self, tmp_path):
        plain, block = tiny_model(), dict(size=2, tiled_loss=3, tiled_mlp=4, offload_checkpoints=True)
        want = plain_run(plain, [pairs(samples(4))])
        trainer = make_trainer(tmp_path,
                               samples(4),
                               extra=dict(sequence_parallel=block),
                               gradient_accumulation_steps=2)
        before = whole_weights(trainer.model)
        with TensorsMade() as seen:
            trainer.train()
        assert_same_update(moved(before, trainer.model), want)
        assert seen.most_logits() == 3
        losses = [plain(**on_device(collate(rows))).loss.item() for rows in pairs(samples(4))]
        assert trainer.evaluate()["eval_loss"] == pytest.approx(sum(losses) / 2, rel=1e-4)

    def test_a_loss_of_the_scripts_own(self, tmp_path):

        def compute_loss(model, inputs, **_):
            labels = inputs["shift_labels"]
            loss = torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), labels.flatten())
            return sequence_parallel_loss(loss, labels)

        want = plain_run(tiny_model(), [pairs(samples(4))])
        trainer = make_trainer(tmp_path, samples(4), gradient_accumulation_steps=2)
        trainer.compute_loss, before = compute_loss, whole_weights(trainer.model)
        trainer.train()
        assert_same_update(moved(before, trainer.model), want)

    @pytest.mark.world_size(4)
    def test_two_replicas_with_accumulation(self, tmp_path):
        dataset = samples(16)
        want = plain_run(tiny_model(), [pairs(dataset[:8]), pairs(dataset[8:])])
        trainer = make_trainer(tmp_path, dataset, gradient_accumulation_steps=2)
        before = whole_weights(trainer.model)
        trainer.train()
        assert_same_update(moved(before, trainer.model), want)

    @pytest.mark.slow
    @pytest.mark.parametrize("step", [3, 7])
    def test_a_resume_in_the_middle_of_a_shuffled_epoch(self, tmp_path, step):
        options = dict(num_train_epochs=2, train_sampling_strategy="random")
        whole = make_trainer(tmp_path, samples(12), **options, save_strategy="steps", save_steps=step)
        whole.train()
        want = whole_weights(whole.model)
        resumed = make_trainer(tmp_path, samples(12), **options)
        resumed.train(resume_from_checkpoint=os.fspath(tmp_path / "run" / f"checkpoint-{step}"))
        assert resumed.state.global_step == 12
        torch.testing.assert_close(whole_weights(resumed.model), want, rtol=0, atol=0)


class TestAccelerate(DistributedTest):

    @pytest.mark.parametrize("block", [False, True])
    def test_accumulate_ends_its_windows_where_the_loader_does(self, block):
        let_accelerate_see_the_ranks()
        dataset, model = samples(12), tiny_model()
        plain, before = tiny_model(), whole_weights(model)
        for window in (pairs(dataset[:8]), pairs(dataset[8:])):
            batches = [on_device(collate(rows)) for rows in window]
            # accelerate takes a short window for a full one.
            plain_step(plain, [batches], token_mean, lr=LR) if block else plain_step(
                plain, batches, lr=LR * len(batches) / 4)
        config = engine_config(gradient_accumulation_steps=4, train_micro_batch_size_per_gpu=2)
        handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
        if block:
            config.update(sequence_parallel=dict(size=2), train_batch_size=8)
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
                                  parallelism_config=None if block else ParallelismConfig(
                                      sp_backend="deepspeed", sp_size=2, sp_handler=handler))
        engine, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=LR),
                                                torch.utils.data.DataLoader(dataset, batch_size=2, collate_fn=collate))
        for batch in engine.shard_loader(loader) if block else loader:
            with accelerator.accumulate(engine):
                loss = engine(**{"labels": batch["shift_labels"], **batch}).loss
                accelerator.backward(loss if block else sequence_parallel_loss(loss, batch["shift_labels"]))
        assert engine.global_steps == 2
        assert_same_update(moved(before, model), moved(before, plain))
