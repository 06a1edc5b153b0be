# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What a run needs to go on as if it had not stopped, in a file for each rank that 0.20.3 does not look at.

It holds the random state, the accumulation window, autocast's loss scale and the training loader's position.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from deepspeed import comm as dist
from deepspeed.comm import errors
from deepspeed.runtime.saving import random_state, window
from deepspeed.runtime.saving.torch_file import LazyFile
from deepspeed.runtime.zero.utils import ZeRORuntimeException

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class LoaderProgress(Protocol):
    """Where training stands in the loaders that the engine has made."""

    def state(self) -> dict[str, Any]:
        """This rank's. It has the key "position" if a run that loads it will go on in the middle of an epoch."""

    def restore(self, state: dict[str, Any] | None, shared_out: list[dict[str, Any]]) -> None:
        """`shared_out` are the states of the ranks that saved, each given to one rank of this job."""

    def begin_window_again(self, unless_stepped: bool) -> None:
        """After `restore`: go back to the first batch of the window, perhaps only if no step() comes before it."""


def path_of(folder: str | Path, rank: int | str) -> Path:
    return Path(folder, f"progress_rank_{rank}.pt")


def state(engine: "DeepSpeedEngine", loader: LoaderProgress | None, global_steps: object) -> dict[str, Any]:
    """A collective. `global_steps` is what the model_states files say."""
    scaler = _autocast_scaler(engine)
    return dict(world_size=dist.get_world_size(),
                global_steps=global_steps,
                random=random_state.get(),
                window=window.state(engine),
                scaler=scaler and scaler.state_dict(),
                loader=loader and loader.state())


def read(operation: str, engine: "DeepSpeedEngine", loader: LoaderProgress | None, folder: Path, global_steps: object,
         open_file: Callable[[Path], LazyFile]) -> Callable[[], None]:
    """Returns what restores it, once the optimizer has been loaded. A collective that changes nothing.

    Raises:
        ZeRORuntimeException: some ranks' files are missing, or a window is open that this job cannot finish.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    own = path_of(folder, rank)
    found = own if own.is_file() else next(folder.glob(path_of("", "*").name), None)
    first = found and open_file(found).state
    # An earlier version leaves them behind when it saves over the tag.
    saved_size = first["world_size"] if first and first["global_steps"] == global_steps else None
    if (saved_size := next(filter(None, errors.all_gather_or_raise(operation, saved_size)), None)) is None:
        return functools.partial(_restore, engine, loader, {}, [], False)

    def file_of(rank: int) -> LazyFile:
        if not (path := path_of(folder, rank)).is_file():
            raise ZeRORuntimeException(f"{path} is missing. Put it there, or delete the other ranks' too, to go on "
                                       "without the random state, the loader's position and unfinished gradients.")
        return open_file(path)

    def part(rank: int, key: str) -> Any:
        return file_of(rank).copy_of(file_of(rank).state[key])

    own_rank, shared_out = rank % saved_size, range(rank, saved_size, size)
    saved = {key: part(own_rank, key) for key in ("random", "scaler", "loader")}
    outline, begins_again = file_of(own_rank).state["window"], False
    if saved_size != size or outline["replicas"] != window.replicas(engine):
        report = rank, (random_state.digests(random_state.get()), random_state.digests(saved["random"]))
        saved["random"] = random_state.for_another_shape(rank, dict(errors.all_gather_or_raise(operation, report)),
                                                         lambda other: part(other % saved_size, "random"))
    fits = not window.is_open(outline) or (saved_size == size and window.fits(engine, outline))
    if all(errors.all_gather_or_raise(operation, fits)):
        saved["window"] = part(own_rank, "window")
    elif begins_again := outline["is_complete"] or (loader is not None and "position" in (saved["loader"] or ())):
        saved["window"] = window.at_its_start(outline)
    elif reason := window.why_it_cannot_go_on(engine, outline):
        raise ZeRORuntimeException(
            f"{folder} was saved in the middle of an accumulation window, which cannot be finished: {reason}. Load it "
            f"with the ranks and the config that saved it, or delete {path_of('', '*')} to drop those gradients.")
    else:
        saved["window"] = window.for_another_shape(engine, outline, list(map(file_of, shared_out)),
                                                   map(file_of, range(saved_size)))
    loaders = [saved["loader"] if other == own_rank else part(other, "loader") for other in shared_out]
    return functools.partial(_restore, engine, loader, saved, loaders, begins_again)


def _restore(engine: "DeepSpeedEngine", loader: LoaderProgress | None, saved: dict[str, Any], loaders: list[dict],
             begins_again: bool) -> None:
    if saved.get("scaler") and (scaler := _autocast_scaler(engine)) is not None:
        scaler.load_state_dict(saved["scaler"])
    window.restore(engine, saved.get("window"))
    if loader is not None:
        loader.restore(saved.get("loader"), loaders)
        if begins_again or saved.get("window", {}).get("is_complete"):
            loader.begin_window_again(unless_stepped=not begins_again)
    random_state.restore(saved.get("random", {}))


def _autocast_scaler(engine: "DeepSpeedEngine") -> Any:
    return getattr(engine.optimizer, "torch_autocast_gradscaler", None) or engine.torch_autocast_z0_gradscaler
