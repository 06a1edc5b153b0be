# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices the Accelerator or Trainer that is about to use DeepSpeed.

They shard their loaders and count their steps before they call deepspeed.initialize, and call nothing of DeepSpeed's
until then. But accelerate looks up a few names in the package on the way, and those lookups lead here.

`import deepspeed` imports this module, so it imports the others only for such a caller.
"""

import sys
from types import FrameType, ModuleType
from typing import Any

from deepspeed.runtime.hf_internals import callers


def _watched(name: str) -> property:

    def look_up(package: ModuleType) -> Any:
        if name not in vars(package):
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        if callers.package_of(frame := sys._getframe(1)) == "accelerate":
            _notice(frame)
        return vars(package)[name]

    return property(look_up, lambda package, value: vars(package).update({name: value}),
                    lambda package: vars(package).__delitem__(name))


class _WatchedPackage(ModuleType):
    # Looked up as an Accelerator or TrainingArguments is made, in Trainer.__init__, and in each prepare.
    comm, DeepSpeedEngine, initialize = map(_watched, ("comm", "DeepSpeedEngine", "initialize"))


def watch_for_accelerate(package: str) -> None:
    sys.modules[package].__class__ = _WatchedPackage


def _notice(frame: FrameType) -> None:
    accelerator = callers.accelerator_in(frame)
    if accelerator is None:
        callers.note_training_arguments(frame)
    elif callers.RUN not in vars(accelerator) and (config := callers.deepspeed_config(accelerator, frame)) is not None:
        from .adoption import adopt

        adopt(accelerator, config, frame)
