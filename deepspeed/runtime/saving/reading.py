# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reads and checks all that a rank needs of a checkpoint, before load_checkpoint changes anything.

The engine's own code then finds that state in memory, as a job of its shape would have saved it.
"""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepspeed import comm as dist
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS, PARAM_ALIGNMENT_PADDINGS, PARAM_SHAPES
from deepspeed.checkpoint.universal_states import UNOPTIMIZED_PARAMS, unoptimized_params
from deepspeed.runtime.checkpoint_engine import DecoupledCheckpointEngine, FastCheckpointEngine, TorchCheckpointEngine
from deepspeed.runtime.engine_backward import per_parameter
from deepspeed.runtime.saving import by_name, progress, resharding, resume, swap_files, torch_file, trials, window
from deepspeed.runtime.saving.shards_on_disk import ShardsOnDisk
from deepspeed.runtime.saving.torch_file import LazyFile
from deepspeed.utils.patching import Handles, Patch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_TORCH_READERS = (TorchCheckpointEngine.load, FastCheckpointEngine.load, DecoupledCheckpointEngine.load)
_COUNTERS = ("global_steps global_samples skipped_steps loaded_checkpoint_dp_world_size "
             "loaded_checkpoint_mp_world_size").split()


class Reading:
    """One call of load_checkpoint. It stands in for the checkpoint engine while model_states files are read.

    Attributes:
        undo: for what the engine may have changed if it fails after `prepare`.
        optimizer_states: for the ZeRO optimizer's load_state_dict, or None if the engine is to read them itself.
        swapped: loads those into an optimizer on NVMe.
        restore_progress: call it last.
    """

    def __init__(self, engine: "DeepSpeedEngine", load_dir: str, tag: str) -> None:
        self._engine, self._load_dir, self._tag, self._folder = engine, load_dir, tag, Path(load_dir, tag)
        self._stage_3 = engine.zero_optimization_partition_weights()
        self._universal = engine.load_universal_checkpoint()
        self._files: dict[str, LazyFile] = {}
        self._latest: tuple[str, dict] | None = None
        self._is_resized = False
        self.undo = Handles()
        self.swapped: swap_files.NewSwapFiles | None = None
        self.optimizer_states: list | None = None
        self.restore_progress: Callable[[], None] = lambda: None

    def _open(self, path: str | os.PathLike, by_torch: bool = False) -> LazyFile:
        if (path := os.fspath(path)) not in self._files:
            reader = self._engine.checkpoint_engine
            is_torch = by_torch or getattr(reader.load, "__func__", None) in _TORCH_READERS
            self._files[path] = LazyFile(path,
                                         None if is_torch else lambda path: reader.load(path, map_location="cpu"))
        return self._files[path]

    def _rank(self) -> int:
        return dist.get_rank(self._engine.optimizer.dp_process_group)

    def model_files(self) -> list[str]:
        """One for each model-parallel rank. Raises as resume.raise_not_found does."""
        engine = self._engine
        paths = engine._get_all_ckpt_names(self._load_dir, self._tag)
        own = engine._get_ckpt_name(self._load_dir, self._tag)
        if self._stage_3 and not self._universal:
            for path in [own] if own in paths else self._matching(None, "*")[:1]:
                if (ranks := self._open(path).state["dp_world_size"]) != engine.seq_dp_world_size:
                    self._is_resized, paths = True, self._matching("*", self._rank() % ranks)
                    own = engine._get_ckpt_name(self._load_dir, self._tag, pp_placeholder=self._rank() % ranks)
        if not paths:
            resume.raise_not_found(engine, self._load_dir, self._tag, own)
        return paths

    def _matching(self, mp_rank: str | None, rank: int | str) -> list[str]:
        where = glob.escape(os.fspath(self._load_dir)), glob.escape(self._tag)
        return sorted(glob.glob(self._engine._get_ckpt_name(*where, mp_placeholder=mp_rank, pp_placeholder=rank)))

    def load(self, path: str, map_location: object = None) -> dict:
        """The engine asks twice for the same file."""
        if self._latest is None or self._latest[0] != path:
            self._latest = None
            self._latest = path, (self._without_shards(self._open(path)) if self._is_resized else
                                  self._engine.checkpoint_engine.load(path, map_location=map_location))
        return self._latest[1]

    def _without_shards(self, file: LazyFile) -> dict:
        shapes = {name: (shape, None) for name, (shape, _) in unoptimized_params(file.state).items()}
        return file.copy_of(file.state | {FROZEN_PARAM_FRAGMENTS: None, UNOPTIMIZED_PARAMS: shapes})

    def prepare(self, state: dict, *, strict: bool, optimizer_states: bool, scheduler_states: bool, module_only: bool,
                is_custom: bool) -> None:
        """A collective. `state` is from this rank's model_states file, and the rest are load_checkpoint's arguments.

        Raises:
            ZeRORuntimeException: the checkpoint does not fit the engine, is incomplete, or is damaged.
        """
        engine, self._latest = self._engine, None
        with_states = optimizer_states and not module_only and by_name.has_optimizer(engine)
        resume.raise_if_any_failed()
        if with_states and (support := per_parameter(engine)) is not None:
            support.hold_as_saved(state.get(PARAM_SHAPES))
        resume.check(engine, self._folder, state, optimizer_states=with_states)
        self.undo.add(Patch(vars(engine), **{name: getattr(engine, name) for name in _COUNTERS}).install())
        engine.loaded_checkpoint_dp_world_size = state["dp_world_size"]
        if engine.zero_optimization() and not self._universal and (self._stage_3 or not module_only):
            self._read_shards(state, with_states)
        elif with_states and not engine.zero_optimization() and not engine.has_moe_layers:
            trials.try_optimizer(engine, state["optimizer"])
        self._verify_what_is_read_later()
        if with_states:
            self.restore_progress = progress.read(resume.OPERATION, engine, engine._saving.loader, self._folder,
                                                  state["global_steps"], lambda path: self._open(path, by_torch=True))
        elif not module_only:
            self.restore_progress = lambda: window.restore(engine, None)
        torch_file.verify_ranges(resume.OPERATION, self._files.values())
        self._files.clear()
        if scheduler_states and not module_only:
            trials.try_scheduler(engine, state.get("lr_scheduler"))
        if not self._universal:
            self.undo.add(trials.module_undo(engine, state["module"], strict=strict, is_custom=is_custom))

    def _read_shards(self, state: dict, with_states: bool) -> None:
        engine = self._engine
        if resume.needs_resharding(engine, self._folder, state, optimizer_states=with_states) or self._is_on_nvme():
            self._reshard(state, with_states)
        elif by_name.has_optimizer(engine) and state["dp_world_size"] == engine.seq_dp_world_size:
            resume.check_optimizer_file(path := engine._get_zero_ckpt_name(self._load_dir, self._tag))
            if engine._config.zero_config.pipeline_loading_checkpoint:
                # It is there to spare the host's memory.
                return torch_file.verify(path) if os.path.isfile(path) else None
            self.optimizer_states = engine._get_all_zero_checkpoints(self._load_dir, self._tag)
            own = self.optimizer_states[self._rank()] if self.optimizer_states else {}
            alignment = getattr(engine.optimizer, "round_robin_bit16_padding", None)
            if own.get(PARAM_ALIGNMENT_PADDINGS, alignment) != alignment and not engine.has_moe_layers:
                self.optimizer_states = own = None
                self._reshard(state, with_states)
        if with_states and self.optimizer_states:
            trials.try_optimizer(engine, self.optimizer_states[self._rank()])

    def _is_on_nvme(self) -> bool:
        """The optimizer is or was. Its files' names and sizes may differ from one engine to the next."""
        return self._stage_3 and (self._swaps() or (self._folder / swap_files.FOLDER).is_dir())

    def _swaps(self) -> bool:
        return getattr(self._engine.optimizer, "swap_optimizer", False)

    def _reshard(self, state: dict, with_states: bool) -> None:
        engine = self._engine
        resume.check_names(engine, self._folder, state, optimizer_states=with_states)
        disk = ShardsOnDisk(engine, self._load_dir, self._tag, self._open, state["dp_world_size"], state[PARAM_SHAPES]
                            or [], self._rank())
        if by_name.has_optimizer(engine):
            if self._swaps():
                self.swapped = swap_files.NewSwapFiles(engine.optimizer)
                self.undo.add(self.swapped)
            self.optimizer_states = [None] * engine.seq_dp_world_size
            self.optimizer_states[self._rank()] = resharding.OptimizerResharder(engine, disk,
                                                                                self.swapped).state_dict(with_states)
        if self._stage_3:
            state[UNOPTIMIZED_PARAMS] = resharding.unoptimized_shards(engine, disk)
            state.update({FROZEN_PARAM_FRAGMENTS: None, PARAM_SHAPES: by_name.param_shapes(engine)})
            disk.check_steps(state["global_steps"])

    def _verify_what_is_read_later(self) -> None:
        """Files that the engine opens one by one as it goes. The ranks share them out."""
        engine = self._engine
        patterns = ["zero/**/*.pt", "*_model_states.pt"] if self._universal else []
        patterns += ["layer_*_states.pt"] * engine.pipeline_parallelism + ["expp_rank_*.pt"] * engine.has_moe_layers
        paths = sorted({path for pattern in patterns for path in self._folder.glob(pattern)})
        for path in paths[dist.get_rank()::dist.get_world_size()]:
            torch_file.verify(path)

    def take_optimizer_states(self) -> Any:
        states, self.optimizer_states = self.optimizer_states, None
        return states
