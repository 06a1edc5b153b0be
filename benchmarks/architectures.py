# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs ds_verify on every causal language model in the installed transformers, and writes the table of results.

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
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from deepspeed.verify.checks import verify
from deepspeed.verify.ranks import RankPool
from deepspeed.verify.report import EXACT, FAILED, MISMATCH, NOT_TRIED, REFUSED, UNBUILT, Check
from deepspeed.verify.settings import make_settings
from deepspeed.verify.small_model import describe_error

CONFIG = {"zero_optimization": {"stage": 3}, "sequence_parallel": {"size": 2, "tiled_mlp": True}}
# Default configs leave these off, and real checkpoints or scripts turn them on.
SWITCHES = dict(is_decoder=True, output_router_logits=True)
# Some leave these empty, and cannot be built without.
BLANKS = dict(num_experts_per_tok=2, n_routed_experts=8, n_shared_experts=1)
_INDEXER = dict(indexer_n_heads=4,
                indexer_kv_heads=1,
                indexer_head_dim=256,
                indexer_budget=16,
                indexer_compress_ratio=4)
# What else their defaults lack.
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
    _INDEXER,
    "qwen4_exp":
    dict(text_config=_INDEXER),
    "xmod":
    dict(default_language="en_XX"),
}
PAGE = """# Model types

`python benchmarks/architectures.py --write docs/model-types.md` writes this page. It runs [ds_verify](verify.md)
on the default config of each of the {total} causal language models in transformers {version}: ZeRO-3 and an SP size
of 2 on {backend}, with the tiled loss, and with tiled MLPs and the router loss where the model has them.
The script fills in the values that some default configs lack.

| Exact | Partly tried | Refused | Not built | Mismatch | Failed | Largest gradient error of an exact one |
|---|---|---|---|---|---|---|
| {counts} | {largest:.0e} |

[Models](models.md#what-is-refused) explains the refusals. A partly tried type was exact on the other batches. One
that was not built small is not known to be right or wrong. Run `ds_verify` on a real checkpoint's config.

| Result | Why | Model types |
|---|---|---|
{rows}
"""


def default_config(model_type: str) -> transformers.PretrainedConfig:
    """transformers' defaults for the type, with what they lack filled in."""
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(MISSING.get(model_type, {})))
    for part in (config, config.get_text_config()):
        vars(part).update({key: value for key, value in SWITCHES.items() if key in vars(part)})
        vars(part).update({key: value for key, value in BLANKS.items() if vars(part).get(key, 0) is None})
        if vars(part).get("head_dim", 0) is None:
            part.head_dim = part.hidden_size // part.num_attention_heads
    return config


def worst_check(model_type: str, ranks: RankPool) -> Check:
    """The check that decides the type's result. A model that refuses tiled MLPs is tried without."""
    try:
        config = default_config(model_type)
    except Exception as error:
        return Check("build", UNBUILT, reason=f"It has no default config. {describe_error(error)}")
    report = verify(config, make_settings(CONFIG, 2, None), ranks)
    if any("tiled_mlp" in (check.reason or "") for check in report.checks):
        report = verify(config, make_settings({**CONFIG, "sequence_parallel": {"size": 2}}, 2, None), ranks)
    return max((check for check in report.checks if check.result == report.result), key=lambda check: check.error or 0)


def cause(model_type: str, check: Check) -> str:
    """The first statement of the check's reason, without the names in which models differ."""
    text = (check.reason or "").replace(f"Plain PyTorch fails on a small {model_type} model. ", "")
    text = re.sub(r"^(CannotBuild|.*Class validation error for validator \S+): ", "", text)
    if check.result == REFUSED:
        text = re.sub(r"^\S+( \(\w+\))? ", "It ", re.split(r"(?<=\w)\. |, in ", text)[0]) + "."
    return textwrap.shorten(text.replace("|", "/"), 140, placeholder=" ...")


def page(checks: dict[str, Check], backend: str) -> str:
    """The Markdown page, with the types grouped by result and cause."""
    counts = Counter(check.result for check in checks.values())
    largest = max((check.error or 0 for check in checks.values() if check.result == EXACT), default=0)
    groups = defaultdict(list)
    for model_type, check in sorted(checks.items()):
        groups[check.result, cause(model_type, check)].append(model_type)
    order = (MISMATCH, FAILED, EXACT, NOT_TRIED, REFUSED, UNBUILT)
    rows = sorted(groups.items(), key=lambda group: (order.index(group[0][0]), -len(group[1]), group[0][1]))
    return PAGE.format(total=len(checks),
                       version=transformers.__version__,
                       backend=backend,
                       largest=largest,
                       counts=" | ".join(
                           str(counts[result]) for result in (EXACT, NOT_TRIED, REFUSED, UNBUILT, MISMATCH, FAILED)),
                       rows="\n".join(f"| {result} | {why} | {', '.join(names)} |" for (result, why), names in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="where to put the page")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each result, to go on after a break")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    checks = {model_type: Check(**values) for model_type, values in kept.items()}
    with RankPool(2) as ranks:
        for model_type in (name for name in options.model_types if name not in checks):
            check = checks[model_type] = worst_check(model_type, ranks)
            detail = check.reason or f"{check.name} {check.error:.0e} {check.worst_parameter}"
            print(f"{model_type}: {check.result}: {detail}\n{check.traceback or ''}".rstrip(), flush=True)
            if options.results:
                options.results.write_text(json.dumps({name: dataclasses.asdict(one) for name, one in checks.items()}))
    if options.write:
        options.write.write_text(page(checks, ranks.backend))
    return any(check.result in (MISMATCH, FAILED) for check in checks.values())


if __name__ == "__main__":
    sys.exit(main())
