# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Counts a job's data-parallel replicas, and checks the three batch sizes against that count."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from deepspeed import comm as dist
from deepspeed.comm.world import find_world

from .config_values import DeepSpeedConfigError, is_count
from .constants import GRADIENT_ACCUMULATION_STEPS, TRAIN_BATCH_SIZE, TRAIN_MICRO_BATCH_SIZE_PER_GPU

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from .config import DeepSpeedConfig

BATCH_KEYS = (TRAIN_BATCH_SIZE, TRAIN_MICRO_BATCH_SIZE_PER_GPU, GRADIENT_ACCUMULATION_STEPS)


class BatchSizeError(DeepSpeedConfigError, AssertionError, ValueError):
    """Sizes that do not fit each other. Callers catch this as AssertionError and as ValueError too."""


class Replicas(NamedTuple):
    """A data-parallel size, with where it came from for error messages."""
    size: int
    origin: str
    # Whether an mpu, a mesh or the config said how the world is split.
    declared: bool
    group_size: int = 1


def count_replicas(config: dict, mpu: object = None, mesh_device: "DeviceMesh | None" = None) -> Replicas:
    """The number of model replicas that train on different samples. It needs no process group, and sends nothing.

    Args:
        mpu: a module or object with any of Megatron's get_*_world_size functions.
        mesh_device: a mesh with a "sequence_parallel" dimension.

    Raises:
        BatchSizeError: the sequence-parallel sizes differ, or do not fit the world.
    """
    world = find_world()
    if world is None:
        return Replicas(1, "there is no process group and no launcher", False)
    ranks = f"{world.size} ranks in {world.source}"

    stated = {
        "the mpu": _ask(mpu, "get_sequence_parallel_world_size"),
        "the device mesh": mesh_device and dist.get_world_size(mesh_device.get_group(mesh_dim="sequence_parallel")),
        "sequence_parallel_size in the config": positive_integer(config, "sequence_parallel_size"),
        "sequence_parallel.size in the config": positive_integer(config, "sequence_parallel.size"),
    }
    sp_sizes = {source: size for source, size in stated.items() if size}
    if len(set(sp_sizes.values())) > 1:
        claims = " and ".join(f"{source} says {size}" for source, size in sp_sizes.items())
        raise BatchSizeError(f"The sequence-parallel size is given twice: {claims}. Make them equal.")
    source, sp_size = next(iter(sp_sizes.items()), ("", 1))
    if world.size % sp_size:
        raise BatchSizeError(f"The sequence-parallel size {sp_size}, from {source}, does not divide the {ranks}. "
                             f"Use one of {_divisors(world.size)}, or launch a multiple of {sp_size} ranks.")

    if count := _ask(mpu, "get_data_parallel_world_size"):
        return Replicas(count, "the mpu's get_data_parallel_world_size()", True)
    if not sp_sizes:
        return Replicas(world.size, f"one for each of the {ranks}", False)
    count, origin = world.size // sp_size, f"{ranks} / sequence-parallel size {sp_size} from {source}"
    if (dp_size := positive_integer(config, "data_parallel_size")) not in (None, count):
        raise BatchSizeError(f"data_parallel_size is {dp_size} in the config, but {origin} is {count}. "
                             f"Set it to {count}.")
    return Replicas(count, origin, True, positive_integer(config, "sequence_parallel.size") or 1)


def resolve_batch_sizes(config: dict, replicas: Replicas, *, provisional: bool) -> int:
    """Make the batch sizes in `config` integers, check them, and return the replica count that they fit.

    Args:
        provisional: the job is still being set up. Sizes may be missing, and an mpu that is yet to come may split
            the world, so only sizes that no split would fit are refused.

    Raises:
        BatchSizeError: with the values that would fit.
    """
    sizes = {key: size for key in BATCH_KEYS if (size := positive_integer(config, key))}
    if provisional and TRAIN_BATCH_SIZE not in sizes:
        sizes.setdefault(TRAIN_MICRO_BATCH_SIZE_PER_GPU, 1)
    config.update(sizes)
    total = sizes.pop(TRAIN_BATCH_SIZE, None)
    if total is None:
        return replicas.size
    per_replica = math.prod(sizes.values())
    if provisional and replicas.declared and len(
            sizes) == 2 and total == per_replica * replicas.size * replicas.group_size:
        # Trainer fills in "auto" for a batch on every rank, and that is put right only once the Trainer exists.
        config[TRAIN_BATCH_SIZE] = total = per_replica * replicas.size
    for count in reversed(_divisors(replicas.size)) if provisional and not replicas.declared else [replicas.size]:
        if total == per_replica * count or (len(sizes) < 2 and total % (per_replica * count) == 0):
            return count
    raise BatchSizeError(_mismatch(total, sizes, replicas))


def check_batch_attributes(config: "DeepSpeedConfig") -> None:
    """For code that sets the sizes on a DeepSpeedConfig, and has it work out the others again."""
    sizes = {key: getattr(config, key) for key in BATCH_KEYS}
    resolve_batch_sizes(sizes, Replicas(config.world_size, "the config's world_size", True), provisional=False)


def _mismatch(total: int, factors: dict[str, int], replicas: Replicas) -> str:
    step = math.prod(factors.values()) * replicas.size
    if len(factors) == 2:
        totals = [step]
    else:
        totals = [multiple * step for multiple in (total // step, total // step + 1) if multiple]
    fixes = [f"{TRAIN_BATCH_SIZE}={size}" for size in totals]
    fixes += [f"{key}={total * size // step}" for key, size in factors.items() if total * size % step == 0]
    product = " * ".join(str(factors.get(key, "any whole number")) for key in BATCH_KEYS[1:])
    given = ", ".join(f"{key}={size}" for key, size in {TRAIN_BATCH_SIZE: total, **factors}.items())
    return (f"{TRAIN_BATCH_SIZE} must be {' * '.join(BATCH_KEYS[1:])} * replicas, but {total} != {product} * "
            f"{replicas.size}. The config gives {given}. The replica count is {replicas.size}: {replicas.origin}. "
            f"Set {' or '.join(fixes)}, or leave {TRAIN_BATCH_SIZE} out.")


def positive_integer(config: dict, key: str) -> int | None:
    """The value of `key`, which may have dots, or None if it is absent. Raises BatchSizeError if it is no count."""
    value: Any = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if value is None:
        return None
    if not is_count(value):
        raise BatchSizeError(f"{key} is {value!r} in the config. It must be a whole number of at least 1.")
    return int(value)


def _ask(mpu: object, question: str) -> int | None:
    """An mpu answers only some questions, and none before its groups exist."""
    try:
        return getattr(mpu, question)()
    except (AssertionError, AttributeError, RuntimeError):
        return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
