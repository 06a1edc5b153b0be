# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An Accelerator for which each sequence-parallel group is one process."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from deepspeed.runtime.hf_internals import callers
from deepspeed.utils.patching import Handles, Patch

from ...whole.tensor import WholeTensor
from ..whole_batch import ReplicaRun
from .loader import ReplicaLoader


@dataclass(eq=False)
class AcceleratorRun(ReplicaRun):
    """The changes to one Accelerator and its Trainer, until `remove()`.

    Attributes:
        parallelism: stands in for its ParallelismConfig.
        is_active: its processes are the replicas. A trainer that sets up vLLM needs the real ranks at first.
        in_batch: a Trainer is dealing with the batch of `round`, so whatever it gathers is about that.
    """
    parallelism: Any = None
    is_active: bool = False
    in_batch: bool = False
    handles: Handles = field(default_factory=Handles)

    def install(self, accelerator: Any, *, is_active: bool) -> None:
        self.is_active, original = is_active, accelerator.__class__
        self.handles.add(
            Patch(vars(accelerator), **{
                callers.RUN: self
            }).install(), functools.partial(setattr, accelerator, "__class__", original))
        accelerator.__class__ = _subclass(original)

    def activate(self) -> None:
        """A collective, the first time, which makes the groups."""
        from accelerate.state import AcceleratorState

        self.is_active = self.replicas.group is not None
        _divert_functions()
        if _latest_run() is not self:
            # accelerate empties this when the process is done with its Accelerators.
            AcceleratorState._shared_state[callers.RUN] = weakref.ref(self)
            self.handles.add(functools.partial(AcceleratorState._shared_state.pop, callers.RUN, None))

    def remove(self) -> None:
        self.handles.remove()

    def gather(self, data: Any, *, without_fillers: bool = False) -> Any:
        """What accelerate's gather gives for nested tensors. A collective."""
        from accelerate.utils import recursively_apply

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            parts = self.replicas.gather(tensor, is_uneven=self.round is not None and self.round.is_uneven)
            may_matter = self.script_counts_labels and (self.round is None or self.round.is_uneven)
            if may_matter and not without_fillers and tensor.numel() == 1 and tensor.dtype != torch.bool:
                self.has_count |= not torch.cat([part.flatten() for part in parts]).remainder(1).any()
            parts = self._real(parts, without_fillers)
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return recursively_apply(gather, data, error_on_other_type=True)

    def gather_object(self, items: Any, *, without_fillers: bool = False) -> list:
        return [item for part in self._real(self.replicas.gather_object(items), without_fillers) for item in part]

    def _real(self, parts: list, without_fillers: bool) -> list:
        if self.round is None or not (without_fillers or self.in_batch):
            return parts
        return [part for part, samples in zip(parts, self.round.samples, strict=True) if samples]

    def weighted(self, loss: torch.Tensor) -> torch.Tensor:
        """So that every sample counts once where the replicas have unequal numbers of them, as at an epoch's end."""
        if self.round is None or not self.round.is_uneven:
            return loss
        if self.has_count and not self.loss_is_share:
            raise ValueError(
                f"The replicas have {self.round.samples} samples in this round, and the script has gathered a count. "
                "If it divides its loss by that, also give it to the model as num_items_in_batch. If it is only for "
                "logging, gather it with gather_for_metrics. With drop_last=True no round is uneven.")
        return loss * self.round.weight(is_mean=not self.loss_is_share)


