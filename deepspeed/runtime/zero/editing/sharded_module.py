# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps a module's methods working, or honest, once its parameters are placeholders."""

import functools
import sys
import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn

import deepspeed
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.hf_internals import loading, names
from deepspeed.runtime.zero.editing import save_guard
from deepspeed.runtime.zero.meta import meta_parameters
from deepspeed.runtime.zero.sharding import shards, working_set
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter, has_shard
from deepspeed.runtime.zero.utils import is_zero_param

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NO_ENGINE = ("This model's parameters are sharded by ZeRO-3, and with no engine only torch's own operations see "
              "their values. Call deepspeed.initialize(model=model, config=...) first (inference needs no optimizer), "
              "or run it inside deepspeed.zero.GatheredParameters(model.parameters()).")
LOAD_ON_EVERY_RANK = ("Each rank takes its own shard from the state dict, so call load_state_dict on every rank. To "
                      "load on rank 0 alone, do it inside deepspeed.zero.GatheredParameters(params, modifier_rank=0).")

owned_by_engines: weakref.WeakSet = weakref.WeakSet()


def install_hooks(root: nn.Module) -> None:
    """Make load_state_dict, resizing and saving right on each module of `root` with parameters. No collective."""
    for module in root.modules():
        if not has_hooks(module) and (next(module.parameters(), None) is not None
                                      or any(buffer.is_meta for buffer in module.buffers())):
            vars(module)["_ds_adopted"] = True
            module._register_load_state_dict_pre_hook(_load_into_shards, with_module=True)
            explain_forward_errors(module)
            guard_resizing(module)
            save_guard.install(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether install_hooks has reached this module."""
    return "_ds_adopted" in vars(module)


def explain_forward_errors(module: nn.Module) -> None:
    """If this module's forward fails while it has placeholders, make the error say that it needs an engine."""
    # It only explains a failure, since a forward may gather its parameters itself.
    if _explain_failure not in module._forward_hooks.values():
        module.register_forward_hook(_explain_failure, always_call=True)


def stop_explaining_forward_errors(module: nn.Module) -> None:
    """Undo explain_forward_errors."""
    for key in [key for key, hook in module._forward_hooks.items() if hook is _explain_failure]:
        del module._forward_hooks[key], module._forward_hooks_always_called[key]


def gather_on_first_forward(model: nn.Module) -> None:
    """For a model that 0.20.3 left whole. Its first forward with no engine is a collective that gathers it."""
    if _gather_permanently not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_gather_permanently)


def _gather_permanently(model: nn.Module, _inputs: tuple) -> None:
    if model in owned_by_engines:
        return
    params = [param for param in filter(shards.is_placeholder, model.parameters()) if not working_set.manages(param)]
    if params:
        name = type(model).__name__
        StoreBarrier(f"The first forward of {name}").wait("With no engine, make it on every rank.",
                                                          fail_if_alone=False)
        names.warn_once(f"{name} was sharded as it loaded and has no engine, so each rank now holds all of it. "
                        "deepspeed.initialize would keep it in shards.")
        for param in params:
            param.all_gather()


def _explain_failure(module: nn.Module, _inputs: tuple, _output: object) -> None:
    error = sys.exc_info()[1]
    # An error that the caller of this forward is handling was last seen in another frame.
    if error is None or error.__traceback__ is None or error.__traceback__.tb_frame is not sys._getframe(1):
        return
    idle = any(shards.is_placeholder(param) and not working_set.manages(param) for param in module.parameters())
    if idle and _NO_ENGINE not in str(error):
        error.args = (f"{_NO_ENGINE} The forward failed with: {error}", )


