# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Turns SIGTERM into a request to stop, which the engine answers at its next optimizer step."""

import os
import signal
import threading
from types import FrameType

import torch
from torch.utils.data._utils import signal_handling

from deepspeed.runtime.config_values import DeepSpeedConfigError
from deepspeed.utils.patching import Patch

EXIT_STATUS = 128 + signal.SIGTERM


class StopRequest:
    """It handles SIGTERM until `remove()`, and passes it on to a handler that the script had set.

    Raises:
        DeepSpeedConfigError: outside the main thread.
    """

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise DeepSpeedConfigError("checkpoint.sigterm_dir needs deepspeed.initialize to run in the main thread, "
                                       "the only one that can handle a signal.")
        self.has_come, self._is_active = False, True
        self._earlier = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        # Libraries in C need not expect their system calls to be interrupted.
        signal.siginterrupt(signal.SIGTERM, False)
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A pool ends its workers with SIGTERM, so they must not inherit the handler."""
        if self._is_active and hasattr(signal, "sigwaitinfo"):
            Patch(signal_handling, _set_worker_signal_handlers=_outlive_sigterm).install()
        self.remove()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if callable(self._earlier):
            self._earlier(number, frame)
        elif not self._is_active and self._earlier is signal.SIG_DFL and signal.getsignal(number) == self._handle:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def remove(self) -> None:
        self._is_active = False
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._earlier)


def _outlive_sigterm() -> None:
    """In a DataLoader's worker. torchrun and Slurm signal it too, and its rank would raise before it has saved."""

    def exit_when_the_rank_says() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    torch._C._set_worker_signal_handlers()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_when_the_rank_says, daemon=True).start()
