# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A transformers that lacks one of the hooks still loads, trains and saves rightly, with one warning."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.integrations import HfDeepSpeedConfig

from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.runtime.hf_internals import attention, names
from unit.common import DistributedTest
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, engine_config, engine_step,
                         packed_batch, plain_step, saved, sgd_engine, tiny_model, whole_weights)
from unit.runtime.sequence_parallel import scripts
from unit.util import logged_warnings
from unit.versions import before, keeping_documents_apart, since

from .test_shard_loading import load, rewrite

LOADER, ROUTE, SWITCH = "_load_pretrained_model", "_is_ds_init_called", "_hf_deepspeed_config_weak_ref"


@contextlib.contextmanager
def without(name):
    """transformers itself goes on using it."""
    look_up = names._look_up

    def hide(module, path):
        if path.endswith(name):
            raise AttributeError(name)
        return look_up(module, path)

    names.warn_once.cache_clear()
    hooks = dict(vars(transformers.PreTrainedModel))
    with mock.patch.object(names, "_look_up", hide), logged_warnings() as warnings:
        yield
    assert sum(name in text for text in warnings) == (dist.get_rank() == 0)
    assert vars(transformers.PreTrainedModel) == hooks
    assert transformers.modeling_utils._load_state_dict_into_zero3_model.__module__.startswith("transformers")


# Every older release has the hooks, so its own loader, with its own faults, is never fallen back to.
RECENT = since("5.17", "a ZeRO-3 loader that stands for a future one")


@pytest.mark.parametrize("route, name", [
    pytest.param("hf_config", LOADER, marks=RECENT),
    pytest.param("block", LOADER, marks=RECENT),
    ("block", ROUTE),
])
class TestLoading(DistributedTest):

    def test_experts_and_a_tied_head(self, tmp_path, route, name):
        reference = tiny_model("mixtral", num_local_experts=3, tie_word_embeddings=True)
        folder = saved(reference, tmp_path, max_shard_size="40KB")
        with without(name):
            for _ in range(2):
                model = load(route, folder)
        assert_loaded(model, reference)
        assert model.lm_head.weight is model.model.embed_tokens.weight

    @since("5", "a way to leave tied weights apart")
    def test_a_tied_pair_that_differs_stays_apart(self, tmp_path, route, name):
        with without(name):
            assert_loaded(load(route, saved(tiny_model(), tmp_path), tie_word_embeddings=True), tiny_model())

    def test_a_missing_key(self, tmp_path, route, name):
        folder = saved(tiny_model(), tmp_path)
        torch.manual_seed(dist.get_rank())
        with without(name):
            model = load(route, folder, AutoModelForSequenceClassification, num_labels=16)
        assert whole_weights(model)["score.weight"].std().item() == pytest.approx(0.2, rel=0.2)
        assert_loaded(model.model, tiny_model().model)

    def test_a_wrong_shape_raises_on_every_rank(self, tmp_path, route, name):
        folder = saved(tiny_model(), tmp_path)
        rewrite(folder, lambda weights: {**weights, "lm_head.weight": weights["lm_head.weight"].t().contiguous()})
        with without(name), pytest.raises(RuntimeError, match="mismatch"):
            load(route, folder)


class TestOthers(DistributedTest):

    @RECENT
    def test_a_hook_that_takes_other_arguments(self, tmp_path):
        folder, base = saved(tiny_model(), tmp_path), transformers.PreTrainedModel
        theirs = base._load_pretrained_model
        names.warn_once.cache_clear()
        with mock.patch.object(base, LOADER, staticmethod(lambda *args, **kwargs: theirs(*args, **kwargs))):
            with logged_warnings() as warnings:
                assert_loaded(load("hf_config", folder), tiny_model())
        assert sum(f"{LOADER}(model, state_dict" in text for text in warnings) == (dist.get_rank() == 0)

    @pytest.mark.parametrize("name", [LOADER, SWITCH])
    def test_groups_smaller_than_the_world(self, tmp_path, name):
        folder = saved(tiny_model(), tmp_path)
        group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        with without(name), zero.Init(data_parallel_group=group, dtype=torch.bfloat16):
            model = AutoModelForCausalLM.from_pretrained(folder)
        assert_same_weights(model, tiny_model().bfloat16())

    @RECENT
    def test_a_live_config_that_cannot_be_hidden(self, tmp_path):
        folder, alive = saved(tiny_model(), tmp_path), HfDeepSpeedConfig(engine_config())
        group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        with without(SWITCH):
            model = load("block", folder)
            with pytest.raises(ValueError, match="only rank 0's"), zero.Init(data_parallel_group=group):
                AutoModelForCausalLM.from_pretrained(folder)
        transformers.integrations.unset_hf_deepspeed_config()
        del alive
        assert_loaded(model, tiny_model())

    @pytest.mark.skipif(before("5"), reason="transformers 4 converts nothing")
    def test_saving_experts(self, tmp_path):
        reference = tiny_model("mixtral", num_local_experts=3)
        engine = sgd_engine(load("block", saved(reference, tmp_path / "before")), engine_config())
        with without("revert_weight_conversion"):
            engine.save_pretrained(tmp_path / "after")
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "after"), reference)

    @since("5", "a mask registry that DeepSpeed expects")
    def test_sequence_parallelism_without_the_mask_registry(self):
        batches = [packed_batch(0, [5, 12, 7])]
        want = plain_step(keeping_documents_apart(tiny_model("mistral", sliding_window=5)), batches)
        with without("ALL_MASK_ATTENTION_FUNCTIONS"):
            engine = scripts.block_engine(tiny_model("mistral", sliding_window=5))
            assert_same_step(engine_step(engine, batches, scripts.through_the_block), want)


def test_an_attention_registry_that_is_a_plain_mapping():
    with mock.patch.object(attention, "registry", lambda functions={"sdpa": len}: functions):
        undo = attention.intercept("sdpa", lambda core: lambda text: 2 * core()(text))
        assert attention.registry()["sdpa"]("abc") == 6
        undo()
        assert attention.registry() == {"sdpa": len}


def test_a_mask_whose_size_has_another_name_is_unknown():

    def sliding_window_overlay(width):
        return lambda batch, head, query, key: key > query - width

    mask = sliding_window_overlay(4)
    mask.__module__, mask.__qualname__ = "transformers.masking_utils", "sliding_window_overlay.<locals>.inner_mask"
    assert attention.read_pattern(mask).kind == "unknown"
