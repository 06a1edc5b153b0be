# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds any range of a parameter, or of its optimizer state, in the files of the ranks that saved a checkpoint."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from deepspeed.checkpoint.constants import (BASE_OPTIMIZER_STATE, FP32_FLAT_GROUPS, GROUP_PADDINGS,
                                            OPTIMIZER_STATE_DICT, PARAM_ALIGNMENT_PADDINGS,
                                            SINGLE_PARTITION_OF_FP32_GROUPS)
from deepspeed.checkpoint.ds_to_universal import dp_index_to_str
from deepspeed.checkpoint.universal_states import unoptimized_params
from deepspeed.runtime.saving import swap_files
from deepspeed.runtime.saving.torch_file import LazyFile
from deepspeed.runtime.zero.utils import ZeRORuntimeException

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def different_steps(folder: str | os.PathLike, steps: set[int]) -> ZeRORuntimeException:
    return ZeRORuntimeException(f"The files in {folder} are from different steps, {sorted(steps)}: a save by an "
                                "earlier version was cut short. Load another tag.")


class Split(NamedTuple):
    """Element i of a parameter is on rank (first + i) // size, at (first + i) % size + base in its buffer `flat`."""
    flat: int
    numel: int
    size: int
    first: int = 0
    base: int = 0

    def pieces(self, span: slice) -> Iterator[tuple[int, slice, slice]]:
        """For each rank that has a part of `span`: the rank, that part of its buffer, and of the span."""
        start = span.start
        while start < span.stop:
            rank, at = divmod(self.first + start, self.size)
            count, done = min(self.size - at, span.stop - start), start - span.start
            yield rank, slice(self.base + at, self.base + at + count), slice(done, done + count)
            start += count


