# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The code in the README and the manual runs, the reference agrees with the package, and all links lead somewhere."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.plan import cli as plan_cli
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.sequence_parallel import attention, ulysses_sp
from deepspeed.runtime.sequence_parallel.config import read_sequence_parallel_config
from deepspeed.runtime.sequence_parallel.hf import adapters
from deepspeed.verify import cli
from unit.common import DistributedTest, choose_backend, real_gpu_count
from unit.oracle import (assert_same_step, assert_sharded, device, engine_config, engine_step, plain_step,
                         random_batch, saved, tiny_model, whole_weights)
from unit.ranks import free_port
from unit.runtime.sequence_parallel import scripts
from unit.util import let_accelerate_see_the_ranks, logged_warnings

ROOT = Path(__file__).resolve().parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]}
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
# Two reports that commands write, and pages of upstream's site.
NOT_PAGES = {"gpu-check.md", "pull-request.md", "index.md", "longseq-NAME.md"}
QUICK_START = "quickstart.md#train-a-model"


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


# A page's title and each of its "##" headings start a section.
SECTIONS = {
    f"{name}#{anchor_of(HEADING.match(text)[1])}": text
    for name, path in PAGES.items()
    for text in re.split(r"\n(?=## )", path.read_text(encoding="utf-8"))
}


