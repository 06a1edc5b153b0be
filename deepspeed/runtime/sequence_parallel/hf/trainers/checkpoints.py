# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Trainer's checkpoints with the config's async_save and sigterm_dir. It needs no sequence parallelism.

Trainer takes it that a checkpoint is whole when save_checkpoint returns: it then deletes older ones, and resumes from
the newest folder.
"""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed import comm as dist
from deepspeed.comm.errors import all_gather_or_raise
from deepspeed.runtime.config_input import normalize_config
from deepspeed.runtime.hf_internals import saving
from deepspeed.runtime.hf_internals.names import missing_name_error
from deepspeed.runtime.saving.config import read_saving_config
from deepspeed.utils import logger
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Handles, Patch

_FOLDER = re.compile(r"checkpoint-(\d+)")


def follow_saving_config(trainer: Any, config: dict) -> Handles:
    """Nothing is changed unless `config` has one of the two keys."""
    settings = read_saving_config(normalize_config({"checkpoint": config.get("checkpoint")}, provisional=True))
    hooks: dict[str, Callable] = {}
    if settings.async_save:
        hooks.update(_save_checkpoint=_save_checkpoint,
                     save_model=_waiting,
                     _push_from_checkpoint=_after_waiting,
                     train=_train)
    if settings.sigterm_dir is not None:
        hooks.update(training_step=_training_step, _maybe_log_save_evaluate=_stop_if_asked)
    for name in hooks:
        if not hasattr(trainer, name):
            raise missing_name_error(f"Trainer.{name} for checkpoint.async_save and checkpoint.sigterm_dir")
    return Handles(*(MethodPatch(trainer, name, functools.partial(hook, trainer)) for name, hook in hooks.items()))


def _wait(trainer: Any) -> None:
    if trainer.deepspeed is not None:
        trainer.deepspeed.wait_for_checkpoint()


def _waiting(trainer: Any, method: Callable, /, *args: object, **kwargs: object) -> Any:
    result = method(*args, **kwargs)
    _wait(trainer)
    return result


def _after_waiting(trainer: Any, method: Callable, /, *args: object, **kwargs: object) -> Any:
    _wait(trainer)
    return method(*args, **kwargs)


def _save_checkpoint(trainer: Any, save: Callable, /, *args: object, **kwargs: object) -> None:
    # The last one's rotation must not see this one's folder.
    _wait(trainer)
    with saving.deferring_rotation(trainer) as rotate:
        save(*args, **kwargs)
    if (pending := trainer.deepspeed._saving.pending) is None:
        return rotate()
    pending.outcome.add_done_callback(lambda outcome: None if outcome.exception() else rotate())
    if trainer.control.should_training_stop:
        _wait(trainer)


def _train(trainer: Any,
           train: Callable,
           /,
           resume_from_checkpoint: Any = None,
           *args: object,
           **kwargs: object) -> Any:
    if resume_from_checkpoint and dist.is_initialized():
        resume_from_checkpoint = _whole_checkpoint(resume_from_checkpoint, trainer.args.output_dir)
    return _waiting(trainer, train, resume_from_checkpoint, *args, **kwargs)


def _whole_checkpoint(given: str | os.PathLike | bool, output_dir: str) -> object:
    """If the newest folder is asked for and a kill has cut it short, the one before it. A collective."""
    root = Path(output_dir) if isinstance(given, bool) else Path(given).parent
    found = {int(match[1]): path for path in root.glob("checkpoint-*") if (match := _FOLDER.fullmatch(path.name))}
    is_newest = bool(found) and (isinstance(given, bool) or Path(given) == found[max(found)])
    # With a disk for each node, only the first has the file.
    reports = all_gather_or_raise("Trainer.train",
                                  (is_newest, [step for step, path in found.items() if (path / "latest").is_file()]))
    whole = max((step for _, steps in reports for step in steps), default=None)
    if not all(newest for newest, _ in reports) or whole is None or whole == max(found):
        return given
    logger.warning(f"{found[max(found)]} was cut short while it was saved, so the run goes on from step {whole}.")
    return str(root / f"checkpoint-{whole}")


def _training_step(trainer: Any, step: Callable, /, *args: object, **kwargs: object) -> Any:
    with Patch(trainer.deepspeed._saving, caller_stops=True):
        return step(*args, **kwargs)


def _stop_if_asked(trainer: Any, method: Callable, /, *args: object, **kwargs: object) -> Any:
    """It follows each optimizer step, once Trainer has counted that."""
    engine = trainer.deepspeed
    if not engine._saving.must_stop:
        return method(*args, **kwargs)
    engine._saving.drop_pending()
    folder, control = engine._saving.config.sigterm_dir, trainer.control
    is_there = os.path.abspath(trainer.args.output_dir) == folder and not trainer.args.save_only_model
    # Logging and evaluation that are due still run, since they draw random numbers.
    control.should_save &= not is_there
    method(*args, **kwargs)
    with Patch(vars(trainer), _get_output_dir=lambda trial: folder), Patch(trainer.args, save_only_model=False):
        trainer._save_checkpoint(trainer.model_wrapped, None)
    engine.wait_for_checkpoint()
    # The first rank writes Trainer's own files last.
    all_gather_or_raise("Trainer.train")
    engine._saving.exit(engine)
