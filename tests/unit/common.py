# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""DistributedTest: a test class whose methods run on several ranks. plugin.py connects it to pytest."""

import functools
import importlib
import os

import pytest
import torch

from unit.leftovers import call_and_reset
from unit.ranks import SHARING, SIMULATED, Ranks

BUILD_TIMEOUT = 900
# Variables, since the ranks import the test files too. The first holds the value of --share-gpu.
SHARE_GPU_VARIABLE, LAZY_OPS_VARIABLE = "DS_TEST_SHARE_GPU", "DS_TEST_LAZY_OPS"
_RANKS_ON_ONE_GPU = 8

_kept_ranks = {}


@pytest.mark.multigpu
class DistributedTest:
    """Each `test*` method runs once on every rank, with its fixtures and parameters pickled across.

    Attributes:
        world_size: the number of ranks, or a list to run with each in turn. A `world_size` marker overrides it,
            and a parameter or fixture of that name overrides both.
        backend: None takes NCCL where each rank can have a GPU, and gloo otherwise. "simulated" runs on the
            simulated device, as --simulated does for all tests that name no back end.
        init_distributed: join the process group before the test starts.
        set_device: make the rank's own device the current one before that, which not every script does.
        set_dist_env: set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as a launcher does.
        reuse_dist_env: keep the processes for the next test of the class, with what leftovers.py does not undo.
            Unlike upstream's it is on. Turn it off for tests that need a new process, or that spoil theirs.
        exec_timeout: seconds after which the ranks count as hung.
    """

    world_size = 2
    backend = None
    init_distributed = True
    set_device = True
    set_dist_env = True
    reuse_dist_env = True
    exec_timeout = int(os.environ.get("DS_UNITTEST_TIMEOUT", 120))


def choose_backend(wanted, world_size, gpu_count, require_nccl):
    enough = gpu_count >= world_size
    backend = wanted or ("nccl" if enough else "gloo")
    if not enough and (backend == "nccl" or (require_nccl and not wanted)):
        pytest.fail(f"NCCL is required, but {world_size} ranks need {world_size} GPUs and there are {gpu_count}.",
                    pytrace=False)
    return backend


def gpu_count():
    """How many ranks can run on GPUs."""
    return real_gpu_count() * (_RANKS_ON_ONE_GPU if os.environ.get(SHARE_GPU_VARIABLE) else 1)


def real_gpu_count():
    usable = torch.distributed.is_nccl_available() and os.environ.get("DS_ACCELERATOR") != "cpu"
    return torch.cuda.device_count() if usable else 0


def run_distributed(item, kwargs):
    """Run the pytest `item`, a method of a DistributedTest, at each of its world sizes."""
    test = item.instance
    marker = item.get_closest_marker("world_size")
    sizes = item.funcargs.get("world_size", marker.args[0] if marker else test.world_size)
    for size in [sizes] if isinstance(sizes, int) else sizes:
        wanted = test.backend or (SIMULATED if item.config.getoption("simulated") else None)
        backend = choose_backend(wanted, size, gpu_count(), item.config.getoption("require_nccl"))
        if backend == "nccl" and size > real_gpu_count():
            backend = SHARING[os.environ[SHARE_GPU_VARIABLE]]
        item.user_properties.append(("backend", backend))
        build_ops_once(backend)
        setup = (size, backend, test.init_distributed, test.set_dist_env, test.set_device)
        ranks = _kept_ranks.pop(setup, None) or Ranks(*setup)
        ranks.run(call_and_reset, dict(test=item.obj, kwargs=kwargs), test.exec_timeout)
        if test.reuse_dist_env:
            _kept_ranks[setup] = ranks
        else:
            ranks.close()


def close_kept_ranks():
    while _kept_ranks:
        _kept_ranks.popitem()[1].close()


def build_ops():
    from deepspeed.accelerator import get_accelerator

    for name in ("ShareMemCommBuilder", "CPUAdamBuilder"):
        builder = get_accelerator().create_op_builder(name)
        if builder is not None and builder.is_compatible():
            builder.load(verbose=False)


@functools.cache
def build_ops_once(backend):
    """Compiling takes minutes, which must not count against a test's time limit."""
    if backend == SIMULATED:
        importlib.import_module("simulated.build").library()
        return build_ops_once("gloo")
    if os.environ.get(LAZY_OPS_VARIABLE):
        return
    ranks = Ranks(1, backend, init_distributed=False, interrupt_first=True)
    try:
        ranks.run(build_ops, {}, timeout=BUILD_TIMEOUT)
    except pytest.fail.Exception as failure:
        pytest.exit(f"{failure}\nThe ops did not build.", returncode=1)
    ranks.close()


def saved_by(tmp_path_factory, size, save, timeout=DistributedTest.exec_timeout):
    """A folder that `save(folder)` has filled on that many ranks of their own."""
    folder, backend = tmp_path_factory.mktemp("saved") / "run [1]", choose_backend(None, size, gpu_count(), False)
    build_ops_once(backend)
    ranks = Ranks(size, backend, True, True)
    ranks.run(save, dict(folder=folder), timeout)
    ranks.close()
    return folder
