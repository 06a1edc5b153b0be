# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Assembles the fork, then runs the release's own setup.py in the assembled tree."""

import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import setuptools

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from fork import ForkError  # noqa: E402
from fork.release import LOCAL_VERSION, PINNED  # noqa: E402
from fork.tree import Fork  # noqa: E402

TORCH = "torch>=2.6"
HUGGING_FACE = ["transformers>=4.51.3", "accelerate"]
EXTRAS = {"hf": HUGGING_FACE, "gpu": [*HUGGING_FACE, "flash-attn"]}
EDITABLE = bool({"editable_wheel", "develop"} & set(sys.argv))
setup = setuptools.setup


def setup_as_fork(**arguments: Any) -> None:
    """Stands in for setuptools.setup while the release's setup.py runs, and gives it the fork's metadata."""
    arguments["extras_require"].update(EXTRAS)
    arguments["install_requires"] = [
        TORCH if requirement.startswith("torch>") else requirement for requirement in arguments["install_requires"]
    ]
    # The release's contacts do not maintain this fork.
    for key in ("author_email", "url", "project_urls", "classifiers"):
        del arguments[key]
    arguments.update(
        description="An independent fork of DeepSpeed for long-sequence fine-tuning with ZeRO-3 and Ulysses",
        long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
        python_requires=">=3.10")
    if EDITABLE:
        # Asks for a plain path entry. With setuptools' import finder, Python started in the repository would take
        # our deepspeed/ folder for the package. Not for wheels, which it would strip of the C++ sources.
        arguments["package_dir"] = {"": "."}
    setup(**arguments)


def build(fork: Fork) -> None:
    """Assemble the tree, and run its setup.py with this process's arguments."""
    try:
        fork.assemble()
    except ForkError as error:
        sys.exit(f"error: {error}")
    os.environ["DS_BUILD_STRING"] = LOCAL_VERSION
    sys.path.insert(0, str(fork.tree))
    start = os.getcwd()
    os.chdir(fork.tree)
    # By hand, since deepspeed.utils.patching cannot be imported before the package is built.
    vars(setuptools)["setup"] = setup_as_fork
    try:
        runpy.run_path("setup.py", run_name="__main__")
    finally:
        vars(setuptools)["setup"] = setup
        os.chdir(start)


if "sdist" in sys.argv:
    # A source archive holds the repository, and is assembled when it is installed.
    setup(name="deepspeed", version=PINNED.version + LOCAL_VERSION, packages=[])
elif EDITABLE:
    build(Fork(ROOT))
else:
    # A fresh tree, so that neither unexported edits nor ops compiled earlier get into the wheel.
    with tempfile.TemporaryDirectory() as scratch:
        build(Fork(ROOT, tree=Path(scratch)))
