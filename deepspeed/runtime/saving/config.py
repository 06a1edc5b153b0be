# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The keys of the config's "checkpoint" section that this package reads."""

import os
from dataclasses import dataclass

from deepspeed.runtime.config_values import DeepSpeedConfigError


@dataclass(frozen=True)
class SavingConfig:
    """Attributes:
        async_save: save_checkpoint's default for its argument of that name.
        sigterm_dir: the folder to save to, and then exit, after a SIGTERM.
    """
    async_save: bool = False
    sigterm_dir: str | None = None


def read_saving_config(config: dict) -> SavingConfig:
    """From a whole, normalized config. Raises DeepSpeedConfigError for a value of the wrong kind."""
    section = config.get("checkpoint") or {}
    in_background, folder = section.get("async_save"), section.get("sigterm_dir")
    if in_background not in (None, True, False):
        raise DeepSpeedConfigError(f"checkpoint.async_save is {in_background!r}. It must be true or false.")
    if folder is not None and not (isinstance(folder, (str, os.PathLike)) and os.fspath(folder).strip()):
        raise DeepSpeedConfigError(f"checkpoint.sigterm_dir is {folder!r}. It must be the name of a folder, or null.")
    return SavingConfig(bool(in_background), os.path.abspath(os.path.expanduser(folder)) if folder else None)
