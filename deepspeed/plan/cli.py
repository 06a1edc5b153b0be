# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Predicts the longest sequence, the memory by part and the config to use, for training all weights with AdamW."""

import argparse
import json
import math
import re
import sys
import warnings
from contextlib import redirect_stdout

from deepspeed.runtime.config_input import DeepSpeedConfigError, normalize_config, read_config
from deepspeed.runtime.sequence_parallel.config import KEY, read_sequence_parallel_config

_GIB = 2**30
_DOES_NOT_FIT = 1


def _amount(text: str, units: dict[str, float], example: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.strip().lower().replace("_", ""))
    if not found or found[2] not in units or not (amount := int(float(found[1]) * units[found[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is no amount such as {example}")
    return amount


def _count(text: str) -> int:
    return _amount(text, {} if "." in text else {"": 1}, "8")


def _tokens(text: str) -> int:
    return _amount(text, {"": 1, "k": 1e3, "m": 1e6}, "131072, 500k or 3.7M")


def _bytes(text: str) -> int:
    """A GPU that is sold with 80 GB has about 80 GiB."""
    return _amount(text, {
        f"{prefix}{end}": 2**power
        for prefix, power in (("m", 20), ("g", 30), ("t", 40))
        for end in ("", "b", "ib")
    }, "80GB")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ds_plan",
                                     description=__doc__,
                                     epilog="Exit codes: 0 it fits, 1 it does not, 2 bad arguments or no prediction.")
    add = parser.add_argument
    add("model", help="a model's name or folder. Only its config is read.")
    add("--gpus", type=_count, required=True, help="in the whole job")
    add("--memory", type=_bytes, required=True, help="of one GPU, such as 80GB")
    add("--length", type=_tokens, help="the tokens in a sequence, such as 500k. By default, as many as fit.")
    add("--gpus-per-node", type=_count, default=8)
    add("--host-memory", type=_bytes, help="of one node, for what is offloaded. By default there is no limit.")
    add("--reserve", type=float, default=0.1, help="the share of --memory for CUDA, NCCL and fragmentation")
    add("--config", help="a DeepSpeed config file to predict for, in place of choosing one")
    add("--dtype", choices=("bf16", "fp32"), help="by default that of --config, or else bf16")
    add("--device", choices=("gpu", "cpu"), default="gpu", help="with cpu, --gpus counts processes")
    add("--trust-remote-code", action="store_true", help="run the model's own code, as transformers does")
    add("--json", action="store_true", help="print JSON, with bytes")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Run the command on `arguments`, by default those of the process. Returns its exit code."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 <= options.reserve < 1:
        parser.error("--reserve must be at least 0 and less than 1")
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            plan = _plan(options)
        except Exception as error:
            # Python's own exit code would say that it does not fit.
            parser.exit(2, f"ds_plan: {type(error).__name__}: {error}\n")
    print(json.dumps(plan, indent=2) if options.json else _as_text(plan))
    return 0 if plan["fits"] else _DOES_NOT_FIT


def _plan(options: argparse.Namespace) -> dict:
    import transformers

    from deepspeed.verify.small_model import ModelLoader

    from .planner import Limits, Planner
    from .trace import Job

    transformers.logging.set_verbosity_error()
    given = options.config and _given_config(options)
    config = transformers.AutoConfig.from_pretrained(options.model, trust_remote_code=options.trust_remote_code)
    node_size = min(options.gpus, options.gpus_per_node)
    planner = Planner(
        Job(config, ModelLoader.of(config, options.trust_remote_code), options.gpus, node_size,
            options.device == "gpu"))
    limits = Limits(options.memory * (1 - options.reserve), (options.host_memory or math.inf) / node_size)
    setup = planner.setup(given) if given else planner.choose(
        limits, options.length, is_16_bit=options.dtype != "fp32")
    longest = setup.longest(limits)
    length = options.length or longest
    return dict(parameters=planner.parameters,
                longest=longest,
                length=length,
                fits=0 < length <= longest,
                ulysses_size=planner.ulysses_size(setup.config[KEY]),
                usable=int(limits.device),
                device={
                    name: int(size)
                    for name, size in setup.device_parts(length).items()
                },
                host={
                    name: int(size)
                    for name, size in setup.host_parts(length).items()
                },
                config=setup.config)


def _given_config(options: argparse.Namespace) -> dict:
    """The keys that decide the memory. Those that Trainer would fill in count as left out."""

    def without_auto(part: dict) -> dict:
        return {
            key: without_auto(value) if isinstance(value, dict) else value
            for key, value in part.items() if value != "auto"
        }

    config = normalize_config(without_auto(read_config(options.config)))
    block = read_sequence_parallel_config(config)
    if block is None or options.gpus % block.size or config.get("zero_optimization", {}).get("stage") != 3:
        raise DeepSpeedConfigError(
            f"{options.config} needs ZeRO stage 3, and a {KEY} block whose size divides --gpus.")
    by_total = config.get("train_batch_size", 0) // config.get("gradient_accumulation_steps",
                                                               1) * block.size // options.gpus
    is_16_bit = any(config.get(key, {}).get("enabled") for key in ("bf16", "fp16"))
    return {
        "train_micro_batch_size_per_gpu": int(config.get("train_micro_batch_size_per_gpu") or by_total or 1),
        "bf16": {"enabled": options.dtype == "bf16" if options.dtype else is_16_bit},
        KEY: config[KEY] | {"size": block.size},
        "zero_optimization": config["zero_optimization"]
    }  # yapf: disable


def _as_text(plan: dict) -> str:
    size, ulysses_size = plan["config"][KEY]["size"], plan["ulysses_size"]
    strategy = "Ulysses" if size == ulysses_size else (
        f"gathered keys between {size // ulysses_size} parts, with Ulysses over {ulysses_size} ranks in each")
    lines = [
        f"{plan['parameters']:,} parameters. All figures are predictions.",
        f"Longest sequence: {plan['longest']:,} tokens, at a sequence-parallel size of {size} ({strategy})."
    ]
    if not plan["fits"]:
        lines.append(f"{plan['length']:,} tokens do not fit." if plan["longest"] else "Not even the model fits.")
    lines += ["", f"GiB for each rank at {plan['length']:,} tokens".ljust(44) + "  device      host"]
    parts = [plan[place] | {"total": sum(plan[place].values())} for place in ("device", "host")]
    for name in dict.fromkeys(("weights", "gradients", "optimizer", *plan["device"], "total")):
        lines.append(f"  {name:<40}" + "".join(f"{part.get(name, 0) / _GIB:10.1f}" for part in parts))
    lines += [f"  {'usable':<40}{plan['usable'] / _GIB:10.1f}", "", "Turn activation checkpointing on, and use:"]
    keys = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in plan["config"].items())
    return "\n".join([*lines, "{", ",\n".join(keys), "}"])
