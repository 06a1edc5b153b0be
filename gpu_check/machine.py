# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Prints what the checks will run on, as one line of JSON."""

import importlib.metadata
import importlib.util
import json
import os
import platform

import torch

import deepspeed

_PACKAGES = ("transformers", "accelerate", "peft", "flash-attn")


def version_of(package: str) -> str:
    """The installed version, or "not installed"."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main() -> None:
    """Print the GPUs, the versions, and whether torch has its bytecode."""
    count = torch.cuda.device_count() if deepspeed.get_accelerator().device_name() == "cuda" else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    versions = dict(Python=platform.python_version(), deepspeed=deepspeed.__version__, torch=torch.__version__)
    versions |= {package: version_of(package) for package in _PACKAGES}
    if count:
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    has_bytecode = os.path.exists(importlib.util.cache_from_source(torch.__file__))
    print(
        json.dumps(
            dict(gpus=[f"{card.name}, {card.total_memory / 2**30:.0f} GiB" for card in cards],
                 versions=versions,
                 has_bytecode=has_bytecode)))


if __name__ == "__main__":
    main()
