# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""PyTorch's habits on a language model whose sequences are split, and the share of tokens with labels."""

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.verify.oracle import relative_errors
from unit.common import DistributedTest
from unit.oracle import TOLERANCE, device, engine_config, random_batch, sgd_engine, tiny_model, whole_weights
from unit.runtime.sequence_parallel import scripts
from unit.runtime.zero.habits import SETUPS, Loop, Run, adamw, cases, sgd
from unit.util import logged_warnings


class Script:
    """Gives a habit the model, its engine, and the loss of a batch."""

    def __init__(self, setup, make_optimizer, prepare, **keys):
        self.is_split, self.model = setup is not None, prepare(tiny_model(attention="eager")).to(device())
        self.start, self.optimizer = whole_weights(self.model), make_optimizer(self.model.parameters())
        if self.is_split:
            config = Run(SETUPS[setup]).config(sequence_parallel=dict(size=2, **keys))
            self.engine = deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)[0]
        else:
            self.engine = Loop(self.model, self.optimizer, 1, None)

    def batch(self, seed):
        batch = random_batch(seed, prompt=5)
        return next(iter(self.engine.shard_loader(scripts.on_rank_0(batch)))) if self.is_split else batch

    def loss(self, seed):
        return self.engine(**self.batch(seed)).loss

    def train(self, *seeds):
        for seed in seeds:
            self.engine.backward(self.loss(seed))
            self.engine.step()


def clip_and_drop(script):
    for seed in range(2):
        script.engine.backward(script.loss(seed + 5))
        script.model.zero_grad()
        script.engine.backward(script.loss(seed))
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.5)
        script.engine.step()


def gradients_are_put_back(script):
    script.engine.backward(script.loss(0))
    kept = {param: param.grad.clone() for param in script.model.parameters()}
    script.model.zero_grad()
    for param, grad in kept.items():
        param.grad = grad * 2
    script.engine.step()


def gradients_from_autograd(script):
    params = list(script.model.parameters())
    for param, grad in zip(params, torch.autograd.grad(script.loss(0), params), strict=True):
        param.grad = grad
    script.engine.step()


def l2_penalty(script):
    for seed in range(2):
        script.engine.backward(
            script.loss(seed) + 0.1 * sum(param.square().sum() for param in script.model.parameters()))
        script.engine.step()


def embeddings_as_the_head(script):
    batch = script.batch(0)
    labels = batch["shift_labels"] if script.is_split else nn.functional.pad(batch["labels"][:, 1:], (0, 1),
                                                                             value=-100)
    outputs = script.engine(**batch, output_hidden_states=True)
    logits = outputs.hidden_states[-1] @ script.model.get_input_embeddings().weight.T
    term = nn.functional.cross_entropy(logits[0], labels[0])
    script.engine.backward(outputs.loss +
                           (deepspeed.sequence_parallel_loss(term, labels) if script.is_split else term))
    script.engine.step()


def retain_graph(script):
    for seed in range(2):
        script.engine.backward(loss := script.loss(seed), retain_graph=True)
        script.engine.backward(loss.square() / 10)
        script.engine.step()


def embedded(script, seed):
    """The loss, and the embeddings that it came from."""
    kept = []
    handle = script.model.get_input_embeddings().register_forward_hook(lambda *args: kept.append(args[2]))
    loss = script.loss(seed)
    handle.remove()
    return loss, kept[0]


def adversarial_embeddings(script):
    slope, = torch.autograd.grad(*embedded(script, 0))
    script.model.get_input_embeddings().register_forward_hook(lambda *args: args[2] + 0.5 * slope)
    script.train(0)


def gradient_penalty(script):
    loss, embeddings = embedded(script, 0)
    slope, = torch.autograd.grad(loss, embeddings, create_graph=True)
    term = slope.square().sum()
    if script.is_split:
        term = deepspeed.sequence_parallel_loss(term, torch.zeros(1, dtype=torch.long), reduction="sum") * 2
    script.engine.backward(loss + term)
    script.engine.step()


def two_forwards(script):
    for seed in range(2):
        script.engine.backward(script.loss(seed) - 0.5 * script.loss(seed + 5))
        script.engine.step()


def inference_mode(script):
    for seed in range(2):
        with torch.inference_mode():
            script.loss(seed)
        script.train(seed)


def unfreeze(script):
    script.train(0)
    script.model.requires_grad_(True).lm_head.requires_grad_(False)
    script.train(1, 2)


def as_it_is(model):
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable(dict(use_reentrant=True))
    return model.train()


def checkpointed_with_lora(model):
    return scripts.with_lora(checkpointed(model), target_modules=["q_proj", "down_proj"])


