# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tiny models and batches for deepspeed.verify.oracle, and assertions on top of it.

The models use a wide init because a narrow one hides wrong attention.
"""

import torch
import transformers

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.verify import oracle
from deepspeed.verify.oracle import TOLERANCE, Step, engine_step, model_loss, token_mean, whole_weights  # noqa: F401

VOCABULARY = 96


def device():
    return torch.device(get_accelerator().current_device_name())


def tiny_config(kind="qwen2", **overrides):
    sizes = dict(vocab_size=VOCABULARY,
                 hidden_size=32,
                 intermediate_size=48,
                 num_hidden_layers=2,
                 num_attention_heads=4,
                 num_key_value_heads=2,
                 max_position_embeddings=512,
                 initializer_range=0.2,
                 use_cache=False)
    return transformers.AutoConfig.for_model(kind, **{**sizes, **overrides})


def tiny_model(kind="qwen2", attention="sdpa", **overrides):
    """The same random model on every rank and in every call."""
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **overrides), attn_implementation=attention)


def saved(model, folder, **options):
    """Write `model` to a folder that all ranks read."""
    if deepspeed.comm.get_rank() == 0:
        model.save_pretrained(folder, **options)
    deepspeed.comm.barrier()
    return folder


def random_batch(seed, *, rows=1, length=24, prompt=0):
    """A batch on the device, whose first `prompt` tokens have no label."""
    ids = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed)).to(device())
    positions = torch.arange(length, device=device()).repeat(rows, 1)
    return dict(input_ids=ids, labels=ids.masked_fill(positions < prompt, -100), position_ids=positions)


def packed_batch(seed, *rows):
    """Each row is a list of the lengths of its documents."""
    batch = random_batch(seed, rows=len(rows), length=sum(rows[0]))
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device())
    return dict(batch, position_ids=positions, labels=batch["labels"].masked_fill(positions == 0, -100))


def padded_batch(seed, *rows):
    """Each row is a string with "." for padding. Every label is kept, so padding's own outputs count too."""
    batch = random_batch(seed, rows=len(rows), length=len(rows[0]))
    mask = torch.tensor([[int(mark != ".") for mark in row] for row in rows], device=device())
    return dict(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))


def engine_config(stage=3, zero=None, **extra):
    small = dict(reduce_bucket_size=5000,
                 allgather_bucket_size=5000,
                 stage3_prefetch_bucket_size=5000,
                 stage3_param_persistence_threshold=0)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": dict(stage=stage, **{
            **small,
            **(zero or {})
        }),
        **extra
    }


def sgd_engine(model, config, lr=1.0, **arguments):
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=lr)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **arguments)[0]


def plain_step(model, *arguments, **options):
    """Call it before any sequence-parallel set-up."""
    return oracle.plain_step(model.to(device()), *arguments, **options)


def each_document_alone(model, batch):
    """A loss for plain_step. In a packed sample, recurrences and older transformers let documents see each other."""
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:].tolist()
    parts = {key: value.flatten()[None].tensor_split(starts, 1) for key, value in batch.items()}
    return token_mean(model, [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)])


def assert_same_update(got, want, tolerance=TOLERANCE):
    assert got.update.keys() == want.update.keys()
    for name, error in oracle.relative_errors(got.update, want.update).items():
        assert error <= tolerance, (f"The update of {name} has relative error {error:.1e}, and is "
                                    f"{got.update[name].norm() / want.update[name].norm():.3f} times plain PyTorch's.")


def assert_same_step(got, want, tolerance=TOLERANCE):
    torch.testing.assert_close(got.losses, want.losses, rtol=tolerance, atol=0)
    assert_same_update(got, want, tolerance)


def assert_same_weights(model, reference):
    torch.testing.assert_close(whole_weights(model), whole_weights(reference), rtol=0, atol=0)


def assert_sharded(model):
    for param in model.parameters():
        assert param.numel() == 0 and param.ds_tensor.numel() == -(-param.ds_numel // param.ds_process_group.size())


def assert_loaded(model, reference):
    assert_same_weights(model, reference)
    assert [param.dtype for param in model.parameters()] == [param.dtype for param in reference.parameters()]
    assert_sharded(model)
    torch.testing.assert_close(dict(model.named_buffers()),
                               dict(reference.to(device()).named_buffers()),
                               rtol=0,
                               atol=0)
