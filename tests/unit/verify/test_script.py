# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ds_verify --script."""

import json

import pytest

from deepspeed.verify import cli
from unit.oracle import tiny_model

SCRIPT = """
import os
import sys
import torch
import transformers

class Own(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        log_probs = model(input_ids=inputs["input_ids"]).logits.log_softmax(-1)
        loss = -log_probs[:, :-1].gather(-1, inputs["labels"][:, 1:, None]).mean()
        return loss * (self.args.world_size if sys.argv[2] == "counts-ranks" else 1)

config = dict(sequence_parallel=dict(size=2), zero_optimization=dict(stage=3), train_micro_batch_size_per_gpu="auto",
              gradient_accumulation_steps="auto", optimizer=dict(type="AdamW", params=dict(lr="auto")))
args = transformers.TrainingArguments("out", deepspeed=config, per_device_train_batch_size=2, warmup_steps=5,
                                      gradient_accumulation_steps=2)
rows = [dict(input_ids=ids, labels=ids) for ids in torch.arange(88).view(8, 11)]
trainer = Own(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), args, train_dataset=rows)
if sys.argv[2] == "edits-a-placeholder":
    trainer.model.model.norm.weight.data.fill_(3.0)
print(os.environ["LOCAL_RANK"], torch.distributed.get_rank())
try:
    trainer.train()
finally:
    trainer.save_model("saved")
"""


@pytest.mark.multigpu
@pytest.mark.parametrize("loss, code, result", [("right", 0, "exact"), ("counts-ranks", 1, "mismatch"),
                                                ("edits-a-placeholder", 0, "exact")])
def test_a_loss_of_the_scripts_own(tmp_path, monkeypatch, capsys, loss, code, result):
    monkeypatch.chdir(tmp_path)
    tiny_model(attention_dropout=0.5).save_pretrained("model")
    (tmp_path / "train.py").write_text(SCRIPT, encoding="utf-8-sig", newline="\r\n")
    assert cli.main(["--json", "--script", "train.py", "model", loss]) == code, capsys.readouterr().out
    report = json.loads(capsys.readouterr().out)
    assert (report["result"], report["model_type"], report["stage"], report["sp_size"]) == (result, "Own", 3, 2)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "train.py"}


@pytest.mark.parametrize("arguments, message", [
    (["--script", "missing.py"], "needs the path of a Python file"),
    (["model", "--sp-size", "2", "--script", __file__], "the script sets model, sp_size itself"),
    (["model"], "required: --config"),
])
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err
