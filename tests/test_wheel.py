# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The wheel is a whole distribution. check_install.sh goes on to compile and launch from it."""

import email
import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_the_wheel_works_outside_the_checkout(tmp_path):
    # The hook that pip calls. pip itself would run setup.py once more, for the metadata.
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=ROOT, check=True)
    [path] = tmp_path.glob("deepspeed-0.20.3+longseq.1-*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    metadata = email.message_from_bytes((tmp_path / "site/deepspeed-0.20.3+longseq.1.dist-info/METADATA").read_bytes())

    assert metadata["Requires-Python"] == ">=3.10"
    requirements = set(metadata.get_all("Requires-Dist"))
    assert {'accelerate; extra == "hf"', 'flash-attn; extra == "gpu"', "torch>=2.6"} <= requirements
    assert "torch==2.6.0" in (ROOT / "requirements/versions/oldest.in").read_text().split()
    assert {
        "deepspeed/ops/csrc/adam/cpu_adam.cpp", "deepspeed/ops/op_builder/cpu/comm.py",
        "deepspeed-0.20.3+longseq.1.data/scripts/ds_report", "deepspeed-0.20.3+longseq.1.data/scripts/ds_verify",
        "deepspeed-0.20.3+longseq.1.data/scripts/ds_plan"
    } <= names
    assert not [name for name in names if name.endswith(".hunks") or not name.startswith("deepspeed")]

    script = "import deepspeed; print(deepspeed.__version__, deepspeed.sequence_parallel_loss.__code__.co_filename)"
    output = subprocess.check_output([sys.executable, "-c", script],
                                     cwd=tmp_path,
                                     env=dict(os.environ, PYTHONPATH=str(tmp_path / "site")),
                                     text=True)
    assert f"0.20.3+longseq.1 {tmp_path / 'site'}" in output
