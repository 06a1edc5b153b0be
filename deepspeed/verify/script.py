# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Checks a script's own trainer, with its own data and loss: one step under DeepSpeed, and one in a plain process.

The script runs unchanged in processes of the check's, in which transformers' classes are patched for good.
"""

import copy
import functools
import os
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from deepspeed.runtime.config_input import read_config
from deepspeed.runtime.hf_internals.names import is_version_4
from deepspeed.utils.patching import Patch

from .oracle import FLOOR, LEARNING_RATE, TOLERANCE, Weights, relative_errors, whole_weights
from .ranks import RankPool, backend_for
from .report import EXACT, FAILED, MISMATCH, REFUSED, Check, Report

_NAME = "trainer step"
# On a parameter whose values came from a checkpoint: its shape then.
_LOADED = "ds_loaded_shape"
# One step of plain SGD in fp32, which leaves nothing behind.
_ARGUMENTS: dict[str, object] = dict(optim="sgd",
                                     optim_args=None,
                                     learning_rate=LEARNING_RATE,
                                     lr_scheduler_type="constant",
                                     lr_scheduler_kwargs={},
                                     warmup_steps=0,
                                     warmup_ratio=None,
                                     weight_decay=0.0,
                                     max_grad_norm=0.0,
                                     max_steps=1,
                                     bf16=False,
                                     fp16=False,
                                     tf32=None,
                                     bf16_full_eval=False,
                                     fp16_full_eval=False,
                                     neftune_noise_alpha=None,
                                     logging_strategy="steps",
                                     logging_steps=1,
                                     logging_nan_inf_filter=False,
                                     eval_strategy="no",
                                     eval_on_start=False,
                                     save_strategy="no",
                                     load_best_model_at_end=False,
                                     push_to_hub=False,
                                     report_to=[],
                                     dataloader_num_workers=0,
                                     dataloader_prefetch_factor=None,
                                     dataloader_persistent_workers=False,
                                     dataloader_multiprocessing_context=None)
_LEFT_OUT = ("optimizer", "scheduler", "bf16", "fp16", "torch_autocast", "gradient_clipping",
             "communication_data_type", "data_types", "tensorboard", "wandb", "comet", "csv_monitor")


def verify_script(command: list[str], ranks: int, timeout: float) -> Report:
    """`command` is the script's path and its arguments."""
    with tempfile.TemporaryDirectory(prefix="ds_verify-") as folder:
        backend = backend_for(ranks)
        for count, is_plain in ((ranks, False), (1, True)):
            with RankPool(count, timeout, backend) as pool:
                failure = pool.run(_run, command, Path(folder), is_plain)
            # The processes end themselves once they have a result.
            if failure is not None and not Path(folder, f"{is_plain}.pt").exists():
                reason = f"In the plain process: {failure.reason}" if is_plain else failure.reason
                check = Check(_NAME,
                              REFUSED if failure.is_refusal and not is_plain else FAILED,
                              reason=reason,
                              traceback=None if failure.is_refusal else f"{failure.trace}{reason}")
                return Report(Path(command[0]).name, ranks, backend, None, None, checks=[check])
        got, want = (torch.load(Path(folder, f"{is_plain}.pt")) for is_plain in (False, True))
    errors = relative_errors(got["update"], want["update"], floor=FLOOR)
    worst = max(errors, key=errors.__getitem__)
    # Some losses, such as GRPO's, are zero at the first step but for rounding.
    loss_error = abs(got["loss"] - want["loss"]) / max(abs(want["loss"]), 1.0)
    check = Check(_NAME, EXACT if errors[worst] < TOLERANCE and loss_error < TOLERANCE else MISMATCH, loss_error,
                  errors[worst], worst)
    if want["unlike"]:
        check = Check(_NAME,
                      MISMATCH,
                      reason=f"Before the step, {', '.join(want['unlike'][:3])} had other values under "
                      "DeepSpeed. Under ZeRO-3, change a loaded weight inside GatheredParameters(modifier_rank=0).")
    elif not any(update.any() for update in want["update"].values()):
        check = Check(_NAME,
                      FAILED,
                      reason="The first step has no gradient in the plain process, so it shows nothing. "
                      "Give its samples labels, or rewards that differ.")
    return Report(got["trainer"], ranks, backend, got["stage"], got["sp_size"], checks=[check])


def _run(command: list[str], folder: Path, is_plain: bool) -> None:
    import transformers

    given = torch.load(folder / "False.pt") if is_plain else None
    on_cpu = torch.distributed.get_backend() == "gloo"
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    _wrap(transformers.TrainingArguments, "__post_init__", functools.partial(_set_arguments, folder, given, on_cpu))
    _wrap(transformers.Trainer, "train", functools.partial(_step, folder, given))
    load = vars(transformers.PreTrainedModel)["from_pretrained"].__func__
    Patch(transformers.PreTrainedModel, from_pretrained=classmethod(functools.partial(_load_in_fp32, load))).install()
    sys.argv, sys.path[:0] = list(command), [os.path.dirname(os.path.abspath(command[0]))]
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        raise RuntimeError(f"{command[0]} exited with {stop.code!r} before it trained. Check its arguments.") from stop
    raise RuntimeError(f"{command[0]} ended without a call of a Trainer's train.")