def without_code(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def blocks(text, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def runner(section, folder):
    """Runs the section's next block, given what its text takes for granted, and returns all variables."""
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
    remaining = blocks(SECTIONS[section])

    def run(**given):
        names.update(given)
        exec(compile(remaining.pop(0), section, "exec"), names)
        return names

    run.given = names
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


def with_trainer(run):
    ids = torch.arange(96).view(16, 6)
    names = run(Trainer=transformers.Trainer,
                TrainingArguments=transformers.TrainingArguments,
                dataset=[dict(input_ids=row, labels=row) for row in ids])
    weights = whole_weights(names["model"])
    assert (names["trainer"].deepspeed.sequence_parallel_size, names["trainer"].state.global_step) == (2, 6)
    assert_trained(weights)
    saved_weights = safetensors.torch.load_file(names["folder"] / "model.safetensors")
    torch.testing.assert_close(saved_weights, weights, rtol=0, atol=0)


def with_accelerate(run):
    model, rows = tiny_model(), [dict(input_ids=row, labels=row) for row in torch.arange(24).view(4, 6)]
    names = run(Accelerator=accelerate.Accelerator,
                DeepSpeedPlugin=accelerate.DeepSpeedPlugin,
                model=model,
                config=engine_config(sequence_parallel=dict(size=2)),
                optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
                loader=torch.utils.data.DataLoader(rows))
    assert names["model"].global_steps == 4
    assert_trained(whole_weights(model))


def training_loop(run):
    assert_trained(whole_weights(run()["model"]))


def packing(run):
    engine = scripts.block_engine(tiny_model(), lr=0.1)
    run(engine=engine,
        dataset=[dict(input_ids=list(range(length))) for length in (5, 12, 7)],
        DataLoader=torch.utils.data.DataLoader,
        DataCollatorWithFlattening=transformers.DataCollatorWithFlattening)
    assert engine.global_steps == 1
    assert_trained(whole_weights(engine.module))


def own_loss(run):
    engine = scripts.block_engine(tiny_model(), lr=0.1)
    batch = list(engine.shard_loader([random_batch(dist.get_rank())]))[0]
    with torch.no_grad():
        want = engine(**batch).loss
    names = run(engine=engine,
                batch=batch,
                my_mean_loss=lambda logits, labels: nn.functional.cross_entropy(logits.transpose(1, 2), labels))
    torch.testing.assert_close(names["loss"], want)

    engine = scripts.block_engine(tiny_model(), lr=0.1)
    names = run(engine=engine, reference=tiny_model().to(device()))
    assert_trained(before := whole_weights(engine.module))
    run(loader=[dict(batch, advantages=torch.ones(2, 24)) for batch in names["loader"]])
    assert not torch.equal(whole_weights(engine.module)["lm_head.weight"], before["lm_head.weight"])


def own_loops(run):
    batch = random_batch(0)
    want = tiny_model().to(device())(**batch).loss
    run(model=tiny_model())
    torch.testing.assert_close(run(ids=batch["input_ids"], sp_size=2, sp_rank=dist.get_rank())["loss"], want)
    torch.testing.assert_close(run(loader=scripts.adapter(scripts.on_rank_0(batch)))["loss"], want)


def resumes(run):
    engine = scripts.block_engine(tiny_model())
    folder = run.given["folder"]
    # The page's own loop, stopped after its first batch.
    (loader := engine.shard_loader(run.given["batches"])).set_epoch(0)
    engine.backward(engine(**next(iter(loader))).loss)
    engine.step()
    engine.save_checkpoint(folder)
    run(engine=(engine := scripts.block_engine(tiny_model())), epochs=2, save_steps=4)
    engine.wait_for_checkpoint()
    assert engine.global_steps == 8 and (folder / "latest").read_text() == "global_step8"


def loads_in_shards(run):
    assert_sharded(run()["model"])


def zero_init(run):
    weights = whole_weights(net := run()["net"])
    assert_sharded(net)
    assert not weights["head.bias"].any() and weights["head.weight"].abs().max() > 8**-0.5


def adapter(run):
    names = run()
    parity_test = blocks(SECTIONS["architecture.md#add-a-model-family"])[1]
    try:
        run()
        run()
        exec(parity_test, names)
    finally:
        names["handle"].remove()
    # The page's test must notice an adapter that leaves the layer on its slice.
    names["on_slice"] = lambda context, forward, hidden: forward(hidden)
    handle = adapters.register_layer_adapter(names["TokenShiftAdapter"]())
    try:
        with pytest.raises(AssertionError):
            exec(parity_test, names)
    finally:
        handle.remove()


def strategy(run):
    run()
    batches = [random_batch(0)]
    engine = scripts.block_engine(tiny_model(), keys=dict(attention_strategy="gather"))
    assert_same_step(engine_step(engine, batches, scripts.through_the_block), plain_step(tiny_model(), batches))


# For each section that has Python, a function that runs its blocks and checks what they did.
CHECKS = {
    "README.md#deepspeed-patched-for-long-sequences": with_trainer,
    "CONTRIBUTING.md#multi-rank-tests": lambda run: run()["TestStage3"]().test_one_step(),
    "architecture.md#add-a-model-family": adapter,
    "architecture.md#add-an-attention-strategy": strategy,
    "loading.md#load-a-checkpoint": loads_in_shards,
    "loading.md#build-your-own-modules": zero_init,
    "long-sequences.md#the-training-loop": training_loop,
    "long-sequences.md#the-loss": own_loss,
    "memory.md#cpu-offload": trains_and_saves,
    "performance.md#pack-documents-evenly": packing,
    "resuming.md#the-loop": resumes,
    "trainer.md#a-loop-with-accelerate": with_accelerate,
    "upgrading.md#0203-style-loops": own_loops,
}


class TestCode(DistributedTest):
    # Each section is a program of its own.
    reuse_dist_env = False

    @pytest.mark.parametrize("section", CHECKS)
    def test_python(self, section, tmp_path):
        run, remaining = runner(section, tmp_path)
        CHECKS[section](run)
        assert not remaining


def test_all_python_is_run():
    assert {name for name, text in SECTIONS.items() if blocks(text)} == {*CHECKS, QUICK_START}


@pytest.mark.multigpu
def test_the_quick_start_runs_under_its_launcher_line(tmp_path, pytestconfig, record_property):
    backend = choose_backend(None, 2, real_gpu_count(), pytestconfig.getoption("require_nccl"))
    record_property("backend", backend)
    (script, ), (line, ), (printed, ) = (blocks(SECTIONS[QUICK_START], kind) for kind in ("python", "bash", "text"))
    # A folder goes before the hub's model of that name, so the script runs unchanged and downloads nothing.
    model_folder = tmp_path / re.search(r'^name = "(.*)"$', script, re.MULTILINE)[1]
    vocabulary = {token: number for number, token in enumerate(["plus", "is", *map(str, range(20))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model_folder)
    tiny_model("llama").save_pretrained(model_folder)
    launcher, *arguments = line.split()
    (tmp_path / arguments[-1]).write_text(script)
    command = [sys.executable, Path(sys.executable).with_name(launcher), f"--master_port={free_port()}", *arguments]
    environment = dict(os.environ, OMP_NUM_THREADS="1")
    if backend == "gloo" and real_gpu_count():
        environment["DS_ACCELERATOR"] = "cpu"
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=600)

    steps = r"step (\d+): loss \d"
    assert re.findall(steps, output) == re.findall(steps, printed)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict()
    for name, old in tiny_model("llama").state_dict().items():
        assert 0 < (tuned[name] - old).abs().max() < 1e-2, name
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").get_vocab() == vocabulary


@pytest.mark.parametrize("text", [text for section in SECTIONS.values() for text in blocks(section, "json")])
def test_json_has_only_known_keys(text, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = json.loads(text)
    assert config.keys() <= set(deepspeed.runtime.config_spelling.TOP_LEVEL_KEYS)
    with logged_warnings() as warnings:
        DeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, **config})
        read_sequence_parallel_config(config)
    assert not warnings


def leads_somewhere(link, page):
    target, _, anchor = link.partition("#")
    path = page.parent / target if target else page
    return path.exists() and (not anchor or anchor in map(anchor_of, HEADING.findall(without_code(path))))


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`]*`", "", without_code(page)))
    return [link for link in links if not leads_somewhere(link, page)]


def missing_pages(text):
    """The pages and sections that `text` names, with or without their folder, and that do not exist."""
    return [
        name + anchor for name, anchor in re.findall(r"(\w[\w-]+\.md)\b(#[\w-]+)?", text)
        if name not in NOT_PAGES and not (name in PAGES and leads_somewhere(anchor, PAGES[name]))
    ]


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    assert not broken_links(PAGES[page])


def test_broken_links_are_found(tmp_path):
    (tmp_path / "b.md").write_text("# B\n\n## `zero.Init`, again\n\n```bash\n# comment\n```\n")
    good, bad = ["b.md", "b.md#zeroinit-again", "#a"], ["c.md", "b.md#a", "b.md#comment", "#b"]
    (tmp_path / "a.md").write_text("# A\n\n`f[0](x)` " + " ".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(tmp_path / "a.md") == bad


def test_no_file_names_a_page_that_is_gone():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    texts = {name: (ROOT / name).read_text("utf-8", "replace") for name in names if (ROOT / name).is_file()}
    assert "Makefile" in texts
    assert not {name: missing for name, text in texts.items() if (missing := missing_pages(text))}


def test_missing_pages_are_found():
    # In two parts, so that this file names no such page itself.
    bad = ["gone" + ".md", "saving.md" + "#gone"]
    assert missing_pages(f'See docs/saving.md#slow-disks, README.md, docs/{bad[0]} and "{bad[1]}".') == bad


def test_the_paths_and_make_targets_in_the_manual_exist():
    text = "".join(path.read_text(encoding="utf-8") for name, path in PAGES.items() if name != "CONTRIBUTING.md")
    paths = set(re.findall(r"(?<![\w/])(?:benchmarks|examples|fork|gpu_check|requirements|tests)/[\w/.-]*\w", text))
    targets = set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE))
    assert paths and targets
    # The last is a folder of the pull request.
    assert {path for path in paths if not (ROOT / path).exists()} <= {"tests/unit/longseq"}
    assert targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_architecture_names_files_and_functions_that_exist():
    text = PAGES["architecture.md"].read_text(encoding="utf-8")
    roots = [Path(ulysses_sp.__file__).parent, Path(deepspeed.__file__).parent, ROOT]
    paths = set(re.findall(r"(?<![\w/])(?:\w+/)+(?:\w+\.py|(?=`))", text))
    assert paths and not [path for path in paths if not any((root / path).exists() for root in roots)]
    places = re.findall(r"`(?:\w+\.)?(\w+)` in `([\w/]+\.py)`", text)
    assert places and all(
        re.search(rf"(def|class) {name}\b", (roots[0] / path).read_text("utf-8")) for name, path in places)


def test_the_readme_has_only_figures_of_the_benchmarks():
    headline, measured = (set(re.findall(r"\d+(?:[.,]\d+)*", text))
                          for text in (SECTIONS["README.md#figures"], without_code(PAGES["benchmarks.md"])))
    assert headline and headline <= measured


def test_the_readme_has_the_counts_of_model_types():
    row = re.search(r"^\| Causal language models \|( \d+ \|){7}", SECTIONS["model-types.md#model-types"],
                    re.MULTILINE)[0]
    total, exact, partly_tried, refused, not_built, mismatch, failed = map(int, re.findall(r"\d+", row))
    stated = re.search(r"(\d+) causal language models, \[(\d+) are exact.*?(\d+) are refused, and (\d+) could not",
                       SECTIONS["README.md#limits"], re.DOTALL)
    assert list(map(int, stated.groups())) == [total, exact, refused, not_built]
    assert partly_tried == mismatch == failed == 0


def test_the_readme_links_to_every_page():
    text = PAGES["README.md"].read_text(encoding="utf-8")
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)", text)) == {path.name for path in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", ["README.md", "upgrading.md"])
def test_the_counts_of_differences_are_those_of_the_tables(page):
    lists = ("scripts-that-need-a-change", "scripts-that-take-a-slower-path", "errors-in-place-of-a-wrong-run",
             "results-that-change")
    tables = [SECTIONS[f"upgrading.md#{name}"] for name in lists]
    rows = [text.count("\n| ") - text.count("\n|---") for text in tables]
    stated = re.findall(r"(\d+) (?:kinds of|results)", PAGES[page].read_text(encoding="utf-8"))
    assert list(map(int, stated)) == rows