def with_a_router(_):
    return tiny_model("mixtral", "eager", num_local_experts=2, output_router_logits=True)


def partly_frozen(model):
    model.model.layers[0].requires_grad_(False)
    return model


def adafactor(params):
    return torch.optim.Adafactor(params, lr=0.02, eps=(1e-2, 1e-3))


def assert_as_in_pytorch(habit, setup, make_optimizer=sgd, prepare=as_it_is, **keys):
    updates = []
    for each in (None, setup):
        habit(script := Script(each, make_optimizer, prepare, **keys))
        updates.append({name: value - script.start[name] for name, value in whole_weights(script.model).items()})
    errors = relative_errors(*reversed(updates), floor=0.1)
    assert max(errors.values()) <= TOLERANCE, max(errors, key=errors.get)


class TestHabits(DistributedTest):

    @pytest.mark.parametrize("setup", ["1", "2", "3", "3 offload"])
    @cases(clip_and_drop, gradients_are_put_back, gradients_from_autograd, l2_penalty, embeddings_as_the_head,
           retain_graph, inference_mode, adversarial_embeddings)
    def test_as_in_pytorch(self, script, setup):
        assert_as_in_pytorch(script, setup)

    @pytest.mark.parametrize("setup, strategy", [("1", "auto"), ("2", "auto"), ("3", "auto"), ("3", "gathered_keys")])
    def test_a_gradient_penalty(self, setup, strategy):
        assert_as_in_pytorch(gradient_penalty, setup, tiled_loss=False, attention_strategy=strategy)

    @pytest.mark.parametrize("prepare, keys, fix", [(as_it_is, {}, '"tiled_loss"'),
                                                    (as_it_is, dict(tiled_loss=False, tiled_mlp=True), '"tiled_mlp"'),
                                                    (with_a_router, dict(tiled_loss=False), "size of 1")])
    def test_what_has_no_second_derivative_is_named(self, prepare, keys, fix):
        with pytest.raises(RuntimeError, match=f"create_graph=True cannot pass.*{fix}"):
            gradient_penalty(Script("3", sgd, prepare, **keys))

    @pytest.mark.parametrize("setup", "23")
    @pytest.mark.parametrize("prepare", [checkpointed, checkpointed_with_lora])
    def test_two_checkpointed_forwards(self, prepare, setup):
        assert_as_in_pytorch(two_forwards, setup, prepare=prepare)

    @pytest.mark.parametrize("setup", "23")
    @pytest.mark.parametrize("make_optimizer", [adamw, adafactor])
    def test_unfreezing(self, make_optimizer, setup):
        assert_as_in_pytorch(unfreeze, setup, make_optimizer, partly_frozen)

    def test_clipping_whole_fp32_sums_in_the_middle_of_a_window(self):
        norms = []
        for size in (1, 2):
            config = engine_config(**SETUPS["1 bf16"],
                                   sequence_parallel=dict(size=size),
                                   gradient_accumulation_steps=2)
            engine = sgd_engine(model := tiny_model(), config)
            for batch in engine.shard_loader([random_batch(seed) for seed in range(2 // size)]):
                engine.backward(engine(**batch).loss)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e3).item())
                engine.step()
            norms.append(float(engine.get_global_grad_norm()))
        assert norms[1] == pytest.approx(norms[2], rel=0.02) and norms[4] == pytest.approx(norms[5], rel=0.02)
        assert norms[3] == pytest.approx(norms[5] / 2, rel=0.02)


class TestLabels(DistributedTest):

    @pytest.mark.parametrize("size", [1, 2])
    @pytest.mark.parametrize("prompts, is_told", [([24], True), ([0, 0, 24, 0], True), ([23, 23], False)])
    def test_a_step_without_any_is_pointed_out(self, prompts, is_told, size):
        engine = scripts.block_engine(tiny_model(), size=size, lr=0.01, gradient_accumulation_steps=size)
        with logged_warnings() as told:
            for batch in engine.shard_loader([random_batch(0, prompt=prompt) for prompt in prompts]):
                engine.backward(engine(**batch).loss)
                engine.step()
        assert any("had no labels" in text for text in told) == (is_told and dist.get_rank() == 0)

    def test_their_share_is_reported(self):
        engine = scripts.block_engine(tiny_model(), keys=dict(report_steps=2), lr=0.01)
        events = []
        engine.monitor.write_events = events.extend
        for batch in engine.shard_loader([random_batch(0, prompt=6)]):
            engine.backward(engine(**batch).loss)
            engine.step()
        assert {name: value for name, value, _ in events}["Train/Throughput/label_share"] == pytest.approx(18 / 24)
