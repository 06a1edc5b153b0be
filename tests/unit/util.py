# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import logging
from contextlib import contextmanager
from unittest import mock

import accelerate
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import logger
from unit.oracle import VOCABULARY


@contextmanager
def logged_warnings():
    """Collects DeepSpeed's warnings. Unlike caplog, it works inside a rank."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


@contextmanager
def fp16_on_any_cpu():
    """DeepSpeed refuses fp16 on CPUs without fast kernels for it. Slow ones will do for a test."""
    with mock.patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
        yield


def ensure_mpu():
    """Sequence-parallel groups of two, unless an earlier test has left them in these ranks."""
    if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is None:
        parallel_state_sp.initialize_sequence_parallel(2)


def let_accelerate_see_the_ranks():
    """Under DeepSpeed on CPUs, accelerate takes each rank for a job of its own. Call it inside a rank."""
    if get_accelerator().device_name() == "cpu":
        accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)


class RecordOps(TorchDispatchMode):

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


class TensorsMade(TorchDispatchMode):
    """Lists each operator that runs, in forward and backward, with the shape of each result that has new memory."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.made += [(func.name(), tuple(leaf.shape)) for leaf in tree_leaves(result)
                          if torch.is_tensor(leaf) and not leaf.is_meta]
        return result

    def most_rows(self, width):
        """The most vectors of this width in one tensor that is not shaped like a tiny model's weight."""
        shapes = [shape for _, shape in self.made if shape[-1:] == (width, ) and shape[-2:-1] not in ((32, ), (8, ))]
        return max(torch.Size(shape[:-1]).numel() for shape in shapes)

    def most_logits(self):
        return self.most_rows(VOCABULARY)
