# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What scripts do with gradients between the forward and the step."""

import functools
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed import comm as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from unit.common import DistributedTest
from unit.runtime.zero.habits import (SETUPS, Run, adamw, assert_as_in_pytorch, at_every_stage, cases, error,
                                      in_every_setup, network, sgd)
from unit.util import fp16_on_any_cpu, logged_warnings


def between_batches(run, act, weight_decay=0.1):
    """`act(engine, optimizer, seed)` comes after every backward."""
    model = run.model()
    optimizer = sgd(model.parameters(), weight_decay=weight_decay)
    engine = run.engine(model, optimizer, accumulation=2)
    for seed in range(4):
        engine.backward(run.loss(engine, seed))
        act(engine, optimizer, seed)
        engine.step()
    return model


def zero_grad_everywhere(run):
    """The last drops all of a window, which then moves nothing, not even by decay."""

    def drop(engine, optimizer, seed):
        owner = {0: engine, 1: engine.module, 3: optimizer, 4: engine.optimizer, 6: engine.module[3], 11: engine}
        if seed in owner:
            owner[seed].zero_grad()

    model = run.model()
    optimizer = sgd(model.parameters(), weight_decay=0.1)
    engine = run.engine(model, optimizer, 3)
    for seed in range(12):
        engine.backward(run.loss(engine, seed))
        drop(engine, optimizer, seed)
        engine.step()
    return model


def zeros_in_place_of_none(run):
    return between_batches(run,
                           lambda engine, _, seed: (engine.module
                                                    if seed else engine.optimizer).zero_grad(set_to_none=False)
                           if seed in (0, 3) else None,
                           weight_decay=1.0)


def zero_grad_after_the_forward(run):
    model = run.model()
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        loss = run.loss(engine, seed)
        model.zero_grad()
        engine.backward(loss)
        engine.step()
    return model


def clip_norm(run):
    return between_batches(run, lambda engine, *_: nn.utils.clip_grad_norm_(engine.module.parameters(), 0.4))


def clip_other_norms_and_values(run):

    def clip(engine, optimizer, _):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"][:2], 0.05, norm_type=torch.inf, foreach=True)
        nn.utils.clip_grad_norm_(engine.module[3].parameters(), 1.0, norm_type=1)
        nn.utils.clip_grad_value_(engine.module[5].parameters(), 0.1)

    return between_batches(run, clip)


def edit_gradients(run):

    def edit(engine, *_):
        first, last = engine.module[0], engine.module[5]
        first.weight.grad[2:4] = 0
        first.bias.grad.data.view(-1)[1].add_(0.1)
        last.weight.grad = last.weight.grad - last.weight.grad.mean(1, keepdim=True)
        last.bias.grad /= 2
        last.bias.grad.add_(last.bias.detach(), alpha=0.1)

    return between_batches(run, edit)


def gradient_surgery(run):
    """With gradients that are kept across zero_grad and across a step, and one from torch.autograd.grad."""
    model = run.model()
    engine, params, previous = run.engine(model), list(model.parameters()), None
    for seed in range(3):
        engine.backward(run.loss(engine, seed))
        kept = [param.grad.detach() for param in params]
        model.zero_grad()
        local = torch.autograd.grad(run.loss(engine, seed + 5), params)
        engine.backward(run.loss(engine, seed + 10))
        for number, param in enumerate(params):
            param.grad.add_(kept[number], alpha=0.5)
            param.grad += local[number]
            param.grad[:2] += local[number][:2]
            param.grad.data = param.grad.data.clamp(-0.3, 0.3) + (previous[number] / 2 if previous else 0)
        previous = [param.grad for param in params]
        engine.step()
    return model


def hook_in_a_plain_backward(run):
    """It is not linear in the batch, so all ranks take the same one."""
    model = run.model()
    model[5].weight.register_hook(
        lambda grad: grad.tril() + grad.square() / getattr(engine.optimizer, "loss_scale", 1))
    engine, run.ranks = run.engine(model, accumulation=4), 1
    for seed in range(4):
        loss = run.loss(engine, seed)
        engine.scale(loss).backward() if run.is_sharded else engine.backward(loss)
        engine.step()
    return model


def average_gradients_by_hand(run):

    def average(engine, *_):
        for param in engine.module.parameters() if run.is_sharded else ():
            torch.distributed.all_reduce(param.grad)
            param.grad /= run.ranks

    return between_batches(run, average)


def assign_gradients(run):
    model = run.model()
    engine = run.engine(model)
    for seed in range(2):
        params = list(model.parameters())
        for param, grad in zip(params, torch.autograd.grad(run.loss(engine, seed), params), strict=True):
            param.grad = grad
        engine.step()
    return model


