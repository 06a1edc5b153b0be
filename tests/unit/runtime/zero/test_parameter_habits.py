# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What scripts do with parameters outside their module's forward."""

import copy
import io
import os
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from unit.common import DistributedTest
from unit.oracle import assert_same_weights, assert_sharded, device
from unit.runtime.zero.habits import (SETUPS, Run, adamw, assert_as_in_pytorch, at_every_stage, cases, error,
                                      in_every_setup, network, sgd)


def with_term(run, term, make=network, plain_backward=False):
    """`term(model, outputs)` is added to the loss."""
    model = run.model(make)
    engine = run.engine(model, accumulation=2)
    for seed in range(6):
        inputs, targets = run.batch(seed)
        outputs = engine(inputs)
        loss = error(outputs, targets) + term(model, outputs)
        engine.scale(loss).backward() if plain_backward and run.is_sharded else engine.backward(loss)
        engine.step()
    return model


def squares(model, _=None):
    return 0.3 * sum(param.float().square().sum() for param in model.parameters())


def l2_penalty(run):
    return with_term(run, squares)


def l2_penalty_in_a_plain_backward(run):
    return with_term(run, squares, plain_backward=True)


def penalty_before_the_forward(run):
    model = run.model()
    engine = run.engine(model)
    for seed in range(3):
        with torch.no_grad():
            run.loss(engine, seed)
        engine.backward(sum(param.norm() for param in model.parameters()) + run.loss(engine, seed))
        engine.step()
    return model


def penalty_in_a_backward_of_its_own(run):
    model = run.model()
    engine = run.engine(model)
    for seed in range(3):
        engine.backward(run.loss(engine, seed))
        engine.backward(squares(model))
        engine.step()
    return model


class Regularized(nn.Sequential):

    def forward(self, inputs):
        return super().forward(inputs) + 0.02 * squares(self).to(inputs.dtype)


def penalty_inside_the_forward(run):
    return with_term(run, lambda *_: 0, lambda: Regularized(*network()))


class WithSpareHead(nn.Sequential):

    def forward(self, inputs):
        return self[2](self[1](self[0](inputs)))


def weights_in_the_loss(run):
    """One is used in its module too, and the others nowhere else."""

    def term(model, outputs):
        tied = (outputs @ model[2].weight)[:, :5] @ model[0].weight.T
        return nn.functional.linear(tied, model[3].weight, model[3].bias).float().square().mean()

    return with_term(run, term, lambda: WithSpareHead(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Linear(7, 2)))


def hook_on_a_penalized_weight(run):
    model = run.model()
    engine = run.engine(model)
    model[0].weight.register_hook(lambda grad: grad.tril())
    for seed in range(2):
        engine.backward(run.loss(engine, seed) + squares(model))
        engine.step()
    return model


def averaged(run, **options):
    model = run.model(sharded_early=True)
    engine = run.engine(model)
    average = swa_utils.AveragedModel(model, **options)
    for seed in range(3):
        run.train(engine, [seed])
        average.update_parameters(model)
    return average.module


def exponential_average(run):
    return averaged(run, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))


def equal_average(run):
    return averaged(run)


def teacher_that_is_an_average(run):
    model = run.model(sharded_early=True)
    teacher, engine = copy.deepcopy(model).requires_grad_(False), run.engine(model)
    for seed in range(3):
        inputs, targets = run.batch(seed)
        engine.backward(error(engine(inputs), targets + teacher(inputs)))
        engine.step()
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.data.mul_(0.5).add_(fast.data, alpha=0.5)
    return model


def other_weights_for_an_evaluation(run):
    model = run.model()
    engine = run.engine(model)
    for seed in range(3):
        run.train(engine, [seed])
        backup = [param.detach().clone() for param in model.parameters()]
        with torch.no_grad():
            for param in model.parameters():
                param.fill_(0.1)
            assert engine(run.batch(0)[0]).std() < 1e-6
        for param, values in zip(model.parameters(), backup, strict=True):
            param.data.copy_(values)
    return model


