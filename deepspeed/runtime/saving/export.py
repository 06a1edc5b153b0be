# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""engine.save_pretrained and engine.save_16bit_model. Rank 0 writes."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from tqdm import tqdm

import deepspeed
from deepspeed import comm as dist
from deepspeed.comm import host_sync
from deepspeed.comm.errors import DeferredError, all_gather_or_raise, propagate_errors
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointCommitInfo
from deepspeed.runtime.hf_internals import peft_models, saving
from deepspeed.runtime.saving import checkpoints, files, publishing
from deepspeed.runtime.saving.safetensors_file import SafetensorsFile, ShardedFiles, header_bytes
from deepspeed.runtime.saving.weights import ComputedWeight, Weight, is_sharded
from deepspeed.runtime.zero.editing.save_guard import allow_placeholders

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

    from deepspeed import DeepSpeedEngine

_OPERATION = "save_pretrained"
# The last three change nothing here. A script may pass them as it would to the model's own method.
_KNOWN = ("max_shard_size", "save_original_format", "is_main_process", "save_function", "safe_serialization")


def save_pretrained(engine: "DeepSpeedEngine",
                    folder: str | os.PathLike,
                    args: tuple,
                    options: dict,
                    *,
                    single_name: bool = False) -> None:
    """Write a Hugging Face folder. A collective if the model is sharded; otherwise rank 0 may call it alone.

    What this cannot take goes to the model's own method, as in 0.20.3, if that would write whole weights.

    Args:
        args, options: the other arguments of engine.save_pretrained.
        single_name: weights that fit one file go to model.safetensors, with no index.

    Raises:
        TypeError: an argument cannot be passed on for a sharded or merged model.
        ValueError: max_shard_size is no size, or merge_adapter has nothing to merge.
        NotImplementedError: the model is tensor-, pipeline- or expert-parallel, or quantized.
        FileExistsError: the folder holds an adapter.
    """
    model = getattr(engine.module, "_orig_mod", engine.module)
    merge_adapter, sharded = options.pop("merge_adapter", False), any(map(is_sharded, model.parameters()))
    others = [*args, *(key for key in options if key not in _KNOWN)]
    if not options.get("safe_serialization", True):
        others.append("safe_serialization")
    needs_export = sharded or merge_adapter or (not others and saving.is_exportable(model))
    if hasattr(model, "save_pretrained") and ("state_dict" in options or not needs_export):
        return model.save_pretrained(folder, *args, **options)
    if others:
        raise TypeError(f"engine.save_pretrained cannot pass {others} on for a sharded or merged model. It takes "
                        "max_shard_size, merge_adapter and save_original_format.")
    if max(engine.mp_world_size, engine.autotp_size()) > 1 or engine.pipeline_parallelism or engine.has_moe_layers:
        raise NotImplementedError("engine.save_pretrained does not join tensor-, pipeline- or expert-parallel models. "
                                  "Call save_checkpoint, and convert that with ds_to_universal.")
    max_bytes = _bytes(options.get("max_shard_size", "5GB"))
    original_format = options.get("save_original_format", True)
    with _saving(engine, _OPERATION, sharded), _staged(Path(folder)) as (stage, errors):
        if merge_adapter and not peft_models.has_adapter(model):
            raise ValueError("merge_adapter=True needs a model with a peft adapter.")
        if peft_models.has_adapter(model) and not merge_adapter:
            _save_adapter(model, stage, Path(folder), sharded, errors)
        else:
            _save_model(model, stage, Path(folder), max_bytes, original_format, errors)
            if single_name and dist.get_rank() == 0:
                publishing.use_single_name(Path(folder))


def save_weights_file(engine: "DeepSpeedEngine", folder: str, name: str, exclude_frozen_parameters: bool) -> None:
    """Write all weights to folder/name, as safetensors if that is its suffix. A collective under ZeRO-3."""
    path, stage_3 = Path(folder, name), engine.zero_optimization_partition_weights()
    temporary, is_writer = path.with_name(f".{path.name}.saving"), dist.get_rank() == 0
    with _saving(engine, "save_16bit_model", stage_3):
        errors = DeferredError()
        try:
            if path.suffix == ".safetensors":
                _write_safetensors(engine, temporary, exclude_frozen_parameters, errors)
            else:
                checkpoints.prepare(engine)
                # A checkpoint engine of the user's own may write somewhere that cannot be renamed from here.
                is_local = type(engine.checkpoint_engine).__module__.startswith("deepspeed.")
                _write_pickle(engine, folder, temporary if is_local else path, exclude_frozen_parameters, errors)
            errors.reraise()
            if is_writer and temporary.exists():
                files.move(temporary, path)
        finally:
            if is_writer:
                with suppress(OSError):
                    temporary.unlink()


@contextmanager
def _saving(engine: "DeepSpeedEngine", operation: str, sharded: bool) -> Iterator[None]:
    """A model that is not sharded may also be saved by rank 0 alone."""
    if not sharded:
        with host_sync.heartbeat(), StoreBarrier(f"{operation} at step {engine.global_steps}").first_rank_writes():
            yield
        return
    checkpoints.wait_for_all_ranks(operation)
    if engine._unfilled_guard is not None:
        engine._unfilled_guard.check()
    with host_sync.heartbeat(), propagate_errors(operation), allow_placeholders():
        yield


@contextmanager
def _staged(folder: Path) -> Iterator[tuple[Path, DeferredError]]:
    stage, errors = folder / ".saving", DeferredError()
    if dist.get_rank() == 0:
        with errors:
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir(parents=True)
    try:
        yield stage, errors
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(stage, ignore_errors=True)


