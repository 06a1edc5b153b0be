# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import logging
from contextlib import contextmanager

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