class ShardsOnDisk:
    """One tag's files for this model-parallel rank. Each is opened when it is first needed. Nothing communicates.

    Args:
        open_file: gives the same LazyFile for the same path.
        ranks, shapes: the checkpoint's dp_world_size and param_shapes.
        own: the rank whose files supply what all have alike.
    """

    def __init__(self, engine: "DeepSpeedEngine", load_dir: str, tag: str, open_file: Callable[[str], LazyFile],
                 ranks: int, shapes: list[dict], own: int) -> None:
        self._engine, self._where, self._open = engine, (load_dir, tag), open_file
        self.ranks, self.shapes, self.own = ranks, shapes, own % ranks
        self.is_stage_3 = engine.zero_optimization_partition_weights()
        self.inner_key = OPTIMIZER_STATE_DICT if self.is_stage_3 else BASE_OPTIMIZER_STATE
        self.masters_key = FP32_FLAT_GROUPS if self.is_stage_3 else SINGLE_PARTITION_OF_FP32_GROUPS
        self._optimizer_files: dict[int, LazyFile] = {}
        self._unoptimized: dict[int, tuple[LazyFile, dict]] = {}
        self._sizes: dict[int, int] = {}
        self.splits = {name: split for flat in range(len(shapes)) for name, split in self._splits(flat)}

    def _splits(self, flat: int) -> Iterator[tuple[str, Split]]:
        saved, counts = self.optimizer(self.own), [math.prod(shape) for shape in self.shapes[flat].values()]
        if self.is_stage_3:
            sizes = [-(-count // self.ranks) for count in counts]
            weights, self._sizes[flat] = saved[self.masters_key][flat], sum(sizes)
            if sum(sizes) != len(weights) and not swap_files.is_swapped(weights):
                raise ZeRORuntimeException("This checkpoint keeps its weights in expert groups, and loads only with "
                                           "the optimizer and the world size that saved it.")
            splits = [
                Split(flat, count, size, base=base)
                for count, size, base in zip(counts, sizes, itertools.accumulate([0, *sizes]), strict=False)
            ]
        else:
            paddings = saved[PARAM_ALIGNMENT_PADDINGS][flat] if PARAM_ALIGNMENT_PADDINGS in saved else [0
                                                                                                        ] * len(counts)
            starts = itertools.accumulate([0, *map(sum, zip(counts, paddings, strict=True))])
            size = self.buffer_size(self.own, flat)
            splits = [Split(flat, count, size, first) for count, first in zip(counts, starts, strict=False)]
        return zip(self.shapes[flat], splits, strict=True)

    def buffer_size(self, rank: int, flat: int) -> int:
        """With its padding, which stages 1 and 2 cut from the weights, and BF16_Optimizer does not."""
        saved = self.optimizer(rank)
        is_cut = not self.is_stage_3 and "loss_scaler" in saved
        return len(saved[self.masters_key][flat]) + (saved[GROUP_PADDINGS][flat] if is_cut else 0)

    def optimizer_file(self, rank: int) -> LazyFile:
        if rank not in self._optimizer_files:
            engine, bf16 = self._engine, self._engine.bfloat16_enabled()
            paths = [
                engine._get_rank_zero_ckpt_name(*self._where, engine.checkpoint_mp_rank, rank, mode)
                for mode in (bf16, not bf16)
            ]
            self._optimizer_files[rank] = self._opened(next(filter(os.path.isfile, paths), paths[0]))
        return self._optimizer_files[rank]

    def optimizer(self, rank: int) -> dict:
        """The state dict of that rank's ZeRO optimizer."""
        return self.optimizer_file(rank).state[OPTIMIZER_STATE_DICT]

    def flat_state(self, rank: int, flat: int) -> dict[str, Any]:
        inner = self.optimizer(rank)[self.inner_key]
        # An elastic checkpoint has a list.
        return inner[flat] if isinstance(inner, list) else inner["state"].get(flat, {})

    def read_weights(self, out: torch.Tensor, name: str, span: slice) -> bool:
        """Fill the start of `out`. Returns False if the checkpoint has no such parameter."""
        if name in self.splits:
            split = self.splits[name]
            for rank, at, part in split.pieces(span):
                self._read(out[part], rank, split.flat, self.optimizer(rank)[self.masters_key][split.flat], at)
        elif (saved := self.unoptimized(self.own)[1].get(name)) is not None:
            for rank, at, part in Split(0, span.stop, len(saved[1])).pieces(span):
                file, entries = self.unoptimized(rank)
                file.read_into(out[part], entries[name][1].detach()[at])
        else:
            return False
        return True

    def read_state(self, out: torch.Tensor, key: str, name: str, span: slice) -> None:
        """The same, for state with a value for each element."""
        split = self.splits[name]
        for rank, at, part in split.pieces(span):
            self._read(out[part], rank, split.flat, self.flat_state(rank, split.flat)[key], at)

    def _read(self, out: torch.Tensor, rank: int, flat: int, saved: torch.Tensor, at: slice) -> None:
        if not swap_files.is_swapped(saved):
            return self.optimizer_file(rank).read_into(out, saved.detach()[at])
        engine, is_local = self._engine, self._engine.use_node_local_storage()
        if (rank, self.ranks) == (self.own, engine.seq_dp_world_size):
            rank = engine.local_rank if is_local else engine.global_rank
        elif is_local or engine.mp_world_size > 1:
            raise ZeRORuntimeException(
                "With node-local storage or model parallelism, the checkpoint of an optimizer on "
                f"NVMe loads only on the {self.ranks} ranks that saved it.")
        folder = Path(*self._where, swap_files.FOLDER, f"rank{dp_index_to_str(rank)}")
        dtype = getattr(engine.optimizer, "master_weights_and_grads_dtype", torch.float32)
        swap_files.read_into(out, folder, saved, at, self._sizes[flat], dtype)

    def unoptimized(self, rank: int) -> tuple[LazyFile, dict]:
        """A ZeRO-3 rank's model_states file, and its shards of the parameters that the optimizer did not hold."""
        if rank not in self._unoptimized:
            file = self._opened(self._engine._get_ckpt_name(*self._where, pp_placeholder=rank))
            self._unoptimized[rank] = file, unoptimized_params(file.state)
        return self._unoptimized[rank]

    def check_steps(self, steps: int) -> None:
        """Raises ZeRORuntimeException unless the model_states files of all ranks that were read are from that step."""
        for rank in self._optimizer_files.keys() | self._unoptimized.keys():
            if (found := self.unoptimized(rank)[0].state["global_steps"]) != steps:
                raise different_steps(os.path.join(*self._where), {found, steps})

    def _opened(self, path: str) -> LazyFile:
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{path} is missing. With another world size or layout, a rank reads from the "
                                    f"files of several of the {self.ranks} that saved, so put all where it sees them.")
        return self._open(path)
