# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What scripts do with their optimizer's groups and state, and optimizers that need a tensor's shape."""

import collections
import copy
import pickle
import types
from functools import partial
from unittest import mock

import bitsandbytes
import pytest
import torch
import transformers
from torch import nn

from deepspeed import comm as dist
from deepspeed import utils
from deepspeed.checkpoint import ds_to_universal
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils import safe_get_full_optimizer_state, set_z3_leaf_modules
from unit.common import DistributedTest
from unit.oracle import whole_weights
from unit.runtime.zero.habits import (SETUPS, Run, adamw, assert_as_in_pytorch, at_every_stage, cases, in_every_setup,
                                      network, sgd)
from unit.util import fp16_on_any_cpu, logged_warnings

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")


def empty_groups(run):
    model = run.model()
    model[1].requires_grad_(False)
    groups = [[], list(model[0].parameters()), list(model[1].parameters()), [], list(model[2:].parameters())]
    optimizer = sgd([dict(params=params, lr=0.05 * (number + 1)) for number, params in enumerate(groups)])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    engine = run.engine(model, optimizer, scheduler=scheduler)
    run.train(engine, range(3))
    assert [list(map(id, group["params"]))
            for group in engine.optimizer.param_groups] == [list(map(id, params)) for params in groups]
    return model


def groups_change(run):
    """Also in the middle of a window, and between a backward and its step."""
    model = run.model()
    model[:2].requires_grad_(False)
    optimizer = adamw(model[3:].parameters())
    engine = run.engine(model, optimizer, accumulation=2)
    run.train(engine, range(3))
    engine.optimizer.add_param_group(dict(params=list(model[0].requires_grad_(True).parameters()), lr=0.02))
    run.train(engine, range(4))
    model[1].requires_grad_(True)
    engine.backward(run.loss(engine, 0))
    optimizer.param_groups[1]["params"] += [*model[1].parameters(), optimizer.param_groups[0]["params"].pop()]
    engine.step()
    del optimizer.param_groups[0]["params"][0]
    run.train(engine, range(4))
    return model


def freeze_and_unfreeze(run, make=adamw):
    model = run.model()
    model[0].requires_grad_(False)
    engine = run.engine(model, make(model.parameters()), accumulation=2)
    run.train(engine, range(2))
    model[0].requires_grad_(True)
    run.train(engine, range(3))
    model[3].requires_grad_(False)
    run.train(engine, range(5))
    model[3].requires_grad_(True)
    run.train(engine, range(2))
    return model


class Heads(nn.Module):

    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(5, 7), nn.ModuleList(nn.Linear(7, 3) for _ in range(4))

    def forward(self, inputs, head):
        return self.heads[head](self.body(inputs))


def use_heads(run, engine, heads):
    for seed, head in enumerate(heads):
        engine.backward(run.loss(engine, seed, head))
        engine.step()


def idle_heads(run, make=adamw):
    """One is used only early in a window, and one never."""
    model = run.model(Heads)
    use_heads(run, run.engine(model, make(model.parameters()), accumulation=2), [0, 0, 1, 0, 2, 2, 1, 1, 0, 2])
    return model


def clear_state(run, make=adamw):
    model = run.model()
    optimizer = make(model.parameters())
    engine, params = run.engine(model, optimizer), list(model.parameters())
    run.train(engine, range(2))
    optimizer.state[params[0]].clear()
    optimizer.state[params[2]] = {}
    del engine.optimizer.state[params[4]]
    assert optimizer.state.pop(params[6]) and params[6] not in optimizer.state and params[5] in optimizer.state
    run.train(engine, range(2))
    optimizer.state.clear()
    run.train(engine, range(2))
    optimizer.state[params[1]].clear()
    optimizer.state = collections.defaultdict(dict)
    run.train(engine, range(2))
    return model


def edit_state(run):
    model = run.model()
    engine = run.engine(model, optimizer := adamw(model.parameters()))
    run.train(engine, range(3))
    first, last = optimizer.state[model[0].weight], optimizer.state[model[5].weight]
    assert first["step"] == 3 and first["exp_avg"].shape == (7, 5)
    first["exp_avg"][:3].zero_()
    first["exp_avg_sq"].mul_(9)
    last["exp_avg"] = torch.zeros_like(last["exp_avg"])
    last["step"].zero_()
    run.train(engine, range(2))
    return model


