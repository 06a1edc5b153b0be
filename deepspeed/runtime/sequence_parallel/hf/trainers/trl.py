# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What TRL's trainers need beyond Trainer's hooks. TRL is never imported here."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from deepspeed.runtime.hf_internals import callers
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Patch

from ...whole.tensor import WholeTensor
from .accelerator import AcceleratorRun


def adopt(trainer: Any, run: AcceleratorRun) -> None:
    """For the trainers that generate their own completions, such as GRPO's and RLOO's.

    Raises:
        ValueError: if their batches do not hold whole groups of generations.
    """
    if getattr(trainer.args, "generation_batch_size", None) and hasattr(trainer.args, "steps_per_generation"):
        _count_replicas_in(trainer.args, run)

    def generate(original: Callable, /, *args: object, **kwargs: object) -> Any:
        # A server, a tool or a rollout function may give each rank other completions.
        with Patch(run, generates_together=True):
            completions = run.replicas.broadcast(original(*args, **kwargs))
        run.replicas.share_random_state()
        return completions

    if hasattr(trainer, "_generate"):
        run.handles.add(MethodPatch(trainer, "_generate", generate))


def _count_replicas_in(args: Any, run: AcceleratorRun) -> None:
    """TRL has worked out one of generation_batch_size and steps_per_generation for a batch on every rank."""
    samples = args.per_device_train_batch_size * run.replicas.count
    if vars(args).get(callers.GAVE_GENERATION_BATCH):
        args.steps_per_generation = args.generation_batch_size // samples
    args.generation_batch_size = samples * args.steps_per_generation
    sizes = {"per_device_train_batch_size * steps_per_generation": (args.generation_batch_size, args.num_generations)}
    if args.eval_strategy != "no":
        sizes["per_device_eval_batch_size"] = (args.per_device_eval_batch_size * run.replicas.count,
                                               getattr(args, "num_generations_eval", None) or args.num_generations)
    for setting, (size, generations) in sizes.items():
        if size % generations:
            raise ValueError(f"{run.owner} needs {setting} * replicas to be a multiple of num_generations "
                             f"({generations}), but it is {size}. Each group of {run.replicas.size} sequence-parallel "
                             "ranks is one replica. Raise the batch size, or lower num_generations.")


def without_logit_kernels() -> AbstractContextManager:
    """A block in which TRL's helpers take torch's operators for a WholeTensor. Their Triton kernel would gather it."""
    utils = sys.modules.get("trl.trainer.utils")
    if (is_supported := getattr(utils, "_supports_trl_loss_kernel", None)) is None:
        return nullcontext()

    def unless_whole(logits: object, *args: object, **kwargs: object) -> bool:
        return not isinstance(logits, WholeTensor) and is_supported(logits, *args, **kwargs)

    return Patch(utils, _supports_trl_loss_kernel=unless_whole)
