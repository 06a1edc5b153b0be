# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What `import deepspeed` leaves for later. benchmarks/import_time.py has the time."""

import subprocess
import sys


def test_it_imports_neither_dynamo_nor_transformers():
    script = "import sys, deepspeed; print('loaded:', *{'torch._dynamo', 'transformers'} & sys.modules.keys())"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-1] == "loaded:"