def _save_adapter(model: "PeftModel", stage: Path, folder: Path, sharded: bool, errors: DeferredError) -> None:
    """peft decides what an adapter's file holds, and how, so it gets the adapter whole."""
    names: list[str] = []
    if sharded:
        if dist.get_rank() == 0:
            errors.reraise()
            names = peft_models.saved_parameters(model)
        names = all_gather_or_raise(_OPERATION, names)[0]
    params = dict(model.named_parameters())
    with deepspeed.zero.GatheredParameters([params[name] for name in names if is_sharded(params[name])]):
        if dist.get_rank() == 0:
            with errors, files.errors_with_path(folder, "write"):
                errors.reraise()
                if (folder / "README.md").is_file():
                    # peft updates the model card that it finds.
                    shutil.copy(folder / "README.md", stage)
                type(model).save_pretrained(model, str(stage))
                publishing.publish_adapter(stage, folder)
        elif sharded:
            peft_models.run_prompt_forward(model)
        if sharded:
            # Leaving this context may be a collective.
            host_sync.wait_for_rank_0(_OPERATION)
    errors.reraise()


def _save_model(model: "PreTrainedModel", stage: Path, folder: Path, max_bytes: int, original_format: bool,
                errors: DeferredError) -> None:
    is_writer, merging = dist.get_rank() == 0, peft_models.has_adapter(model)
    model = peft_models.base_model(model)
    weights, untied = _merged_weights(model, errors) if merging else ({**_weights(model)}, False)
    specs = {name: weight.spec for name, weight in weights.items()}
    tensors = {name: weight if untied else getattr(weight, "tensor", weight) for name, weight in weights.items()}
    for name in saving.keys_to_skip(model, tensors):
        del weights[name]
    plan = saving.WeightConversions(model, specs, list(weights), original_format)
    if is_writer and errors.error is None:
        with errors, files.errors_with_path(folder, "write"):
            if (folder / publishing.ADAPTER_CONFIG).exists():
                raise FileExistsError(f"{folder} holds an adapter, which from_pretrained would apply on top of this "
                                      "model. Save to another folder.")
            saving.save_configs(model, stage, untied)
    # A conversion can make hundreds of tensors of one.
    out = ShardedFiles(stage,
                       max_bytes,
                       header_size=min(1 << 20,
                                       header_bytes(list(weights)) * (64 if plan.groups else 2)))
    _stream(weights, plan.renamed, plan.groups, plan.convert, out, errors)
    errors.reraise()
    if is_writer:
        publishing.publish_model(stage, folder, out.files)


def _weights(model: nn.Module) -> dict[str, Weight]:
    state = model.state_dict(keep_vars=True)
    return {_uncompiled(name): Weight(tensor) for name, tensor in state.items() if torch.is_tensor(tensor)}


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _merged_weights(model: nn.Module, errors: DeferredError) -> tuple[dict[str, Weight | ComputedWeight], bool]:
    """The weights as merge_and_unload would leave them, and whether a tied pair parts, which unties them all."""
    wrappers = {_uncompiled(prefix): modules for prefix, *modules in peft_models.adapter_layers(model)}
    weights: dict[str, Weight | ComputedWeight] = {}
    untied = False
    for name, weight in _weights(model).items():
        if wrappers.keys().isdisjoint(itertools.accumulate(f"{part}." for part in name.split("."))):
            weights[name] = weight
    for prefix, (wrapper, inner) in wrappers.items():
        for key, weight in _weights(inner).items():
            weights[prefix + key] = ComputedWeight(weight.spec, key, wrapper, peft_models.merged_state, errors)
            untied = untied or saving.is_tied(model, prefix + key)
    return weights, untied


def _stream(weights: Mapping[str, Weight | ComputedWeight], renamed: dict[str, str], groups: list[list[str]],
            convert: Callable | None, out: Any, errors: DeferredError) -> None:
    """Rank 0 goes on receiving after an error, since the others go on sending."""
    is_writer = dist.get_rank() == 0
    units = [*([name] for name in renamed), *groups]
    # Wide types first, so that every tensor is aligned.
    units.sort(key=lambda names: -weights[names[0]].spec.element_size())
    total = sum(weight.spec.nbytes for weight in weights.values())

    def attempt(function: Callable, *args: object) -> None:
        if is_writer and errors.error is None:
            with errors:
                function(*args)

    def write_unconverted(name: str) -> None:
        attempt(lambda: out.begin(renamed[name], weights[name].spec))
        for start, chunk in weights[name].chunks():
            attempt(lambda *piece: out.write(*piece), start, chunk)

    def write_converted(tensors: dict) -> None:
        assert convert is not None
        for key, tensor in convert(tensors).items():
            out.begin(key, tensor)
            out.write(0, tensor)

    with tqdm(total=total,
              desc="Saving weights",
              unit="B",
              unit_scale=True,
              **({} if is_writer else dict(disable=True))) as progress:
        for names in units:
            if names[0] in renamed:
                write_unconverted(names[0])
            else:
                attempt(write_converted, {name: weights[name].full_tensor() for name in names})
            progress.update(sum(weights[name].spec.nbytes for name in names))
    attempt(lambda: out.close())


def _write_safetensors(engine: "DeepSpeedEngine", path: Path, exclude_frozen: bool, errors: DeferredError) -> None:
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


def _write_pickle(engine: "DeepSpeedEngine", folder: str, path: Path, exclude_frozen: bool,
                  errors: DeferredError) -> None:
    writer = engine.checkpoint_engine
    if engine.zero_optimization_partition_weights():
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=exclude_frozen)
    else:
        state = engine.module_state_dict(exclude_frozen_parameters=exclude_frozen)
    info = CheckpointCommitInfo(tag=f"global_step{engine.global_steps}", save_dir=folder, save_latest=False)
    writer.create(info)
    if dist.get_rank() == 0:
        with errors, files.errors_with_path(path, "write"):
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
