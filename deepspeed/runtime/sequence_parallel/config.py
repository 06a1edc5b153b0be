# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The "sequence_parallel" block of a config."""

from typing import Any, NamedTuple

from deepspeed.runtime.config_input import DeepSpeedConfigError, is_count

KEY = "sequence_parallel"


class Memory(NamedTuple):
    """The keys that save memory. A number in place of True is the tokens in a tile."""
    tiled_loss: bool | int = False
    tiled_mlp: bool | int = False
    offload_checkpoints: bool = False


class Block(NamedTuple):
    size: int
    allow_token_mixing: bool
    memory: Memory


def tile_tokens(setting: bool | int) -> int | None:
    return None if isinstance(setting, bool) else setting


def read_block(config: dict) -> Block | None:
    block = config.get(KEY)
    if block is None:
        return None
    others = ("allow_token_mixing", *Memory._fields)
    if not isinstance(block, dict) or "size" not in block or block.keys() - {"size", *others}:
        raise DeepSpeedConfigError(f'{KEY} is {block!r} in the config. Write it as {{"size": 2}}. Its other keys are '
                                   f'{", ".join(others)}.')

    def read(key: str, default: Any, *, switch: bool, count: bool, expected: str) -> Any:
        value = block.get(key, default)
        if isinstance(value, bool) and switch:
            return value
        if count and is_count(value):
            return int(value)
        raise DeepSpeedConfigError(f"{KEY}.{key} is {value!r} in the config. It must be {expected}.")

    def switch(key: str) -> bool:
        return read(key, False, switch=True, count=False, expected="true or false")

    def tiling(key: str, default: bool) -> bool | int:
        return read(key, default, switch=True, count=True, expected="true, false or the number of tokens in a tile")

    return Block(read("size", None, switch=False, count=True, expected="a whole number of at least 1"),
                 switch("allow_token_mixing"),
                 Memory(tiling("tiled_loss", True), tiling("tiled_mlp", False), switch("offload_checkpoints")))
