# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a trainer twice in a rank: as one plain process, and with the other ranks under DeepSpeed."""

import os
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import accelerate
import peft
import pytest
import tokenizers
import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.accelerator import get_accelerator
from unit.oracle import VOCABULARY, Step, assert_same_update, device, engine_config, saved, tiny_model, whole_weights
from unit.util import let_accelerate_see_the_ranks, logged_warnings
from unit.versions import before

LR = 0.1
ROUTES = [
    "block",
    pytest.param("accelerate", marks=pytest.mark.skipif(before("5.0"), reason="Trainer has it since 5.0"))
]
_TIMES = re.compile("runtime|per_second|_time|mfu|grad_norm")


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words,
                                                pad_token="w0",
                                                eos_token="w2",
                                                model_input_names=["input_ids", "attention_mask"])


def token_lists(count, seed=0, longest=14):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, longest + 1, (count, ), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (length, ), generator=generator).tolist() for length in lengths]


def model_folder(tmp_path, kind="qwen2", **overrides):
    model = tiny_model(kind, pad_token_id=0, eos_token_id=2, **overrides)
    if dist.get_rank() == 0:
        tokenizer().save_pretrained(tmp_path / "model")
    return os.fspath(saved(model, tmp_path / "model"))


def with_known_values(model, chosen=lambda name, param: param.requires_grad):
    """New layers draw other random numbers when they are sharded."""
    for number, (_, param) in enumerate(item for item in model.named_parameters() if chosen(*item)):
        with zero.GatheredParameters(param, modifier_rank=0):
            param.data.copy_(0.2 * torch.randn(param.shape, generator=torch.Generator().manual_seed(number)))
    return model


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return with_known_values(peft.get_peft_model(model, config))


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


@contextmanager
def alone():
    """To transformers and accelerate, this rank is the only process."""
    forget_accelerate()
    own, own_device = device(), get_accelerator().current_device()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(device())))
        for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(key, None)
        stack.enter_context(
            mock.patch("accelerate.PartialState._prepare_backend", return_value=(None, accelerate.DistributedType.NO)))
        stack.enter_context(mock.patch("torch.distributed.is_initialized", return_value=False))
        # Trainer would spread the model over all GPUs that it sees, and take the first for its own.
        stack.enter_context(mock.patch.object(transformers.TrainingArguments, "n_gpu", int(device().type != "cpu")))
        stack.enter_context(
            mock.patch.object(transformers.TrainingArguments, "device",
                              property(lambda args: args._setup_devices and own)))
        yield
    get_accelerator().set_device(own_device)
    forget_accelerate()


def arguments(tmp_path, route, *, stage=3, size=2, block=None, config=None, **options):
    """For TrainingArguments. `route` is "plain", for the global batch in one process, or as in ROUTES."""
    values = dict(output_dir=os.fspath(tmp_path / (f"plain{os.getpid()}" if route == "plain" else "run")),
                  per_device_train_batch_size=2,
                  per_device_eval_batch_size=2,
                  gradient_accumulation_steps=2,
                  num_train_epochs=1,
                  optim="sgd",
                  learning_rate=LR,
                  max_grad_norm=0.0,
                  bf16=False,
                  logging_steps=1,
                  save_strategy="no",
                  report_to=[],
                  disable_tqdm=True,
                  average_tokens_across_devices=True,
                  dataloader_pin_memory=False) | options
    if route == "plain":
        for key in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            values[key] *= torch.distributed.GroupMember.WORLD.size() // size
        return dict(values, use_cpu=device().type == "cpu")
    let_accelerate_see_the_ranks()
    automatic = dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        "auto")
    values["deepspeed"] = engine_config(stage, **automatic | (config or {}))
    if route == "block" or block:
        values["deepspeed"]["sequence_parallel"] = dict(size=size, **block or {})
    if route == "accelerate":
        handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True,
                                                                   sp_attn_implementation="sdpa")
        values["parallelism_config"] = accelerate.ParallelismConfig(sp_backend="deepspeed",
                                                                    sp_size=size,
                                                                    sp_handler=handler,
                                                                    dp_replicate_size=dist.get_world_size() // size)
    return values


def moved(start, model):
    return Step([], {name: start[name] - after for name, after in whole_weights(model).items()}, None)


def logs(trainer, ignored=()):
    return [{
        key: value
        for key, value in entry.items() if not _TIMES.search(key) and key not in ignored
    } for entry in trainer.state.log_history]


def assert_same_logs(got, want):
    assert [entry.keys() for entry in got] == [entry.keys() for entry in want], f"{got} != {want}"
    for mine, theirs in zip(got, want, strict=True):
        assert mine == pytest.approx(theirs, rel=2e-4, abs=2e-5, nan_ok=True), f"{mine} != {theirs}"


def trained(make, values, then):
    trainer = make(values)
    start = whole_weights(trainer.model)
    trainer.train()
    return trainer, then(trainer), moved(start, trainer.model)


def check(tmp_path, make, route="block", *, then=lambda trainer: None, gathers=False, ignored=(), **options):
    """`make(arguments)` gives a trainer. Its logs, its update and `then(trainer)` must be those of a plain run."""
    with alone():
        plain, want_result, want = trained(make, arguments(tmp_path, "plain", **options), then)
    with logged_warnings() as warnings:
        trainer, result, got = trained(make, arguments(tmp_path, route, **options), then)
    assert trainer.deepspeed.sequence_parallel_size == options.get("size", 2) and trainer.deepspeed.device == device()
    # It counts ZeRO-3's placeholders for the parameters, and padding, of which one large batch has more.
    counts_alike = options.get("stage", 3) < 3 and dist.get_world_size() == options.get("size", 2)
    ignored = [*ignored, *["total_flos"] * (not counts_alike)]
    assert_same_logs(logs(trainer, ignored), logs(plain, ignored))
    assert_same_update(got, want)
    torch.testing.assert_close(result, want_result, rtol=1e-4, atol=1e-4)
    unexpected = [text for text in warnings if "untested optimizer" not in text]
    assert [("are gathered" in text) for text in unexpected] == [True] * (gathers and dist.get_rank() == 0), unexpected
    return trainer
