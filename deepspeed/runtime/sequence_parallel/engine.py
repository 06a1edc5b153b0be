# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What deepspeed.initialize and the engine call: make the groups, attach the model, shard a loader, end a step.

It imports hf/ only for a job that uses it, since that imports torch._dynamo.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch
from torch import nn

from deepspeed.runtime.config_input import DeepSpeedConfigError
from deepspeed.runtime.constants import SEQ_PARALLEL_LOSS_CORRECTION
from deepspeed.runtime.hf_internals import callers, models
from deepspeed.runtime.rollback import transaction, undo_on_failure
from deepspeed.runtime.zero import partition_parameters
from deepspeed.utils import groups, log_dist_once
from deepspeed.utils.patching import Handles, Patch

from . import parallel_state_sp
from .config import KEY, SequenceParallelConfig, read_sequence_parallel_config
from .data.keys import AccumulationStep
from .data.loader import UlyssesSPDataLoaderAdapter
from .data.progress import TrainingProgress
from .data.replicas import ensure_groups, node_size
from .data.resuming import ResumingLoader
from .loss.label_share import LabelShare
from .loss.token_mean import has_weight, is_whole
from .memory import zero_defaults

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from .hf.model import SequenceParallelModel
    from .hf.throughput import Throughput
    from .hf.trainers.accelerator import AcceleratorRun

