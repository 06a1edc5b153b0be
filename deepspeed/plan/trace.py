# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes the real engine through forward and backward on hollow tensors, as one rank of a job that does not exist.

At two short lengths it notes the live bytes at each place in the code. Each place's bytes grow in a straight line, so
the highest of these lines is the peak at any length, whichever part of the step that falls in.
"""

import copy
import functools
import gc
import importlib
import logging
import os
import sys
import weakref
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

import deepspeed
from deepspeed.runtime.hf_internals import checkpointing, models
from deepspeed.runtime.sequence_parallel import engine as support
from deepspeed.runtime.sequence_parallel.config import KEY, read_sequence_parallel_config, tile_tokens
from deepspeed.runtime.sequence_parallel.context import SequenceContext
from deepspeed.runtime.sequence_parallel.data import documents
from deepspeed.runtime.sequence_parallel.data.keys import LOSS_WEIGHT
from deepspeed.runtime.sequence_parallel.memory import layer_trial
from deepspeed.runtime.sequence_parallel.mixers import scans
from deepspeed.utils import logger
from deepspeed.utils.patching import Patch
from deepspeed.verify.small_model import ModelLoader

from . import gpu_kernels
from .hollow import HollowTensors

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# ZeRO-3 has at most three layers gathered.
_FEWEST_LAYERS = 4
_GPU_LOSS_TILE, _LONG_SLICES_HEAD_GROUPS = 2048, 4


@dataclass(frozen=True)
class Job:
    """The model and the machines. `node_size` of the `ranks` lie in each node."""
    config: "PretrainedConfig"
    loader: ModelLoader
    ranks: int
    node_size: int
    on_gpus: bool

    def on_meta(self) -> "PreTrainedModel":
        return self.loader.new(self.config, "meta", attn_implementation="eager")


class Moment(NamedTuple):
    """The bytes that a rank holds at one place in the step, apart from weights, gradients and optimizer state.

    Attributes:
        per_token: of the rank's slice, without the checkpoints.
        checkpoints: the share of all layers' inputs that exists.
    """
    fixed: float
    per_token: float
    checkpoints: float
    in_backward: bool


class Trace(NamedTuple):
    moments: list[Moment]
    layers: int
    # Of one layer's input, for each token.
    checkpoint_bytes: float


def trace(job: Job, ds_config: dict, rank: int) -> Trace:
    """For that `rank` of a sequence-parallel group. Give it a process of its own, which it changes for good."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.set_num_threads(1)
    logger.setLevel(logging.ERROR)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job.ranks), LOCAL_SIZE="1")
    torch.distributed.init_process_group("fake", rank=0, world_size=job.ranks, store=FakeStore())
    model, config = job.on_meta(), _for_one_process(ds_config, job)
    layers, kept = _keep_first_layers(model)
    _choose_attention(model, job)
    block = read_sequence_parallel_config(config)
    assert block is not None
    hidden = model.get_input_embeddings().weight.shape[1]
    tile = max(hidden, 256, *(tile_tokens(key) or 0 for key in (block.memory.tiled_loss, block.memory.tiled_mlp)))
    watch = _Watch(kept, counts_integers=not job.on_gpus)
    with ExitStack() as stack:
        for patch in (Patch(importlib.import_module("deepspeed.comm.torch"),
                            build_shm_op=lambda: None), Patch(support, node_size=lambda _: job.node_size),
                      Patch(documents,
                            join_slices=functools.partial(_one_document,
                                                          rank)), Patch(layer_trial,
                                                                        _disable_current_modes=nullcontext)):
            stack.enter_context(patch)
        if job.on_gpus:
            stack.enter_context(Patch(scans, _each_document=gpu_kernels.scan))
        stack.enter_context(watch.tensors)
        engine = _engine(model, config)
        watch.start()
        # ZeRO-3 prefetches alike only from its third step on.
        *_, short, long = (watch.step(engine, length) for length in (16, 16, 2 * tile, 4 * tile))
    moments = set()
    for place in short.keys() & long.keys():
        per_token = (long[place] - short[place]) / (2 * tile)
        moments.add(Moment(long[place] - 4 * tile * per_token, per_token, place[1] / len(kept), place[0]))
    return Trace(sorted(moments), layers, watch.checkpoint_bytes)


