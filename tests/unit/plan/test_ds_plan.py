# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ds_plan as a user runs it, and its hollow tensors against real ones. benchmarks/plan_accuracy.py measures it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import deepspeed
from deepspeed.plan import cli
from deepspeed.plan.hollow import HollowTensors
from deepspeed.runtime.sequence_parallel.config import read_sequence_parallel_config

SIZES = dict(vocab_size=32000, hidden_size=1024, intermediate_size=3584, num_attention_heads=16, num_key_value_heads=2)
GIB = 2**30


def plan(tmp_path, *arguments, code=0):
    transformers.LlamaConfig(**SIZES, num_hidden_layers=20).save_pretrained(tmp_path)
    script = Path(deepspeed.__file__).parents[1] / "bin" / "ds_plan"
    done = subprocess.run([
        sys.executable, script if script.exists() else Path(sys.executable).with_name("ds_plan"), tmp_path, *arguments
    ],
                          capture_output=True,
                          text=True,
                          check=False)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


@pytest.mark.slow
def test_the_longest_sequence_fills_the_device_or_the_host(tmp_path):
    found = plan(tmp_path, "--gpus=4", "--gpus-per-node=2", "--memory=16GB", "--host-memory=1TB", "--json")
    assert read_sequence_parallel_config(found["config"]).memory[1:3] == (True, True) and found["ulysses_size"] == 2
    assert sum(found["device"].values()) == pytest.approx(0.9 * 16 * GIB, rel=1e-4)
    vector = found["longest"] / 4 * 1024 * 2
    assert found["host"]["checkpoints"] == pytest.approx(
        20 * vector) and 4 < found["device"]["activations"] / vector < 10


@pytest.mark.slow
def test_a_short_sequence_gets_replicas_and_no_memory_keys(tmp_path):
    found = plan(tmp_path, "--gpus=2", "--memory=16GB", "--length=8k", "--json")
    assert found["config"]["sequence_parallel"] == {"size": 1} and found["host"] == {}
    assert found["device"]["optimizer"] == found["parameters"] / 2 * 12
    assert found["device"]["checkpoints"] == 20 * 8000 * 1024 * 2


@pytest.mark.slow
def test_a_config_of_the_users_that_does_not_fit(tmp_path):
    config = dict(bf16=dict(enabled=True),
                  train_batch_size="auto",
                  train_micro_batch_size_per_gpu=4,
                  sequence_parallel=dict(size="2"),
                  zero_optimization=dict(stage=3, reduce_bucket_size="auto"))
    (path := tmp_path / "ds.json").write_text(json.dumps(config, indent=2).replace("\n", "\r\n"), encoding="utf-8-sig")
    printed = plan(tmp_path, "--gpus=2", "--memory=16GB", "--length=100k", f"--config={path}", code=1)
    assert "100,000 tokens do not fit." in printed
    assert json.loads(printed[printed.index("{"):])["sequence_parallel"] == {"size": 2}


@pytest.mark.parametrize("argument, message", [("--memory=80", "such as 80GB"), ("--length=0", "500k"),
                                               ("--gpus=1.5", "such as 8"), ("--reserve=1", "less than 1"),
                                               ("--config=missing.json", "missing.json"), ("--json", "config")])
def test_bad_arguments_are_named(tmp_path, capsys, argument, message):
    with pytest.raises(SystemExit) as stopped:
        cli.main([str(tmp_path), "--gpus=2", "--memory=1GB", argument])
    assert stopped.value.code == 2 and message in capsys.readouterr().err


def test_hollow_tensors_have_sizes_and_real_integers():
    totals = []
    with HollowTensors(lambda _: totals.append(mode.total), counts_integers=False) as mode:
        weight = torch.randn(2**18, 2**18, requires_grad=True)
        hidden = torch.nn.functional.embedding(ids := torch.arange(8192) % 3, weight)
        (hidden @ weight).relu_().sum().backward()
        assert ids.sum() == 8191 and hidden[5, 7] == 0
        assert mode.total == 2 * weight.nbytes + hidden.nbytes
        del weight, hidden
    assert mode.total == 0 and max(totals) >= 3 * 2**38
