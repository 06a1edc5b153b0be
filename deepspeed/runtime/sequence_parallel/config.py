# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The "sequence_parallel" block of a config."""

from typing import NamedTuple

from deepspeed.runtime.config_values import DeepSpeedConfigError, is_count

KEY = "sequence_parallel"


class MemoryConfig(NamedTuple):
    """The keys that save memory. A number in place of True is the tokens in a tile."""
    tiled_loss: bool | int = False
    tiled_mlp: bool | int = False
    offload_checkpoints: bool = False


class SequenceParallelConfig(NamedTuple):
    size: int
    allow_token_mixing: bool
    memory: MemoryConfig
    attention_strategy: str = "ulysses"


def tile_tokens(setting: bool | int) -> int | None:
    return None if isinstance(setting, bool) else setting


def read_sequence_parallel_config(config: dict) -> SequenceParallelConfig | None:
    """The block of a DeepSpeed config, or None if it has none.

    Raises:
        DeepSpeedConfigError: for an unknown key, or a value of the wrong kind.
    """
    block = config.get(KEY)
    if block is None:
        return None
    others = ("allow_token_mixing", *MemoryConfig._fields, "attention_strategy")
    if not isinstance(block, dict) or "size" not in block or block.keys() - {"size", *others}:
        raise DeepSpeedConfigError(f'{KEY} is {block!r} in the config. Write it as {{"size": 2}}. Its other keys are '
                                   f'{", ".join(others)}.')

    def wrong(key: str, expected: str) -> DeepSpeedConfigError:
        return DeepSpeedConfigError(f"{KEY}.{key} is {block[key]!r} in the config. It must be {expected}.")

    def count(key: str, expected: str) -> int:
        if not is_count(block[key]):
            raise wrong(key, expected)
        return int(block[key])

    def switch(key: str) -> bool:
        if not isinstance(value := block.get(key, False), bool):
            raise wrong(key, "true or false")
        return value

    def tiling(key: str, default: bool) -> bool | int:
        value = block.get(key, default)
        return value if isinstance(value, bool) else count(key, "true, false or the number of tokens in a tile")

    if not isinstance(strategy := block.get("attention_strategy", "ulysses"), str):
        raise wrong("attention_strategy", 'a name, such as "ulysses"')
    return SequenceParallelConfig(
        count("size", "a whole number of at least 1"), switch("allow_token_mixing"),
        MemoryConfig(tiling("tiled_loss", True), tiling("tiled_mlp", False), switch("offload_checkpoints")), strategy)
