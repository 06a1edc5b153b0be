# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Compiles device.cpp. torch's own loader would also load it, and leaves its lock behind when a rank is killed."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")
FOLDER = Path(__file__).resolve().parents[2] / "build" / "simulated"


def library():
    """The path of the library for this source and this torch, which is compiled if it is missing."""
    path = FOLDER / f"{torch.__version__}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.so"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with open(FOLDER / "lock", "w") as lock:
            # One of several pytest processes compiles. The system frees this lock when its holder is killed.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile(path)
    return path


def _compile(path):
    home, partial = Path(torch.__file__).parent, path.with_suffix(f".{os.getpid()}")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", partial]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}", f"-I{home / 'include'}"]
    subprocess.run([*command, f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"], check=True)
    partial.replace(path)
