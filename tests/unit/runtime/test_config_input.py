# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Configs as people write them: any encoding, numbers as text, and "auto"."""

import base64
import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed.runtime.config_input import normalize_config
from unit.common import DistributedTest
from unit.oracle import assert_same_update, device, engine_config, engine_step, plain_step, sgd_engine
from unit.util import logged_warnings

MICRO = {"train_micro_batch_size_per_gpu": 2}


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_the_same_config_however_it_was_saved(tmp_path, encoding, newline):
    config = {**MICRO, "csv_monitor": {"job_name": "größe"}}
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(config, indent=1, ensure_ascii=False), encoding=encoding, newline=newline)
    assert DeepSpeedConfig(path)._param_dict == DeepSpeedConfig(str(path))._param_dict == config


def test_base64():
    assert DeepSpeedConfig(base64.urlsafe_b64encode(json.dumps(MICRO).encode()).decode()).train_batch_size == 2


@pytest.mark.parametrize("name", ["missing.json", "abcd"])
def test_a_missing_file_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=name):
        DeepSpeedConfig(tmp_path / name)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.integers(-10**20, 10**20) | st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["{}", " {} ", "{:+}"]))
def test_any_number_as_text_is_that_number(number, form):
    params = normalize_config(nested("optimizer.params", {"lr": form.format(number), "betas": [str(number), 0.9]}))
    assert params == nested("optimizer.params", {"lr": number, "betas": [number, 0.9]})


def test_numbers_and_flags_as_text():
    written = {
        "train_batch_size": "8",
        "gradient_accumulation_steps": "2.0",
        "gradient_clipping": "0.5",
        "prescale_gradients": "false",
        "zero_optimization": dict(stage="3", reduce_bucket_size="5e8"),
        "flops_profiler": dict(top_modules="3"),
    }
    before = copy.deepcopy(written)
    config = DeepSpeedConfig(written)
    assert (config.train_micro_batch_size_per_gpu, config.gradient_clipping) == (4, 0.5)
    assert (config.zero_optimization_stage, config.zero_config.reduce_bucket_size) == (3, 500_000_000)
    assert config.prescale_gradients is False and config.flops_profiler_config.top_modules == 3
    assert written == before


@pytest.mark.parametrize("text", ["2024", "1e3", "true", "auto"])
@pytest.mark.parametrize("key", [
    "tensorboard.job_name", "csv_monitor.output_path", "wandb.project", "wandb.group", "comet.api_key",
    "flops_profiler.output_file", "zero_optimization.offload_param.nvme_path", "data_types.keep_in_fp32_modules"
])
def test_names_stay_text(key, text):
    assert normalize_config(nested(key, text)) == nested(key, text)


def test_layer_names_that_are_digits_stay_text():
    config = {**MICRO, **nested("zero_optimization.leaf_module.names", ["0"])}
    assert DeepSpeedConfig(config).zero_config.leaf_module.names == ["0"]


@pytest.mark.parametrize("key", [
    "zero_optimization.reduce_bucket_size", "zero_optimization.stage3_prefetch_bucket_size", "optimizer.params.betas",
    "optimizer.params.eps", "scheduler.params.warmup_min_lr", "steps_per_print", "wall_clock_breakdown"
])
def test_a_harmless_auto_takes_the_default(key):
    section, _, _ = key.rpartition(".")
    assert normalize_config(nested(key, "auto")) == (nested(section, {}) if section else {})


@pytest.mark.parametrize("key", [
    "zero_optimization.stage", "zero_optimization.offload_optimizer.device", "gradient_clipping",
    "sequence_parallel_size", "optimizer.params.lr", "optimizer.params.weight_decay",
    "scheduler.params.total_num_steps"
])
def test_any_other_auto_is_refused_by_name(key):
    config = {**MICRO, **nested(key, "auto")}
    with pytest.raises(DeepSpeedConfigError, match=f'"auto" for {key} in'):
        DeepSpeedConfig(config)
    assert DeepSpeedConfig(config, provisional=True).train_batch_size == 2


def test_auto_as_one_of_the_betas_is_refused():
    with pytest.raises(DeepSpeedConfigError, match="optimizer.params.betas"):
        normalize_config(nested("optimizer.params.betas", [0.8, "auto"]))


def test_auto_precision_is_off_and_says_so():
    with logged_warnings() as warnings:
        assert not DeepSpeedConfig({**MICRO, "bf16": {"enabled": "auto"}}).bfloat16_config.enabled
    assert ["bf16.enabled" in text for text in warnings] == [True]


BATCH = dict(train_batch_size=6, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=3)


@pytest.mark.parametrize("key", BATCH)
def test_one_auto_batch_size_follows_from_the_others(key):
    config = DeepSpeedConfig({**BATCH, key: "auto"})
    assert {key: getattr(config, key) for key in BATCH} == BATCH


