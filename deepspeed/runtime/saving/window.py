# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Saves and restores an unfinished accumulation window: its gradients, and how many batches it has had.

Gradients that ZeRO has reduced are saved as each rank's pieces. Those that are still local are saved as they are,
since reducing them now would round the update in another way.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed.runtime.engine_backward import per_parameter
from deepspeed.runtime.saving import by_name
from deepspeed.runtime.saving.torch_file import LazyFile
from deepspeed.runtime.zero.per_parameter.layouts import length
from deepspeed.utils import logger

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def state(engine: "DeepSpeedEngine") -> dict[str, Any]:
    """A collective. The tensors are the engine's own."""
    steps = engine.gradient_accumulation_steps()
    counts = engine.managed_gradient_accumulation() and engine._is_gradient_accumulation_boundary is None
    has_gradients = engine._engine_backward.global_step == engine.global_steps
    awaits_step = has_gradients and engine._engine_backward.micro_step == engine.micro_steps
    saved = dict(windows=engine.micro_steps // steps,
                 batches=engine.micro_steps % steps if counts else 0,
                 backwards=engine._unmanaged_backward_count,
                 awaits_step=counts and awaits_step,
                 is_complete=awaits_step and engine.is_gradient_accumulation_boundary(),
                 batch_sizes=_batch_sizes(engine),
                 replicas=replicas(engine))
    if not (saved["batches"] or has_gradients):
        return saved
    if not _is_supported(engine):
        logger.warning("With this optimizer a checkpoint cannot hold the gradients of an unfinished accumulation "
                       "window. A resume begins the window again.")
        return dict(saved, batches=0, backwards=0, awaits_step=False, is_complete=False)
    names = engine.param_names
    if (support := per_parameter(engine)) is None:
        return dict(saved, local={names[param]: grad for param in names if (grad := param.grad) is not None})
    window = support.gradients
    if (local := window.local()) is not None:
        return dict(saved, local={names[param]: grad for param, grad in local.items()})
    return dict(saved,
                pieces={
                    names[param]: (_span(engine, param).start, window.read(param))
                    for param in window.layout.places if param in window.present
                })


def fits(engine: "DeepSpeedEngine", saved: dict[str, Any]) -> bool:
    """Whether a job of as many ranks counts and keeps the window as the one that saved it did."""
    if (saved["batch_sizes"], saved["replicas"]) != (_batch_sizes(engine), replicas(engine)):
        return False
    params = {name: param for param, name in engine.param_names.items()}
    return _can_keep(engine, saved) and all(
        _span(engine, params[name]) == slice(start, start + len(piece))
        for name, (start, piece) in saved.get("pieces", {}).items())


def is_open(saved: dict[str, Any]) -> bool:
    return "local" in saved or "pieces" in saved


def at_its_start(saved: dict[str, Any]) -> dict[str, Any]:
    return dict(windows=saved["windows"])


def why_it_cannot_go_on(engine: "DeepSpeedEngine", saved: dict[str, Any]) -> str | None:
    """For an open window in a job of another shape. Its losses have been divided for the old batch size."""
    (total, at_once), (own_total, own_at_once) = saved["batch_sizes"], _batch_sizes(engine)
    if total != own_total:
        return f"its train_batch_size was {total}, and this job's is {own_total}"
    if (samples := (saved["batches"] + saved["awaits_step"] + saved["backwards"]) * at_once) % own_at_once:
        return f"it had {samples} samples, and this job takes {own_at_once} at a time"
    if not _can_keep(engine, saved):
        return "this job's ZeRO stage or optimizer keeps gradients in another way"
    if engine.mp_world_size > 1 or engine.has_moe_layers:
        return "the ranks hold different parameters"
    return None


