# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's leaf modules, and models whose ranks send their tokens to different experts."""

import copy
import dataclasses
import math
import re
import types

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed import comm as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import get_z3_leaf_modules, unset_z3_leaf_modules
from unit.common import DistributedTest
from unit.oracle import (VOCABULARY, assert_same_update, assert_sharded, engine_config, engine_step, model_loss,
                         plain_step, random_batch, sgd_engine, tiny_model, whole_weights)
from unit.runtime.sequence_parallel import scripts
from unit.util import logged_warnings


class Routed(nn.Module):
    """A module for each expert, as in transformers 4 and in models that bring their own code."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(32, 8)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 8), nn.SiLU(), nn.Linear(8, 32)) for _ in range(8))

    def forward(self, hidden):
        weights, chosen = self.gate(hidden).softmax(-1).max(-1)
        output = torch.zeros_like(hidden)
        for index in chosen.unique():
            output[chosen == index] = self.call(index, hidden[chosen == index])
        return output * weights[..., None]

    def call(self, index, hidden):
        return self.experts[index](hidden)


class Recomputed(Routed):

    def call(self, index, hidden):
        return checkpoint(self.experts[index], hidden, use_reentrant=True)


class OwnDict(dict):
    pass


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor


class Packing(Routed):

    def forward(self, hidden, pack):
        return pack(super().forward(hidden))


class Unpacking(nn.Module):

    def __init__(self, pack, unpack):
        super().__init__()
        self.inner, self.pack, self.unpack = Packing(), pack, unpack

    def forward(self, hidden):
        return self.unpack(self.inner(hidden=hidden, pack=self.pack))


class Adding(Routed):

    def forward(self, hidden, total):
        return total.add_(super().forward(hidden))


class Totalling(nn.Module):

    def __init__(self):
        super().__init__()
        self.inner = Adding()

    def forward(self, hidden):
        total = hidden * 2
        return self.inner(hidden=hidden, total=total) + total


class Reaching(nn.Module):

    def __init__(self, calls_the_whole):
        super().__init__()
        self.inner, self.calls_the_whole = Routed(), calls_the_whole

    def forward(self, hidden):
        hidden = self.inner.experts[0](hidden)
        hidden = hidden + self.inner(hidden) if self.calls_the_whole else hidden
        return self.inner.experts[1](hidden) * self.inner.gate(hidden).softmax(-1)[..., :1]


def in_an_object(hidden):
    outer = types.SimpleNamespace(inner=types.SimpleNamespace(x=hidden))
    outer.inner.outer = outer
    return outer


def listed(block=Routed, *arguments):
    model = tiny_model()
    for layer in model.model.layers:
        layer.mlp = block(*arguments)
    return model


def returning_a_record():
    return listed(Unpacking, Record, lambda output: output.hidden)


def returning_a_pair(unpack=lambda output: output[1]):
    return listed(Unpacking, lambda hidden: (hidden.new_ones(()), hidden), unpack)


def with_a_second_parent():
    model = listed()
    model.model.first_block = model.model.layers[0].mlp
    return model


def with_a_statistic():
    return listed(Unpacking, lambda hidden: (hidden, hidden.detach().sum()),
                  lambda output: output[0] + 0 * float(output[1].cpu().numpy()))


def one_module_for_all():
    torch.manual_seed(0)
    config = transformers.DbrxConfig(d_model=32,
                                     n_heads=4,
                                     n_layers=2,
                                     vocab_size=VOCABULARY,
                                     use_cache=False,
                                     initializer_range=0.2,
                                     attn_config=dict(rope_theta=1e4, clip_qkv=8.0),
                                     ffn_config=dict(ffn_hidden_size=32, moe_num_experts=8, moe_top_k=2))
    return transformers.AutoModelForCausalLM.from_config(config)


def looped():
    model = tiny_model("olmoe", num_experts=8, num_experts_per_tok=2)
    model.config._experts_implementation = "eager"
    return model


def training_only(pattern, model):
    for name, param in model.named_parameters():
        param.requires_grad_(bool(re.search(pattern, name)))
    return model


def checkpointed(reentrant):
    model = listed()
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    return model


MODELS = {
    "a module each": listed,
    "one module, called for each": one_module_for_all,
    "fused, in a loop": looped,
    "a leaf by default": lambda: tiny_model("mixtral"),
    "a leaf whose input needs no gradient": lambda: training_only("experts", tiny_model("mixtral")),
    "one trained expert in a layer": lambda: training_only("experts.3|lm_head", listed()),
    "LoRA": lambda: scripts.with_lora(listed(), target_modules=r".*experts\.\d\.0"),
    "checkpoints": lambda: checkpointed(False),
    "reentrant checkpoints": lambda: checkpointed(True),
    "reentrant checkpoints inside": lambda: listed(Recomputed),
    "a dict of its own kind": lambda: listed(Unpacking, lambda hidden: OwnDict(x=hidden), lambda output: output["x"]),
    "a dataclass": returning_a_record,
    "a dataclass, frozen": lambda: training_only("embed_tokens", returning_a_record()),
    "a pair, with one trained expert": lambda: training_only("experts.3|lm_head", returning_a_pair()),
    "a pair, both used": lambda: training_only("experts.3|lm_head", returning_a_pair(math.prod)),
    "a detached statistic": lambda: training_only("experts|lm_head", with_a_statistic()),
    "a dataclass in a tuple": lambda: listed(Unpacking, lambda x: (Record(x), None), lambda output: output[0].hidden),
    "complex numbers": lambda: listed(Unpacking, lambda hidden: hidden * 1j, torch.imag),
    "a keyword input changed in place": lambda: listed(Totalling),
    "two parents": with_a_second_parent,
    "an object of any kind": lambda: listed(Unpacking, in_an_object, lambda output: output.inner.x),
    "parts called from outside only": lambda: listed(Reaching, False),
    "parts called from outside too": lambda: listed(Reaching, True),
}


def assert_exact_steps(make, config, loss_of=model_loss, backward=None):
    # Some experts' gradients are tiny. With a smaller step, one rounding of a weight would exceed the tolerance.
    plain, engine = make(), sgd_engine(make(), config, 1.0)
    # ZeRO-3 records its trace in the second step, and follows it from the third.
    for step in range(3):
        # Steps this large amplify the rounding of earlier ones, so each starts from the engine's weights.
        plain.load_state_dict(whole_weights(engine.module), strict=False)
        batches = [random_batch(2 * step + rank, length=3 + 4 * rank) for rank in range(2)]
        got = engine_step(engine, [batches[dist.get_rank()]], loss_of, backward)
        assert_same_update(got, plain_step(plain, batches, loss_of, lr=1.0))
    assert_sharded(engine.module)


class TestRoutedExperts(DistributedTest):

    @pytest.mark.parametrize("model", MODELS)
    def test_ranks_choose_other_experts(self, model):
        assert_exact_steps(MODELS[model], engine_config())

    @pytest.mark.parametrize("model", ["a module each", "reentrant checkpoints inside"])
    def test_with_a_plain_backward(self, model):
        assert_exact_steps(MODELS[model], engine_config(), backward=torch.Tensor.backward)

    def test_a_leaf_called_by_keyword_is_released_during_backward(self):
        engine = sgd_engine(returning_a_pair(), engine_config(zero=dict(stage3_max_reuse_distance=0)))
        first, last = engine.module.model.layers
        seen = []
        first.self_attn.q_proj.register_full_backward_hook(
            lambda *_: seen.extend(param.ds_status for param in last.mlp.parameters()))
        engine_step(engine, [random_batch(0)])
        assert set(seen) == {ZeroParamStatus.NOT_AVAILABLE}

    @pytest.mark.parametrize("model", ["a module each", "a leaf by default", "reentrant checkpoints inside"])
    def test_two_forwards_before_a_backward(self, model):

        def both(model, batch):
            return model_loss(model, batch) + model_loss(model, random_batch(9, length=2))

        assert_exact_steps(MODELS[model], engine_config(zero=dict(reduce_bucket_size=10**6)), both)

    @pytest.mark.parametrize("leaf", ["lm_head", "embed_tokens", "mlp", "self_attn", "model"])
    def test_any_module_of_a_tied_model_may_be_a_leaf(self, leaf):
        assert_exact_steps(lambda: tiny_model(tie_word_embeddings=True),
                           engine_config(zero=dict(leaf_module=dict(name_suffixes=[leaf]))))

    @pytest.mark.parametrize("leaf", ["mlp", "up_proj", "lm_head"])
    @pytest.mark.parametrize("model", [listed, tiny_model])
    def test_with_slices_and_tiles(self, model, leaf):
        keys = dict(tiled_loss=2, tiled_mlp=model is tiny_model and 2)
        engine = scripts.block_engine(model(), keys=keys, zero=dict(leaf_module=dict(name_suffixes=[leaf])))
        batches = [random_batch(0, length=8)]
        assert_same_update(engine_step(engine, batches, scripts.through_the_block), plain_step(model(), batches))

    def test_a_tied_leaf_trains_after_a_gradient_of_its_input_alone(self):

        def without_the_head(model, batch):
            model = getattr(model, "module", model)
            hidden = torch.ones(1, 32, device=batch["input_ids"].device, requires_grad=True)
            torch.autograd.grad(model.lm_head(hidden).sum(), hidden)
            return model.model(batch["input_ids"])[0][..., 0].sum()

        assert_exact_steps(lambda: tiny_model(tie_word_embeddings=True),
                           engine_config(zero=dict(leaf_module=dict(name_suffixes=["lm_head"]))), without_the_head)

    def test_an_output_that_hides_its_tensors_is_refused(self):
        model = listed(Unpacking, lambda hidden: lambda: hidden, lambda output: output())
        with pytest.raises(RuntimeError, match="Packing returned a function.*unset_z3_leaf_modules"):
            engine_step(sgd_engine(model, engine_config()), [random_batch(0)])

    def test_only_the_modules_that_choose_become_leaves(self):
        model = listed()
        unset_z3_leaf_modules(model.model.layers[0], [Routed])
        sgd_engine(model, engine_config())
        assert get_z3_leaf_modules(model) == [model.model.layers[1].mlp]
        model = sgd_engine(looped(), engine_config()).module
        # transformers 5 fuses the experts that transformers 4 lists.
        blocks = [layer.mlp for layer in model.model.layers if isinstance(layer.mlp.experts, nn.ModuleList)]
        assert get_z3_leaf_modules(model) == blocks

    def test_a_holder_that_is_never_called_or_lies_outside_transformers_is_no_leaf(self):
        model = tiny_model()
        model.model.holder = nn.ModuleDict(dict(experts=Routed().experts))
        both = nn.Sequential(model, Routed())
        sgd_engine(both, engine_config())
        assert not get_z3_leaf_modules(both)

    def test_experts_beyond_the_memory_limit_stay_apart_with_a_warning(self):
        with logged_warnings() as messages:
            engine = sgd_engine(listed(), engine_config(zero=dict(stage3_max_live_parameters=1000)))
        assert not get_z3_leaf_modules(engine.module)
        assert sum('{"classes": ["Routed"]}' in message for message in messages) == (dist.get_rank() == 0)

    def test_a_copy_and_a_destroyed_engine_keep_no_hooks(self):
        engine = sgd_engine(listed(), engine_config())
        leaves = [model.model.layers[0].mlp for model in (engine.module, copy.deepcopy(engine.module))]
        engine.destroy()
        assert not any(leaf._forward_pre_hooks for leaf in leaves)
