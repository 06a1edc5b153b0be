# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ds_verify command, and what it makes of the two configs."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import deepspeed
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.verify import cli
from deepspeed.verify.footprint import estimate_memory
from deepspeed.verify.oracle import relative_errors
from deepspeed.verify.report import EXIT_CODES, Check, Report
from deepspeed.verify.settings import make_settings
from deepspeed.verify.small_model import ModelLoader, write_small_model
from unit.common import DistributedTest
from unit.oracle import engine_config, random_batch, tiny_model

TRAINERS = json.loads("""{
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": "3", "reduce_bucket_size": "auto", "offload_param": {"device": "cpu"}},
    "sequence_parallel": {"size": "2"},
    "wandb": {"enabled": true},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto"
}""")


@pytest.mark.multigpu
def test_a_trainers_config_as_windows_saves_it(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps(TRAINERS, indent=1), encoding="utf-8-sig", newline="\r\n")
    script = Path(deepspeed.__file__).parents[1] / "bin" / "ds_verify"
    command = [sys.executable, script, tmp_path, "--config", tmp_path / "ds.json", "--job-ranks", "8", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["result"], report["stage"], report["sp_size"], len(report["checks"])) == ("exact", 3, 2, 12)
    assert report["parameters"] == 6_738_415_616
    assert report["memory_per_rank"]["weights"] == dict(bytes=6_738_415_616 // 4, place="host")


@pytest.mark.parametrize("config, arguments, message", [
    ("{", [], "does not parse, at line 1"),
    ("\n", [], "is empty"),
    ({}, [], "has no settings"),
    (dict(zero_optimization=dict(stage="auto")), [], '"auto" for zero_optimization.stage'),
    (dict(zero_optimization=dict(stage=7)), [], "stage"),
    (dict(zero_optimization=dict(stage=3, offload_param="cpu")), [], "offload_param"),
    (dict(sequence_parallel=dict(size=8)), ["--ranks", "2"
                                            ], "Pass --ranks 8, or check smaller groups with --sp-size 2"),
    (dict(tensor_parallel=dict(autotp_size=2)), [], "Remove tensor_parallel"),
    (dict(fp16=dict(enabled=True), bf16=dict(enabled=True)), [], "does not accept this config"),
    (dict(tensor_parallel=None, bf16=True), [], "does not accept this config"),
    (dict(train_batch_size=7, train_micro_batch_size_per_gpu=1), ["--job-ranks", "4"], "train_batch_size"),
    (dict(gradient_clipping=1), ["--attention", "flash_attention_2"], "does not run in fp32. Pass --dtype bf16"),
    ({}, ["--ranks", "0"], "at least 1"),
    (dict(gradient_clipping=1), [], "config.json"),
])
def test_bad_input(tmp_path, capsys, config, arguments, message):
    (tmp_path / "ds.json").write_text(config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(SystemExit, match="2"):
        cli.main([str(tmp_path), "--config", str(tmp_path / "ds.json"), *arguments])
    assert message in capsys.readouterr().err


def test_the_check_reports_nowhere_and_leaves_the_users_config_alone():
    given = json.loads(json.dumps(TRAINERS))
    config = make_settings(given, None, None).config
    assert given == TRAINERS and not config.keys() & {"wandb", "bf16", "optimizer"}


@pytest.mark.parametrize("given, dtype, name, weights", [
    (dict(bf16=dict(enabled=False)), None, None, None),
    (dict(bfloat16=dict(enabled="true")), None, "bf16", torch.bfloat16),
    (dict(fp16=dict(enabled="auto"), bf16=dict(enabled="auto")), None, "bf16", torch.bfloat16),
    (dict(fp16=dict(enabled="auto")), None, "fp16", torch.float16),
    (dict(bf16=dict(enabled="auto")), "fp16", "fp16", torch.float16),
    (dict(bf16=dict(enabled=True)), "fp32", None, None),
    (dict(torch_autocast=dict(enabled=True)), None, "fp16", torch.float32),
])
def test_the_dtype_that_a_config_trains_in(given, dtype, name, weights):
    precision = make_settings(given, None, None, dtype=dtype).precision
    assert ((precision.name, precision.weights) if precision else (None, None)) == (name, weights)


def test_16_bits_are_reduced_as_the_config_says():
    given = dict(bf16=dict(enabled=True), communication_data_type="fp32", data_types=dict(grad_accum_dtype="fp32"))
    settings = make_settings(given, None, None)
    config = DeepSpeedConfig(settings.config | settings.precision.keys)
    assert (config.communication_data_type, config.grad_accum_dtype) == (torch.float32, "fp32")


def test_what_the_trial_cannot_run_as_it_is():
    zero = dict(stage=3,
                prefetch_bucket_size=7,
                offload_optimizer=dict(device="cpu", ratio=0.25),
                zero_hpz_partition_size=8)
    settings = make_settings(dict(train_batch_size=64, sequence_parallel=None, zero_optimization=zero), None, None)
    trial = DeepSpeedConfig(settings.config).zero_config
    assert (trial.prefetch_bucket_size, trial.offload_optimizer.ratio, trial.zero_hpz_partition_size) == (7, 1, 2)
    assert settings.accumulation == 2 and not settings.has_block
    assert estimate_memory(6400, settings.own, 64, is_16_bit=True) == {
        "weights": (200, "device"),
        "gradients": (400, "host"),
        "optimizer": (300, "host"),
        "rest of the optimizer": (900, "device"),
        "hpZ's weights": (1600, "device")
    }


def test_a_mismatch_outranks_a_refusal_and_is_valid_json():
    report = Report("x",
                    2,
                    "gloo",
                    3,
                    2,
                    checks=[Check("plain", "refused"),
                            Check("padded", "mismatch", math.inf, math.inf)])
    assert EXIT_CODES[report.result] == 1 and json.loads(report.as_json())["checks"][1]["error"] > 1


@pytest.mark.parametrize("got", [{}, dict(a=torch.ones(3)), dict(a=torch.tensor([1, math.nan]))], ids=str)
def test_a_missing_misshapen_or_nan_tensor_is_infinitely_wrong(got):
    assert relative_errors(got, dict(a=torch.ones(2)), floor=1) == dict(a=math.inf)


def small(tmp_path, kind, **values):
    config = transformers.AutoConfig.for_model(kind, **values)
    return write_small_model(config, ModelLoader.of(config, False), tmp_path, 0,
                             lambda model: model(random_batch(0)["input_ids"].cpu()))


def test_the_small_model_keeps_heads_experts_tying_and_rope(tmp_path):
    rope = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8192, rope_theta=1e6)
    model = small(tmp_path,
                  "qwen3_moe",
                  num_attention_heads=14,
                  num_key_value_heads=2,
                  head_dim=128,
                  num_experts=24,
                  tie_word_embeddings=True,
                  rope_parameters=dict(rope),
                  mlp_only_layers=[3, 20])
    config = model.config
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.num_experts) == (14, 2,
                                                                                                             128, 24)
    assert model.lm_head.weight is model.model.embed_tokens.weight and rope.items() <= config.rope_parameters.items()
    assert [hasattr(layer.mlp, "experts") for layer in model.model.layers] == [True, True, True, False]
    assert model.num_parameters() < 3e6


