# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A lock for JIT builds that outlives no builder.

torch's is a file that only its maker removes, so after a kill every later build waits for it forever. This is the same
file, and so works beside other users of torch. Its holder keeps touching it.
"""

import importlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HEARTBEAT_SECONDS = 1.0
# For how long a lock must be seen unchanged. A builder on another node that has no heartbeat shows no sign of life.
QUIET_SECONDS = 10.0
QUIET_SECONDS_UNSEEN_BUILDER = 900.0

_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "f2fs", "apfs", "NTFS")


@contextmanager
def recovering_from_killed_builds() -> Iterator[None]:
    """Decorates torch.utils.cpp_extension.load. A torch that locks in another way is left to it."""
    # Here, since setup.py imports this module before deepspeed can be imported.
    from deepspeed.utils.patching import Patch

    with Patch(importlib.import_module("torch.utils.cpp_extension"), FileBaton=BuildLock):
        yield


class BuildLock:
    """Has the interface of torch's FileBaton."""

    def __init__(self, path: str, *_: object, **__: object) -> None:
        self._path = Path(path)
        self._released = threading.Event()

    def try_acquire(self) -> bool:
        """Always succeeds, in the end. After another's build this one has nothing to do, unless that was cut short."""
        while True:
            try:
                self._file = open(self._path, "x")
            except FileExistsError:
                self._wait_for_holder()
            else:
                with suppress(OSError):
                    print(socket.gethostname(), os.getpid(), file=self._file, flush=True)
                threading.Thread(target=self._beat, daemon=True).start()
                return True

    def release(self) -> None:
        """Stop the heartbeat and remove the lock."""
        self._released.set()
        with suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._path)

    def _wait_for_holder(self) -> None:
        seen, since, said = self._state(), time.monotonic(), False
        while (state := self._state()) is not None:
            if state != seen:
                seen, since = state, time.monotonic()
            quiet = time.monotonic() - since
            if quiet > QUIET_SECONDS:
                _, changed, has_heartbeat = state
                quiet = max(quiet, time.time() - changed / 1e9)
                would_be_seen = has_heartbeat or not _is_on_a_network(self._path)
                if (would_be_seen or quiet > QUIET_SECONDS_UNSEEN_BUILDER) and not _is_in_use(self._path):
                    return self._break(state)
                if not said:
                    print(f"Waiting for the build that holds {self._path}. If none runs, delete it.", file=sys.stderr)
                    said = True
                time.sleep(HEARTBEAT_SECONDS)
            time.sleep(HEARTBEAT_SECONDS / 10)

    def _state(self) -> tuple[int, int, bool] | None:
        # NFS refreshes a file's attributes only when it is opened.
        try:
            with open(self._path) as file:
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size > 0

    def _break(self, state: tuple) -> None:
        """Many ranks come to this at once. A late one must not remove the lock that an early one has made since."""
        with open(self._path.with_name("lock.breaking"), "a") as turn:
            with suppress(ImportError, OSError):
                fcntl = importlib.import_module("fcntl")
                fcntl.flock(turn, fcntl.LOCK_EX)
            if self._state() == state:
                print(f"Removing {self._path}, which a killed build has left behind.", file=sys.stderr)
                self._path.unlink(missing_ok=True)


def _is_in_use(lock: Path) -> bool:
    """By its maker, or by the compiler, which may have outlived that."""
    psutil = importlib.import_module("psutil")
    lock = lock.resolve()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.name() == "ninja" and Path(process.cwd()) == lock.parent:
                return True
            if any(Path(file.path) == lock for file in process.open_files()) and process.pid != os.getpid():
                return True
    return False


def _is_on_a_network(path: Path) -> bool:
    mounts = importlib.import_module("psutil").disk_partitions(all=True)
    above = [mount for mount in mounts if path.resolve().is_relative_to(mount.mountpoint)]
    return not above or max(reversed(above), key=lambda mount: len(mount.mountpoint)).fstype not in _LOCAL_FILE_SYSTEMS
