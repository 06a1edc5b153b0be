# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The "sequence_parallel" block of a config."""

from typing import NamedTuple

from deepspeed.runtime.config_input import DeepSpeedConfigError

KEY = "sequence_parallel"


class Block(NamedTuple):
    size: int
    allow_token_mixing: bool = False


def read_block(config: dict) -> Block | None:
    block = config.get(KEY)
    if block is None:
        return None
    if not isinstance(block, dict) or "size" not in block or block.keys() - set(Block._fields):
        raise DeepSpeedConfigError(f'{KEY} is {block!r} in the config. Write it as {{"size": 2}}. Its only other key '
                                   'is "allow_token_mixing".')
    size = block["size"]
    if isinstance(size, bool) or not isinstance(size, (int, float)) or size < 1 or size % 1:
        raise DeepSpeedConfigError(f"{KEY}.size is {size!r} in the config. It must be a whole number of at least 1.")
    if not isinstance(allow := block.get("allow_token_mixing", False), bool):
        raise DeepSpeedConfigError(f"{KEY}.allow_token_mixing is {allow!r} in the config. It must be true or false.")
    return Block(int(size), allow)