def for_another_shape(engine: "DeepSpeedEngine", saved: dict[str, Any], shared_out: list[LazyFile],
                      every: Iterable[LazyFile]) -> dict[str, Any]:
    """This rank's part of an open window that other ranks have saved.

    Args:
        saved: one rank's window, without its gradients' values.
        shared_out: the files of those ranks that no other rank is given.
        every: those of all ranks.
    """
    at_once, own_at_once = saved["batch_sizes"][1], _batch_sizes(engine)[1]
    saved = dict(saved,
                 batches=(saved["batches"] + saved["awaits_step"]) * at_once // own_at_once,
                 backwards=saved["backwards"] * at_once // own_at_once,
                 awaits_step=False)
    params = {name: param for param, name in engine.param_names.items()}
    if "local" in saved:
        # The reduction will divide by this job's number of replicas.
        scale = replicas(engine) / saved["replicas"]
        sums = {name: torch.zeros_like(grad, device="cpu") for name, grad in saved["local"].items()}
        for file in shared_out:
            for name, grad in file.copy_of(file.state["window"]["local"]).items():
                sums[name] = sums.get(name, 0) + grad * scale
        return dict(saved, local=sums)
    spans = {name: _span(engine, params[name]) for name in saved["pieces"]}
    pieces = {
        name: torch.zeros(length(span), dtype=saved["pieces"][name][1].dtype, device="cpu")
        for name, span in spans.items()
    }
    for file in every:
        for name, (start, piece) in file.state["window"]["pieces"].items():
            low, high = max(start, (own := spans[name]).start), min(start + len(piece), own.stop)
            if low < high:
                file.read_into(pieces[name][low - own.start:high - own.start], piece[low - start:high - start])
    return dict(saved, pieces={name: (spans[name].start, piece) for name, piece in pieces.items()})


def restore(engine: "DeepSpeedEngine", saved: dict[str, Any] | None) -> None:
    """Replace the engine's window, after its loss scale has been loaded. None stands for an empty one."""
    if not _is_supported(engine):
        return
    steps = engine.gradient_accumulation_steps()
    saved = saved or dict(windows=engine.micro_steps // steps)
    engine.micro_steps = saved["windows"] * steps + saved.get("batches", 0)
    engine._unmanaged_backward_count = saved.get("backwards", 0)
    support, backward = per_parameter(engine), engine._engine_backward
    _clear(engine)
    params = {name: param for param, name in engine.param_names.items()}
    for name, grad in saved.get("local", {}).items():
        grad = grad.to(params[name].device)
        if support is None:
            params[name].grad = grad.to(params[name].dtype)
        else:
            support.gradients.set_local(params[name], grad)
    if support is not None:
        for name, (_, piece) in saved.get("pieces", {}).items():
            support.gradients.write(params[name], piece, replaces=True)
        support.gradients.show()
    if not is_open(saved):
        return
    counted, backward.global_step = engine.micro_steps, engine.global_steps
    backward.micro_step = counted if saved["awaits_step"] or saved["is_complete"] else None

    def without_step(engine: "DeepSpeedEngine") -> None:
        """The save came between backward() and step(), and the script has gone on with a forward.

        If that step was to be an update, global_steps has not counted it, so the script repeats the window.
        """
        if engine.micro_steps != counted:
            return
        if saved["is_complete"]:
            restore(engine, at_its_start(saved))
        elif saved["awaits_step"]:
            engine.micro_steps += 1

    backward.before_next_forward = without_step


def _clear(engine: "DeepSpeedEngine") -> None:
    engine._engine_backward.global_step = engine._engine_backward.before_next_forward = None
    if (support := per_parameter(engine)) is not None:
        support.gradients.clear()
    for param in engine.module.parameters():
        param.grad = None


def _is_supported(engine: "DeepSpeedEngine") -> bool:
    is_plain = not engine.zero_optimization() and not engine.pipeline_parallelism
    return by_name.has_optimizer(engine) and (is_plain or per_parameter(engine) is not None)


def _can_keep(engine: "DeepSpeedEngine", saved: dict[str, Any]) -> bool:
    support, names = per_parameter(engine), set(engine.param_names.values())
    is_local = support is None or support.gradients.store.stays_local
    return _is_supported(engine) and names.issuperset(
        saved.get("local") or saved.get("pieces", ())) and bool(is_local if "local" in saved else support)


def _batch_sizes(engine: "DeepSpeedEngine") -> tuple[int, int]:
    """The samples of all replicas in a window, and in one of its micro-steps."""
    return engine.train_batch_size(), engine.train_batch_size() // engine.gradient_accumulation_steps()


def replicas(engine: "DeepSpeedEngine") -> int:
    """How many batches the ranks train on at a time."""
    return _batch_sizes(engine)[1] // engine.train_micro_batch_size_per_gpu()


def _span(engine: "DeepSpeedEngine", param: nn.Parameter) -> slice:
    window = vars(param)["ds_gradients"]
    return slice(0, param.numel()) if window.store.is_replicated else window.layout.places[param].span
