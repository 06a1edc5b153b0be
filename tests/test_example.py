# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The examples, on a tiny model."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from unit.common import DistributedTest, choose_backend, real_gpu_count
from unit.oracle import VOCABULARY, tiny_model, whole_weights
from unit.ranks import free_port
from unit.runtime.sequence_parallel.trainers import model_folder

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "finetune.py"
TEXT = "the café opens\nat nine and shuts at five\n"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def model_and_data(tmp_path):
    words = {word: number % VOCABULARY for number, word in enumerate(dict.fromkeys(TEXT.split()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "data").write_text((TEXT + "\n" + TEXT + "\n\n") * 10, encoding="utf-8")


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_is_the_same_however_it_was_saved(example, tmp_path, encoding, newline):
    (tmp_path / "data").write_text(TEXT, encoding=encoding, newline=newline)
    assert example["read_text"](tmp_path / "data") == TEXT


def numbers(text, **_):
    return SimpleNamespace(input_ids=list(map(int, text.split())))


def test_documents_are_packed_and_kept_apart(example):
    batches = example["packed_sequences"]("1 2\n\n3\n\n\n\n\n\n4 5 6 7\n\n\n8 9 10 11", numbers, 5)
    rows = sorted([batch[key][0].tolist() for key in ("input_ids", "position_ids", "labels")] for batch in batches)
    assert rows == [[[1, 2, 3, 4, 5], [0, 1, 2, 0, 1], [-100, 2, 3, -100, 5]],
                    [[6, 7, 8, 9, 10], [0, 1, 0, 1, 2], [-100, 7, -100, 9, 10]]]


@pytest.mark.parametrize("text, count", [("", 0), ("1 2", 2)])
def test_too_little_text(example, text, count):
    with pytest.raises(SystemExit, match=f"has {count} tokens, too few for a sequence of 5"):
        example["packed_sequences"](text, numbers, 5)


@pytest.mark.multigpu
@pytest.mark.usefixtures("model_and_data")
def test_trains_under_the_launcher(tmp_path, pytestconfig, record_property):
    backend = choose_backend(None, 2, real_gpu_count(), pytestconfig.getoption("require_nccl"))
    record_property("backend", backend)
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={free_port()}"]
    command += [EXAMPLE, "--model", tmp_path, "--data", tmp_path / "data", "--length=45", "--sequences=2"]
    command += ["--epochs=4", "--lr=1e-2"]
    environment = dict(os.environ, OMP_NUM_THREADS="1", **({"DS_ACCELERATOR": "cpu"} if backend == "gloo" else {}))
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=600)

    assert re.search(r"rank 1 holds .* \(50.0%\)", output) and "step 2/2" in output
    assert "6 documents, packed into 2 x 45 tokens" in output
    assert re.search(r"speed: [1-9]\S* tokens a second\npeak memory of a rank: \d+\.\d\d GiB", output)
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
        options = ["--model", tmp_path, "--data", tmp_path / "data", "--output", tmp_path / "out", "--documents=5"]
        main = runpy.run_path(str(EXAMPLE.with_name("trainer.py")))["main"]
        trainer = main([*map(str, options), "--epochs=2", "--lr=1e-2"] + ["--lora"] * lora)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert len(losses) == 8 and losses[-1] < 0.9 * losses[0]
        torch.distributed.barrier()
        weights = safetensors.torch.load_file(tmp_path / "out" / f"{'adapter_' * lora}model.safetensors")
        assert weights and all(tensor.numel() for tensor in weights.values())


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="a machine for the GPU check may lack TRL")
class TestTrlExamples(DistributedTest):

    @pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
    def test_trains_and_saves(self, tmp_path, name):
        options = [
            "--model",
            model_folder(tmp_path, "llama"), "--output_dir", tmp_path / "out", "--entries=3", "--samples=2"
        ]
        with mock.patch.object(sys, "argv",
                               [name, *map(str, options)]), mock.patch.object(sys, "path",
                                                                              [str(EXAMPLE.parent), *sys.path]):
            trainer = runpy.run_path(str(EXAMPLE.with_name(f"{name}.py")), run_name="__main__")["trainer"]
        assert (trainer.state.global_step, trainer.deepspeed.sequence_parallel_size) == (2, 2)
        weights = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
        torch.testing.assert_close({
            key: value.float()
            for key, value in weights.items()
        }, whole_weights(trainer.model))