def _for_one_process(ds_config: dict, job: Job) -> dict:
    """Offloading is accounted for afterwards, since here there is only one kind of memory."""
    config = {key: copy.deepcopy(ds_config[key]) for key in (KEY, "zero_optimization", "bf16") if key in ds_config}
    for key in ("offload_optimizer", "offload_param"):
        config["zero_optimization"].pop(key, None)
    block = config[KEY]
    if job.on_gpus and block.get("tiled_loss", True) is True:
        block["tiled_loss"] = _GPU_LOSS_TILE
    if job.on_gpus and not block.get("tiled_mlp"):
        block.setdefault("head_groups", _LONG_SLICES_HEAD_GROUPS)
    return dict(config, train_micro_batch_size_per_gpu=1, zero_allow_untested_optimizer=True)


def _keep_first_layers(model: "PreTrainedModel") -> tuple[int, list[nn.Module]]:
    """Enough to have one of each kind. Returns how many there were, and those that are left."""
    backbone = models.path_to_backbone(model)[-1]
    lists = [module for module in models.text_modules(backbone).values() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise ValueError(f"{type(backbone).__name__} has no list of layers.")
    layers = max(lists, key=lambda holder: sum(param.numel() for param in holder.parameters()))
    count, types = len(layers), getattr(backbone.config, "layer_types", None) or ()
    kinds = [([(name, param.shape) for name, param in layer.named_parameters()], types[index:index + 1])
             for index, layer in enumerate(layers)]
    # The last kind comes twice, so that its gathers overlap.
    del layers[max(_FEWEST_LAYERS, max(map(kinds.index, kinds)) + 2):]
    return count, list(layers)


def _choose_attention(model: "PreTrainedModel", job: Job) -> None:
    config = models.path_to_backbone(model)[-1].config
    if job.on_gpus and getattr(model, "_supports_flash_attn", False):
        gpu_kernels.register_flash()
        config._attn_implementation = gpu_kernels.FLASH
    elif model._supports_sdpa:
        config._attn_implementation = "sdpa"


def _engine(model: "PreTrainedModel", config: dict) -> deepspeed.DeepSpeedEngine:
    model.to_empty(device="cpu").train().tie_weights()
    for buffer in model.buffers():
        buffer.zero_()
    checkpointing.turn_on(model)
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]


def _one_document(rank: int, _: list, group: Any, __: int, positions: torch.Tensor, *___: object,
                  **____: object) -> SequenceContext:
    """What the other ranks would have told this one."""
    whole_1S = torch.arange(positions.shape[-1] * (1 if group is None else group.size()))[None]
    context = documents.make_context(group, whole_1S, whole_1S, whole_1S >= 0, whole_1S < 0, gaps_split=False)
    return replace(context, layout=replace(context.layout, rank=rank))


class _Watch:
    """Notes the most bytes at each place: the pass, the number of checkpoints, the operator and its callers."""

    def __init__(self, layers: list[nn.Module], *, counts_integers: bool) -> None:
        self.tensors = HollowTensors(self._note, counts_integers=counts_integers)
        self.checkpoint_bytes = 0.0
        self._checkpoints: set[int] = set()
        self._places: dict[tuple, int] = {}
        self._before, self._in_backward = 0, False
        for layer in layers:
            layer.register_forward_pre_hook(self._note_checkpoint)

    def start(self) -> None:
        self._before = self.tensors.total

    def step(self, engine: deepspeed.DeepSpeedEngine, length: int) -> dict[tuple, int]:
        # Otherwise the moment of a collection would differ between the lengths.
        gc.disable()
        gc.collect()
        self._places, self._in_backward = {}, False
        ids = torch.ones((1, length), dtype=torch.long)
        loss = engine(input_ids=ids,
                      labels=ids,
                      shift_labels=ids,
                      position_ids=torch.arange(length)[None],
                      use_cache=False,
                      **{
                          LOSS_WEIGHT: torch.ones(())
                      }).loss
        self._in_backward = True
        engine.backward(loss)
        return self._places

    def _note_checkpoint(self, _: nn.Module, args: tuple) -> None:
        self._checkpoints.add(key := id(storage := args[0].untyped_storage()))
        weakref.finalize(storage, self._checkpoints.discard, key)
        self.checkpoint_bytes = args[0].nbytes / args[0].shape[1]

    def _note(self, operator: object) -> None:
        live = self.tensors.live
        lines: list[int] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not _Watch.step.__code__:
            lines += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        place = self._in_backward, len(self._checkpoints), operator, hash(tuple(lines))
        held = self.tensors.total - self._before - sum(live.get(key, 0) for key in self._checkpoints)
        self._places[place] = max(self._places.get(place, held), held)
