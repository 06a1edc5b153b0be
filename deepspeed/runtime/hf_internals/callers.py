# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the Accelerator, the Trainer and the script from whose calls DeepSpeed has been reached."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

# On an Accelerator that has been looked at: its run under sequence parallelism, or None.
RUN = "ds_replica_run"
# On TRL's arguments for online training.
GAVE_GENERATION_BATCH = "_ds_gave_generation_batch_size"
_LIBRARIES = {"accelerate", "deepspeed", "peft", "torch", "transformers", "trl", *sys.stdlib_module_names}


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _instances(frames: Iterable[FrameType], module: str, name: str, variable: str = "self") -> Iterator[Any]:
    """Reading a frame's variables makes a copy that keeps them alive, so it is done only where there is a chance."""
    kind = getattr(sys.modules.get(module), name, ())
    for frame in frames:
        if variable in frame.f_code.co_varnames[:2] and isinstance(value := frame.f_locals.get(variable), kind):
            yield value


def accelerator_in(frame: FrameType) -> Any:
    """The Accelerator whose method has come to `frame` through accelerate's own code, or None."""
    for outer in _frames(frame):
        if package_of(outer) != "accelerate":
            break
        for accelerator in _instances([outer], "accelerate.accelerator", "Accelerator"):
            return accelerator
    return None


def trainer_in(frame: FrameType) -> Any:
    """The innermost Trainer that has a method running, or None."""
    return next(_instances(_frames(frame), "transformers.trainer", "Trainer"), None)


def run_of_caller() -> Any:
    """That of the Accelerator for which an engine is being made, by its prepare or by TRL's prepare_deepspeed."""
    for frame in _frames(sys._getframe()):
        for variable in ("self", "accelerator"):
            for accelerator in _instances([frame], "accelerate.accelerator", "Accelerator", variable):
                return vars(accelerator).get(RUN)
    return None


def argument_in(frame: FrameType, name: str) -> Any:
    """The value of this name in the calls of accelerate's that have led to `frame`, or None."""
    own = itertools.takewhile(lambda outer: package_of(outer) == "accelerate", _frames(frame))
    return next(filter(None, (outer.f_locals.get(name) for outer in own)), None)


def deepspeed_config(accelerator: Any, frame: FrameType) -> dict | None:
    """The config itself, not a copy. An Accelerator that is being made has its plugin only in a variable."""
    if "state" in vars(accelerator):
        plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    else:
        plugin = argument_in(frame, "deepspeed_plugins")
    return getattr(plugin, "deepspeed_config", None)


def note_training_arguments(frame: FrameType) -> None:
    """TRL is about to work out one of two sizes from the other and the world size. Then nothing tells which."""
    for arguments in _instances(_frames(frame), "transformers.training_args", "TrainingArguments"):
        if getattr(arguments, "generation_batch_size", None) and getattr(arguments, "steps_per_generation", 0) is None:
            vars(arguments)[GAVE_GENERATION_BATCH] = True
        return


def _is_own(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def own_methods(instance: object) -> list[tuple[CodeType, dict]]:
    """The code and the globals of the methods that a script has given to a library's object."""
    values = [value for owner in (instance, *type(instance).__mro__) for value in vars(owner).values()]
    methods = (getattr(value, "__func__", value) for value in values
               if inspect.isfunction(value) or inspect.ismethod(value))
    return [(function.__code__, function.__globals__) for function in map(inspect.unwrap, methods)
            if isinstance(function, FunctionType) and _is_own(function.__globals__.get("__name__"))]


def own_callers(frame: FrameType) -> list[tuple[CodeType, dict]]:
    """The same, for the functions of the script that are running."""
    return [(outer.f_code, outer.f_globals) for outer in _frames(frame) if _is_own(outer.f_globals.get("__name__"))]


def mentions(functions: list[tuple[CodeType, dict]], words: set[str]) -> bool:
    """Whether they, or the script's functions and classes that they name, use one of `words`, also as a string."""
    pending, seen = list(functions), set()
    while pending:
        code, names = pending.pop()
        if code in seen:
            continue
        seen.add(code)
        if not words.isdisjoint((*code.co_names, *(value for value in code.co_consts if isinstance(value, str)))):
            return True
        pending += [(inner, names) for inner in code.co_consts if isinstance(inner, CodeType)]
        used = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        for value in map(names.get, used):
            pending += [(function.__code__, function.__globals__)
                        for function in (vars(value).values() if isinstance(value, type) else [value])
                        if isinstance(function, FunctionType) and _is_own(function.__globals__.get("__name__"))]
    return False
