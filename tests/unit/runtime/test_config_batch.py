# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Batch sizes are checked against the real number of replicas."""

import json
import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from unit.common import DistributedTest
from unit.oracle import device, engine_config, sgd_engine, tiny_model

KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def sizes(*values, **extra):
    return {key: value for key, value in zip(KEYS, values, strict=True) if value is not None} | extra


def launched(ranks, variable="WORLD_SIZE"):
    return mock.patch.dict(os.environ, {variable: str(ranks)})


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_the_launcher_counts_before_any_group_exists(variable):
    with launched(2, variable):
        assert DeepSpeedConfig(sizes(16, 8, 1)).world_size == 2


@pytest.mark.parametrize("form", [dict, str, lambda path: path], ids=["dict", "str", "Path"])
def test_the_replica_count_is_an_integer_in_every_form(tmp_path, form):
    config = sizes(8, 2, None, sequence_parallel_size=4)
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(config))
    with launched(8):
        parsed = DeepSpeedConfig(config if form is dict else form(path))
    assert [repr(parsed.world_size), repr(parsed.gradient_accumulation_steps)] == ["2", "2"]


def test_a_mismatch_says_where_each_number_came_from():
    with launched(8), pytest.raises(DeepSpeedConfigError) as error:
        DeepSpeedConfig(sizes(16, 2, 1, sequence_parallel_size=4))
    assert isinstance(error.value, AssertionError)
    for part in ("16 != 2 * 1 * 2", "8 ranks in the launcher's WORLD_SIZE", "4 from sequence_parallel_size",
                 "train_batch_size=4 or train_micro_batch_size_per_gpu=8 or gradient_accumulation_steps=4"):
        assert part in str(error.value)


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.integers(1, 48), st.none() | st.integers(1, 4), st.none() | st.integers(1, 4), st.integers(1, 4))
def test_sizes_fit_or_every_suggested_value_does(total, micro, accumulation, ranks):
    written = sizes(total, micro, accumulation)
    with launched(ranks):
        try:
            mended = [written] if DeepSpeedConfig(written) else []
        except DeepSpeedConfigError as error:
            fixes = re.findall(r"(\w+)=(\d+)", str(error).split("Set ")[1])
            mended = [{**written, key: int(value)} for key, value in fixes]
        assert mended
        for config in mended:
            got = {key: getattr(DeepSpeedConfig(config), key) for key in KEYS}
            assert config.items() <= got.items()
            assert got[KEYS[0]] == got[KEYS[1]] * got[KEYS[2]] * ranks


@pytest.mark.parametrize("config, message", [
    (sizes(None, 1, 1, sequence_parallel_size=3), r"size 3, .* does not divide the 4 ranks.*\[1, 2, 4\]"),
    (sizes(None, 1, 1, sequence_parallel_size=2, data_parallel_size=4), "data_parallel_size is 4.*Set it to 2"),
    (sizes(None, 1, 1, sequence_parallel_size=0), "sequence_parallel_size is 0"),
    (sizes(None, 1.5, 1), "train_micro_batch_size_per_gpu is 1.5"),
    (sizes("eight", 1, 1), "train_batch_size is 'eight'"),
    (sizes(4, 1, -1), "gradient_accumulation_steps is -1"),
])
def test_impossible_sizes_are_refused(config, message):
    with launched(4), pytest.raises(DeepSpeedConfigError, match=message):
        DeepSpeedConfig(config)


def test_an_mpu_with_data_parallel_groups_gives_the_count():
    with launched(8):
        assert DeepSpeedConfig(sizes(2, 1, 1), SimpleNamespace(get_data_parallel_world_size=lambda: 2)).world_size == 2


class TestNoDeepSpeedGroupYet(DistributedTest):
    # Each test makes the first one.
    reuse_dist_env = False
    init_distributed = False

    @pytest.mark.parametrize("torch_group", [False, True])
    def test_zero_init(self, torch_group):
        if torch_group:
            torch.distributed.init_process_group(get_accelerator().communication_backend_name())
            del os.environ["WORLD_SIZE"]
        config = engine_config(**sizes(16, 8, 1))
        assert DeepSpeedConfig(config).global_rank == int(os.environ["RANK"])
        with deepspeed.zero.Init(config_dict_or_path=config):
            layer = nn.Linear(8, 8)
        assert layer.weight.ds_tensor.numel() == 32

    def test_training_arguments_with_auto(self, tmp_path):
        folder = tmp_path / os.environ["RANK"]
        tiny_model().save_pretrained(folder)
        torch.distributed.init_process_group(get_accelerator().communication_backend_name())
        config = engine_config(**sizes("auto", "auto", "auto"),
                               scheduler=dict(type="WarmupDecayLR", params={"total_num_steps": "auto"}))
        config["gradient_clipping"] = "auto"
        arguments = transformers.TrainingArguments(folder, use_cpu=device().type == "cpu", deepspeed=config)

        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert model.lm_head.weight.ds_tensor.numel() == model.lm_head.weight.ds_numel // 2
        arguments.hf_deepspeed_config.trainer_config_finalize(arguments, model, num_training_steps=7)
        engine = sgd_engine(model, arguments.hf_deepspeed_config.config)
        assert (engine.train_batch_size(), engine.lr_scheduler.total_num_steps) == (16, 7)


class TestSequenceParallel(DistributedTest):
    # Each test starts without sequence-parallel groups.
    reuse_dist_env = False

    def test_a_size_that_disagrees_with_the_mpu(self):
        parallel_state_sp.initialize_sequence_parallel(2)
        with pytest.raises(DeepSpeedConfigError,
                           match="the mpu says 2 and sequence_parallel_size in the config says 1"):
            sgd_engine(nn.Linear(2, 2), engine_config(sequence_parallel_size=1), mpu=parallel_state_sp)

    def test_a_mesh_that_does_not_fit_the_world(self):
        with pytest.raises(DeepSpeedConfigError, match="does not divide the 2 ranks"):
            sgd_engine(nn.Linear(2, 2), engine_config(sequence_parallel_size=3, data_parallel_size=1))

    def test_zero_init_allows_for_an_mpu_that_it_was_not_given(self):
        config = engine_config(**sizes(1, 1, 1))
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = nn.Linear(2, 2)
        with pytest.raises(DeepSpeedConfigError, match=r"1 != 1 \* 1 \* 2"):
            sgd_engine(model, config)
        parallel_state_sp.initialize_sequence_parallel(2)
        assert repr(sgd_engine(model, config, mpu=parallel_state_sp).train_batch_size()) == "1"

    def test_zero_init_refuses_what_no_mpu_could_mend(self):
        with pytest.raises(DeepSpeedConfigError, match=r"3 != 1 \* 1 \* 2"):
            deepspeed.zero.Init(config_dict_or_path=engine_config(**sizes(3, 1, 1)))


def test_sizes_that_are_set_afterwards_are_checked_too():
    config = DeepSpeedConfig({"train_batch_size": 4})
    config.train_micro_batch_size_per_gpu = 3
    with pytest.raises(AssertionError, match="train_batch_size"):
        config._configure_train_batch_size()
