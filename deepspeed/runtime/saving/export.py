# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""engine.save_pretrained and engine.save_16bit_model. Rank 0 writes."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import deepspeed
from deepspeed import comm as dist
from deepspeed.comm import waiting
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.comm.errors import FirstError, agree, propagate_errors
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointCommitInfo
from deepspeed.runtime.hf_internals import adapters, saving
from deepspeed.runtime.saving import checkpoints, files, folders
from deepspeed.runtime.saving.safetensors_file import SafetensorsFile, ShardedFiles, header_bytes
from deepspeed.runtime.saving.weights import ComputedWeight, Weight, is_sharded
from deepspeed.runtime.zero.empty_saves import placeholders_are_meant

_WHAT = "save_pretrained"
# The last three change nothing here. A script may pass them as it would to the model's own method.
_KNOWN = ("max_shard_size", "save_original_format", "is_main_process", "save_function", "safe_serialization")


def save_pretrained(engine: Any, folder: str | os.PathLike, args: tuple, options: dict) -> None:
    """What this cannot take goes to the model's own method, as in 0.20.3, if that would write whole weights."""
    model = getattr(engine.module, "_orig_mod", engine.module)
    merge_adapter, sharded = options.pop("merge_adapter", False), any(map(is_sharded, model.parameters()))
    others = [*args, *(key for key in options if key not in _KNOWN)]
    if not options.get("safe_serialization", True):
        others.append("safe_serialization")
    needs_us = sharded or merge_adapter or (not others and saving.is_exportable(model))
    if hasattr(model, "save_pretrained") and ("state_dict" in options or not needs_us):
        return model.save_pretrained(folder, *args, **options)
    if others:
        raise TypeError(f"engine.save_pretrained cannot pass {others} on for a sharded or merged model. It takes "
                        "max_shard_size, merge_adapter and save_original_format.")
    if max(engine.mp_world_size, engine.autotp_size()) > 1 or engine.pipeline_parallelism or engine.has_moe_layers:
        raise NotImplementedError("engine.save_pretrained does not join tensor-, pipeline- or expert-parallel models. "
                                  "Call save_checkpoint, and convert that with ds_to_universal.")
    max_bytes = _bytes(options.get("max_shard_size", "5GB"))
    original_format = options.get("save_original_format", True)
    with _saving(engine, _WHAT, sharded), _staged(Path(folder)) as (stage, errors):
        if merge_adapter and not adapters.has_adapter(model):
            raise ValueError("merge_adapter=True needs a model with a peft adapter.")
        if adapters.has_adapter(model) and not merge_adapter:
            _save_adapter(model, stage, Path(folder), sharded, errors)
        else:
            _save_model(model, stage, Path(folder), max_bytes, original_format, errors)


def save_weights_file(engine: Any, folder: str, name: str, exclude_frozen_parameters: bool) -> None:
    path, stage_3 = Path(folder, name), engine.zero_optimization_partition_weights()
    temporary, is_writer = path.with_name(f".{path.name}.saving"), dist.get_rank() == 0
    with _saving(engine, "save_16bit_model", stage_3):
        errors = FirstError()
        try:
            if path.suffix == ".safetensors":
                _write_safetensors(engine, temporary, exclude_frozen_parameters, errors)
            else:
                checkpoints.prepare(engine)
                # A checkpoint engine of the user's own may write somewhere that cannot be renamed from here.
                is_local = type(engine.checkpoint_engine).__module__.startswith("deepspeed.")
                _write_pickle(engine, folder, temporary if is_local else path, exclude_frozen_parameters, errors)
            errors.raise_it()
            if is_writer and temporary.exists():
                files.move(temporary, path)
        finally:
            if is_writer:
                with suppress(OSError):
                    temporary.unlink()


@contextmanager
def _saving(engine: Any, what: str, sharded: bool) -> Iterator[None]:
    """A model that is not sharded may also be saved by rank 0 alone."""
    if not sharded:
        with waiting.working(), StoreBarrier(f"{what} at step {engine.global_steps}").led_by_first_rank():
            yield
        return
    checkpoints.wait_for_all_ranks(what)
    if engine._unfilled_guard is not None:
        engine._unfilled_guard.check()
    with waiting.working(), propagate_errors(what), placeholders_are_meant():
        yield


@contextmanager
def _staged(folder: Path) -> Iterator[tuple[Path, FirstError]]:
    stage, errors = folder / ".saving", FirstError()
    if dist.get_rank() == 0:
        with errors:
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir(parents=True)
    try:
        yield stage, errors
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(stage, ignore_errors=True)


def _save_adapter(model: Any, stage: Path, folder: Path, sharded: bool, errors: FirstError) -> None:
    """peft decides what an adapter's file holds, and how, so it gets the adapter whole."""
    names: list[str] = []
    if sharded:
        if dist.get_rank() == 0:
            errors.raise_it()
            names = adapters.saved_parameters(model)
        names = agree(_WHAT, names)[0]
    params = dict(model.named_parameters())
    with deepspeed.zero.GatheredParameters([params[name] for name in names if is_sharded(params[name])]):
        if dist.get_rank() == 0:
            with errors, files.naming(folder, "write"):
                errors.raise_it()
                if (folder / "README.md").is_file():
                    # peft updates the model card that it finds.
                    shutil.copy(folder / "README.md", stage)
                type(model).save_pretrained(model, stage)
                folders.publish_adapter(stage, folder)
        elif sharded:
            adapters.keep_in_step(model)
        if sharded:
            # Leaving this context may be a collective.
            waiting.for_rank_0(_WHAT)
    errors.raise_it()


