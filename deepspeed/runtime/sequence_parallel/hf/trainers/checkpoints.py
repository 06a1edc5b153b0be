# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Trainer's and accelerate's checkpoints with async_save and sigterm_dir. It needs no sequence parallelism.

Trainer takes it that a checkpoint is whole when save_checkpoint returns: it then deletes older ones, and resumes from
the newest folder.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed import comm as dist
from deepspeed.comm.errors import all_gather_or_raise
from deepspeed.runtime.config_input import normalize_config
from deepspeed.runtime.hf_internals import saving
from deepspeed.runtime.hf_internals.names import missing_name_error, warn_once
from deepspeed.runtime.saving.background import wait_for_every_save
from deepspeed.runtime.saving.config import read_saving_config
from deepspeed.utils import logger
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Handles, Patch

_FOLDER = re.compile(r"checkpoint-(\d+)")
_LAST_FILES = ("latest", "trainer_state.json")


def follow_saving_config(accelerator: Any, trainer: Any, config: dict) -> Handles:
    """`trainer` may be None. Nothing is changed unless `config` has one of the two keys."""
    settings = read_saving_config(normalize_config({"checkpoint": config.get("checkpoint")}, provisional=True))
    handles = Handles()
    if settings.async_save:
        # With a total_limit it begins by deleting older checkpoints.
        handles.add(MethodPatch(accelerator, "save_state", _after_waiting))
    if trainer is None:
        return handles
    hooks: dict[str, Callable] = {}
    if settings.async_save:
        hooks.update(_save_checkpoint=functools.partial(_save_checkpoint, trainer),
                     save_model=_waiting,
                     _push_from_checkpoint=_after_waiting)
    if settings.sigterm_dir is not None:
        hooks.update(training_step=functools.partial(_training_step, trainer),
                     _maybe_log_save_evaluate=functools.partial(_stop_if_asked, trainer))
    if hooks:
        hooks.update(train=functools.partial(_train, trainer))
    for name in hooks:
        if not hasattr(trainer, name):
            raise missing_name_error(f"Trainer.{name} for checkpoint.async_save and checkpoint.sigterm_dir")
    handles.add(*(MethodPatch(trainer, name, hook) for name, hook in hooks.items()))
    return handles


def _waiting(method: Callable, /, *args: object, **kwargs: object) -> Any:
    result = method(*args, **kwargs)
    wait_for_every_save()
    return result


def _after_waiting(method: Callable, /, *args: object, **kwargs: object) -> Any:
    wait_for_every_save()
    return method(*args, **kwargs)


def _save_checkpoint(trainer: Any, save: Callable, /, *args: object, **kwargs: object) -> None:
    # The last one's rotation must not see this one's folder.
    wait_for_every_save()
    with saving.deferring_rotation(trainer) as rotate:
        save(*args, **kwargs)
    if (pending := trainer.deepspeed._saving.pending) is None:
        return rotate()
    pending.outcome.add_done_callback(lambda outcome: None if outcome.exception() else rotate())
    if readers := saving.callbacks_on_save(trainer):
        warn_once(f"{', '.join(readers)} may read a checkpoint in on_save, so training waits for each one's files.")
    if readers or trainer.control.should_training_stop:
        wait_for_every_save()


def _train(trainer: Any, train: Callable, /, *args: Any, **kwargs: Any) -> Any:
    key, folder = "resume_from_checkpoint", trainer.args.output_dir
    if args and key not in kwargs and list(inspect.signature(train).parameters)[:1] == [key]:
        args = (_whole_checkpoint(args[0], folder), *args[1:])
    elif key in kwargs:
        kwargs[key] = _whole_checkpoint(kwargs[key], folder)
    return _waiting(train, *args, **kwargs)


def _whole_checkpoint(given: str | os.PathLike | bool, output_dir: str) -> object:
    """If the newest folder is asked for and a kill has cut it short, the one before it. A collective."""
    if not given or not dist.is_initialized():
        return given
    root = Path(output_dir) if isinstance(given, bool) else Path(given).parent
    found = {int(match[1]): path for path in root.glob("checkpoint-*") if (match := _FOLDER.fullmatch(path.name))}
    is_newest = bool(found) and (isinstance(given, bool) or Path(given) == found[max(found)])
    # With a disk for each node, only the first has the files.
    reports = all_gather_or_raise(
        "Trainer.train",
        (is_newest, [step for step, path in found.items() if all((path / name).is_file() for name in _LAST_FILES)]))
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
    wait_for_every_save()
    # The first rank writes Trainer's own files last.
    all_gather_or_raise("Trainer.train")
    if is_there:
        trainer.callback_handler.on_save(trainer.args, trainer.state, control)
    engine._saving.exit(engine)
