# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ways in which training scripts slice a batch and put its loss together."""

import peft
import torch
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from deepspeed.sequence.cross_entropy import vocab_parallel_cross_entropy
from unit.oracle import VOCABULARY, device, engine_config, sgd_engine


def register(model, sp_size=None, rows=1, **options):
    attention = "sdpa" if isinstance(model, str) else model.config._attn_implementation
    return UlyssesSPAttentionHF.register_with_transformers(model, attention, sp_size or dist.get_world_size(), rows,
                                                           **options)


def ulysses_engine(model, config, sp_size=None, lr=1.0, **options):
    return sgd_engine(model, config, lr, mpu=register(model, sp_size, **options))


def block_engine(model, stage=3, size=None, keys=None, lr=1.0, **extra):
    block = {"size": size or dist.get_world_size(), **(keys or {})}
    return sgd_engine(model, engine_config(stage, sequence_parallel=block, **extra), lr)


def with_lora(model, **options):
    """Both of its matrices are random, so that both get a gradient."""
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


def adapter(loader):
    return UlyssesSPDataLoaderAdapter(loader, mpu.get_sequence_parallel_rank(), mpu.get_sequence_parallel_group(),
                                      mpu.get_sequence_parallel_world_size(), device())


def on_rank_0(*batches):
    """A loader that gives `batches` on rank 0 and nothing on the others."""
    return list(batches) if dist.get_rank() == 0 else []


def through_the_block(engine, batch):
    (mine, ) = engine.shard_loader(on_rank_0(batch))
    return engine(**mine).loss


def through_the_adapter(engine, batch):
    (mine, ) = adapter(on_rank_0(batch))
    return deepspeed.sequence_parallel_loss(engine(**mine, labels=mine["shift_labels"]).loss, mine["shift_labels"])


def my_slice(tensor):
    return tensor.chunk(mpu.get_sequence_parallel_world_size(), 1)[mpu.get_sequence_parallel_rank()].contiguous()


def shard(batch):
    """This rank's part of `batch`, as UlyssesSPDataLoaderAdapter gives it."""
    shift_labels = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return dict(input_ids=my_slice(batch["input_ids"]),
                position_ids=my_slice(batch["position_ids"]),
                shift_labels=my_slice(shift_labels))


def local_loss(engine, batch):
    """The mean loss of this rank's shard, and its labels."""
    inputs = shard(batch)
    return engine(**inputs, labels=inputs["shift_labels"]).loss, inputs["shift_labels"]


def local_sum(engine, batch):
    """The summed loss of this rank's shard, and the whole sequence's token count."""
    loss, labels = local_loss(engine, batch)
    return loss * (labels != -100).sum(), (batch["labels"][:, 1:] != -100).sum()


def public_function(engine, batch):
    return deepspeed.sequence_parallel_loss(*local_loss(engine, batch))


def all_gather(engine, batch):
    total, count = local_sum(engine, batch)
    return sum(differentiable.all_gather(total[None], group=mpu.get_sequence_parallel_group())).squeeze() / count


def all_reduce(engine, batch):
    total, count = local_sum(engine, batch)
    return differentiable.all_reduce(total, group=mpu.get_sequence_parallel_group()) / count


def functional_all_reduce(engine, batch):
    total, count = local_sum(engine, batch)
    return functional.all_reduce(total, "sum", mpu.get_sequence_parallel_group()) / count


def functional_all_gather(engine, batch):
    total, count = local_sum(engine, batch)
    return functional.all_gather_single(total[None], 0, mpu.get_sequence_parallel_group()).sum() / count


def gathered_logits(engine, batch):
    logits = engine(**shard(batch)).logits
    whole = torch.cat(differentiable.all_gather(logits, group=mpu.get_sequence_parallel_group()), dim=1)
    return engine.module.loss_function(whole, batch["labels"], VOCABULARY)


def gathered_token_losses(engine, batch):
    inputs = shard(batch)
    losses = vocab_parallel_cross_entropy(engine(**inputs).logits.transpose(0, 1),
                                          inputs["shift_labels"].T,
                                          sp_group=mpu.get_sequence_parallel_group(),
                                          reduction="none",
                                          gather_sequence_loss=True)
    return losses.sum() / (batch["labels"][:, 1:] != -100).sum()


def own_share(engine, batch):
    """As Trainer does it: the whole sequence's value, with the gradient of this rank's part."""
    total, count = local_sum(engine, batch)
    everyone = total.detach().clone()
    dist.all_reduce(everyone, group=mpu.get_sequence_parallel_group())
    return (total - total.detach() + everyone) / count


def hand_sliced(engine, batch):
    return engine(my_slice(batch["input_ids"]), labels=my_slice(batch["labels"])).loss


def all_hand_sliced(engine, batch):
    return engine(**{key: my_slice(tensor) for key, tensor in batch.items()}).loss
