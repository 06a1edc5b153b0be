# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One training step, written as its users would for plain PyTorch, for 0.20.3 and for the fork."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.distributed.nn.functional as differentiable
import transformers
from transformers.modeling_outputs import CausalLMOutput

from side_by_side import on_gpus


@dataclass
class Job:
    """`way` is "plain", "release", "by hand" or "fork". `lean` turns on all that it has to save memory."""
    way: str
    sizes: dict
    length: int
    documents: int = 1
    stage: int = 3
    lean: bool = False


def prepare(job: Job) -> Callable[[], object]:
    """Build the job's model and batch. Returns a function that takes one step. Both are collective."""
    import deepspeed

    gpu, ranks = on_gpus(2), torch.distributed.get_world_size()
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**job.sizes,
                                      num_key_value_heads=max(ranks, 2),
                                      max_position_embeddings=job.length,
                                      use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    model.to(device, torch.bfloat16 if gpu else torch.float32).train()
    if job.lean:
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    ids = torch.randint(config.vocab_size, (1, job.length), device=device)
    positions = torch.arange(job.length, device=device)[None] % (job.length // job.documents)
    batch = dict(input_ids=ids, labels=ids.masked_fill(positions == 0, -100), position_ids=positions)
    if job.way == "plain":
        return lambda: (model(**batch).loss.backward(), optimizer.step(), optimizer.zero_grad())

    settings = dict(train_micro_batch_size_per_gpu=1,
                    zero_allow_untested_optimizer=True,
                    gradient_clipping=0.0,
                    bf16=dict(enabled=gpu),
                    zero_optimization=dict(stage=job.stage, reduce_bucket_size=config.hidden_size**2 * 16))
    initialize = functools.partial(deepspeed.initialize, model=model, optimizer=optimizer)
    if job.way == "fork":
        sp_config = dict(size=ranks, tiled_mlp=job.lean, offload_checkpoints=job.lean)
        engine = initialize(config=dict(settings, sequence_parallel=sp_config))[0]
        mine = next(engine.shard_loader([batch]))
        return lambda: (engine.backward(engine(**mine).loss), engine.step())

    from deepspeed.runtime.sequence_parallel import ulysses_sp
    mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks, 1)
    if job.way == "by hand":
        _wire_tiled_functions(model, ulysses_sp)
    engine = initialize(config=dict(settings, sequence_parallel_size=ranks), mpu=mpu)[0]
    mine = next(
        ulysses_sp.UlyssesSPDataLoaderAdapter([batch], mpu.get_sequence_parallel_rank(),
                                              mpu.get_sequence_parallel_group(), ranks, device))

    from deepspeed.runtime.activation_checkpointing.offload_activations import CheckpointHiddenStatesOffload
    offloading = CheckpointHiddenStatesOffload() if job.way == "by hand" else nullcontext()

    def step() -> None:
        with offloading:
            loss = engine(**mine, labels=mine["shift_labels"]).loss
            # The slices have about as many labels each.
            engine.backward(differentiable.all_reduce(loss) / ranks)
        engine.step()

    return step


def _wire_tiled_functions(model: transformers.PreTrainedModel, ulysses_sp: ModuleType) -> None:
    """With the tile sizes that the fork picks."""

    def mlp(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        tiles = math.ceil(x.shape[1] / max(x.shape[2], 256))
        return ulysses_sp.TiledMLP.apply(type(module).forward, module, x, tiles, list(module.parameters()))

    def tile_loss(head: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(head(x).float(), labels, reduction="sum")

    def forward(shift_labels: torch.Tensor, labels: torch.Tensor, **inputs: torch.Tensor) -> CausalLMOutput:
        hidden = model.model(**inputs).last_hidden_state
        tiles = math.ceil(hidden.shape[1] / (2048 if hidden.is_cuda else 128))
        total = ulysses_sp.TiledFusedLogitsLoss.apply(tile_loss, model.lm_head, hidden, shift_labels, None, tiles,
                                                      [model.lm_head.weight], "sum")
        return CausalLMOutput(loss=total / (shift_labels != -100).sum())

    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(mlp, layer.mlp)
    model.forward = forward