def data_is_swapped_and_put_back(run):
    model = run.model()
    run.train(engine := run.engine(model), range(2))
    backup = [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = param.data * 0.5
    with torch.no_grad():
        run.loss(engine, 0)
    engine.optimizer.state_dict()
    for param, values in zip(model.parameters(), backup, strict=True):
        param.data = values
    run.train(engine, range(2))
    return model


def writes_that_keep_the_sum(run):

    def _apply(weight):
        """A module's method of this name means the placeholders."""
        weight.data[:2] = weight.data[[1, 0]]

    model = run.model(lambda: nn.Sequential(nn.Linear(5, 200), nn.Tanh(), nn.Linear(200, 100), nn.Linear(100, 3)))
    engine = run.engine(model, sgd(model.parameters(), lr=0.02))
    for change in (_apply, lambda weight: weight.data[:2].neg_()):
        change(model[0].weight)
        run.train(engine, [0])
    return model


def writes_between_steps(run):
    model = run.model()
    engine = run.engine(model)
    for seed in range(3):
        run.train(engine, [seed])
        model[0].weight.data.clamp_(-0.2, 0.2)
        model[0].bias.data = model[0].bias.data * 2
        with torch.no_grad():
            model[3].weight[1:3, 2] += 0.5
            model[5].bias -= 0.1
    run.train(engine, [3])
    return model


def decay_by_rank(run):
    model = run.model(sharded_early=True)
    params = list(model.parameters())
    matrices, vectors = [param for param in params
                         if param.ndim > 1], [param for param in params if len(param.shape) == 1]
    assert [param.dim() for param in matrices + vectors] == [2] * 3 + [1] * 5
    run.train(run.engine(model, sgd([dict(params=matrices, weight_decay=1.0), dict(params=vectors)])), range(2))
    return model


def merge_an_adapter(run):
    model = run.model(sharded_early=True)
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0", "3"], init_lora_weights=False))
    run.train(run.engine(adapted), range(2))
    merged = adapted.merge_and_unload().requires_grad_(True)
    run.train(run.engine(merged), range(2))
    return merged


def second_engine(run):
    model = run.model()
    run.train(run.engine(model), range(3))
    run.train(run.engine(model, adamw(model.parameters()), accumulation=2), range(4))
    return model


def second_engine_with_the_same_optimizer(run):
    model = run.model()
    optimizer = adamw(model.parameters())
    run.train(first := run.engine(model, optimizer), range(3))
    if run.is_sharded:
        first.destroy()
    run.train(run.engine(model, optimizer), range(3))
    return model


class TestHabits(DistributedTest):

    @in_every_setup
    @cases(l2_penalty, l2_penalty_in_a_plain_backward, penalty_before_the_forward, penalty_in_a_backward_of_its_own,
           penalty_inside_the_forward, weights_in_the_loss, hook_on_a_penalized_weight, exponential_average,
           equal_average, teacher_that_is_an_average, other_weights_for_an_evaluation, writes_between_steps,
           data_is_swapped_and_put_back, writes_that_keep_the_sum, decay_by_rank, merge_an_adapter, second_engine,
           second_engine_with_the_same_optimizer)
    def test_as_in_pytorch(self, script, setup):
        assert_as_in_pytorch(script, setup)

    @at_every_stage
    def test_an_engine_whose_parameters_were_taken_says_so(self, setup):
        run = Run(SETUPS[setup])
        first = run.engine(model := run.model())
        run.engine(model)
        with pytest.raises(ZeRORuntimeException, match="A later deepspeed.initialize has taken over"):
            run.train(first, [0])

    @pytest.mark.parametrize("setup", ["2", "3", "3 kept whole"])
    def test_a_compiled_model(self, setup):

        def script(run):
            torch.compiler.reset()
            engine = run.engine(model := run.model(), accumulation=2)
            if run.is_sharded:
                engine.compile(backend="eager")
            for seed in range(4):
                engine.backward(run.loss(engine, seed) + squares(model))
                engine.step()
            return model

        assert_as_in_pytorch(script, setup)

    @pytest.mark.world_size(4)
    @cases(l2_penalty, writes_between_steps, exponential_average)
    def test_with_hpzs_second_copy(self, script):
        assert_as_in_pytorch(script, dict(stage=3, zero=dict(zero_hpz_partition_size=2)))

    def test_an_engine_for_inference_comes_and_goes(self):

        def script(run):
            engine = run.engine(model := run.model())
            run.train(engine, [0])
            if run.is_sharded:
                other = deepspeed.initialize(model=model, config=run.config())[0]
                with torch.no_grad():
                    run.loss(other, 0)
            run.train(engine, [1, 2])
            if run.is_sharded:
                other.destroy()
                assert len(model[0]._forward_pre_hooks) == 2
            run.train(engine, [3, 4])
            return model

        assert_as_in_pytorch(script, "3")


class TestReleasedParameters(DistributedTest):

    @staticmethod
    def models():
        return Run().model(), Run(SETUPS["3"]).model(sharded_early=True)

    def test_one_rank_can_ask_what_needs_no_values(self):
        _, model = self.models()
        if dist.get_rank() == 0:
            weight = model[0].weight
            assert isinstance(weight, nn.Parameter) and type(weight).__name__ == "Parameter"
            assert weight.numel() == weight.data.numel() == weight.shape.numel() == weight.size(0) == 0
            assert weight.shape == (0, ) and weight.shape == torch.Size([0]) and weight.data.shape == (0, )
            assert (weight.ndim, weight.shape[1], weight.ds_numel) == (2, 5, 35)
            assert weight.new_ones(2).sum() == 2 and torch.zeros_like(weight).shape == (7, 5)
            assert weight.to(device()) is weight and "Parameter" in repr(weight)
            assert all(value.shape == torch.Size([0]) for value in model.state_dict().values())
            model.to(device()).zero_grad()

    def test_values_that_leave_torch_are_whole(self):
        plain, model = self.models()
        want, weight = plain[0].weight.detach().cpu(), model[0].weight
        torch.save(weight.data, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())).cpu(), want)
        assert weight.tolist() == want.tolist() and (weight.detach().cpu().numpy() == want.numpy()).all()
        saved = safetensors.torch.save(dict(weight=weight.detach().contiguous().cpu()))
        assert torch.equal(safetensors.torch.load(saved)["weight"], want)
        assert_sharded(model)

    def test_initialization_takes_rank_0s_numbers(self):
        plain, model = self.models()
        for each, seed in ((plain, 0), (model, dist.get_rank())):
            torch.manual_seed(seed)
            nn.init.xavier_uniform_(each[0].weight)
            nn.init.orthogonal_(each[3].weight)
        assert_same_weights(model, plain)

    def test_a_penalty_holds_one_parameter_and_a_bucket_of_gradients_at_a_time(self):
        run = Run(SETUPS["3 in small parts"])
        engine, saved, waiting = run.engine(model := run.model()), [], []
        loss = run.loss(engine, 0)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor,
                                                      lambda same: same):
            penalty = sum(param.square().sum() for param in model.parameters())
        assert len(saved) == 8 and torch.Tensor not in map(type, saved)
        assert_sharded(model)
        loss.register_hook(lambda _: waiting.append(len(model[0].weight.ds_gradients.present)))
        engine.backward(loss + penalty)
        assert waiting == [8]

    def test_a_write_keeps_the_fp32_weights_that_it_does_not_change(self):
        run = Run(SETUPS["3 bf16"], torch.bfloat16)
        run.train(run.engine(model := run.model()), [0])
        before = deepspeed.utils.safe_get_full_fp32_param(weight := model[0].weight)
        weight.data.clamp_(max=0.125)
        want = torch.where(before.bfloat16() > 0.125, 0.125, before)
        assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(weight), want)

    def test_a_write_to_a_state_dict_is_refused(self):
        entries = list(self.models()[1].state_dict().values())
        for write in (lambda: entries[0].data.copy_(entries[0] / 2),
                      lambda: torch._foreach_lerp_(entries, entries, 0.5)):
            with pytest.raises(RuntimeError, match=r"would change nothing. Use model.parameters\(\)"):
                write()
        torch.save(entries, file := io.BytesIO())
        assert type(torch.load(io.BytesIO(file.getvalue()))[0]) is type(copy.deepcopy(entries)[0]) is torch.Tensor

    def test_what_cannot_be_done_is_named(self):
        weight = self.models()[1][0].weight
        with pytest.raises(RuntimeError, match="needs torch.no_grad"):
            weight.mul_(2)
        with pytest.raises(RuntimeError, match="would change the shape"):
            weight.data.t_()
        with pytest.raises(RuntimeError, match=r"cannot get the shape \(2,\)"):
            weight.data = torch.ones(2)

    @pytest.mark.parametrize("writes", [False, True])
    def test_one_rank_alone_gets_an_error(self, writes):
        plain, model = self.models()
        if dist.get_rank() == 0:
            with mock.patch.dict(os.environ, DS_LONE_RANK_TIMEOUT="0.2"):
                with pytest.raises(RuntimeError, match="use it on every rank.*GatheredParameters"):
                    model[0].weight.data.zero_() if writes else model[0].weight.sum()
        dist.barrier()
        assert model[0].weight.sum() == plain[0].weight.sum()
