# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A Trainer for which each sequence-parallel group is one process. Its own code then computes every loss."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from deepspeed.runtime.config_input import read_config
from deepspeed.runtime.constants import TRAIN_BATCH_SIZE
from deepspeed.runtime.hf_internals import callers
from deepspeed.runtime.hf_internals.names import missing_name_error, warn_once
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Patch

from ...data.whole_loader import Round, round_of, without_labels
from ...loss.graph import walk
from . import trl
from .accelerator import AcceleratorRun
from .loader import ReplicaLoader


def keeps_slices(trainer: Any) -> bool:
    """Whether a script's own methods expect the slices that accelerate's ParallelismConfig gives them."""
    if is_for_slices := callers.mentions(callers.own_methods(trainer), {"shift_labels", "sequence_parallel_loss"}):
        warn_once(f"{type(trainer).__name__} has a method that reads shift_labels, so it gets slices and weights its "
                  "loss itself. For whole batches, with which any loss is that of one device, replace "
                  'ParallelismConfig with "sequence_parallel" in the DeepSpeed config.')
    return is_for_slices


class TrainerHooks:
    """They are on `trainer` from when this is made until `run.remove()`. `config` is its DeepSpeed config."""

    def __init__(self, trainer: Any, run: AcceleratorRun, config: dict) -> None:
        self._trainer, self._run = trainer, run
        # By id, for the batches that were read ahead for one optimizer step.
        self._rounds: dict[int, Round | None] = {}
        hooks: dict[str, Callable] = dict(get_train_dataloader=self._train_loader,
                                          get_eval_dataloader=self._loader,
                                          get_test_dataloader=self._loader,
                                          _get_train_sampler=self._with_replica_arguments,
                                          get_total_train_batch_size=self._with_replica_arguments,
                                          get_batch_samples=self._batch_samples,
                                          training_step=self._training_step,
                                          prediction_step=self._prediction_step,
                                          compute_loss=self._compute_loss,
                                          floating_point_ops=self._operations,
                                          _maybe_log_save_evaluate=self._between_batches)
        for name, hook in hooks.items():
            if hasattr(trainer, name):
                run.handles.add(MethodPatch(trainer, name, hook))
            elif name != "get_total_train_batch_size":
                raise missing_name_error(f"Trainer.{name} for {run.owner} under sequence parallelism")
        options = getattr(trainer.gather_function, "keywords", {})
        # Trainer has bound the method of the Accelerator's own class.
        gather = functools.partial(trainer.accelerator.gather_for_metrics, **options)
        run.handles.add(Patch(trainer, gather_function=gather).install())
        self._count_replicas_in(config)
        trl.adopt(trainer, run)

    def _count_replicas_in(self, config: dict) -> None:
        """transformers has filled in "auto", or checked a number, for a batch on every rank."""
        args, run = self._trainer.args, self._run
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps * run.replicas.count
        given = read_config(args.deepspeed).get(TRAIN_BATCH_SIZE, "auto") if args.deepspeed else "auto"
        # With ParallelismConfig, accelerate overwrites even a number.
        if config.get(TRAIN_BATCH_SIZE) == size * run.replicas.size and (given == "auto" or run.parallelism):
            run.handles.add(Patch(config, **{TRAIN_BATCH_SIZE: size}).install())
        else:
            mismatches = self._trainer.accelerator.state.deepspeed_plugin.hf_ds_config.mismatches
            mismatches[:] = [text for text in mismatches if f" {TRAIN_BATCH_SIZE}={size} " not in text]

    def _train_loader(self, get_loader: Callable) -> Any:
        if self._run.parallelism is not None and keeps_slices(self._trainer):
            # The script has set a method since the Trainer was made.
            self._run.remove()
            self._trainer.model_accepts_loss_kwargs = False
            return get_loader()
        return self._loader(get_loader)

    def _loader(self, get_loader: Callable, /, *args: object, **kwargs: object) -> Any:
        accelerator = self._trainer.accelerator
        self._run.in_batch, before = False, len(accelerator._dataloaders)
        loader = get_loader(*args, **kwargs)
        if isinstance(loader, ReplicaLoader) or len(accelerator._dataloaders) > before:
            return loader
        self._run.activate()
        return ReplicaLoader.in_turns(loader, accelerator, self._run)

    def _with_replica_arguments(self, method: Callable, /, *args: object, **kwargs: object) -> Any:
        """args.world_size and args.process_index count replicas. Elsewhere they name files, and must count ranks."""
        arguments, replicas = self._trainer.args, self._run.replicas
        state = _StateView(arguments.distributed_state, num_processes=replicas.count, process_index=replicas.index)
        with Patch(vars(arguments), distributed_state=state):
            return method(*args, **kwargs)

    def _batch_samples(self, get_samples: Callable, batches: Iterator, /, *args: object, **kwargs: object) -> Any:

        def noted(batch: object) -> object:
            current = self._run.round
            self._rounds[id(batch)] = current
            if current is None or not current.is_filler:
                return batch
            blank = without_labels(batch)
            fillers[id(blank)] = blank, batch
            return blank

        # Trainer counts the labels here. The loss then gets a filler's real ones, to divide by or index with.
        fillers: dict[int, tuple[object, object]] = {}
        self._rounds.clear()
        self._run.in_batch = False
        samples, *rest = get_samples(map(noted, batches), *args, **kwargs)
        if type(samples) is list:
            samples = _Window([fillers.get(id(batch), (batch, ))[-1] for batch in samples], self._begin_batch)
        return samples, *rest

    def _begin_batch(self, inputs: object) -> None:
        self._run.round, self._run.in_batch = self._rounds.get(id(inputs)) or round_of(inputs), True

    def _training_step(self, step: Callable, model: object, inputs: object, num_items_in_batch: object = None) -> Any:
        run = self._run
        self._begin_batch(inputs)
        # A resume restores each rank's own state after the loader has shared one.
        run.replicas.share_random_state()
        with self._step():
            loss = step(model, inputs, num_items_in_batch)
        return torch.zeros_like(loss) if run.round is not None and run.round.is_filler else run.weighted(loss)

    def _prediction_step(self, step: Callable, /, *args: object, **kwargs: object) -> Any:
        generates = getattr(self._trainer.args, "predict_with_generate", False)
        with self._step(), Patch(self._run, generates_together=generates):
            return step(*args, **kwargs)

    def _step(self) -> ExitStack:
        run = self._run
        run.activate()
        run.in_batch = True
        with ExitStack() as stack:
            stack.enter_context(Patch(run, in_step=True))
            stack.enter_context(trl.without_logit_kernels())
            return stack.pop_all()

    def _compute_loss(self, compute: Callable, /, *args: object, **kwargs: object) -> Any:
        """Where the replicas have unequal batches, it matters whether the loss is divided by the count of labels."""
        run, count = self._run, kwargs.get("num_items_in_batch")
        run.loss_is_share = False
        if run.round is None or not run.round.is_uneven or not torch.is_tensor(count):
            return compute(*args, **kwargs)
        result = compute(*args, **{**kwargs, "num_items_in_batch": (count := _Count.of(count))})
        loss = result[0] if isinstance(result, tuple) else result
        run.loss_is_share = count.has_gone_into(loss)
        if not self._trainer.model.training and self._trainer.args.average_tokens_across_devices:
            # Evaluation weights each replica's loss by its samples, which is right only for the whole round's loss.
            losses, are_shares = run.gather((loss, loss.new_tensor(run.loss_is_share)))
            loss = losses.sum() / run.replicas.count if are_shares.any() else loss
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _operations(self, count: Callable, inputs: object) -> float:
        """Trainer adds up those of all ranks."""
        run = self._run
        return 0 if run.round is not None and run.round.is_filler else count(inputs) / run.replicas.size

    def _between_batches(self, method: Callable, /, *args: object, **kwargs: object) -> Any:
        self._run.in_batch = False
        return method(*args, **kwargs)


