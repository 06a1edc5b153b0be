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
    tiled_layers: bool = True


class AttentionSplit(NamedTuple):
    """How the fork's strategies split attention. None leaves it to them.

    Attributes:
        node_size: no key. Each run of so many ranks of a group lies in one node.
    """
    ulysses_size: int | None = None
    head_groups: int | None = None
    node_size: int | None = None


class ReportConfig(NamedTuple):
    """With no `report_steps`, only a monitor gets reports."""
    report_steps: int | None = None
    peak_tflops: int | None = None


class SequenceParallelConfig(NamedTuple):
    size: int
    allow_token_mixing: bool
    memory: MemoryConfig
    attention_strategy: str = "auto"
    split: AttentionSplit = AttentionSplit()
    report: ReportConfig = ReportConfig()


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
    others = ("allow_token_mixing", *MemoryConfig._fields, "attention_strategy", "ulysses_size", "head_groups",
              *ReportConfig._fields)
    if not isinstance(block, dict) or "size" not in block or block.keys() - {"size", *others}:
        raise DeepSpeedConfigError(f'{KEY} is {block!r} in the config. Write it as {{"size": 2}}. Its other keys are '
                                   f'{", ".join(others)}.')

    def wrong(key: str, expected: str) -> DeepSpeedConfigError:
        return DeepSpeedConfigError(f"{KEY}.{key} is {block[key]!r} in the config. It must be {expected}.")

    def count(key: str, expected: str) -> int:
        if not is_count(block[key]):
            raise wrong(key, expected)
        return int(block[key])

    def optional(key: str) -> int | None:
        return None if block.get(key) in (None, "auto") else count(key, "a whole number of at least 1, or left out")

    def switch(key: str, default: bool = False) -> bool:
        if not isinstance(value := block.get(key, default), bool):
            raise wrong(key, "true or false")
        return value

    def tiling(key: str, default: bool) -> bool | int:
        value = block.get(key, default)
        return value if isinstance(value, bool) else count(key, "true, false or the number of tokens in a tile")

    if not isinstance(strategy := block.get("attention_strategy", "auto"), str):
        raise wrong("attention_strategy", 'a name, such as "ulysses"')
    size = count("size", "a whole number of at least 1")
    split = AttentionSplit(optional("ulysses_size"), optional("head_groups"))
    if size % (split.ulysses_size or 1):
        raise wrong("ulysses_size", f"a divisor of the size, {size}")
    if strategy == "ulysses" and split.ulysses_size not in (None, size):
        raise wrong("ulysses_size", 'left out, or else attention_strategy must not be "ulysses"')
    memory = MemoryConfig(tiling("tiled_loss", True), tiling("tiled_mlp", False), switch("offload_checkpoints"),
                          switch("tiled_layers", True))
    return SequenceParallelConfig(size, switch("allow_token_mixing"), memory, strategy, split,
                                  ReportConfig(*map(optional, ReportConfig._fields)))
