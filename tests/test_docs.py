# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The code in the README and the manual runs, and their links lead somewhere."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.sequence_parallel.config import read_block
from unit.common import DistributedTest
from unit.oracle import (assert_sharded, device, engine_config, random_batch, saved, tiny_model, whole_weights)
from unit.runtime.sequence_parallel import scripts
from unit.util import let_accelerate_see_the_ranks, logged_warnings

ROOT = Path(__file__).resolve().parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def runner(page, folder):
    """Runs the page's next block, given what its text takes for granted, and returns all variables."""
    let_accelerate_see_the_ranks()
    samples = [random_batch(10 * dist.get_rank() + number, rows=2) for number in range(2)]
    names = dict(deepspeed=deepspeed,
                 torch=torch,
                 nn=nn,
                 AutoModelForCausalLM=transformers.AutoModelForCausalLM,
                 name=saved(tiny_model(), folder / "model"),
                 folder=folder / "out",
                 config=engine_config(),
                 loader=samples,
                 batches=samples)
    remaining = blocks(page)

    def run(**given):
        names.update(given)
        exec(compile(remaining.pop(0), page, "exec"), names)
        return names

    return run, remaining


def assert_trained(weights):
    assert all(not torch.equal(weights[name], old) for name, old in whole_weights(tiny_model()).items()
               if "weight" in name and "norm" not in name)


def trains_and_saves(run):
    names = run()
    reloaded = whole_weights(transformers.AutoModelForCausalLM.from_pretrained(names["folder"]))
    torch.testing.assert_close(reloaded, whole_weights(names["model"]), rtol=0, atol=0)
    assert names["engine"].global_steps >= 2 and not torch.equal(
        reloaded["lm_head.weight"],
        tiny_model().lm_head.weight.to(names["model"].dtype).float())


def sequence_parallel(run):
    names = run()
    engine, batch = names["engine"], names["batch"]
    assert_trained(whole_weights(engine.module))
    with torch.no_grad():
        want = engine(**batch).loss
    names = run(my_mean_loss=lambda logits, labels: nn.functional.cross_entropy(logits.transpose(1, 2), labels))
    torch.testing.assert_close(names["loss"], want)


def log_probs(run):
    engine = scripts.block_engine(tiny_model(), lr=0.1)
    names = run(engine=engine, reference=tiny_model().to(device()))
    assert_trained(before := whole_weights(engine.module))
    run(loader=[dict(batch, advantages=torch.ones(2, 24)) for batch in names["loader"]])
    assert not torch.equal(whole_weights(engine.module)["lm_head.weight"], before["lm_head.weight"])


def own_loops(run):
    batch = random_batch(0)
    want = tiny_model().to(device())(**batch).loss
    run(model=tiny_model(), UlyssesSPAttentionHF=scripts.UlyssesSPAttentionHF)
    torch.testing.assert_close(run(ids=batch["input_ids"], sp_size=2, sp_rank=dist.get_rank())["loss"], want)
    torch.testing.assert_close(run(loader=scripts.adapter(scripts.on_rank_0(batch)))["loss"], want)


def data(run):
    loader = scripts.block_engine(tiny_model()).shard_loader([random_batch(dist.get_rank())])
    want = list(loader)[-1]
    next(iter(loader))
    assert torch.equal(run(loader=loader, saved_epoch=0, epochs=1)["batch"]["input_ids"], want["input_ids"])


def trainer(run):
    names = run(TrainingArguments=transformers.TrainingArguments,
                ParallelismConfig=ParallelismConfig,
                DeepSpeedSequenceParallelConfig=DeepSpeedSequenceParallelConfig)
    assert_sharded(names["model"])


def zero_init(run):
    weights = whole_weights(net := run()["net"])
    assert_sharded(net)
    assert not weights["head.bias"].any() and weights["head.weight"].abs().max() > 8**-0.5


CHECKS = {
    "README.md": trains_and_saves,
    "saving.md": trains_and_saves,
    "sequence-parallel.md": sequence_parallel,
    "log-probs.md": log_probs,
    "own-loops.md": own_loops,
    "data.md": data,
    "trainer.md": trainer,
    "zero-init.md": zero_init,
    "loading.md": lambda run: assert_sharded(run()["model"]),
    "CONTRIBUTING.md": lambda run: run()["TestStage3"]().test_one_step(),
}


class TestCode(DistributedTest):

    @pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
    def test_python(self, page, tmp_path):
        run, remaining = runner(page, tmp_path)
        CHECKS[page](run)
        assert not remaining


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "json")])
def test_json_has_only_known_keys(text, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = json.loads(text)
    assert config.keys() <= set(deepspeed.runtime.config_spelling.TOP_LEVEL_KEYS)
    with logged_warnings() as warnings:
        DeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, **config})
        read_block(config)
    assert not warnings


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                              for heading in headings], target
