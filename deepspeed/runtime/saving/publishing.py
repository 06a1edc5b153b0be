# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Moves a finished export into its folder, in an order in which from_pretrained always finds one whole model."""

import itertools
import json
import re
from pathlib import Path

from deepspeed.runtime.saving import files
from deepspeed.runtime.saving.safetensors_file import SafetensorsFile

ADAPTER_CONFIG = "adapter_config.json"
_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_OURS = re.compile(r"model(-v\d+)?-(\d{5}-of-\d{5}\.safetensors|pending\.safetensors\.index\.json)")


def publish_model(stage: Path, folder: Path, shards: list[SafetensorsFile]) -> None:
    """Move `shards`, and the configs in `stage`, into `folder`. One rank calls it.

    The old weights stay until the index names the new ones, which therefore get other names.
    """
    stems = ("model" if number == 1 else f"model-v{number}" for number in itertools.count(1))
    taken = [path.name for path in folder.iterdir() if _OURS.fullmatch(path.name)]
    stem = next(stem for stem in stems if not any(re.match(rf"{stem}-[^v]", name) for name in taken))
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        files.move(shard.path, folder / name)
        weight_map.update(dict.fromkeys(shard.header, name))
    index = dict(metadata=dict(total_size=sum(shard.size for shard in shards)), weight_map=weight_map)

    config = _read(stage / _CONFIG)
    if config is not None and config != _read(folder / _CONFIG):
        # One rename must switch both, so for a moment the new config names the new weights itself.
        pending = f"{stem}-pending.safetensors.index.json"
        _write(index, stage, folder / pending)
        _write({**config, "transformers_weights": pending}, stage, folder / _CONFIG)
        taken.append(pending)
    _write(index, stage, folder / _INDEX)
    # from_pretrained prefers it to an index.
    (folder / _SINGLE).unlink(missing_ok=True)
    for path in files.files_under(stage):
        files.move(stage / path, folder / path)
    for name in taken:
        (folder / name).unlink(missing_ok=True)


def use_single_name(folder: Path) -> None:
    """Give weights that fit one file the name that transformers does. from_pretrained prefers it to the index."""
    names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    if len(names) == 1:
        files.move(folder / names.pop(), folder / _SINGLE)
        (folder / _INDEX).unlink()


def publish_adapter(stage: Path, folder: Path) -> None:
    """Move the adapter's files from `stage` into `folder`, each config after its weights. One rank calls it."""
    for path in sorted(files.files_under(stage), key=lambda path: path.name == ADAPTER_CONFIG):
        config = path.with_name(ADAPTER_CONFIG)
        if path.name.startswith("adapter_model") and _read(stage / config) != _read(folder / config):
            # peft has no way to switch both at once, and an error is better than another adapter's scaling.
            (folder / config).unlink(missing_ok=True)
        files.move(stage / path, folder / path)


def _read(path: Path) -> dict | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    # peft writes sets as lists, in any order.
    return {
        key: sorted(value) if key.endswith("_modules") and isinstance(value, list) else value
        for key, value in content.items()
    }


def _write(content: dict, stage: Path, target: Path) -> None:
    with files.errors_with_path(target, "write"):
        (stage / "next.json").write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    files.move(stage / "next.json", target)