@pytest.mark.parametrize("function", [
    deepspeed.sequence_parallel_pool, deepspeed.sequence_parallel_loss, deepspeed.sequence_parallel_log_probs,
    deepspeed.DeepSpeedEngine.save_checkpoint, deepspeed.DeepSpeedEngine.load_checkpoint,
    deepspeed.DeepSpeedEngine.save_16bit_model, ulysses_sp.UlyssesSPAttentionHF.register_with_transformers,
    ulysses_sp.UlyssesSPDataLoaderAdapter, ulysses_sp.sequence_tiled_compute, adapters.register_layer_adapter,
    adapters.wrap_forward, attention.register_attention_strategy, attention.AttentionStrategy.attend,
    deepspeed.PackingSampler
])
def test_the_reference_has_the_real_signature(function):
    text = "".join(blocks(PAGES["reference.md"].read_text(encoding="utf-8"), "text"))
    names = {}
    exec("def stated" + re.search(rf"\b{function.__name__}(\(.*?\))", text, re.DOTALL)[1] + ": pass", names)
    stated, real = ([(one.name, one.kind, one.default) for one in inspect.signature(each).parameters.values()
                     if one.name != "self"] for each in (names["stated"], function))
    assert stated == real


def reference_table(heading):
    """The first column of the first table under a heading of the reference, and its second, without backticks."""
    text = PAGES["reference.md"].read_text(encoding="utf-8").split(f"# {heading}\n")[1]
    table = re.search(r"^\|---.*\n((?:\|.*\n)+)", text, re.MULTILINE)[1]
    return dict(re.findall(r"^\| (.*?) \| (.*?) \|", table.replace("`", ""), re.MULTILINE))


def test_the_reference_has_each_sequence_parallel_key_and_its_default():
    stated = reference_table("sequence_parallel")
    assert stated.pop("size") == "Required"
    with pytest.raises(deepspeed.DeepSpeedConfigError) as error:
        read_sequence_parallel_config({"sequence_parallel": {}})
    assert stated.keys() == set(re.findall(r"\w+", str(error.value).split("Its other keys are")[1]))
    defaults = {key: json.loads(value) for key, value in stated.items()}
    assert read_sequence_parallel_config({"sequence_parallel": {
        "size": 2,
        **defaults
    }}) == read_sequence_parallel_config({"sequence_parallel": {
        "size": 2
    }})


@pytest.mark.parametrize("command, main", [("ds_verify", cli.main), ("ds_plan", plan_cli.main)])
def test_the_reference_has_each_option_of_a_command(capsys, command, main):
    with pytest.raises(SystemExit):
        main(["--help"])
    usage = capsys.readouterr().out.split("\n\n")[0]
    assert reference_table(command).keys() == {"MODEL", *re.findall(r"--[\w-]+", usage)}
