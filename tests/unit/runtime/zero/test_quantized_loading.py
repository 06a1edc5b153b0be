# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Quantized checkpoints go into shards as they are read, where their quantizer allows it."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM

from deepspeed import comm as dist
from deepspeed.runtime.hf_internals import names
from deepspeed.runtime.zero.sharding import shards
from unit.common import DistributedTest
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, assert_sharded, device, engine_config,
                         engine_step, plain_step, random_batch, saved, sgd_engine, tiny_model, whole_weights)
from unit.util import logged_warnings
from unit.versions import in_dtype, since

from .test_shard_loading import each_route, load, on_rank_0

BLOCK = 16


def as_fp8(key, weight):
    if weight.ndim != 2 or not ("_proj" in key or ".experts." in key):
        return {key: weight}
    scales = torch.rand(len(weight) // BLOCK, weight.shape[1] // BLOCK) + 0.5
    return {key: weight.to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def as_mxfp4(key, weight):
    if not key.endswith(("gate_up_proj", "down_proj")):
        return {key: weight}
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    return {
        f"{key}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{key}_scales": torch.randint(120, 124, shape, dtype=torch.uint8)
    }


def quantized(folder, method, kind, drop=None, **sizes):
    saved(tiny_model(kind, **sizes).bfloat16(), folder)
    with on_rank_0() as writes:
        if writes:
            weights, path = {}, folder / "model.safetensors"
            for key, weight in safetensors.torch.load(path.read_bytes()).items():
                weights.update(dict(fp8=as_fp8, mxfp4=as_mxfp4)[method](key, weight) if key != drop else {})
            safetensors.torch.save_file(weights, path, dict(format="pt"))
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"] = dict(quant_method=method, weight_block_size=[BLOCK, BLOCK])
            (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantizing(method):
    if method == "mxfp4":
        return dict(quantization_config=transformers.Mxfp4Config(dequantize=True))
    return dict(quantization_config=transformers.FineGrainedFP8Config(dequantize=True))


FP8, MXFP4 = since("5.10", "FP8 that loads without triton"), since("4.55", "MXFP4")
GPT_OSS = dict(intermediate_size=64, head_dim=8, num_local_experts=4, num_experts_per_tok=2, attention="eager")


@each_route
class TestQuantized(DistributedTest):

    @pytest.mark.parametrize("method, kind, sizes", [
        pytest.param("fp8", "qwen2", dict(tie_word_embeddings=True), marks=FP8),
        pytest.param("fp8", "mixtral", dict(num_local_experts=2), marks=FP8),
        pytest.param("mxfp4", "gpt_oss", GPT_OSS, marks=MXFP4),
    ])
    def test_dequantized_into_shards_and_saved(self, tmp_path, route, method, kind, sizes):
        folder, built, whole = quantized(tmp_path / "before", method, kind, **sizes), [], []
        reference = AutoModelForCausalLM.from_pretrained(folder, **dequantizing(method), **in_dtype("auto"))
        cls, overwrite = type(reference), shards.overwrite

        def note_model(model, post_init=cls.post_init):
            built.append(model)
            post_init(model)

        def note_what_is_whole(*args):
            whole.append(sum(param.numel() for param in built[0].parameters() if not param.is_meta))
            overwrite(*args)

        with mock.patch.object(cls, "post_init", note_model), mock.patch.object(shards, "overwrite",
                                                                                note_what_is_whole):
            model = load(route, folder, **dequantizing(method), **in_dtype("auto"))
        assert_loaded(model, reference)
        assert len(whole) == len(list(model.parameters())) and not any(whole)

        sgd_engine(model, engine_config(bf16=dict(enabled=True))).save_pretrained(tmp_path / "after")
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "after", **in_dtype("auto")),
                            reference.bfloat16())

    @FP8
    def test_dequantized_for_lack_of_a_gpu_and_trained(self, tmp_path, route):
        folder = quantized(tmp_path, "fp8", "qwen2")
        with mock.patch("torch.cuda.is_available", lambda: False):
            reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            model = load(route, folder, dtype=torch.float32)
        assert_sharded(model)
        batches = [random_batch(0)]
        assert_same_step(engine_step(sgd_engine(model, engine_config()), batches), plain_step(reference, batches))

    @MXFP4
    def test_a_missing_key(self, tmp_path, route):
        folder = quantized(tmp_path, "mxfp4", "gpt_oss", drop="lm_head.weight", **GPT_OSS)
        torch.manual_seed(dist.get_rank())
        model = load(route, folder, **dequantizing("mxfp4"))
        assert_sharded(model)
        assert whole_weights(model)["lm_head.weight"].float().std().item() == pytest.approx(0.2, rel=0.2)

    @FP8
    def test_fp8_that_stays_quantized(self, tmp_path, route):
        """Outside a block a script may run such a model with no engine, as it could on 0.20.3."""
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
        folder = quantized(tmp_path, "fp8", "llama")
        names.warn_once.cache_clear()
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"), logged_warnings() as warnings:
            reference, model = AutoModelForCausalLM.from_pretrained(folder), load(route, folder)
        assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
        assert sum("dequantize=True" in text for text in warnings) == (route != "block" and dist.get_rank() == 0)
        for param, want in zip(model.parameters(), reference.parameters(), strict=True):
            got, want = param, want.flatten()
            if route == "block":
                assert param.numel() == 0
                got, want = param.ds_tensor, want.chunk(2)[dist.get_rank()]
            assert got.dtype == want.dtype and torch.equal(got.cpu().flatten()[:len(want)].float(), want.float())


class TestWithoutAnEngine(DistributedTest):

    @FP8
    def test_a_dequantized_teacher_runs_as_on_the_release_and_can_still_be_trained(self, tmp_path):
        folder, batches = quantized(tmp_path, "fp8", "qwen2"), [random_batch(0)]
        options = dict(dequantizing("fp8"), dtype=torch.float32)
        reference = AutoModelForCausalLM.from_pretrained(folder, **options).to(device())
        config = transformers.integrations.HfDeepSpeedConfig(engine_config())
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        assert_sharded(model)
        torch.testing.assert_close(model(**batches[0]).loss, reference(**batches[0]).loss)
        engine = sgd_engine(model, config.config)
        for _ in range(2):
            assert_same_step(engine_step(engine, batches), plain_step(reference, batches))