def test_the_small_model_keeps_each_kind_of_layer_and_a_window_that_matters(tmp_path):
    config = small(tmp_path, "gemma3_text").config
    assert config.layer_types == ["sliding_attention"] * 5 + ["full_attention"] and config.sliding_window < 10


class TestFootprint(DistributedTest):

    @pytest.mark.parametrize("stage", [1, 3])
    def test_it_is_what_an_engine_holds(self, stage):
        config = engine_config(stage,
                               bf16=dict(enabled=True),
                               gradient_accumulation_steps=2,
                               optimizer=dict(type="AdamW", params=dict(torch_adam=True)))
        parameters = tiny_model().num_parameters()
        engine = deepspeed.initialize(model=tiny_model(), config=config)[0]
        engine.backward(engine(**random_batch(0)).loss)
        kept = [engine.optimizer.grad_partitions_flat_buffer
                ] if stage == 3 else [param.grad for param in engine.module.parameters()]
        gradients = sum(grad.nbytes for grad in kept)
        engine.step()
        engine.backward(engine(**random_batch(1)).loss)
        engine.step()
        held = sum(getattr(param, "ds_tensor", param).nbytes for param in engine.module.parameters())
        state = sum(tensor.nbytes for master, states in engine.optimizer.optimizer.state.items()
                    for tensor in (master, *states.values()))
        estimate = estimate_memory(parameters, engine._config, 2, is_16_bit=True)
        assert [part.bytes for part in estimate.values()] == pytest.approx([held, gradients, state], rel=0.01)
