# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ds_verify finds right set-ups exact, and planted faults wrong."""

import functools
import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from transformers.masking_utils import flash_attention_mask

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.attention import kernels
from deepspeed.runtime.sequence_parallel.data import documents
from deepspeed.verify import ranks as ranks_module
from deepspeed.verify import trial
from deepspeed.verify.checks import verify
from deepspeed.verify.ranks import RankPool
from deepspeed.verify.settings import make_settings
from deepspeed.verify.small_model import ModelLoader
from unit.util import fp16_on_any_cpu

pytestmark = pytest.mark.multigpu

BLOCK = {"zero_optimization": {"stage": 3}, "sequence_parallel": {"size": 2}}
CHECKS = ["load", "plain", "packed", "padded", "prompt-masked", "save"]
# A small model keeps the number of heads, and is as wide as they need.
NARROW = dict(num_attention_heads=4, num_key_value_heads=2)
SMALL = dict(NARROW, num_hidden_layers=2)


@pytest.fixture(scope="module")
def ranks():
    with RankPool(2) as started:
        yield started


def run(ranks, kind="qwen2", config=BLOCK, sp_size=None, values=SMALL, **options):
    report = verify(transformers.AutoConfig.for_model(kind, **values), make_settings(config, 2, sp_size), ranks,
                    **options)
    return report, {check.name: check.result for check in report.checks}


@pytest.mark.parametrize("kind, values", [
    ("llama", dict(tie_word_embeddings=True)),
    ("gpt2", {}),
    ("gpt_neox", dict(num_attention_heads=4)),
    ("gemma3_text", {}),
    ("cohere2", NARROW),
    ("phi3",
     dict(max_position_embeddings=131072,
          rope_parameters=dict(rope_type="longrope", short_factor=[1.0] * 48, long_factor=[4.0] * 48))),
    ("mixtral", dict(NARROW, output_router_logits=True)),
    ("deepseek_v2", dict(num_experts_per_tok=2, n_routed_experts=8, first_k_dense_replace=3)),
    ("llama4_text", NARROW),
],
                         ids=lambda value: value if isinstance(value, str) else "")
def test_unlike_architectures_are_exact(ranks, kind, values):
    report, results = run(ranks, kind, values=values)
    assert results == dict.fromkeys(CHECKS, "exact"), report.as_text()


@pytest.mark.parametrize("kind, kinds, gathered", [("lfm2", ["conv", "full_attention"], []),
                                                   ("bloom", ["attention"], ["backbone"])])
def test_the_report_says_what_ran_and_what_was_not_sliced(ranks, kind, kinds, gathered):
    report, _ = run(ranks, kind, values=dict(full_attn_idxs=[5]))
    assert (report.result, report.layer_kinds, report.gathered) == ("exact", kinds, gathered)
    assert ("Not sliced" in report.as_text()) == bool(gathered)


def test_a_leak_between_documents_with_a_size_of_1_is_a_mismatch(ranks):
    config = dict(sequence_parallel=dict(size=1, allow_token_mixing=True))
    _, results = run(ranks, "lfm2", config, values=dict(full_attn_idxs=[1]))
    assert results == dict.fromkeys(CHECKS, "exact") | dict(packed="mismatch")


@pytest.mark.parametrize("kind, head, steps", [
    ("qwen3_vl", "Qwen3VLForConditionalGeneration", ["plain", "packed", "padded", "prompt-masked", "images"]),
    ("qwen2", "Qwen2ForSequenceClassification", ["plain", "padded"]),
])
def test_the_config_chooses_the_head(ranks, kind, head, steps):
    report, results = run(ranks, kind, values=dict(architectures=[head]))
    assert results == dict.fromkeys(["load", *steps, "save"], "exact"), report.as_text()


def test_a_refusal_has_its_cause(ranks):
    report, _ = run(ranks, "blt", values={})
    assert report.result == "refused" and "cannot wrap" in report.as_text()


@pytest.mark.parametrize("kind, result", [("mamba2", "exact"), ("cpmant", "refused"), ("emu3", "exact"),
                                          ("exaone", "exact")],
                         ids=[
                             "widths tied by a product", "embeddings beyond the head", "the text part of a model",
                             "another model's class"
                         ])
