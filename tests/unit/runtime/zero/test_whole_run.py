# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Load, a sequence-parallel step and a save, which between them use most of what is known of transformers' inside."""

import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
from transformers import AutoModelForCausalLM

from deepspeed.runtime.hf_internals.names import TESTED_VERSIONS
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_weights, engine_step, packed_batch, padded_batch, plain_step,
                         random_batch, saved, tiny_model)
from unit.runtime.sequence_parallel import scripts
from unit.versions import before, keeping_documents_apart

from .test_shard_loading import counted_traffic, load


class TestShortSet(DistributedTest):
    """What CI runs on each transformers in TESTED_VERSIONS."""

    @pytest.mark.parametrize("route, kind, sizes", [
        ("block", "qwen2", dict(tie_word_embeddings=True)),
        ("hf_config", "mixtral", dict(num_local_experts=3)),
    ])
    def test_load_step_save_and_resume(self, tmp_path, route, kind, sizes):
        plain = keeping_documents_apart(tiny_model(kind, **sizes))
        folder = saved(plain, tmp_path / "before")

        def start():
            with counted_traffic() as traffic:
                model = load(route, folder)
            assert traffic["read"] and traffic["sent"] < 1000
            return scripts.block_engine(model.train(), lr=0.1)

        def step(engine, seed):
            batches = [packed_batch(seed, [5, 12, 7])]
            assert_same_step(engine_step(engine, batches, scripts.through_the_block), plain_step(plain,
                                                                                                 batches,
                                                                                                 lr=0.1))

        engine = start()
        step(engine, 0)
        engine.save_checkpoint(tmp_path / "checkpoint")
        engine.save_pretrained(tmp_path / "after")
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "after"), engine.module)
        stored, original = (safetensors.torch.load_file(*path.glob("*.safetensors"))
                            for path in (tmp_path / "after", folder))
        assert stored.keys() == original.keys()
        engine.destroy()

        engine = start()
        engine.load_checkpoint(tmp_path / "checkpoint")
        step(engine, 1)


class TestWholeRun(DistributedTest):

    @pytest.mark.parametrize("route, kind, sizes", [
        ("block", "qwen2", dict(tie_word_embeddings=True)),
        ("hf_config", "mistral", dict(sliding_window=5)),
    ])
    def test_packed_and_padded_batches(self, tmp_path, route, kind, sizes):
        plain = keeping_documents_apart(tiny_model(kind, **sizes))
        engine = scripts.block_engine(load(route, saved(plain, tmp_path / "before")).train(), lr=0.1)
        padded = padded_batch(1, "...." + "x" * 20, "x" * 9 + "." * 15)
        padded["labels"][(padded["attention_mask"] == 0) | (padded["position_ids"] == 0)] = -100
        for batch in (packed_batch(0, [5, 12, 7], [20, 4]), padded):
            assert_same_step(engine_step(engine, [batch], scripts.through_the_block), plain_step(plain, [batch],
                                                                                                 lr=0.1))

        engine.save_pretrained(tmp_path / "after")
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "after"), engine.module)
        stored = safetensors.torch.load_file(*tmp_path.glob("after/*.safetensors"))
        assert stored.keys() == dict(plain.named_parameters()).keys()

    @pytest.mark.parametrize("use_cache", [False, True])
    def test_positions_that_jump_forward(self, use_cache):
        """Whether a document starts there depends on the version."""
        batch = random_batch(0)
        batch["position_ids"][:, 15:] += 7
        engine = scripts.block_engine(tiny_model(use_cache=use_cache))
        assert_same_step(engine_step(engine, [batch], scripts.through_the_block),
                         plain_step(tiny_model(use_cache=use_cache), [batch]))

    @pytest.mark.parametrize("kind", ["qwen2", "gemma3_text"])
    def test_a_window_that_only_some_layers_name(self, kind):
        sizes = dict(sliding_window=5,
                     use_sliding_window=True,
                     max_window_layers=1,
                     sliding_window_pattern=2,
                     head_dim=8)
        batches, engine = [random_batch(0)], scripts.block_engine(tiny_model(kind, **sizes))
        if before("4.53") and kind == "qwen2":
            with pytest.raises(ValueError, match="its window.*4.53 or later"):
                engine_step(engine, batches, scripts.through_the_block)
        else:
            assert_same_step(engine_step(engine, batches, scripts.through_the_block),
                             plain_step(tiny_model(kind, **sizes), batches))

    @pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
    def test_an_adapter_merged_into_one_of_a_tied_pair(self, tmp_path, target):

        def make():
            return scripts.with_lora(tiny_model(tie_word_embeddings=True), target_modules=[target])

        want = make()
        layer = next(module for module in want.modules() if isinstance(module, peft.tuners.lora.LoraLayer))
        table = layer.get_base_layer().weight.detach()
        scripts.block_engine(make()).save_pretrained(tmp_path, merge_adapter=True)
        got = AutoModelForCausalLM.from_pretrained(tmp_path)
        for name, module in dict(lm_head=got.lm_head, embed_tokens=got.model.embed_tokens).items():
            assert module.weight.allclose(table + (name == target) * layer.get_delta_weight("default"), atol=1e-6)


def test_errors_name_the_versions_that_are_tested():
    root = Path(__file__).parents[4]
    newest = re.findall(r"(?m)^transformers==(\S+)", (root / "requirements/dev.txt").read_text())
    older = re.search(r"(?m)^CI_VERSIONS := (.*)", (root / "Makefile").read_text())[1].split()
    assert (*older, *newest) == TESTED_VERSIONS