def adversarial_inputs(run):
    model = run.model()
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        inputs, targets = run.batch(seed)
        slope, = torch.autograd.grad(error(engine(inputs.requires_grad_()), targets) * len(inputs), inputs)
        engine.backward(error(engine(inputs.detach() + 2 * slope), targets))
        engine.step()
    return model


def gradients_that_are_only_looked_at(run):
    """By the last output, and by parameters. Neither may count for the step."""
    model = run.model()
    engine = run.engine(model, adamw(model.parameters()), accumulation=2)
    for seed in range(4):
        inputs, targets = run.batch(seed)
        outputs = engine(inputs)
        slope, = torch.autograd.grad(error(outputs, targets) * len(inputs), outputs, retain_graph=True)
        torch.autograd.grad(outputs.sum(), list(model.parameters()), retain_graph=True)
        engine.backward(error(model[0](inputs)[:, :3], targets + slope))
        engine.step()
    return model


def input_gradient_of_a_plain_backward(run):
    model = run.model()
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        inputs, targets = run.batch(seed)
        loss = error(engine(inputs.requires_grad_()), targets)
        engine.scale(loss).backward() if run.is_sharded else engine.backward(loss)
        scale = engine.optimizer.loss_scale if run.dtype == torch.float16 else 1
        engine.backward(error(engine(inputs.detach() + 4 * len(inputs) * inputs.grad / scale), targets))
        engine.step()
    return model


class Checkpointed(nn.Sequential):

    def forward(self, hidden):
        for layer in self:
            hidden = checkpoint(layer, hidden.requires_grad_(), use_reentrant=True)
        return hidden


def two_forwards(run, make=network, plain_backward=False):
    model = run.model(make)
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        loss = run.loss(engine, seed) + run.loss(engine, seed + 10)
        engine.scale(loss).backward() if plain_backward and run.is_sharded else engine.backward(loss)
        engine.step()
    return model


def two_checkpointed_forwards(run):
    return two_forwards(run, lambda: Checkpointed(*network()))


def two_forwards_and_a_plain_backward(run):
    return two_forwards(run, plain_backward=True)


def retain_graph(run, plain_backward=False):
    model = run.model(sharded_early=True)
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        inputs, targets = run.batch(seed)
        outputs = engine(inputs)
        for loss, options in ((error(outputs, targets), dict(retain_graph=True)), (outputs.float().abs().mean(), {})):
            if plain_backward and run.is_sharded:
                engine.scale(loss).backward(**options)
            else:
                engine.backward(loss, **options)
        engine.step()
    return model


def retain_graph_in_a_plain_backward(run):
    return retain_graph(run, plain_backward=True)


def gradient_penalty(run, alone=False, plain_backward=False):
    model = run.model(sharded_early=True)
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        inputs, targets = run.batch(seed)
        outputs = engine(inputs.requires_grad_())
        slope, = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        loss = 5 * slope.float().square().mean() + (0 if alone else error(outputs, targets))
        engine.scale(loss).backward() if plain_backward and run.is_sharded else engine.backward(loss)
        engine.step()
    return model


def gradient_penalty_alone(run):
    return gradient_penalty(run, alone=True)


def gradient_penalty_in_a_plain_backward(run):
    return gradient_penalty(run, plain_backward=True)


def penalty_on_the_weights_gradient(run):
    """It is not linear in the batch, so all ranks take the same one."""
    model = run.model()
    engine, run.ranks = run.engine(model), 1
    for seed in range(2):
        loss = run.loss(engine, seed)
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        engine.backward(loss + 0.2 * sum(grad.float().square().sum() for grad in grads))
        engine.step()
    return model


def inference_mode_between_steps(run):
    model = run.model()
    engine = run.engine(model, accumulation=2)
    for seed in range(4):
        with torch.inference_mode():
            run.loss(engine, seed)
            model[0].weight.norm()
        # With two, ZeRO-3 has a trace of the modules, and keeps for a backward what the next evaluation gathers.
        run.train(engine, [seed, seed + 1])
    return model


def backward_for_some_parameters(run):
    model = run.model()
    engine = run.engine(model, adamw(model.parameters()))
    for seed in range(2):
        loss = run.loss(engine, seed)
        (engine.scale(loss) if run.is_sharded else loss).backward(inputs=list(model[3].parameters()))
        engine.step()
    return model