@pytest.mark.parametrize("given_key", BATCH)
def test_two_auto_batch_sizes_are_refused(given_key):
    autos = [key for key in BATCH if key != given_key]
    with pytest.raises(DeepSpeedConfigError, match=", ".join(autos)):
        DeepSpeedConfig({**BATCH, **dict.fromkeys(autos, "auto")})


class TestInitialize(DistributedTest):
    world_size = 1

    def test_the_optimizer_gets_numbers_and_defaults(self):
        params = {"lr": "3e-3", "betas": "auto", "weight_decay": "0.1", "torch_adam": "true"}
        config = engine_config(optimizer={"type": "AdamW", "params": params})
        group = deepspeed.initialize(model=nn.Linear(2, 2), config=config)[1].param_groups[0]
        assert (group["lr"], group["betas"], group["weight_decay"]) == (3e-3, (0.9, 0.999), 0.1)

    def test_zero_init_leaves_auto_for_trainer_to_fill(self):
        config = engine_config(optimizer={"type": "SGD", "params": {"lr": "auto"}}, gradient_clipping="auto")
        config.update(dict.fromkeys(BATCH, "auto"))
        before = copy.deepcopy(config)
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = nn.Linear(2, 2)
        assert config == before
        with pytest.raises(DeepSpeedConfigError, match="gradient_clipping, optimizer.params.lr, train_batch_size"):
            deepspeed.initialize(model=model, config=config)

    def test_sections_that_the_script_replaces_may_keep_auto(self):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        config = engine_config(0,
                               optimizer=dict(type="Adam", params={"lr": "auto"}),
                               scheduler=dict(type="WarmupLR", params={"warmup_num_steps": "auto"}))
        engine, *_ = deepspeed.initialize(model=model,
                                          optimizer=optimizer,
                                          lr_scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1),
                                          config=config)
        assert engine.get_lr() == [0.25]

    def test_clipping_may_stay_auto_where_nothing_is_trained(self):
        engine, *_ = deepspeed.initialize(model=nn.Linear(2, 2), config=engine_config(gradient_clipping="auto"))
        assert engine(torch.ones(2, device=engine.device)).shape == (2, )


class TestMesh(DistributedTest):

    @pytest.mark.parametrize("declared_in", ["file", "mesh_param"])
    def test_a_mesh_under_zero_3(self, tmp_path, declared_in):

        def layer():
            torch.manual_seed(0)
            return nn.Linear(6, 4)

        def loss_of(model, x):
            return model(x).square().sum() / 10

        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(1)).to(device())
        want = plain_step(layer(), [x], loss_of)
        config, model = engine_config(train_batch_size=1, gradient_accumulation_steps=1), layer()
        if declared_in == "file":
            path = tmp_path / f"{dist.get_rank()}.json"
            path.write_text(json.dumps({**config, "sequence_parallel_size": 2, "data_parallel_size": 1}))
            deepspeed.zero.Init(module=model, config_dict_or_path=path)
            engine = sgd_engine(model, path)
        else:
            engine = sgd_engine(model, config, mesh_param=(1, 2))
        assert_same_update(engine_step(engine, [x.chunk(2)[dist.get_rank()]], loss_of), want)


@pytest.mark.parametrize("text, value", [(".5,", 0.5), ("5.,", 5), ("+1e-1 ,", 0.1), ("null,", 0)])
def test_a_number_that_hjson_takes_for_text(tmp_path, text, value):
    (path := tmp_path / "ds.json").write_text(f'{{\n"gradient_clipping": {text}\n"train_batch_size": 2\n}}')
    assert DeepSpeedConfig(path).gradient_clipping == value


@pytest.mark.parametrize("value", ["0,5", "n/a", float("nan"), {}])
@pytest.mark.parametrize("key", [
    "gradient_clipping", "steps_per_print", "optimizer.params.lr", "scheduler.params.warmup_num_steps",
    "aio.block_size", "flops_profiler.profile_step"
])
def test_what_is_no_number_is_refused_by_its_key(key, value):
    with pytest.raises(DeepSpeedConfigError, match=f"^{key} is .* It must be a number"):
        DeepSpeedConfig({**MICRO, **nested(key, value)})


@pytest.mark.parametrize("key", [
    "zero_optimization.reduce_bucket_size", "fp16.loss_scale", "train_batch_size",
    "zero_optimization.offload_optimizer.ratio"
])
def test_sections_with_checks_of_their_own_name_the_key_too(key):
    with pytest.raises((ValueError, DeepSpeedConfigError), match=key.rpartition(".")[2]):
        DeepSpeedConfig({**MICRO, **nested(key, "0,5")})


@pytest.mark.parametrize("content", [b"", b" \r\n", b"\xef\xbb\xbf", b"# to do\n"])
def test_an_empty_file_says_so(tmp_path, content):
    (path := tmp_path / "ds.json").write_bytes(content)
    with pytest.raises(ValueError, match="ds.json is empty"):
        DeepSpeedConfig(path)