def _load_into_shards(module: nn.Module, state_dict: dict, prefix: str, _metadata: dict, _strict: bool, _missing: list,
                      _unexpected: list, errors: list[str]) -> None:
    meta_parameters.shard_pending_meta_modules()
    _prepare_meta_buffers(module, state_dict, prefix)
    for name, param in module._parameters.items():
        key = prefix + name
        if not (has_shard(param) and torch.is_tensor(value := state_dict.get(key))):
            continue
        if value.shape == (0, ):
            if param.ds_numel and not save_guard.placeholders_allowed():
                errors.append(f"{key} is an empty ZeRO-3 placeholder, as state_dict() of a sharded model returns. "
                              "Load whole tensors, or use engine.load_checkpoint or copy.deepcopy(model).")
        elif working_set.manages(param) or shards.is_gathered_by_user(param) or hasattr(param, "weight_quantized"):
            continue
        elif value.shape != param.ds_shape and (value.shape, param.ds_shape) != ((1, ), ()):
            errors.append(f"size mismatch for {key}: the state dict has shape {tuple(value.shape)}, and the model "
                          f"{tuple(param.ds_shape)}.")
        elif value.is_meta:
            errors.append(f"{key} is on the meta device in the state dict. {LOAD_ON_EVERY_RANK}")
        else:
            _overwrite(param, value, errors)
        # What is left for torch is to copy, or assign, the parameter to itself.
        state_dict[key] = param


def _prepare_meta_buffers(module: nn.Module, state_dict: dict, prefix: str) -> None:
    for key in [key for key in module._buffers if meta_parameters.was_meta(module, key)]:
        value, buffer = state_dict.get(prefix + key), getattr(module, key)
        if torch.is_tensor(value) and not value.is_meta and buffer is not None and value.shape == buffer.shape:
            # With assign=True torch would keep the value's device.
            state_dict[prefix + key] = value.to(buffer.device)
            if not buffer.is_floating_point():
                # Its right values may be all -1, which looks unfilled.
                vars(module)["_ds_meta_buffers"].discard(key)


def _overwrite(param: ZeroParameter, value: torch.Tensor, call: list) -> None:
    if hasattr(param, "ds_engine"):
        if param.ds_engine.latest_load is not call:
            param.ds_engine.latest_load = call
            StoreBarrier("load_state_dict", param.ds_process_group).wait(LOAD_ON_EVERY_RANK, fail_if_alone=True)
        if param.ds_status is deepspeed.zero.ZeroParamStatus.INFLIGHT and (engine := param.ds_engine()) is not None:
            engine.empty_partition_cache()
    elif not hasattr(param, "ds_was_meta"):
        param.ds_loads = getattr(param, "ds_loads", 0) + 1
    shards.overwrite(param, shards.reader_of(value))


def guard_resizing(module: nn.Module) -> None:
    """Make resize_token_embeddings work on shards, as a collective, and raise RuntimeError once there is an engine."""
    if names.is_pretrained_model(module):
        vars(module).setdefault("resize_token_embeddings", functools.partial(_resize_token_embeddings, module))


def _resize_token_embeddings(model: "PreTrainedModel",
                             new_num_tokens: int | None = None,
                             pad_to_multiple_of: int | None = None,
                             *args: object,
                             **kwargs: object) -> nn.Module:
    resize = functools.partial(
        type(model).resize_token_embeddings, model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
    if model in owned_by_engines:
        embeddings = model.get_input_embeddings()
        vocab_size = getattr(embeddings.weight, "ds_shape", embeddings.weight.shape)[0]
        wanted = vocab_size if new_num_tokens is None else new_num_tokens
        if wanted + -wanted % (pad_to_multiple_of or 1) == vocab_size:
            return embeddings
        raise RuntimeError("Call resize_token_embeddings before deepspeed.initialize, and before you build the "
                           "optimizer: the engine would neither train nor save the new embeddings.")
    sharded = next(filter(has_shard, model.parameters()), None)
    if sharded is None:
        return resize()
    before, group = set(model.parameters()), sharded.ds_process_group
    with loading.override_zero3_flag(), working_set.activate(group):
        embeddings = resize()
    # The new tables stay whole until deepspeed.initialize, because scripts go on to edit the added rows.
    for param in model.parameters():
        if param not in before and not is_zero_param(param) and not param.is_meta:
            with working_set.collective([sharded]):
                working_set.broadcast_from_rank_0(param.data, group)
    return embeddings