_EXAMPLE = f'"{KEY}": {{"size": N}}'
_REPORT_STEPS = 10
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def rolls_back_on_error(initialize: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For deepspeed.initialize. If it raises, the process groups, the model's hooks and patches, the optimizer's
    parameters and an open zero.Init are as before. A model that was cast, moved or sharded stays so."""

    @functools.wraps(initialize)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        mpu = groups.mpu
        try:
            with transaction():
                undo_on_failure(
                    _resume_zero_init, _snapshot(groups, "mpu", "mesh_device"),
                    _snapshot(parallel_state_sp, "_SEQUENCE_PARALLEL_GROUP", "_SEQUENCE_DATA_PARALLEL_GROUP"),
                    _snapshot(SequenceParallelSupport, "mpu_is_for_a_block"))
                return initialize(*args, **kwargs)
        finally:
            # select_mpu may have hidden it from this engine.
            groups.mpu = groups.mpu or mpu

    return run


def _resume_zero_init() -> None:
    """initialize suspends an open zero.Init, unless the call itself was malformed."""
    if (init := partition_parameters.top_level_context) is not None and not init.patched:
        partition_parameters.restore_init_context()


def _snapshot(owner: object, *names: str) -> Patch:
    return Patch(owner, **{name: getattr(owner, name) for name in names}).install()


def _optimizer_snapshots(optimizer: object) -> list[Patch]:
    """ZeRO puts its flat buffers in the place of the parameters."""
    return [Patch(group, params=group["params"]).install() for group in getattr(optimizer, "param_groups", ())]


def select_mpu(config: dict, mpu: object, *, is_pipeline: bool) -> object:
    """The mpu for the engine that deepspeed.initialize is about to build. It may make groups, as `ensure_groups`.

    Raises:
        DeepSpeedConfigError: if the config also asks for a kind of parallelism that does not go with this one.
    """
    block = read_sequence_parallel_config(config)
    if block is not None and block.size > 1:
        other_mpu = mpu is not None and mpu is not parallel_state_sp
        has_autotp = config.get("tensor_parallel", {}).get("autotp_size", 0) > 1
        if is_pipeline or other_mpu or has_autotp or "autosp" in (config.get("compile", {}).get("passes") or ()):
            raise DeepSpeedConfigError(f"{KEY} cannot be combined with pipeline or tensor parallelism, AutoSP or an "
                                       "mpu of your own. Remove one of them.")
        SequenceParallelSupport.mpu_is_for_a_block = mpu is None
        return ensure_groups(block.size)
    if mpu is not None:
        SequenceParallelSupport.mpu_is_for_a_block = False
    elif (SequenceParallelSupport.mpu_is_for_a_block or block is not None) and groups.mpu is parallel_state_sp:
        # An engine without an mpu takes the last one given, and would sum its gradients over that one's groups.
        groups.mpu = None
    return mpu


class SequenceParallelSupport:
    """One engine's sequence-parallel models. Methods are passed the engine, so that no cycle keeps it alive."""

    # Whether the process-wide mpu was put there for a config block.
    mpu_is_for_a_block = False
    # Set by register_with_transformers: gives the models of an engine without a block, as attach_to does.
    find_registered: "Callable[[nn.Module, bool, bool], tuple[list[SequenceParallelModel], Handles]] | None" = None

    def __init__(self, engine: "DeepSpeedEngine", *, trains: bool) -> None:
        config = engine._config._param_dict
        block = read_sequence_parallel_config(config)
        self._attached: list[SequenceParallelModel] = []
        self._step: AccumulationStep | None = None
        self._needs_weight = True
        self.progress = engine._saving.loader = TrainingProgress()
        self._tuning = Handles()
        self._throughput: Throughput | None = None
        undo = Handles()
        # That of the Trainer or Accelerator which gives all ranks of a group the same whole batch, if one does.
        self._run = callers.run_of_caller() if block is not None and block.size > 1 else None
        self._is_averaged = False
        if block is not None:
            try:
                self._attached, undo = _attach_block(engine, block)
            except ValueError as error:
                if trains or self._run is None:
                    raise
                log_dist_once(f"A model that is not trained runs on whole sequences. {error}",
                              ranks=[0],
                              level=logging.WARNING)
            self._take_whole_batches(self._run)
            if trains and (block.report.report_steps or engine.monitor.enabled):
                self._report_throughput(block)
            zero_defaults.fit_to_layers(engine._config.zero_config, engine.module)
            if engine.zero_optimization_partition_weights():
                self._tuning.add(zero_defaults.fuse_steps(engine.client_optimizer))
        elif attached := _attached_earlier(engine.module):
            self._attached = attached
        elif (find := SequenceParallelSupport.find_registered) is not None:
            self._attached, undo = find(engine.module, engine.sequence_parallel_size > 1, trains)
        self._label_share = LabelShare() if trains and self._attached else None
        if self._label_share is not None:
            self._tuning.add(*(Patch(model, label_share=self._label_share).install() for model in self._attached))
        undo.add(*(Patch(model, owner=self).install() for model in self._attached))
        # The models get their earlier owner back first, or destroy would detach them.
        undo_on_failure(engine.destroy, undo, *_optimizer_snapshots(engine.client_optimizer))
        # Whether each rank loads its own samples, for shard_loader to slice.
        self.shards_data = block is not None or (engine.mpu is parallel_state_sp and bool(self._attached))
        if config.get("sequence_parallel_size",
                      1) not in (None, 1) and not (self._attached or engine.sequence_parallel_size > 1):
            log_dist_once(
                "sequence_parallel_size alone starts no sequence parallelism. It only divides the number of replicas "
                f"in the batch sizes. To split sequences, replace it with {_EXAMPLE} and use engine.shard_loader. "
                "With an attention of your own, add data_parallel_size or pass an mpu.",
                ranks=[0],
                level=logging.WARNING)

    def _report_throughput(self, block: SequenceParallelConfig) -> None:
        from .hf.throughput import Throughput

        self._throughput, self._report = Throughput(block.size, block.report.peak_tflops), block.report
        self._tuning.add(*(Patch(model, throughput=self._throughput).install() for model in self._attached))

    def after_step(self, engine: "DeepSpeedEngine") -> None:
        """After each optimizer step. Now and then it is a collective over all ranks."""
        self.progress.stepped()
        is_due = self._throughput is not None and not engine.global_steps % (self._report.report_steps
                                                                             or _REPORT_STEPS)
        share = None if self._label_share is None else self._label_share.after_step(engine.global_steps, is_due)
        if self._throughput is None or not is_due:
            return
        figures = self._throughput.report() | ({} if share is None else {"label_share": share})
        engine.monitor.write_events([(f"Train/Throughput/{name}", value, engine.global_samples)
                                     for name, value in figures.items()])
        if self._report.report_steps and engine.global_rank == 0:
            print(f"step={engine.global_steps}",
                  *(f"{name}={value:.4g}" for name, value in figures.items()),
                  flush=True)

    def _take_whole_batches(self, run: "AcceleratorRun | None") -> None:
        self._run = run
        for model in self._attached:
            model.take_whole_batches(run)

    def shard_loader(self, engine: "DeepSpeedEngine", loader: Iterable, resume: bool = True) -> ResumingLoader:
        """A collective over all ranks. Raises DeepSpeedConfigError if the engine has no sequence-parallel model."""
        if not self._attached:
            raise DeepSpeedConfigError(f"shard_loader needs {_EXAMPLE} in the config. A size of 1 slices nothing.")
        if self._run is not None:
            # The script slices for itself after all.
            self._run.remove()
            self._take_whole_batches(None)
        if (per_rank := getattr(loader, "per_rank", None)) is not None:
            loader = per_rank()
        attached = self._attached[0]
        module = engine.module
        return ResumingLoader(loader.dl if isinstance(loader, UlyssesSPDataLoaderAdapter) else loader,
                              attached.settings.group,
                              engine.device,
                              shifts=models.predicts_next_token(attached.model),
                              pools=models.pools_a_sequence(attached.model),
                              accumulation_steps=engine.gradient_accumulation_steps,
                              progress=self.progress,
                              resumes=resume,
                              is_training=lambda: module.training)

    def after_forward(self, engine: "DeepSpeedEngine") -> Callable[[], None]:
        """Returns what to call when backward reaches the forward that has just ended."""
        if self._run is not None:
            self._is_averaged &= not torch.is_grad_enabled()
            return self._refuse_unaveraged_backward
        step = next(filter(None, (model.accumulation_step for model in self._attached)), None)
        for model in self._attached:
            model.accumulation_step = None
        if torch.is_grad_enabled():
            self._step = step
            self._needs_weight = not any(model.scores_sequences for model in self._attached)
        return functools.partial(_follow_accumulation, engine, step) if step else lambda: None

    def average(self, loss: torch.Tensor) -> torch.Tensor | None:
        """With whole batches every rank has the whole loss, and the engine sums their gradients. Otherwise None."""
        if self._run is None:
            return None
        self._run.check_is_whole(loss)
        self._is_averaged = True
        return loss / self._run.replicas.size

    def _refuse_unaveraged_backward(self) -> None:
        if self._run is not None and not self._is_averaged:
            raise RuntimeError(f"Under {self._run.owner} with sequence parallelism, call accelerator.backward(loss). "
                               "loss.backward() and torch.autograd.grad would count the loss once for each rank.")

    def check_loss(self, engine: "DeepSpeedEngine", loss: torch.Tensor) -> None:
        """Raises ValueError if the loss of a batch from shard_loader covers only this rank's slice."""
        # On a slice without labels, a script may put zero times the logits in place of the loss.
        if not engine._config.seq_parallel_loss_correction or self._step is None or self._step.labels == 0:
            return
        has_others = engine.train_batch_size() > engine.train_micro_batch_size_per_gpu()
        if has_others and self._needs_weight and not has_weight(loss):
            log_dist_once(
                "This loss does not have its batch's weight, so batches count the same whatever their numbers of "
                "labels. For a mean over tokens, use .loss or sequence_parallel_loss with the batch's own "
                'shift_labels, unless you multiply by batch["loss_weight"] yourself.',
                ranks=[0],
                level=logging.WARNING)
        # A local part is more likely a slice's mean than a share.
        if engine.sequence_parallel_size > 1 and loss.grad_fn and not is_whole(loss, engine.seq_parallel_group):
            raise ValueError(
                "This loss, or a term of it, covers only this rank's slice of a batch from shard_loader. Use the "
                'model\'s .loss, and deepspeed.sequence_parallel_loss(term, batch["shift_labels"]) for each term of '
                "your own, or deepspeed.sequence_parallel_pool for one vector for each sequence. If it is a share "
                "that you have weighted yourself, set "
                f'"{SEQ_PARALLEL_LOSS_CORRECTION}": false.')

    def remove(self) -> None:
        self._tuning.remove()
        for model in self._attached:
            if model.owner is self:
                model.detach()


def _attached_earlier(root: nn.Module) -> list["SequenceParallelModel"]:
    if f"{__package__}.hf.attach" not in sys.modules:
        return []
    from .hf.attach import attached_models

    return attached_models(root)


def _attach_block(engine: "DeepSpeedEngine",
                  block: SequenceParallelConfig) -> tuple[list["SequenceParallelModel"], Handles]:
    from .hf.attach import attach_to, language_models
    from .hf.model import ModelSettings, SequenceParallelModel

    if engine.sequence_parallel_size != block.size:
        raise DeepSpeedConfigError(f"{KEY}.size is {block.size}, but the engine's groups have "
                                   f"{engine.sequence_parallel_size} ranks. Build it with deepspeed.initialize.")
    if not (found := language_models(engine.module)):
        raise DeepSpeedConfigError(
            f"{KEY} needs a transformers language model, and {type(engine.module).__name__} holds none. With an "
            "attention of your own, set sequence_parallel_size and data_parallel_size instead.")
    group = engine.seq_parallel_group if block.size > 1 else None
    earlier = filter(None, map(SequenceParallelModel.of, found))
    return attach_to(
        engine.module,
        ModelSettings(group,
                      loader_only=True,
                      was_registered=any(not model.settings.loader_only for model in earlier),
                      allow_token_mixing=block.allow_token_mixing,
                      memory=block.memory,
                      attention_strategy=block.attention_strategy,
                      split=block.split._replace(node_size=node_size(group) if group else None)))


def _follow_accumulation(engine: "DeepSpeedEngine", step: AccumulationStep) -> None:
    """Move the count of micro-steps on, so that the last batch of a short optimizer step is a boundary."""
    engine._sequence_parallel.progress.trained(step.number)
    steps = engine.gradient_accumulation_steps()
    own, is_last = engine.micro_steps % steps, step.step == step.steps - 1
    counts_steps = engine.managed_gradient_accumulation() and engine._is_gradient_accumulation_boundary is None
    if counts_steps and own != step.step and not (is_last and own == steps - 1 and step.steps < steps):
        log_dist_once(
            "The engine's accumulation window is out of step with shard_loader's, so its tokens weigh unequally. "
            "Call backward and step once for each batch, and leave the loop only at the end of a window.",
            ranks=[0],
            level=logging.WARNING)
    if is_last:
        engine.micro_steps += steps - 1 - own