def test_unusual_configs_are_built_small(ranks, kind, result):
    report, _ = run(ranks, kind, values={})
    assert report.result == result, report.as_text()


@pytest.mark.parametrize("config, options", [
    (dict(zero_optimization=dict(stage=2), gradient_accumulation_steps=8), {}),
    (dict(zero_optimization=dict(stage=3, offload_optimizer=dict(device="nvme")),
          gradient_accumulation_steps="auto"), dict(sp_size=2, checkpointing=True)),
    (dict(sequence_parallel=dict(size=1, tiled_mlp=True), gradient_accumulation_steps=2), {}),
],
                         ids=["no SP", "as under Trainer", "a block of size 1"])
def test_other_set_ups(ranks, config, options):
    report, results = run(ranks, config=config, **options)
    assert results == dict.fromkeys(CHECKS, "exact"), report.as_text()


@contextmanager
def doubled_gradient():
    initialize = deepspeed.initialize

    def faulty(model, **arguments):
        with deepspeed.zero.GatheredParameters(weight := model.model.layers[1].post_attention_layernorm.weight):
            weight.register_hook(lambda grad: 2 * grad)
        return initialize(model=model, **arguments)

    with mock.patch.object(deepspeed, "initialize", faulty):
        yield


def dropped_mask():
    describe = documents.describe_slice
    return mock.patch.object(
        documents, "describe_slice", lambda rows, positions, inputs: describe(
            rows,
            torch.arange(positions.shape[1], device=positions.device)[None] + dist.get_rank() * positions.shape[1], {})
    )


@contextmanager
def stale_save():
    folders = []
    with mock.patch.object(deepspeed.DeepSpeedEngine, "save_pretrained", lambda _, folder: folders.append(folder)):
        yield
    if folders and dist.get_rank() == 0:
        folders[0].symlink_to(folders[0].parent / "model")


def test_a_doubled_gradient_is_named(ranks):
    report, results = run(ranks, around=doubled_gradient)
    assert report.result == "mismatch" and (results["load"], results["save"]) == ("exact", "exact")
    for check in report.checks[1:-1]:
        assert (check.worst_parameter, check.error) == ("model.layers.1.post_attention_layernorm.weight",
                                                        pytest.approx(1, abs=1e-3))
        assert check.loss_error < 1e-5


def test_a_dropped_mask_fails_the_batches_that_need_it(ranks):
    _, results = run(ranks, around=dropped_mask)
    assert results == {**dict.fromkeys(CHECKS, "exact"), "packed": "mismatch", "padded": "mismatch"}


def test_a_save_of_the_old_weights(ranks):
    assert run(ranks, around=stale_save)[1] == {**dict.fromkeys(CHECKS, "exact"), "save": "mismatch"}


def loaded_whole():
    return mock.patch.object(trial, "deepspeed", mock.Mock(wraps=deepspeed, zero=mock.MagicMock()))


def test_a_load_that_does_not_shard(ranks):
    assert run(ranks, around=loaded_whole)[1] == {**dict.fromkeys(CHECKS, "exact"), "load": "mismatch"}


BF16 = dict(BLOCK, bf16=dict(enabled=True))


def in_both(dtype, wrong=()):
    return {name: "mismatch" if name in wrong else "exact" for name in CHECKS + [f"{dtype} {one}" for one in CHECKS]}


@pytest.mark.parametrize("kind, config, dtype, widest", [
    ("mixtral", BF16, "bf16", 0.05),
    ("qwen2", dict(zero_optimization=dict(stage=2), fp16=dict(enabled=True)), "fp16", 0.01),
    ("qwen2", dict(BLOCK, torch_autocast=dict(enabled=True, dtype="bfloat16")), "bf16", 0.05),
],
                         ids=["bf16 with a router", "fp16", "autocast"])
def test_16_bits_err_as_an_unsharded_run_does(ranks, kind, config, dtype, widest):
    report, results = run(ranks, kind, config, around=fp16_on_any_cpu)
    assert results == in_both(dtype), report.as_text()
    for check in report.checks[7:-1]:
        assert widest / 20 < check.error < widest and widest / 20 < check.unsharded_error < widest, report.as_text()