def state_from_before_the_engine(run):
    plain = Run(dtype=run.dtype)
    model = run.model()
    plain.train(plain.engine(model, optimizer := adamw(model.parameters())), range(2))
    run.train(run.engine(model, optimizer), range(2))
    return model


def adafactor(params):
    return torch.optim.Adafactor(params, lr=0.05, eps=(1e-3, 1e-3), weight_decay=2.0)


def factored_state(run):
    return idle_heads(run, adafactor)


def factored_state_and_unfreezing(run):
    return freeze_and_unfreeze(run, adafactor)


def factored_state_is_cleared(run):
    return clear_state(run, adafactor)


class Normalized(torch.optim.Optimizer):
    """As people write them: it needs shapes, counts its calls, and is told about parameters in its constructor."""

    def __init__(self, params):
        super().__init__(params, dict(lr=0.1, count=0))
        self.calls = 0
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["by_row"] = param.ndim == 2

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            for param in (param for param in group["params"] if param.grad is not None):
                norm = param.grad.norm(dim=1, keepdim=True) if self.state[param]["by_row"] else param.grad.norm()
                param.sub_(group["lr"] * param.grad / (norm + 0.1) / (self.calls * group["count"])**0.25)


def optimizer_of_ones_own(run):
    return freeze_and_unfreeze(run, lambda params: Normalized([dict(params=[param]) for param in params]))


class Choosy(torch.optim.SGD):
    """It knows some parameters by name, some by a set, and some by their ids."""

    def __init__(self, model):
        super().__init__(model.named_parameters(), lr=0.1)
        self.doubled, self.factors = {model[3].weight}, {id(model[0].weight): 3}

    @torch.no_grad()
    def step(self):
        for name, param in zip(self.param_groups[0]["param_names"], self.param_groups[0]["params"], strict=True):
            factor = (1 + (param in self.doubled)) * self.factors.get(id(param), 1) * (2 if "bias" in name else 1)
            param.sub_(param.grad, alpha=0.1 * factor)


def optimizer_with_tables_of_parameters(run):
    model = run.model()
    run.train(run.engine(model, Choosy(model)), range(2))
    return model


class Joined(torch.optim.Optimizer):

    def __init__(self, *optimizers):
        self.optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def muon_and_adamw(run):
    model = run.model(sharded_early=True)
    optimizer = Joined(torch.optim.Muon([param for param in model.parameters() if param.ndim == 2], lr=0.05),
                       adamw([param for param in model.parameters() if param.ndim != 2]))
    # Its iteration is in bf16, where the order in which rows are summed would show.
    engine, run.ranks = run.engine(model, optimizer), 1
    run.train(engine, range(3))
    return model


