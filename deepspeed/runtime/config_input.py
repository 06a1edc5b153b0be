# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Turns a config as people write it into plain values: files in any Unicode encoding, numbers as text, "auto"."""

import base64
import copy
import json
import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import hjson

from deepspeed.utils import logger

from .config_numbers import check_numbers
from .config_spelling import warn_about_typos
from .config_values import DeepSpeedConfigError
from .constants import GRADIENT_ACCUMULATION_STEPS, TRAIN_BATCH_SIZE, TRAIN_MICRO_BATCH_SIZE_PER_GPU

AUTO = "auto"

# "auto" means the default, except for these keys, where the default would change what is trained or what fits.
_NEEDS_A_VALUE = ("zero_optimization", "zero_optimization.stage", "zero_optimization.offload_*.device",
                  "gradient_clipping", "sequence_parallel_size", "data_parallel_size", "tensor_parallel.autotp_size",
                  "sequence_parallel", "sequence_parallel.size", "optimizer", "optimizer.*", "scheduler",
                  "scheduler.*")
_HARMLESS_ALL_THE_SAME = ("optimizer.params.betas", "optimizer.params.eps", "scheduler.params.warmup_min_lr")
# Off is plain PyTorch's precision, so the result is right, but the job is larger and slower than was meant.
_WORTH_A_WARNING = ("fp16.enabled", "bf16.enabled", "bfloat16.enabled", "torch_autocast.enabled")

# Free text, where "7" or "auto" is a name.
_TEXT = re.compile(
    r"(^|[._])(names?|paths?|dirs?|files?|patterns?|(safe|fp32)_modules|classes|suffixes|project|group|team|"
    r"workspace|key|attr|prefix|arg_mappings)($|\.)")
_INTEGER = re.compile(r"[+-]?\d+(_\d+)*")
_FLOAT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def read_config(config: dict | str | os.PathLike) -> dict:
    """The dict behind `config`: itself, a JSON or Hjson file, or base64 text."""
    if isinstance(config, dict):
        return config
    if isinstance(config, (str, os.PathLike)) and os.path.exists(config):
        data = Path(config).read_bytes()
        encoding = json.detect_encoding(data)
        # A comment saved in a legacy code page is no reason to refuse the file.
        text = data.decode(encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "strict")
        # Hjson takes a file of nothing, or of comments alone, for an object without keys.
        if (content := _parse(text, config)) == {} and "{" not in text:
            raise ValueError(f"The DeepSpeed config {config} is empty. It must hold a JSON object.")
    else:
        try:
            content = hjson.loads(base64.urlsafe_b64decode(config).decode())  # type: ignore[arg-type]
        except (TypeError, ValueError):
            content = None
    if not isinstance(content, dict):
        raise ValueError(f"The DeepSpeed config {config!r} is not a dict, an existing file that holds a JSON object, "
                         "or such an object in base64. Check the path and the file's content.")
    return content


def _parse(text: str, path: str | os.PathLike) -> object:

    def without_duplicates(pairs: list) -> dict:
        keys = [key for key, _ in pairs]
        for key in (key for number, key in enumerate(keys) if key in keys[:number]):
            starts = [match.start() for match in re.finditer(rf"(?<!\w){re.escape(key)}[\"']?\s*:", text)]
            lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts)
            raise ValueError(f'Duplicate keys in the DeepSpeed config {path}: "{key}" (see lines {lines}).')
        return dict(pairs)

    try:
        return hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        line, reason = error.lineno, error.msg
        # Hjson takes a slip for unquoted text and fails further on. JSON's complaint is where the slip is.
        try:
            json.loads(text)
        except json.JSONDecodeError as strict:
            if not re.search(r"#|//|/\*", text) and not strict.msg.startswith("Expecting property name"):
                line, reason = strict.lineno, strict.msg
        error.args = (f"The DeepSpeed config {path} does not parse, at line {line}: {reason}", )
        raise


def normalize_config(config: dict, *, provisional: bool = False, unused: Collection[str] = ()) -> dict:
    """`config` with text read as numbers and flags, and each "auto" left to its default or refused.

    The argument is never changed, because Trainer fills it in later. It is returned itself if it is plain already.

    Args:
        provisional: refuse no "auto", because someone may still fill it in.
        unused: top-level sections that will not be read, and so may keep an "auto" that needs a value.
    """
    warn_about_typos(config)
    autos: list[str] = []
    plain = _plain(config, "", autos)
    if provisional:
        return plain
    unfilled = [
        key for key in autos
        if _matches(key, _NEEDS_A_VALUE) and key not in _HARMLESS_ALL_THE_SAME and key.split(".")[0] not in unused
    ]
    if unfilled := unfilled + _undetermined_batch_keys(plain, autos):
        raise DeepSpeedConfigError(f'Nothing filled in "auto" for {", ".join(unfilled)} in the DeepSpeed config, and '
                                   'there is no safe default. Give each a value. Only the Hugging Face Trainer and '
                                   'accelerate fill in "auto".')
    check_numbers({key: value for key, value in plain.items() if key not in unused})
    for key in autos:
        if key in _WORTH_A_WARNING:
            logger.warning(f'Nothing filled in "auto" for {key} in the DeepSpeed config, so it is off. '
                           'Set it to true or false.')
    return plain


def precision_is_auto(config: dict) -> bool:
    """Whether it is still to be decided if fp16 or bf16 is on."""
    flags = [config[key].get("enabled") for key in ("fp16", "bf16", "bfloat16") if isinstance(config.get(key), dict)]
    return any(map(_is_auto, flags)) and not any(_plain(flag, "enabled", []) for flag in flags if not _is_auto(flag))


def _plain(value: object, key: str, autos: list[str]) -> Any:
    """`value` with its text converted and its "auto" entries left out. Adds the keys of those to `autos`."""
    if _TEXT.search(key):
        return value
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, (list, tuple)):
        items = [_plain(item, key, autos) for item in value]
        if any(map(_is_auto, items)) and _matches(key, _NEEDS_A_VALUE):
            autos.append(f"{key}[]")
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    result = value
    for name, old in value.items():
        path = f"{key}.{name}" if key else str(name)
        new = _plain(old, path, autos)
        if new is old and (not _is_auto(old) or _TEXT.search(path)):
            continue
        if result is value:
            result = copy.copy(value)
        if _is_auto(old):
            autos.append(path)
            del result[name]
        else:
            result[name] = new
    return result


def _from_text(text: str) -> Any:
    # Hjson reads `.5,` and Python's `False,` as text, with the comma.
    word = text.strip().lower().removesuffix(",").rstrip()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        # Like Hjson with a bare 1e9, so that sizes can index and count.
        return int(float(word)) if float(word).is_integer() and float(word) > 1 else float(word)
    return {"true": True, "false": False}.get(word, text)


def _undetermined_batch_keys(plain: dict, autos: list[str]) -> list[str]:
    keys = (TRAIN_BATCH_SIZE, TRAIN_MICRO_BATCH_SIZE_PER_GPU, GRADIENT_ACCUMULATION_STEPS)
    known = [key for key in keys if plain.get(key) is not None]
    # Accumulation that the config does not mention is 1.
    if GRADIENT_ACCUMULATION_STEPS not in known + autos:
        known.append(GRADIENT_ACCUMULATION_STEPS)
    return [] if len(known) >= 2 else [key for key in keys if key in autos]


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
