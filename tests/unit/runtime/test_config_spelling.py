# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Slips in a config are named."""

import pytest

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.config_input import read_config
from deepspeed.runtime.config_spelling import TOP_LEVEL_KEYS, find_typos
from unit.util import logged_warnings


@pytest.mark.parametrize("config, advice", [
    (dict(zero_optimisation={}), 'Did you mean "zero_optimization"?'),
    (dict(BF16={}), 'Did you mean "bf16"?'),
    ({"gradient-accumulation-step": 2}, 'Did you mean "gradient_accumulation_steps"?'),
    (dict(offload_optimizer={}), 'Did you mean "offload_optimizer" inside "zero_optimization"?'),
    (dict(zero_stage=3), 'Did you mean "stage" inside "zero_optimization"?'),
    (dict(stage3_gather_16bit_weights_on_model_sav=True), 'on_model_save" inside "zero_optimization"?'),
    (dict(zero_optimization=dict(zero_allow_untested_optimizer=True)), "belongs at the top level"),
    (dict(optimizer=dict(offload_optimizer={})), 'belongs inside "zero_optimization", not inside "optimizer"'),
])  # yapf: disable
def test_a_slip_gets_its_suggestion(config, advice):
    assert [advice in message for message in find_typos(config)] == [True]


def test_real_keys_and_a_scripts_own_are_left_alone():
    read = set()

    class Watched(dict):

        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            read.add(key)
            return super().__contains__(key)

    DeepSpeedConfig(Watched(train_batch_size=1))
    assert len(read) > 30 and read <= TOP_LEVEL_KEYS
    assert not list(find_typos(dict.fromkeys([*read, "learning_rate", "output_dir", "seed", "_comment", "epochs", 7])))


def test_the_warning_comes_once():
    with logged_warnings() as warnings:
        for _ in range(2):
            DeepSpeedConfig(dict(train_batch_size=1, zero_optimizaton=dict(stage=3)))
    assert len([text for text in warnings if '"zero_optimizaton"' in text]) == 1


def test_the_dotted_keys_that_trl_adds_are_not_the_users():
    names = ("reduce_bucket_size", "stage3_param_persistence_threshold", "stage3_prefetch_bucket_size")
    keys = [f"zero_optimization.{name}" for name in names]
    assert not list(find_typos(dict.fromkeys(keys, 1)))
    assert len(list(find_typos(dict.fromkeys(keys[:2], 1)))) == 2


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("third_line, where", [
    ('"bf16": {"enabled" true},', "line 3"),
    ('"bf16": {"enabled": "true},', "line 3"),
    ('"bf16": [1, 2},', "line 3"),
    ('"train_batch_size": 2,', "lines 2, 3"),
])
def test_a_file_that_does_not_parse(tmp_path, newline, third_line, where):
    path = tmp_path / "ds.json"
    path.write_text(f'{{\n"train_batch_size": 1,\n{third_line}\n"steps_per_print": 1\n}}',
                    "utf-8-sig",
                    newline=newline)
    with pytest.raises(ValueError, match=f"{path}.*{where}"):
        read_config(path)


def test_pythons_false_before_a_comma(tmp_path):
    (tmp_path / "ds.json").write_text('{\n"prescale_gradients": False,\n"train_batch_size": 1\n}')
    assert DeepSpeedConfig(tmp_path / "ds.json").prescale_gradients is False
