# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs ds_verify on every language model, vision-language model and pooled head in the installed transformers,
and writes the table of results.

    python benchmarks/architectures.py --write docs/model-types.md      # or name some model types
"""

import argparse
import copy
import dataclasses
import json
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from deepspeed.runtime.hf_internals import small_configs
from deepspeed.verify.checks import NO_IMAGES, verify
from deepspeed.verify.ranks import RankPool
from deepspeed.verify.report import EXACT, FAILED, MISMATCH, NOT_TRIED, REFUSED, UNBUILT, Check
from deepspeed.verify.settings import make_settings
from deepspeed.verify.small_model import describe_error

# Default configs leave these off, and real checkpoints or scripts turn them on.
SWITCHES = dict(is_decoder=True, output_router_logits=True)
# Some leave these empty, and cannot be built without.
BLANKS = dict(num_experts_per_tok=2, n_routed_experts=8, n_shared_experts=1)
_INDEXER = dict(indexer_n_heads=4,
                indexer_kv_heads=1,
                indexer_head_dim=256,
                indexer_budget=16,
                indexer_compress_ratio=4)
_WINDOWS = dict(layer_types=["full_attention", "sliding_attention"], sliding_window=4096)
_AXES = dict(
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=1.0, mrope_section=[16, 24, 24]))
# What else their defaults lack, or leave out.
MISSING: dict[str, dict] = {
    "cohere_compass_text":
    dict(rope_parameters=dict(full_attention=dict(rope_type="default", rope_theta=1e4, mrope_section=[24, 20, 20]))),
    "dbrx":
    dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    "lfm2_moe":
    dict(layer_types=["conv", "full_attention"] * 16),
    "nemotron":
    dict(num_key_value_heads=8),
    "qwen4_exp_text":
    dict(_INDEXER, ple_layer_ids=[1], eos_token_id=2),
    "qwen4_moe_text":
    dict(ple_layer_ids=[1], eos_token_id=2),
    **dict.fromkeys(("glm4v_text", "glm4v_moe_text", "qwen2_vl_text", "qwen2_5_vl_text"), _AXES),
    **dict.fromkeys(("glm46v", "glmga"), dict(text_config=_AXES)),
    "kolibri1_1":
    dict(num_hidden_layers=4, layer_types=["sliding_attention"] + ["indexed_attention"] * 3),
    "reformer":
    dict(axial_pos_embds=False, hash_seed=0, num_buckets=2),
    "bamba":
    dict(attn_layer_indices=[1]),
    "granitemoehybrid":
    dict(layer_types=["linear_attention", "full_attention"] * 16),
    "falcon_h1":
    dict(mamba_rms_norm=True),
    "minimax_m3_vl_text":
    dict(layer_types=["indexed_attention", "full_attention"] * 30),
    "deepseek_v4":
    dict(num_hidden_layers=3,
         mlp_layer_types=["hash_moe", "moe", "moe"],
         layer_types=["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]),
    "zaya":
    dict(layer_types=["hybrid", "hybrid_sliding"] * 20, sliding_window=4096),
    "gemma4_text":
    dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=8),
    "lfm2":
    dict(layer_types=["conv", "full_attention"] * 16),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3"),
                    dict(use_sliding_window=True, num_hidden_layers=2, max_window_layers=1)),
    **dict.fromkeys(("dots1", "laguna", "mellum", "ministral", "smollm3"), dict(_WINDOWS, num_hidden_layers=2)),
    "xmod":
    dict(default_language="en_XX"),
}
PAGE = """# Model types

`python benchmarks/architectures.py --write docs/model-types.md` writes this page. It runs [ds_verify](verify.md)
on the default config of each model type in transformers {version}: ZeRO-3 and an SP size of 2 on {backend}, with
activation checkpointing and the tiled loss, and with tiled MLPs and the router loss where the model has them.
The script fills in the values that some default configs lack, and the kinds of layer that they leave out. It keeps
at most 32 experts, and tries a mismatch again with a second seed, since rounding can flip a choice.