def _save_model(model: Any, stage: Path, folder: Path, max_bytes: int, original_format: bool,
                errors: FirstError) -> None:
    is_writer, merging = dist.get_rank() == 0, adapters.has_adapter(model)
    model = adapters.base_model(model)
    weights, untied = _merged_weights(model, errors) if merging else (_weights(model), False)
    outlines = {name: weight.outline for name, weight in weights.items()}
    tensors = {name: weight if untied else getattr(weight, "tensor", weight) for name, weight in weights.items()}
    for name in saving.left_out(model, tensors):
        del weights[name]
    plan = saving.Conversions(model, outlines, list(weights), original_format)
    if is_writer and errors.error is None:
        with errors, files.naming(folder, "write"):
            if (folder / folders.ADAPTER_CONFIG).exists():
                raise FileExistsError(f"{folder} holds an adapter, which from_pretrained would apply on top of this "
                                      "model. Save to another folder.")
            saving.save_configs(model, stage, untied)
    # A conversion can make hundreds of tensors of one.
    out = ShardedFiles(stage, max_bytes, room=min(1 << 20, header_bytes(list(weights)) * (64 if plan.groups else 2)))
    _stream(weights, plan.renamed, plan.groups, plan.convert, out, errors)
    errors.raise_it()
    if is_writer:
        folders.publish_model(stage, folder, out.files)


def _weights(model: Any) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    return {_uncompiled(name): Weight(tensor) for name, tensor in state.items() if torch.is_tensor(tensor)}


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _merged_weights(model: Any, errors: FirstError) -> tuple[dict[str, Any], bool]:
    """The weights as merge_and_unload would leave them, and whether a tied pair parts, which unties them all."""
    wrappers = {_uncompiled(prefix): modules for prefix, *modules in adapters.wrappers(model)}
    weights, untied = {}, False
    for name, weight in _weights(model).items():
        if wrappers.keys().isdisjoint(itertools.accumulate(f"{part}." for part in name.split("."))):
            weights[name] = weight
    for prefix, (wrapper, inner) in wrappers.items():
        for key, weight in _weights(inner).items():
            weights[prefix + key] = ComputedWeight(weight.outline, key, wrapper, adapters.merged_state, errors)
            untied = untied or saving.is_tied(model, prefix + key)
    return weights, untied


def _stream(weights: dict[str, Any], renamed: dict[str, str], groups: list[list[str]], convert: Callable | None,
            out: Any, errors: FirstError) -> None:
    """Rank 0 goes on receiving after an error, since the others go on sending."""
    is_writer = dist.get_rank() == 0
    units = [*([name] for name in renamed), *groups]
    # Wide types first, so that every tensor is aligned.
    units.sort(key=lambda names: -weights[names[0]].outline.element_size())
    total = sum(weight.outline.nbytes for weight in weights.values())

    def attempt(function: Callable, *args: Any) -> None:
        if is_writer and errors.error is None:
            with errors:
                function(*args)

    def write_converted(wholes: dict) -> None:
        assert convert is not None
        for key, tensor in convert(wholes).items():
            out.begin(key, tensor)
            out.write(0, tensor)

    with tqdm(total=total,
              desc="Saving weights",
              unit="B",
              unit_scale=True,
              **({} if is_writer else dict(disable=True))) as progress:
        for names in units:
            if names[0] in renamed:
                attempt(lambda name: out.begin(renamed[name], weights[name].outline), names[0])
                for start, piece in weights[names[0]].pieces():
                    attempt(lambda *piece: out.write(*piece), start, piece)
                piece = None
            else:
                attempt(write_converted, {name: weights[name].whole() for name in names})
            progress.update(sum(weights[name].outline.nbytes for name in names))
    attempt(lambda: out.close())


def _write_safetensors(engine: Any, path: Path, exclude_frozen: bool, errors: FirstError) -> None:
    if engine.zero_optimization_partition_weights() and engine.autotp_size() > 1:
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen) or {}
    else:
        state = engine.module_state_dict(keep_vars=True, exclude_frozen_parameters=exclude_frozen)
    weights = {name: Weight(tensor) for name, tensor in state.items() if torch.is_tensor(tensor)}
    out = None
    if dist.get_rank() == 0:
        with errors:
            path.parent.mkdir(parents=True, exist_ok=True)
            out = SafetensorsFile(path, header_bytes(list(weights)))
    _stream(weights, {name: name for name in weights}, [], None, out, errors)


def _write_pickle(engine: Any, folder: str, path: Path, exclude_frozen: bool, errors: FirstError) -> None:
    writer = engine.checkpoint_engine
    if engine.zero_optimization_partition_weights():
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=exclude_frozen)
    else:
        state = engine.module_state_dict(exclude_frozen_parameters=exclude_frozen)
    info = CheckpointCommitInfo(tag=f"global_step{engine.global_steps}", save_dir=folder, save_latest=False)
    writer.create(info)
    if dist.get_rank() == 0:
        with errors, files.naming(path, "write"):
            writer.makedirs(folder, exist_ok=True)
            writer.save(state, str(path))
    writer.commit(info)


def _bytes(size: int | str) -> int:
    units = dict(KB=10**3, MB=10**6, GB=10**9, TB=10**12, KIB=2**10, MIB=2**20, GIB=2**30, TIB=2**40, B=1)
    text = str(size).strip().upper()
    unit = next((unit for unit in units if text.endswith(unit)), "")
    with suppress(ValueError):
        if (count := int(float(text.removesuffix(unit)) * units.get(unit, 1))) > 0:
            return count
    raise ValueError(f'max_shard_size is {size!r}. Give a number of bytes, or text such as "5GB".')