OPTIMIZERS = {
    "momentum": lambda params: sgd(params, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "NAdam": lambda params: torch.optim.NAdam(params, lr=0.05, eps=0.01),
    "Adagrad": lambda params: torch.optim.Adagrad(params, lr=0.1, lr_decay=0.5, initial_accumulator_value=0.1),
    "amsgrad": lambda params: adamw(params, amsgrad=True, foreach=True),
    "ASGD": lambda params: torch.optim.ASGD(params, lr=0.1, lambd=0.5),
    "transformers' Adafactor": lambda params: transformers.Adafactor(params, lr=0.05, relative_step=False, beta1=0.5),
}


class TestHabits(DistributedTest):

    @in_every_setup
    @cases(empty_groups, groups_change, freeze_and_unfreeze, idle_heads, clear_state, edit_state,
           state_from_before_the_engine, factored_state, factored_state_and_unfreezing, factored_state_is_cleared,
           optimizer_of_ones_own, optimizer_with_tables_of_parameters)
    def test_as_in_pytorch(self, script, setup):
        assert_as_in_pytorch(script, setup)

    @needs_muon
    @pytest.mark.parametrize("setup", ["1", "2", "3", "3 offload", "3 in small parts"])
    def test_muon(self, setup):
        assert_as_in_pytorch(muon_and_adamw, setup)

    @pytest.mark.parametrize("setup", "23")
    @pytest.mark.parametrize("name", OPTIMIZERS)
    @cases(idle_heads, freeze_and_unfreeze)
    def test_other_optimizers(self, script, name, setup):
        assert_as_in_pytorch(lambda run: script(run, OPTIMIZERS[name]), setup)

    @pytest.mark.parametrize("setup", ["2 offload", "3 offload", "3 partly"])
    @cases(idle_heads, freeze_and_unfreeze, clear_state)
    def test_cpu_adam(self, script, setup):
        partly = dict(stage=3, zero=dict(offload_optimizer=dict(device="cpu", ratio=0.5), sub_group_size=20))

        def with_cpu_adam(run):
            options = dict(lr=0.05, eps=0.01, weight_decay=0.3)
            return script(run, (lambda params: DeepSpeedCPUAdam(params, **options)) if run.is_sharded else adamw)

        assert_as_in_pytorch(with_cpu_adam, SETUPS.get(setup, partly))

    @pytest.mark.parametrize("setup", "23")
    @cases(idle_heads, factored_state)
    def test_with_autocasts_loss_scale(self, script, setup):
        autocast = dict(SETUPS[setup], torch_autocast=dict(enabled=True, dtype="float16"))
        with fp16_on_any_cpu(), mock.patch.object(torch.amp, "GradScaler", partial(torch.amp.GradScaler,
                                                                                   init_scale=64)):
            assert_as_in_pytorch(script, autocast, tolerance=0.02)

    @pytest.mark.parametrize("setup", "23")
    def test_an_8_bit_optimizer(self, setup):
        """At these sizes its state is in 32 bits."""
        make = partial(bitsandbytes.optim.AdamW8bit, lr=0.05, eps=0.01, weight_decay=0.3)
        run = Run(SETUPS[setup])
        model = run.model(Heads)
        use_heads(run, run.engine(model, optimizer := make(model.parameters())), [0, 1])
        moved = {name for name, value in whole_weights(model).items() if not torch.equal(value, run.start[name])}
        assert {name.rpartition(".")[0] for name in moved} == {"body", "heads.0", "heads.1"}
        with pytest.raises(RuntimeError, match="quantizes its state.*elementwise_optimizer"):
            optimizer.state[model.body.weight].clear()
        whole = dict(SETUPS[setup], zero=dict(elementwise_optimizer=False))
        assert_as_in_pytorch(partial(idle_heads, make=make), whole)

    @pytest.mark.world_size(3)
    @at_every_stage
    @cases(groups_change, idle_heads, factored_state_and_unfreezing)
    def test_ranks_without_a_piece(self, script, setup):
        assert_as_in_pytorch(script, setup)

    @pytest.mark.parametrize("make", [adamw, adafactor])
    def test_ranks_use_different_heads_where_whole_buffers_are_reduced(self, make):

        def script(run):
            model = run.model(Heads)
            engine = run.engine(model, make(model.parameters()))
            for seed in range(3):
                heads = [1 - dist.get_rank()] if run.is_sharded else [0, 1]
                engine.backward(sum(Run(dtype=run.dtype).loss(engine, seed, 3 * head) for head in heads) / len(heads))
                engine.step()
            return model

        assert_as_in_pytorch(script, "1 bf16")

    @at_every_stage
    def test_the_optimizer_can_be_pickled(self, setup):
        run = Run(SETUPS[setup])
        run.train(run.engine(model := run.model(), optimizer := adamw(model.parameters())), [0])
        assert [state["step"] for state in pickle.loads(pickle.dumps(optimizer)).state.values()] == [1]

    @pytest.mark.parametrize("setup", "23")
    def test_the_functions_for_sharded_state_reach_whole_tensors(self, setup):
        run = Run(SETUPS[setup])
        model = run.model()
        run.train(run.engine(model, adamw(model.parameters()), zero=dict(elementwise_optimizer=False)), [0])
        want = torch.arange(35.0).view(7, 5).to((weight := model[0].weight).device)
        utils.safe_set_full_optimizer_state(weight, want, "exp_avg")
        if setup == "3":
            utils.safe_set_local_optimizer_state(weight, -utils.safe_get_local_optimizer_state(weight, "exp_avg"),
                                                 "exp_avg")
        assert torch.equal(safe_get_full_optimizer_state(weight, "exp_avg"), -want if setup == "3" else want)

    def test_an_expert_that_no_rank_has_chosen_stays(self):

        def script(run):
            model = run.model(Heads)
            set_z3_leaf_modules(model, [Heads])
            engine, ranks = run.engine(model, adamw(model.parameters())), dist.get_world_size()
            for heads in ([0, 1], [2, 2], [1, 0]):
                own = [heads[dist.get_rank()]] * ranks if run.is_sharded else heads
                # All ranks have the same batch, and call the leaf twice.
                engine.backward(sum(Run().loss(engine, 0, head) for head in own) / ranks)
                engine.step()
            return model

        assert_as_in_pytorch(script, "3")

    @at_every_stage
    def test_each_rank_has_its_share_of_whole_state(self, setup):
        run = Run(SETUPS[setup])
        model = run.model(lambda: nn.Sequential(*network(), nn.Linear(3, 3)))
        optimizer = OPTIMIZERS["transformers' Adafactor"](model.parameters())
        run.train(run.engine(model, optimizer), [0])
        own = torch.tensor([state["exp_avg"].numel() for state in optimizer.state.values() if state]).sum()
        assert abs(own - sum(start.numel() for start in run.start.values()) / 2) <= 2
        assert optimizer.state[model[0].weight]["exp_avg_sq_row"].clone().shape == (7, )

    @at_every_stage
    def test_the_functions_for_sharded_state_see_the_same(self, setup):
        run = Run(SETUPS[setup])
        model = run.model(Heads)
        use_heads(run, run.engine(model, optimizer := adamw(model.parameters())), [0, 1])
        weight = model.heads[1].weight
        assert optimizer.state[weight]["exp_avg"].any()
        assert torch.equal(safe_get_full_optimizer_state(weight, "exp_avg"), optimizer.state[weight]["exp_avg"])

    @at_every_stage
    def test_the_optimizers_own_step_does_nothing_and_says_so(self, setup):

        def script(run):
            engine = run.engine(model := run.model(), optimizer := sgd(model.parameters()))
            for seed in range(2):
                engine.backward(run.loss(engine, seed))
                if run.is_sharded:
                    optimizer.step()
                engine.step()
            if run.is_sharded:
                with pytest.raises(ZeRORuntimeException, match=r"engine.step\(\) makes the update"):
                    for seed in range(2):
                        engine.backward(run.loss(engine, seed))
                        optimizer.step()
                        optimizer.zero_grad()
            return model

        assert_as_in_pytorch(script, setup)


class Coupled(torch.optim.SGD):

    def step(self):
        nn.utils.clip_grad_norm_([param for group in self.param_groups for param in group["params"]], 1.0)
        super().step()


class Communicating(torch.optim.SGD):

    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            torch.distributed.broadcast(param.data, 0)


class Failing(torch.optim.SGD):

    def step(self):
        if any(param.shape == (7, 7) for param in self.param_groups[0]["params"]):
            raise ValueError("No squares.")


class TestRefusals(DistributedTest):

    @pytest.mark.parametrize("kind, cause", [(Coupled, "what it sees of the others"),
                                             (Communicating, "single-device form")])
    def test_an_optimizer_that_needs_all_parameters(self, kind, cause):
        run = Run(SETUPS["2"])
        optimizer = kind((model := run.model()).parameters(), lr=0.1)
        with pytest.raises(ZeRORuntimeException, match=f"{cause}.*elementwise_optimizer"):
            run.engine(model, optimizer)
        run.engine(model, optimizer, zero=dict(elementwise_optimizer=True))

    def test_such_an_optimizer_inside_another(self):
        run = Run(SETUPS["2"])
        with pytest.raises(ZeRORuntimeException, match="what it sees of the others"):
            run.engine(model := run.model(), Joined(Coupled(model.parameters(), lr=0.1)))

    def test_an_owners_error_reaches_every_rank(self):
        run = Run(SETUPS["3"])
        engine = run.engine(model := run.model(), Failing(model.parameters(), lr=0.1))
        with pytest.raises((ValueError, RuntimeError), match="No squares|failed on another rank"):
            run.train(engine, [0])

    def test_a_parameter_from_outside_the_model(self):
        run = Run(SETUPS["3"])
        engine = run.engine(model := run.model(), optimizer := sgd(model.parameters()))
        optimizer.add_param_group(dict(params=[nn.Parameter(torch.ones(4))]))
        with pytest.raises(ZeRORuntimeException, match=r"shape \(4,\) that was not in the model"):
            run.train(engine, [0])
        optimizer.param_groups.pop()
        run.train(engine, [0])


def resumed(run, folder, make, convert=False):
    """The second engine starts as the first did, with a frozen layer."""

    def build():
        model = run.model(Heads)
        model.body.requires_grad_(False)
        optimizer = make(
            [dict(params=[]),
             dict(params=model.body.parameters()),
             dict(params=model.heads.parameters())])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return model, optimizer, scheduler

    model, optimizer, scheduler = build()
    use_heads(run, engine := run.engine(model, optimizer, scheduler=scheduler), [0, 1])
    model.body.requires_grad_(True)
    use_heads(run, engine, [0, 0])
    model.heads[0].requires_grad_(False)
    if run.is_sharded:
        engine.save_checkpoint(folder, "saved")
        if convert and dist.get_rank() == 0:
            ds_to_universal.main(
                types.SimpleNamespace(input_folder=folder / "saved",
                                      output_folder=folder / "universal",
                                      num_extract_workers=1,
                                      num_merge_workers=1,
                                      keep_temp_folder=False,
                                      strict=True,
                                      inject_missing_state=True))
        dist.barrier()
        model, optimizer, scheduler = build()
        engine = run.engine(model, optimizer, scheduler=scheduler, checkpoint=dict(load_universal=convert))
        engine.load_checkpoint(folder, "universal" if convert else "saved")
    model.requires_grad_(True)
    use_heads(run, engine, [1, 2, 0])
    return model


class TestCheckpoints(DistributedTest):

    @pytest.mark.parametrize("setup", ["1", "2", "3", "3 in small parts", "3 offload", "2 offload", "1 bf16"])
    @pytest.mark.parametrize("make", [adamw, adafactor])
    def test_each_parameter_goes_on_where_it_was(self, make, setup, tmp_path):
        assert_as_in_pytorch(lambda run: resumed(run, tmp_path, make), setup)

    @pytest.mark.parametrize("setup", ["2", "3 in small parts"])
    @pytest.mark.parametrize("make", [adamw, adafactor])
    def test_through_a_universal_checkpoint(self, make, setup, tmp_path):
        assert_as_in_pytorch(lambda run: resumed(run, tmp_path, make, convert=True), setup)

    @at_every_stage
    @pytest.mark.parametrize("make", [adamw, adafactor])
    def test_the_optimizers_own_state_dict(self, make, setup):

        def script(run):
            model = run.model(Heads)
            use_heads(run, engine := run.engine(model, optimizer := make(model.parameters())), [0, 1, 1])
            saved = copy.deepcopy(optimizer.state_dict())
            use_heads(run, engine, [2, 0])
            optimizer.load_state_dict(saved)
            use_heads(run, engine, [0, 2])
            return model

        assert_as_in_pytorch(script, setup)

    def test_flat_state_of_an_unknown_optimizer_still_loads(self, tmp_path):
        """0.20.3 gave every optimizer flat shards."""

        class Momentum(torch.optim.SGD):

            def step(self):
                super().step()

        def script(run):
            model = run.model()
            engine = run.engine(model, Momentum(model.parameters(), 0.1, 0.9), zero=dict(elementwise_optimizer=True))
            run.train(engine, range(2))
            if run.is_sharded:
                engine.save_checkpoint(tmp_path)
                engine = run.engine(model := run.model(), Momentum(model.parameters(), 0.1, 0.9))
                with logged_warnings() as told:
                    engine.load_checkpoint(tmp_path)
                assert any("state for flat shards" in text for text in told) == (dist.get_rank() == 0)
            run.train(engine, range(2))
            return model

        assert_as_in_pytorch(script, "3")

    def test_a_schedulers_state_from_when_empty_groups_were_dropped(self, tmp_path):

        def build(run, *empty):
            model = run.model()
            optimizer = sgd([*empty, dict(params=model.parameters())])
            return model, run.engine(model,
                                     optimizer,
                                     scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step))

        def script(run):
            model, engine = build(run)
            run.train(engine, range(2))
            if run.is_sharded:
                engine.save_checkpoint(tmp_path)
                model, engine = build(run, dict(params=[], lr=9.0))
                engine.load_checkpoint(tmp_path)
            run.train(engine, range(2))
            return model

        assert_as_in_pytorch(script, "2")
