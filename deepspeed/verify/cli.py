# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Will this set-up train correctly? Trains a small model of the same kind under it, beside plain PyTorch."""

from __future__ import annotations

import argparse
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from deepspeed.runtime.config_input import DeepSpeedConfigError, read_config

from .footprint import estimate_memory
from .precision import DTYPES, needs_16_bits
from .ranks import RankPool
from .report import EXIT_CODES, FAILED, Report
from .script import verify_script
from .settings import Settings, make_settings

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ds_verify",
        description=__doc__,
        epilog="Exit codes: 0 exact, 1 mismatch, 2 bad arguments, 3 refused or failed, 4 not built small.")
    add = parser.add_argument
    add("model", nargs="?", help="a model's name or folder. Only its config is read.")
    add("--config", help="the DeepSpeed config file")
    add("--ranks", type=_count, help="how many to run. By default the SP size, and at least 2; with --script, 2.")
    add("--sp-size", type=_count, help="the SP size, if Trainer or your script sets it, or to override the config's")
    add("--job-ranks",
        type=_count,
        help="the ranks of the real job, for its memory and batch sizes. By default --ranks.")
    add("--attention", help="the attn_implementation that you train with. By default sdpa where the model has it.")
    add("--dtype", choices=DTYPES, help="the dtype that you train in, if Trainer sets it, or to override the config's")
    add("--checkpointing", action="store_true", help="turn on activation checkpointing")
    add("--trust-remote-code", action="store_true", help="run the model's own code, as transformers does")
    add("--seed", type=int, default=0, help="for the weights and the tokens")
    add("--timeout", type=_count, default=300, help="seconds after which a step counts as hung")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--script",
        nargs=argparse.REMAINDER,
        help="in place of a model and a config: a Trainer or TRL script, and after it its own arguments. Its trainer "
        "takes one step with its own model, data and loss. Only --ranks, --timeout and --json apply, and go before it."
        )
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Run the command on `arguments`, by default those of the process. Returns its exit code."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.script is not None:
        return _check_script(parser, options)
    if missing := [name for name, value in (("model", options.model), ("--config", options.config)) if value is None]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if not (given := read_config(options.config)):
                raise ValueError(f"{options.config} has no settings. Pass the config that your job uses.")
            settings = make_settings(given,
                                     options.ranks,
                                     options.sp_size,
                                     job_ranks=options.job_ranks,
                                     dtype=options.dtype)
            if needs_16_bits(options.attention) and settings.precision is None:
                raise ValueError(
                    f"{options.attention} does not run in fp32. Pass --dtype bf16, or another --attention.")
            config = _model_config(options)
        except (DeepSpeedConfigError, ValueError, OSError, ImportError) as error:
            parser.exit(2, f"ds_verify: {error}\n")
        try:
            report = _check(config, settings, options)
        except Exception:
            # Python's own exit code would read as a mismatch.
            traceback.print_exc()
            return EXIT_CODES[FAILED]
    print(report.as_json() if options.json else report.as_text())
    return EXIT_CODES[report.result]


def _check_script(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    changed = [key for key, value in vars(options).items() if value != parser.get_default(key)]
    if others := [key for key in changed if key not in ("script", "ranks", "timeout", "json")]:
        parser.error(f"with --script, the script sets {', '.join(others)} itself")
    if not options.script or not Path(options.script[0]).is_file():
        parser.error("--script needs the path of a Python file")
    report = verify_script(options.script, options.ranks or 2, options.timeout)
    print(report.as_json() if options.json else report.as_text())
    return EXIT_CODES[report.result]


def _model_config(options: argparse.Namespace) -> PretrainedConfig:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("It needs transformers: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoConfig.from_pretrained(options.model, trust_remote_code=options.trust_remote_code)


def _check(config: PretrainedConfig, settings: Settings, options: argparse.Namespace) -> Report:
    with RankPool(settings.ranks, options.timeout) as ranks:
        # Here, so that the ranks start meanwhile.
        from .checks import verify
        from .small_model import ModelLoader

        report = verify(config,
                        settings,
                        ranks,
                        seed=options.seed,
                        trust_remote_code=options.trust_remote_code,
                        attention=options.attention,
                        checkpointing=options.checkpointing)
    if report.small_model is not None:
        is_16_bit = settings.precision is not None and settings.precision.weights.itemsize == 2
        loader = ModelLoader.of(config, options.trust_remote_code)
        report.parameters = loader.new(config, "meta", attn_implementation="eager").num_parameters()
        if getattr(config, "quantization_config", None):
            report.notes.append("The memory is that of training all weights, unquantized.")
        report.job_ranks = options.job_ranks or settings.ranks
        report.memory_per_rank = estimate_memory(report.parameters,
                                                 settings.own,
                                                 report.job_ranks,
                                                 is_16_bit=is_16_bit)
    return report
