# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tiny models with each kind of token mixer, and their comparison with each document alone."""

import torch

from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel.hf.model import SequenceParallelModel
from deepspeed.verify import oracle
from deepspeed.verify.documents import each_document_alone
from unit.oracle import engine_step, packed_batch, padded_batch, plain_step, random_batch, tiny_model

from .scripts import block_engine, through_the_block, with_lora

HYBRID = ["linear_attention", "full_attention"]
DELTA = dict(head_dim=8,
             layer_types=HYBRID,
             linear_key_head_dim=8,
             linear_value_head_dim=4,
             linear_num_key_heads=2,
             linear_num_value_heads=4)
LATENT = dict(num_key_value_heads=4,
              kv_lora_rank=16,
              q_lora_rank=16,
              qk_rope_head_dim=8,
              qk_nope_head_dim=8,
              v_head_dim=16)
INDEXED = dict(LATENT, index_topk=6, index_head_dim=16, index_n_heads=16)
FAMILIES = {
    "qwen3_5_text": DELTA,
    "kimi_linear": dict(LATENT, layer_types=HYBRID, linear_head_dim=8, linear_num_heads=4,
                        mlp_layer_types=["dense"] * 2),
    "nemotron_h": dict(head_dim=8, layers_block_type=HYBRID, mamba_num_heads=8, mamba_head_dim=4, n_groups=2,
                       ssm_state_size=8, chunk_size=8),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1, mamba_dt_rank=4),
    "mamba": dict(state_size=4, use_bias=True),
    "lfm2": dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False, conv_bias=True),
    "gemma2": dict(attention="eager", head_dim=8, sliding_window=6, attn_logit_softcapping=2.0,
                   query_pre_attn_scalar=8),
    "gpt_oss": dict(attention="eager", head_dim=8, sliding_window=6, num_local_experts=4, num_experts_per_tok=2),
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": dict(INDEXED, indexer_types=["full", "shared"]),
    "qwen4_text": dict(DELTA, layer_types=["linear_attention", "indexed_attention"], head_dim=16, indexer_n_heads=16,
                       indexer_head_dim=16, indexer_budget=8, indexer_compress_ratio=4, hc_lowrank=8),
    "minimax": dict(layer_types=HYBRID, head_dim=8, block_size=4, num_local_experts=2),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"], lru_width=32, attention_window_size=6),
    "minimax_m3_vl_text": dict(layer_types=["indexed_attention", "full_attention"], head_dim=16, rotary_dim=8,
                               mlp_layer_types=["dense"] * 2, dense_intermediate_size=48, index_n_heads=2,
                               index_head_dim=16, index_block_size=4, index_topk_blocks=2),
    "bloom": dict(attention="eager"),
    "bart": dict(d_model=32, decoder_layers=1, decoder_ffn_dim=8, decoder_attention_heads=4, dropout=0.0,
                 init_std=0.2),
}  # yapf: disable
GATHERED = {
    "minimax": ["MiniMaxLightningAttention"],
    "recurrent_gemma": ["RecurrentGemmaRecurrentBlock"],
    "minimax_m3_vl_text": ["MiniMaxM3VLAttention"],
    "bloom": ["backbone"],
    "bart": ["backbone"],
}


def family(kind, **overrides):
    values = dict(attention=None, pad_token_id=0, bos_token_id=1, eos_token_id=2) | FAMILIES[kind] | overrides
    return tiny_model(kind, **values)


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    return model


def with_lora_everywhere(model):
    """peft refuses the projections that Mamba's fused kernels read directly."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    return with_lora(model, target_modules=sorted(names - {"lm_head", "out_proj", "dt_proj", "weights_proj"}))


def only_real_labels(batch):
    """Nor the padding's id: its embedding is zero, which a norm turns into a gradient that would hide all others."""
    mask = batch.get("attention_mask", 1) * batch["position_ids"]
    ids = batch["input_ids"].clamp(min=3)
    return dict(batch, input_ids=ids, labels=ids.masked_fill(mask == 0, -100))


def batches():
    """Borders inside a slice, at its edge and next to it, a document of one token, and a slice of padding."""
    return [
        only_real_labels(random_batch(0, rows=2, length=23)),
        only_real_labels(packed_batch(1, [5, 7, 1, 11], [13, 11])),
        only_real_labels(padded_batch(2, "." * 13 + "x" * 10, "x" * 9 + "." * 14)),
    ]


def assert_same_gradients(got, want):
    """Some, as those of a key's bias, are zero but for rounding."""
    error, name = max(
        (error, name) for name, error in oracle.relative_errors(got.update, want.update, floor=oracle.FLOOR).items())
    assert error < oracle.TOLERANCE, f"The update of {name} has relative error {error:.1e}."


def assert_each_alone(make, steps=None, **options):
    """One optimizer step on `steps`, each a micro-batch. Returns what ran on whole documents."""
    steps = list(map(only_real_labels, steps or batches()))
    want = plain_step(make(), steps, each_document_alone, lr=64, weights=list(map(oracle.labelled_tokens, steps)))
    engine = block_engine(make(), lr=64, gradient_accumulation_steps=len(steps), **options)
    got = engine_step(engine, engine.shard_loader(steps if dist.get_rank() == 0 else []))
    torch.testing.assert_close(got.losses, want.losses, rtol=oracle.TOLERANCE, atol=0)
    assert_same_gradients(got, want)
    return next(filter(None, map(SequenceParallelModel.of, engine.module.modules()))).gathered_parts()


def assert_loss_of_each_alone(engine, plain, batch):
    torch.testing.assert_close(through_the_block(engine, batch), each_document_alone(plain, batch))
