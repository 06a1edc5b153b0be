# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import os
from pathlib import Path

from fork.tree import Fork

pytest_plugins = ["unit.plugin", "pytester"]

# Tests download no model.
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_sessionstart():
    # An editable install runs build/tree, which would otherwise lag behind the repository.
    fork = Fork(Path(__file__).resolve().parent.parent)
    if fork.tree.exists():
        fork.assemble()
