# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import logging
from contextlib import contextmanager

import accelerate

from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger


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


def let_accelerate_see_the_ranks():
    """Under DeepSpeed on CPUs, accelerate takes each rank for a job of its own. Call it inside a rank."""
    if get_accelerator().device_name() == "cpu":
        accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