class _ReplicaAccelerator:
    """Goes before the Accelerator's class. What names one rank, such as is_main_process, stays as it is."""

    ds_replica_run: AcceleratorRun
    state: Any
    gradient_state: Any
    _dataloaders: list

    @property
    def num_processes(self) -> int:
        run = self.ds_replica_run
        return run.replicas.count if run.is_active else self.state.num_processes

    @property
    def process_index(self) -> int:
        run = self.ds_replica_run
        return run.replicas.index if run.is_active else self.state.process_index

    @property
    def parallelism_config(self) -> Any:
        return self.ds_replica_run.parallelism or getattr(self.state, "parallelism_config", None)

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: object) -> Any:
        if not isinstance(data_loader, ReplicaLoader):
            self.ds_replica_run.activate()
            data_loader = ReplicaLoader.shared(data_loader, self, self.ds_replica_run, device_placement)
            self._dataloaders.append(data_loader)
        return data_loader

    def _prepare_deepspeed(self, *args: object) -> tuple:
        from accelerate.scheduler import AcceleratedScheduler

        self.ds_replica_run.activate()
        prepared = super()._prepare_deepspeed(*args)  # type: ignore[misc]
        for scheduler in prepared:
            if type(scheduler) is AcceleratedScheduler:
                # It takes a step for each process.
                step = functools.partial(_counting_replicas, self.ds_replica_run, scheduler.step)
                self.ds_replica_run.handles.add(Patch(scheduler, step=step).install())
        return prepared

    def check_trigger(self) -> bool:
        """Any rank may have set it."""
        from accelerate.utils import reduce

        with Patch(self, reduce=functools.partial(reduce, reduction="sum")):
            return super().check_trigger()  # type: ignore[misc]

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        from accelerate.utils import recursively_apply

        def padded(own: torch.Tensor) -> torch.Tensor:
            """accelerate would copy it into a larger tensor, and so gather it."""
            if not isinstance(own, WholeTensor) or not 0 <= dim < own.ndim - 1:
                return own
            longest = max(self.ds_replica_run.replicas.gather_object(own.shape[dim]))
            ends = (longest - own.shape[dim], 0) if pad_first else (0, longest - own.shape[dim])
            return functional.pad(own, (0, 0) * (own.ndim - 1 - dim) + ends, value=pad_index) if any(ends) else own

        tensor = recursively_apply(padded, tensor)
        return super().pad_across_processes(tensor, dim, pad_index, pad_first)  # type: ignore[misc]

    def backward(self, loss: torch.Tensor, **kwargs: object) -> None:
        super().backward(self.ds_replica_run.weighted(loss), **kwargs)  # type: ignore[misc]

    def gather(self, tensor: Any) -> Any:
        return self.ds_replica_run.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        from accelerate.utils import recursively_apply

        run = self.ds_replica_run
        # Trainer repeats each batch's loss to the full batch size.
        end = run.round.remainder if run.round is not None else None
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return run.gather_object(input_data, without_fillers=True)[:end]
        return recursively_apply(lambda tensor: tensor[:end], run.gather(input_data, without_fillers=True))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        from accelerate.utils import recursively_apply

        def reduce(own: torch.Tensor) -> torch.Tensor:
            parts = self.ds_replica_run.gather(own[None])
            total = parts.amax(0) if reduction == "max" else parts.sum(0, dtype=own.dtype)
            return total / len(parts) if reduction == "mean" else total

        return recursively_apply(reduce, tensor, error_on_other_type=True)


@functools.cache
def _subclass(original: type) -> type:
    return type(original.__name__, (_ReplicaAccelerator, original), dict(__module__=original.__module__))


def _counting_replicas(run: AcceleratorRun, function: Callable, /, *args: object, **kwargs: object) -> Any:
    from accelerate.state import AcceleratorState, PartialState

    view = dict(num_processes=run.replicas.count, process_index=run.replicas.index)
    with Patch(PartialState._shared_state, **view), Patch(AcceleratorState._shared_state, **view):
        return function(*args, **kwargs)


def _latest_run() -> AcceleratorRun | None:
    from accelerate.state import AcceleratorState

    return AcceleratorState._shared_state.get(callers.RUN, lambda: None)()


@functools.cache
def _divert_functions() -> None:
    """TRL and scripts also gather and split without the Accelerator. Without a run these are as they were."""
    from accelerate.state import PartialState
    from accelerate.utils import operations

    if missing := [name for name in ("_gpu_gather", "_gpu_gather_object") if not hasattr(operations, name)]:
        raise RuntimeError(
            f"Sequence parallelism needs accelerate.utils.operations.{missing[0]}, which this accelerate "
            "does not have. Install one that DeepSpeed is tested with: pip install accelerate==1.16.0")
    split = PartialState.split_between_processes

    def diverted(original: Callable, own: Callable, data: object) -> Any:
        run = _latest_run()
        # Away from a loader, a script may have given each rank work of its own.
        if run is None or (run.round is None and not run.in_step and not run.replicas.agree_on(data)):
            return original(data)
        return own(run, data)

    @contextmanager
    def split_between_replicas(*args: object, **kwargs: object) -> Iterator:
        with ExitStack() as stack:
            run, parts = _latest_run(), split(*args, **kwargs)
            yield stack.enter_context(parts) if run is None else _counting_replicas(run, stack.enter_context, parts)

    Patch(PartialState, split_between_processes=split_between_replicas).install()
    Patch(operations,
          _gpu_gather=functools.partial(diverted, operations._gpu_gather, AcceleratorRun.gather),
          _gpu_gather_object=functools.partial(diverted, operations._gpu_gather_object,
                                               AcceleratorRun.gather_object)).install()
