# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Trainer.save_model under ZeRO-3, through the export that streams the weights. It needs no sequence parallelism."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from deepspeed.runtime.hf_internals import saving
from deepspeed.runtime.saving import export
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Handles, Patch


def stream_saves(trainer: Any) -> Handles:
    """A script's own way to save is left alone, since it expects the state dict."""
    if any(getattr(trainer, name).__module__ != "transformers.trainer" for name in ("save_model", "_save")):
        return Handles()
    return Handles(MethodPatch(trainer, "save_model", functools.partial(_save_model, trainer)))


def _can_stream(trainer: Any) -> bool:
    """The export writes on one node only."""
    engine = trainer.deepspeed
    if engine is None or not engine.zero_optimization_partition_weights() or trainer.args.save_on_each_node:
        return False
    is_split = max(engine.mp_world_size, engine.autotp_size()) > 1 or engine.has_moe_layers
    return not is_split and saving.is_exportable(trainer.model)


def _save_model(trainer: Any,
                original: Callable,
                output_dir: str | None = None,
                _internal_call: bool = False,
                **others: object) -> None:
    if others or not _can_stream(trainer):
        return original(output_dir, _internal_call, **others)
    engine, args = trainer.deepspeed, trainer.args
    folder = args.output_dir if output_dir is None else output_dir
    # The files are named and cut as Trainer's own would be.
    size = inspect.signature(type(trainer.model).save_pretrained).parameters.get("max_shard_size")
    export.save_pretrained(engine, folder, (), dict(max_shard_size=size.default) if size else {}, single_name=True)
    if args.should_save:
        # For the tokenizer and the arguments.
        with Patch(vars(trainer.model), save_pretrained=lambda *_, **__: None):
            trainer._save(folder, state_dict={})
    if not engine.zero_gather_16bit_weights_on_model_save() and (args.save_only_model or not _internal_call):
        # Trainer writes this in the place of the weights, and scripts go on to convert it.
        engine.save_checkpoint(folder, async_save=False)
    if args.push_to_hub and not _internal_call:
        trainer.push_to_hub(commit_message="Model save", revision=getattr(args, "hub_revision", None))