class TestHabits(DistributedTest):

    @in_every_setup
    @cases(zero_grad_everywhere, zeros_in_place_of_none, zero_grad_after_the_forward, clip_norm,
           clip_other_norms_and_values, edit_gradients, gradient_surgery, hook_in_a_plain_backward,
           average_gradients_by_hand, assign_gradients, adversarial_inputs, gradients_that_are_only_looked_at,
           input_gradient_of_a_plain_backward, two_checkpointed_forwards, two_forwards_and_a_plain_backward,
           retain_graph, retain_graph_in_a_plain_backward, gradient_penalty, gradient_penalty_alone,
           gradient_penalty_in_a_plain_backward, penalty_on_the_weights_gradient, inference_mode_between_steps,
           backward_for_some_parameters)
    def test_as_in_pytorch(self, script, setup):
        assert_as_in_pytorch(script, setup)

    @at_every_stage
    def test_a_gradient_shows_the_whole_batch_until_the_step(self, setup):
        seen = []
        for run in (Run(), Run(SETUPS[setup])):
            engine = run.engine(model := run.model())
            assert all(param.grad is None for param in model.parameters())
            engine.backward(run.loss(engine, 0))
            seen.append([nn.utils.clip_grad_norm_(model.parameters(), 100)] +
                        [param.grad.clone() for param in model.parameters()])
            engine.step()
            assert all(param.grad is None for param in model.parameters())
        torch.testing.assert_close(*seen)

    @pytest.mark.parametrize("setup", ["2", "3", "3 offload"])
    def test_clipping_agrees_with_the_functions_for_sharded_gradients(self, setup):
        run = Run(SETUPS[setup])
        engine = run.engine(model := run.model())
        engine.backward(run.loss(engine, 0))
        safe_set_full_grad(param := model[1].bias, torch.full((7, ), 2.0, device=param.device).repeat(2))
        assert nn.utils.clip_grad_norm_(param, 7**0.5).item() == pytest.approx(2 * 7**0.5)
        torch.testing.assert_close(safe_get_full_grad(param), torch.ones(7, device=param.device))

    def test_clipping_by_value_does_not_hide_an_overflow(self):
        with fp16_on_any_cpu():
            run = Run(dict(stage=3, fp16=dict(enabled=True, initial_scale_power=30)), torch.float16)
            engine = run.engine(model := run.model())
        engine.backward(run.loss(engine, 0))
        nn.utils.clip_grad_value_(model.parameters(), 1e-6)
        engine.step()
        assert not engine.was_step_applied()

    def test_the_norm_of_an_experts_gradient_is_refused(self):
        run = Run(SETUPS["2"])
        model = run.model(lambda: MoE(5, nn.Linear(5, 5), num_experts=2, ep_size=2, min_capacity=0))
        engine = run.engine(
            model,
            sgd(split_params_into_different_moe_groups_for_optimizer(dict(params=list(model.parameters()),
                                                                          name="all"))))
        engine.backward(engine(run.batch(0)[0])[0].sum())
        with pytest.raises(RuntimeError, match="differs between ranks.*gradient_clipping"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def test_a_penalty_does_not_keep_the_model_gathered(self):
        run = Run(SETUPS["3 in small parts"])
        model = run.model(lambda: nn.Sequential(*network()[:3], *(nn.LayerNorm(7) for _ in range(8))))
        engine, most = run.engine(model), []
        inputs = run.batch(0)[0].requires_grad_()
        slope, = torch.autograd.grad(engine(inputs).pow(3).sum(), inputs, create_graph=True)
        for param in model.parameters():
            param.register_hook(lambda _: most.append(sum(other.numel() > 0 for other in model.parameters())))
        assert not any(param.numel() for param in model.parameters())
        engine.backward(slope.square().sum())
        assert 0 < max(most) <= 6

    def test_dropping_each_batch_of_a_window_is_pointed_out(self):
        run = Run(SETUPS["2"])
        with logged_warnings() as told:
            between_batches(run, lambda engine, *_: engine.zero_grad())
        assert any("unfinished accumulation window" in text for text in told) == (dist.get_rank() == 0)

    @pytest.mark.parametrize("setup", "23")
    @pytest.mark.parametrize("use", ["norm", "zero_grad"])
    def test_one_rank_alone_gets_an_error(self, setup, use):
        run = Run(SETUPS[setup])
        engine = run.engine(model := run.model())
        engine.backward(run.loss(engine, 0))
        call = model.zero_grad if use == "zero_grad" else functools.partial(torch.norm, model[0].weight.grad)
        if dist.get_rank() == 0:
            with mock.patch.dict(os.environ, DS_LONE_RANK_TIMEOUT="0.2"):
                with pytest.raises(RuntimeError, match="every rank must make the same call"):
                    call()
        dist.barrier()
        call()
        engine.step()