class _Count(torch.Tensor):
    """The count of labels, as a leaf of the graph. It notes the torch functions that are called on it."""

    uses: set[str]

    @classmethod
    def of(cls, count: torch.Tensor) -> "_Count":
        watched: Any = torch.Tensor._make_subclass(cls, count.float(), True)
        watched.uses = set()
        return watched

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        for count in filter(lambda value: isinstance(value, cls), args):
            count.uses.add(getattr(func, "__name__", ""))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def has_gone_into(self, loss: torch.Tensor) -> bool:
        """A model may divide a loss by it which the script then drops. Only a graph shows that."""
        if loss.grad_fn is None:
            return bool(self.uses - {"__get__"})
        _, found = walk([loss.grad_fn], stop=lambda node: getattr(node, "variable", None) is self)
        return bool(found or self.uses & {"item", "__int__", "__float__"})


class _Window(list):
    """The batches of one optimizer step. Older Trainers count a batch's tokens before its training_step."""

    def __init__(self, batches: list, begin: Callable[[object], None]) -> None:
        super().__init__(batches)
        self._begin = begin

    def __iter__(self) -> Iterator:
        for batch in super().__iter__():
            self._begin(batch)
            yield batch


class _StateView:

    def __init__(self, state: object, **own: object) -> None:
        vars(self).update(own, _state=state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)
