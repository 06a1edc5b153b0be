# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The examples, on a tiny model."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from unit.common import DistributedTest, choose_backend, gpu_count
from unit.oracle import VOCABULARY, tiny_model
from unit.ranks import free_port
from unit.util import let_accelerate_see_the_ranks

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "finetune.py"
TEXT = "the café opens\nat nine and shuts at five\n"


@pytest.fixture(scope="module")
def read_text():
    return runpy.run_path(str(EXAMPLE))["read_text"]


@pytest.fixture
def model_and_data(tmp_path):
    words = {word: number % VOCABULARY for number, word in enumerate(dict.fromkeys(TEXT.split()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "data").write_text((TEXT + "\n") * 20, encoding="utf-8")


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_text_is_the_same_however_it_was_saved(read_text, tmp_path, encoding, newline):
    (tmp_path / "data").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "data") == TEXT


def test_unreadable_data_is_named(read_text, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read --data .*data: No such file"):
        read_text(tmp_path / "data")
    (tmp_path / "data").write_text(TEXT, encoding="cp1252")
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        read_text(tmp_path / "data")


@pytest.mark.multigpu
@pytest.mark.usefixtures("model_and_data")
def test_trains_under_the_launcher(tmp_path, pytestconfig, record_property):
    backend = choose_backend(None, 2, gpu_count(), pytestconfig.getoption("require_nccl"))
    record_property("backend", backend)
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={free_port()}"]
    command += [EXAMPLE, "--model", tmp_path, "--data", tmp_path / "data", "--length=15", "--epochs=4", "--lr=1e-2"]
    environment = dict(os.environ, OMP_NUM_THREADS="1", **({"DS_ACCELERATOR": "cpu"} if backend == "gloo" else {}))
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=600)

    assert re.search(r"rank 1 holds .* \(50.0%\)", output) and "step 2/2" in output
    first, plain = map(float, re.search(r"first loss (\S+), plain PyTorch (\S+)", output).groups())
    assert first == pytest.approx(plain, rel=1e-4 if backend == "gloo" else 2e-2)
    before, _, _, after = map(float, re.findall(r"mean loss (\S+)", output))
    assert after < before / 2
    written = re.search(r"it writes: '(.*)'", output)[1]
    assert len(written.split()) > 8 and written in " ".join(TEXT.split() * 5)


@pytest.mark.usefixtures("model_and_data")
class TestTrainerExample(DistributedTest):

    @pytest.mark.parametrize("lora", [False, True])
    def test_trains_and_saves(self, tmp_path, lora):
        let_accelerate_see_the_ranks()
        options = ["--model", tmp_path, "--data", tmp_path / "data", "--output", tmp_path / "out", "--documents=5"]
        main = runpy.run_path(str(EXAMPLE.with_name("trainer.py")))["main"]
        trainer = main([*map(str, options), "--epochs=2", "--lr=1e-2"] + ["--lora"] * lora)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert len(losses) == 8 and losses[-1] < 0.9 * losses[0]
        torch.distributed.barrier()
        weights = safetensors.torch.load_file(tmp_path / "out" / f"{'adapter_' * lora}model.safetensors")
        assert weights and all(tensor.numel() for tensor in weights.values())