| Models | Types | Exact | Partly tried | Refused | Not built | Mismatch | Failed | Largest error of an exact one |
|---|---|---|---|---|---|---|---|---|
{totals}

[Models](models.md#what-is-refused) explains the refusals. A partly tried type was exact on the batches that plain
PyTorch could run. One that was not built small is not known to be right or wrong. Run `ds_verify` on a real
checkpoint's config. The memory of what runs on [whole documents](models.md#layers-that-run-on-whole-documents) does
not fall with the SP size.
{sections}"""
SECTION = """
## {title}

{batches}
Of the exact types, {sliced} are sliced throughout, {layer} run a layer on whole documents, and {whole} all layers.

| Result | Kinds of layer that ran, or the reason | Model types |
|---|---|---|
{rows}
"""


class Head(NamedTuple):
    title: str
    classes: Mapping[str, str]
    batches: str


HEADS = {
    "causal":
    Head("Causal language models", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
         "Plain, packed, padded and prompt-masked batches."),
    "vision":
    Head("Vision-language models", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
         "The same, and a batch with two images, one of them across the border between the slices."),
    "pooled":
    Head("Pooled heads", modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
         "`...ForSequenceClassification`, on plain and padded batches with a label for each sample."),
}


class Outcome(NamedTuple):
    """`check` is the one that decides the type's result."""
    check: Check
    layer_kinds: list[str]
    gathered: list[str]


def default_config(model_type: str) -> transformers.PretrainedConfig:
    """transformers' defaults for the type, with what they lack filled in."""
    kind = transformers.CONFIG_MAPPING[model_type]
    values = copy.deepcopy(MISSING.get(model_type, {}))
    if (text_type := getattr(kind.sub_configs.get("text_config"), "model_type", None)) in MISSING:
        values["text_config"] = copy.deepcopy(MISSING[text_type])
    config = kind(**values)
    for part in (config, config.get_text_config()):
        vars(part).update({key: value for key, value in SWITCHES.items() if key in vars(part)})
        vars(part).update({key: value for key, value in BLANKS.items() if vars(part).get(key, 0) is None})
        if vars(part).get("head_dim", 0) is None:
            part.head_dim = part.hidden_size // part.num_attention_heads
        small_configs.limit_experts(part, 32)
    return config


def outcome_of(head: str, model_type: str, ranks: RankPool, block: dict) -> Outcome:
    """A model that refuses tiled MLPs or activation checkpointing is tried without."""
    try:
        config = default_config(model_type)
    except Exception as error:
        return Outcome(Check("build", UNBUILT, reason=f"It has no default config. {describe_error(error)}"), [], [])
    if head != "causal":
        config.architectures = ["ForSequenceClassification" if head == "pooled" else "ForConditionalGeneration"]
    if head == "pooled" and "is_decoder" in vars(config):
        config.is_decoder = False
    options, seed = dict(tiled_mlp=True, checkpointing=True), 0
    while True:
        given = {"zero_optimization": {"stage": 3}, "sequence_parallel": dict(block, tiled_mlp=options["tiled_mlp"])}
        report = verify(config,
                        make_settings(given, ranks.count, None),
                        ranks,
                        seed=seed,
                        checkpointing=options["checkpointing"])
        reasons = " ".join(check.reason or "" for check in report.checks)
        if options["tiled_mlp"] and "tiled_mlp" in reasons:
            options["tiled_mlp"] = False
        elif report.result == UNBUILT and options["checkpointing"]:
            options["checkpointing"] = False
        elif report.result == MISMATCH and seed == 0:
            # Rounding can flip a router's choice or a quantized value. A fault stays.
            print(f"{head} {model_type}: mismatch with the first seed", flush=True)
            seed += 1
        else:
            break
    if head == "vision" and report.result == EXACT and all(check.name != "images" for check in report.checks):
        report.checks.append(Check("images", NOT_TRIED, reason=NO_IMAGES))
    worst = max((check for check in report.checks if check.result == report.result), key=lambda one: one.error or 0)
    return Outcome(worst, report.layer_kinds, report.gathered)


def cause(outcome: Outcome) -> str:
    """What ran, or the first statement of the check's reason without the names in which models differ."""
    check = outcome.check
    if check.result == EXACT:
        return ", ".join(outcome.layer_kinds)
    text = re.sub(r"Plain PyTorch fails on a small \S+ model. ", "", check.reason or f"{check.name} batch")
    text = re.sub(r"^(CannotBuild|.*Class validation error for validator \S+): ", "", text)
    if check.result == REFUSED:
        text = re.sub(r"^[A-Z]\w*[A-Z]\w*|^\S+ \(\w+\)", "It", re.split(r"(?<=\w)\. |, in ", text)[0]) + "."
    return textwrap.shorten(text.replace("|", "/"), 140, placeholder=" ...")


def result_of(outcome: Outcome) -> str:
    if outcome.check.result != EXACT or not outcome.gathered:
        return outcome.check.result
    return f"{EXACT}, {'all layers' if outcome.gathered == ['backbone'] else 'a layer'} on whole documents"


def page(outcomes: dict[str, Outcome], backend: str) -> str:
    """The Markdown page, with the types grouped by head, result and cause. The keys are "head:type"."""
    order, totals, sections = (MISMATCH, FAILED, EXACT, NOT_TRIED, REFUSED, UNBUILT), [], []
    for name, head in HEADS.items():
        own = {key.partition(":")[2]: one for key, one in sorted(outcomes.items()) if key.startswith(f"{name}:")}
        if not own:
            continue
        counts = Counter(one.check.result for one in own.values())
        exact = [one for one in own.values() if one.check.result == EXACT]
        whole = sum(one.gathered == ["backbone"] for one in exact)
        sliced, largest = sum(not one.gathered for one in exact), max((one.check.error or 0 for one in exact),
                                                                      default=0)
        results = (EXACT, NOT_TRIED, REFUSED, UNBUILT, MISMATCH, FAILED)
        cells = [head.title, len(own), *(counts[result] for result in results), f"{largest:.0e}"]
        totals.append(f"| {' | '.join(map(str, cells))} |")
        groups = defaultdict(list)
        for model_type, one in own.items():
            groups[order.index(one.check.result), result_of(one), cause(one)].append(model_type)
        rows = sorted(groups.items(), key=lambda group: (*group[0][:2], -len(group[1]), group[0][2]))
        lines = (f"| {result} | {why} | {', '.join(names)} |" for (_, result, why), names in rows)
        sections.append(
            SECTION.format(title=head.title,
                           batches=head.batches,
                           sliced=sliced,
                           layer=len(exact) - sliced - whole,
                           whole=whole,
                           rows="\n".join(lines)))
    return PAGE.format(version=transformers.__version__,
                       backend=backend,
                       totals="\n".join(totals),
                       sections="".join(sections))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", help="by default all")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--sp-size", type=int, default=2, help="the page describes a run with the default")
    parser.add_argument("--write", type=Path, help="where to put the page")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each result, to go on after a break")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    outcomes = {key: Outcome(Check(**check), *rest) for key, (check, *rest) in kept.items()}
    wanted = [(head, name) for head in options.heads for name in sorted(HEADS[head].classes)
              if name in (options.model_types or [name]) and f"{head}:{name}" not in outcomes]
    with RankPool(max(options.sp_size, 2), timeout=60) as ranks:
        for head, name in wanted:
            outcome = outcomes[f"{head}:{name}"] = outcome_of(head, name, ranks, {"size": options.sp_size})
            check = outcome.check
            detail = check.reason or f"{check.name} {check.error:.0e} {check.worst_parameter} {outcome.gathered or ''}"
            print(f"{head} {name}: {check.result}: {detail}\n{check.traceback or ''}".rstrip(), flush=True)
            if options.results:
                kept = {key: (dataclasses.asdict(one.check), *one[1:]) for key, one in outcomes.items()}
                options.results.write_text(json.dumps(kept))
    if options.write:
        options.write.write_text(page(outcomes, ranks.backend))
    return any(one.check.result in (MISMATCH, FAILED) for one in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
