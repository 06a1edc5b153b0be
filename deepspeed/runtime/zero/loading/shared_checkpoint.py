# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Opens one checkpoint on all ranks of a group. They read it themselves if they can, and fail together."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Protocol

import torch
from torch.distributed import ProcessGroup

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.errors import DeferredError, all_gather_or_raise
from deepspeed.comm.store_barrier import describe_rank
from deepspeed.runtime.zero.loading import stored_tensors
from deepspeed.runtime.zero.loading.stored_tensors import StoredTensor
from deepspeed.runtime.zero.sharding.shards import RangeReader, reader_of
from deepspeed.utils import logger

_SAMPLES = 64


class CheckpointTensor(Protocol):
    """A tensor of a checkpoint that may not have been read yet. `spec` has its shape and dtype."""
    path: str
    key: str
    spec: torch.Tensor

    def reader(self) -> RangeReader:
        """Reads any range of the flattened tensor."""

    def full_tensor(self) -> torch.Tensor:
        """A copy of all of it."""


@dataclass
class InMemoryTensor:
    """A CheckpointTensor whose `spec` holds the values."""
    path: str
    key: str
    spec: torch.Tensor

    def reader(self) -> RangeReader:
        """Reads any range of the flattened tensor."""
        return reader_of(self.spec)

    def full_tensor(self) -> torch.Tensor:
        """A copy of all of it."""
        return self.spec.detach().clone()

    def sample(self) -> bytes:
        """A few of its values, to tell one checkpoint from another."""
        return repr(self.spec.reshape(-1)[:32].tolist()).encode()


@dataclass
class BroadcastTensor:
    """A CheckpointTensor that a single rank reads and broadcasts, so reading it is a collective."""
    path: str
    key: str
    spec: torch.Tensor
    checkpoint: "SharedCheckpoint"

    def reader(self) -> RangeReader:
        """A collective. The reader holds the whole tensor."""
        return reader_of(self.full_tensor())

    def full_tensor(self) -> torch.Tensor:
        """A collective. All of it, on the device."""
        return self.checkpoint.broadcast(self)


class SharedCheckpoint:
    """A context that gives the tensors by key. Making it and leaving it are collectives of `group`.

    An error inside it on any rank is raised at its end on all.

    Args:
        state_dict: given in place of `files`. Only rank 0's values count.
        load_file: reads a file that stored_tensors cannot.

    Raises:
        FileNotFoundError: no rank can open all the files.
        RuntimeError: a rank has found a file that is truncated or is no checkpoint.
    """

    def __init__(self, files: list[str] | None, state_dict: dict | None, load_file: Callable[[str], dict],
                 group: ProcessGroup) -> None:
        self._group = group
        self._local: dict[str, StoredTensor | InMemoryTensor] = {}
        self._errors = DeferredError()
        fingerprint, read_error = None, None
        with self._errors:
            try:
                if state_dict is not None:
                    self._local.update(_in_memory("the state_dict", state_dict))
                else:
                    for path in map(str, files or ()):
                        self._local.update(stored_tensors.index(path) or _load_into_memory(path, load_file))
                fingerprint = "" if state_dict is not None else _fingerprint(self._local)
            except (FileNotFoundError, PermissionError) as error:
                read_error = f"{describe_rank()} cannot open {error.filename}"
        fingerprints, read_errors = zip(*self._all_gather_or_raise((fingerprint, read_error)), strict=True)
        read_error = next(filter(None, read_errors), None)
        if all(read_errors):
            raise FileNotFoundError(f"No rank can read the whole checkpoint: {read_error}.")
        self.tensors: Mapping[str, CheckpointTensor] = self._local
        if state_dict is not None or len(set(fingerprints)) > 1:
            self._reader = dist.get_global_rank(group, read_errors.index(None))
            self.tensors = self._broadcast_index()
            if state_dict is None and dist.get_rank() == self._reader:
                logger.warning(f"{read_error or 'The ranks see different checkpoints'}. Rank {self._reader} reads the "
                               "weights and sends them. Loading is faster if every node has the same files.")

    def __enter__(self) -> Mapping[str, CheckpointTensor]:
        return self.tensors

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None,
                 traceback: TracebackType | None) -> None:
        if error is None or self._errors.__exit__(kind, error, traceback):
            self._all_gather_or_raise(None)

    def broadcast(self, tensor: BroadcastTensor) -> torch.Tensor:
        """A collective. The tensor, whole and on the device, from the rank that reads the files."""
        values = torch.empty_like(tensor.spec, device=get_accelerator().current_device_name())
        if dist.get_rank() == self._reader:
            # The others are waiting, so the error is kept for the end.
            with self._errors:
                self._local[tensor.key].reader()(values.view(-1), 0) if values.numel() else None
        dist.broadcast(values.view(-1).view(torch.uint8), self._reader, self._group)
        return values

    def _broadcast_index(self) -> dict[str, BroadcastTensor]:
        listing = [[(local.path, key, local.spec.shape, local.spec.dtype) for key, local in self._local.items()]]
        dist.broadcast_object_list(listing, self._reader, self._group)
        return {
            key: BroadcastTensor(path, key, torch.empty(shape, dtype=dtype, device="meta"), self)
            for path, key, shape, dtype in listing[0]
        }

    def _all_gather_or_raise(self, report: object) -> list:
        """Every rank's report, unless one has an error."""
        cause = self._errors.error
        error = cause and RuntimeError(f"Loading the checkpoint failed on {describe_rank()}: {cause}")
        if error is not None:
            error.__cause__ = cause
        return all_gather_or_raise("from_pretrained", report, error=error, group=self._group)


def _load_into_memory(path: str, load_file: Callable[[str], dict]) -> dict[str, InMemoryTensor]:
    try:
        return _in_memory(path, load_file(path))
    except Exception as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _in_memory(path: str, state_dict: dict) -> dict[str, InMemoryTensor]:
    return {key: InMemoryTensor(path, key, value) for key, value in state_dict.items() if torch.is_tensor(value)}


def _fingerprint(tensors: dict[str, StoredTensor | InMemoryTensor]) -> str:
    """Nodes with different revisions of a model would otherwise each supply a part of it."""
    digest = hashlib.sha256()
    for number, (key, tensor) in enumerate(sorted(tensors.items())):
        digest.update(f"{key} {tuple(tensor.spec.shape)} {tensor.spec.dtype}".encode())
        if number % -(-len(tensors) // _SAMPLES) == 0:
            digest.update(tensor.sample())
    return digest.hexdigest()