def _wrap(owner: type, name: str, around: Callable) -> None:
    original = getattr(owner, name)
    Patch(owner, **{name: lambda self, *_, **__: around(original, self)}).install()


def _set_arguments(folder: Path, given: dict | None, on_cpu: bool, original: Callable, args: Any) -> None:
    """`given` is what the ranks found, if this is the plain process."""
    for key in _ARGUMENTS.keys() & vars(args).keys():
        # An unset ratio is None or 0, by the release.
        setattr(args, key, type(args).warmup_ratio if key == "warmup_ratio" else copy.copy(_ARGUMENTS[key]))
    args.output_dir, args.use_cpu = os.fspath(folder / "output"), on_cpu
    if given is not None:
        args.deepspeed = args.parallelism_config = None
        args.per_device_train_batch_size *= given["replicas"]
    elif not args.deepspeed:
        raise ValueError("The script's training arguments have no deepspeed config. Pass it as you do for your job.")
    else:
        config = {key: value for key, value in read_config(args.deepspeed).items() if key not in _LEFT_OUT}
        args.deepspeed = dict(config, gradient_clipping=0.0, zero_force_ds_cpu_optimizer=False)
    # The plain process keeps its world of one rank for the script, but Trainer must not wrap the model for it.
    with Patch(os.environ, **({} if given is None else dict(LOCAL_RANK="-1"))):
        original(args)
    if given is not None and not on_cpu:
        # Trainer would spread the model over all GPUs that it sees.
        args._n_gpu = 1


def _load_in_fp32(load: Callable, /, *args: object, **kwargs: Any) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key not in ("dtype", "torch_dtype")}
    if "flash" in str(kwargs.get("attn_implementation")):
        kwargs["attn_implementation"] = "sdpa"
    wants_report = kwargs.pop("output_loading_info", False)
    kwargs["torch_dtype" if is_version_4() else "dtype"] = torch.float32
    model, report = load(*args, **kwargs, output_loading_info=True)
    new = {*report["missing_keys"], *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])}
    for name, param in model.named_parameters():
        vars(param)[_LOADED] = None if name in new else param.shape
    return (model, report) if wants_report else model


def _step(folder: Path, given: dict | None, train: Callable, trainer: Any) -> None:
    import transformers

    for module in trainer.model.modules():
        # A slice draws other random numbers than the whole sequence.
        names = ["p"] if isinstance(module, torch.nn.Dropout) else [name for name in vars(module) if "dropout" in name]
        vars(module).update({name: 0.0 for name in names if isinstance(vars(module)[name], float)})
    trainer.optimizer = trainer.lr_scheduler = trainer.optimizer_cls_and_kwargs = None
    for name in ("create_optimizer", "create_scheduler"):
        setattr(trainer, name, getattr(transformers.Trainer, name).__get__(trainer))
    unlike = [] if given is None else _start_alike(trainer.model, given["start"])
    start, losses, step = whole_weights(trainer.model), [], trainer.training_step

    def training_step(*args: object, **kwargs: object) -> torch.Tensor:
        losses.append(loss := step(*args, **kwargs))
        return loss

    class Finish(transformers.TrainerCallback):

        def on_step_end(self, *_: object, **__: object) -> None:
            _finish(folder, trainer, start, dict(unlike=unlike), torch.stack(losses).sum())

    trainer.training_step = training_step
    trainer.callback_handler.callbacks.insert(0, Finish())
    transformers.set_seed(trainer.args.seed + trainer.accelerator.process_index)
    train(trainer)
    raise RuntimeError("The trainer took no step. Its data set may be empty.")


def _start_alike(model: torch.nn.Module, start: Weights) -> list[str]:
    """New layers, such as LoRA's, draw other values in shards, and get those. Returns the loaded ones that differ."""
    unlike = []
    for name, param in model.named_parameters():
        if vars(param).get(_LOADED) == param.shape and not torch.allclose(param.detach().cpu().float(), start[name]):
            unlike.append(name)
        param.data.copy_(start[name])
    return unlike


def _finish(folder: Path, trainer: Any, start: Weights, result: dict, loss: torch.Tensor) -> NoReturn:
    """The process ends here, so that no callback or finally block of the script saves the weights after this step."""
    engine, after = trainer.deepspeed, whole_weights(trainer.model)
    torch.distributed.all_reduce(loss)
    result.update(trainer=type(trainer).__name__,
                  loss=loss.item() / torch.distributed.get_world_size(),
                  update={name: start[name] - after[name]
                          for name in start})
    if engine is not None:
        size = engine.sequence_parallel_size
        result.update(stage=int(engine.zero_optimization_stage()),
                      sp_size=size,
                      replicas=engine.world_size // size,
                      start=start)
    if torch.distributed.get_rank() == 0:
        torch.save(result, folder / "unfinished")
        (folder / "unfinished").rename(folder / f"{engine is None}.pt")
    torch.distributed.barrier()
    os._exit(0)