@contextmanager
def a_gradient_too_large_in_16_bits():
    initialize = deepspeed.initialize

    def faulty(model, **arguments):
        with deepspeed.zero.GatheredParameters(weight := model.model.norm.weight):
            weight.register_hook(lambda grad: grad * (1.2 if grad.dtype == torch.bfloat16 else 1))
        return initialize(model=model, **arguments)

    with mock.patch.object(deepspeed, "initialize", faulty):
        yield


def test_a_fault_that_only_16_bits_have(ranks):
    report, results = run(ranks, "mixtral", BF16, around=a_gradient_too_large_in_16_bits)
    assert results == in_both("bf16", [f"bf16 {name}" for name in CHECKS[1:-1]]), report.as_text()
    assert {check.worst_parameter for check in report.checks[7:-1]} == {"model.norm.weight"}


def flash_stand_in(module, query, key, value, mask, *, scaling, position_ids=None, cu_seq_lens_q=None, **_):
    """It learns of documents and padding as flash attention does, and takes only 16 bits."""
    assert query.dtype == torch.bfloat16
    index = torch.arange(query.shape[2], device=query.device)
    if cu_seq_lens_q is not None:
        documents = (index[:, None] >= cu_seq_lens_q).sum(1)[None]
    else:
        documents = mask if mask is not None else index[None] * 0 if position_ids is None else (
            position_ids == 0).cumsum(1)
    seen = (documents[:, :, None] == documents[:, None]) & (index[:, None] >= index)
    output = torch.nn.functional.scaled_dot_product_attention(query,
                                                              key,
                                                              value,
                                                              seen[:, None],
                                                              scale=scaling,
                                                              enable_gqa=True)
    return output.transpose(1, 2), None


@contextmanager
def flash_that_loses_the_borders():
    """Each kind of batch needs them, since its rows are padded for the slices and then go in as one."""
    with registered_flash(), mock.patch.object(kernels, "VARLEN_ARGUMENTS", ("a", "b", "c", "d")):
        yield


@contextmanager
def registered_flash():
    load = ModelLoader.load

    def with_flash(self, folder, attention=None, *arguments):
        # transformers would look for the package of any attention with "flash" in its name.
        model = load(self, folder, None, *arguments)
        model.config._attn_implementation = attention or "sdpa"
        return model

    transformers.AttentionInterface.register("flash_stand_in", flash_stand_in)
    transformers.AttentionMaskInterface.register("flash_stand_in", flash_attention_mask)
    with mock.patch.object(ModelLoader, "load", with_flash):
        yield


@pytest.mark.parametrize("around, wrong", [(registered_flash, []),
                                           (flash_that_loses_the_borders, [f"bf16 {name}" for name in CHECKS[1:-1]])],
                         ids=["right", "told of no borders"])
def test_flash_attention_runs_in_16_bits(ranks, around, wrong):
    with registered_flash():
        report, results = run(ranks, config=BF16, attention="flash_stand_in", around=around)
    assert results == in_both("bf16", wrong), report.as_text()
    assert "The steps in fp32 ran with sdpa." in report.notes


def test_an_attention_that_cannot_run_here_is_not_passed_over(ranks):
    report, _ = run(ranks, config=BF16, attention="flash_attention_0")
    assert report.result == "not tried" and "Plain PyTorch fails in bf16" in report.as_text()


def test_a_cache_that_would_join_packed_documents_gets_a_note(ranks):
    assert "Pass use_cache=False" in run(ranks, config={})[0].as_text()


def test_a_model_that_is_no_language_model(ranks):
    report, results = run(ranks, "resnet", values={})
    assert results == {"build": "not built"} and "no causal language model" in report.as_text()


def on_rank_1(fault):
    fault() if dist.get_rank() else time.sleep(60)


def test_a_rank_that_dies_is_a_failure_not_a_hang(ranks):
    with mock.patch.object(ranks_module, "_GRACE_SECONDS", 0.1):
        stop = ranks.run(on_rank_1, functools.partial(os._exit, 1))
    assert stop[:2] == (False, "Rank 1: Its process died.")


def refuse_tf32():
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


def test_an_image_that_turns_on_tf32_is_overruled(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    with RankPool(1) as ranks:
        assert ranks.run(refuse_tf32) is None
