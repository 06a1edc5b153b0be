# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A resumed run equals the one that never stopped, bit for bit, and a load that fails changes nothing."""

import random

import numpy
import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.saving import random_state
from unit.common import DistributedTest
from unit.oracle import engine_config, whole_weights
from unit.runtime.saving.scripts import (UNIVERSAL, Net, assert_state, convert, engine_of, flip_a_byte, on_rank_0,
                                         optimizer_of, plain, train)
from unit.runtime.zero.habits import BF16, FP32_SUMS, OFFLOAD, SETUPS, Run, adamw, network
from unit.util import fp16_on_any_cpu

EVERY = SETUPS | {
    "0": dict(stage=0),
    "0 fp16": dict(stage=0, fp16=dict(enabled=True, initial_scale_power=6, loss_scale_window=1)),
    "1 offload": dict(stage=1, zero=OFFLOAD),
    "1 bf16 offload": dict(stage=1, zero=OFFLOAD, **BF16, **FP32_SUMS),
    "3 fp16": dict(stage=3, fp16=dict(enabled=True, initial_scale_power=6, loss_scale_window=1)),
}


class Noise(nn.Module):

    def forward(self, values):
        return nn.functional.dropout(values, 0.3) * (1 + 0.1 * random.random() + 0.1 * numpy.random.rand())


def job(setup, seed, **extra):
    run = Run(EVERY[setup], torch.bfloat16 if "bf16" in setup else torch.float16 if "fp16" in setup else torch.float32)
    model = run.model(lambda: network().insert(2, Noise()))
    engine = run.engine(model, adamw(model.parameters()), 3, **extra)
    for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
        set_seed(seed + dist.get_rank())
    return run, engine


def counted(run, engine, batches):
    run.train(engine, batches)


def by_hand(run, engine, batches):
    """As accelerate does it."""
    for batch in batches:
        engine.set_gradient_accumulation_boundary(batch % 3 == 2)
        engine.backward(run.loss(engine, batch))
        if batch % 3 == 2:
            engine.step()


def by_hand_with_every_step(run, engine, batches):
    for batch in batches:
        engine.set_gradient_accumulation_boundary(batch % 3 == 2)
        run.train(engine, [batch])


def unmanaged(run, engine, batches):
    for batch in batches:
        engine.backward(run.loss(engine, batch))
        if batch % 3 == 2:
            engine.step()


def outcome(engine):
    return whole_weights(engine.module), engine.global_steps, engine.global_samples


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class TestBitForBit(DistributedTest):

    @pytest.mark.parametrize("setup, loop", [
        *((setup, counted) for setup in EVERY), *((setup, loop) for setup in "0123"
                                                  for loop in (by_hand, by_hand_with_every_step, unmanaged))
    ])
    def test_at_every_place_in_a_window(self, tmp_path, setup, loop):
        extra = dict(managed_gradient_accumulation=loop is not unmanaged)
        with fp16_on_any_cpu():
            loop(*(whole := job(setup, 0, **extra)), range(9))
            run, engine = job(setup, 0, **extra)
            for batch in range(9):
                if batch in (3, 4, 5):
                    engine.save_checkpoint(tmp_path, batch, async_save=batch == 5)
                loop(run, engine, [batch])
            assert_same(outcome(engine), want := outcome(whole[1]))
            # The load comes in a new engine, after a step, and in the middle of a window.
            for stop, before in [(4, 0), (5, 3), (3, 4), (4, 2)]:
                loop(*(resumed := job(setup, 7, **extra)), range(before))
                resumed[1].load_checkpoint(tmp_path, stop)
                loop(*resumed, range(stop, 9))
                assert_same(outcome(resumed[1]), want)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_with_the_compiled_adam_of_cpu_offload(self, tmp_path, stage):
        """It keeps the powers of its betas outside its state."""

        def engine():
            config = engine_config(stage, OFFLOAD, optimizer=dict(type="AdamW", params=dict(lr=0.01)))
            return deepspeed.initialize(model=(net := Net()), model_parameters=net.parameters(), config=config)[0]

        (whole := train(engine(), 20)).save_checkpoint(tmp_path)
        (resumed := engine()).load_checkpoint(tmp_path)
        assert_same(outcome(train(resumed, 3)), outcome(train(whole, 3)))

    @pytest.mark.parametrize("setup", ["0", "1", "1 bf16", "2", "2 offload", "3", "3 offload"])
    @pytest.mark.parametrize("last, steps_first", [(3, False), (3, True), (5, True)])
    def test_a_save_between_backward_and_step(self, tmp_path, setup, last, steps_first):
        run, engine = job(setup, 0)
        run.train(engine, range(last))
        engine.backward(run.loss(engine, last))
        engine.save_checkpoint(tmp_path)
        engine.step()
        run.train(engine, range(last + 1, 9))
        (resumed := job(setup, 7)[1]).load_checkpoint(tmp_path)
        if steps_first:
            resumed.step()
        run.train(resumed, range(last + 1, 9))
        assert_same(outcome(resumed), outcome(engine))

    @pytest.mark.parametrize("stage", [0, 1, 3])
    def test_a_script_that_repeats_the_step_that_it_saved_in(self, tmp_path, stage):
        engine = train(engine_of(Net(), stage))
        engine.backward(engine(torch.ones(3, 7, device=engine.device)))
        engine.save_checkpoint(tmp_path)
        (resumed := engine_of(Net(1), stage)).load_checkpoint(tmp_path)
        assert_state(train(resumed), plain(2))

    @pytest.mark.parametrize("setup", "0123")
    def test_a_checkpoint_without_progress_also_ends_the_window(self, tmp_path, setup):
        (engine := engine_of(Net(), int(setup), gradient_accumulation_steps=2)).save_checkpoint(tmp_path, "old")
        on_rank_0((tmp_path / "old" / "progress_rank_0.pt").unlink)
        with pytest.raises(Exception, match="progress_rank_0.pt is missing.*delete the other ranks' too"):
            engine.load_checkpoint(tmp_path)
        on_rank_0((tmp_path / "old" / "progress_rank_1.pt").unlink)
        train(engine).load_checkpoint(tmp_path)
        assert_state(train(engine), plain(0))
        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        assert_state(train(engine), plain(0))
        assert_state(train(engine), plain(1))

    def test_progress_that_an_earlier_version_has_left_in_the_tag(self, tmp_path):
        for tag in ("old", "new"):
            (engine := train(engine_of(Net()), 1 + (tag == "new"))).save_checkpoint(tmp_path, tag)
        name = f"progress_rank_{dist.get_rank()}.pt"
        (tmp_path / "old" / name).replace(tmp_path / "new" / name)
        before = torch.manual_seed(5).get_state()
        engine.load_checkpoint(tmp_path)
        assert torch.equal(torch.get_rng_state(), before)

    @pytest.mark.parametrize("options", [dict(load_module_only=True), dict(load_optimizer_states=False)], ids=str)
    def test_a_warm_start_keeps_its_own_random_state(self, tmp_path, options):
        (engine := engine_of(Net())).save_checkpoint(tmp_path)
        before = torch.manual_seed(5).get_state()
        engine.load_checkpoint(tmp_path, **options)
        assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("saved, present, want", [
    ([7], [0, 1, 2], [7, "new", "new"]),
    ([7, 8], [0, 0, 0], [7, 7, 7]),
    ([7, 8, 9], [0, 1], [7, 8]),
    ([7, 7], [0, 0, 1, 1], [7, 7, "new", "same"]),
    ([7, 7, 8, 8], [0, 1, 2, 3], [7, "new", 8, "new"]),
])
def test_in_another_shape_the_ranks_that_draw_alike_are_those_that_were_seeded_alike(saved, present, want):

    def seeded(seed):
        return dict(torch=torch.Generator().manual_seed(seed).get_state())

    def saved_by(rank):
        return seeded(saved[rank % len(saved)])

    def draw(state):
        random_state.restore(state)
        return torch.rand(()).item()

    reports = {
        rank: tuple(map(random_state.digests, (seeded(seed), saved_by(rank))))
        for rank, seed in enumerate(present)
    }
    draws = [draw(random_state.for_another_shape(rank, reports, saved_by)) for rank in reports]
    assert len(set(draws)) == len(set(present))
    for rank, seed in enumerate(want):
        assert seed == "new" or draws[rank] == (draws[rank - 1] if seed == "same" else draw(seeded(seed)))


def other_engine(stage, fault):
    net, options = Net(), {}
    optimizer = optimizer_of(net, "momentum" if fault == "optimizer" else "adam")
    if fault == "key":
        net.register_buffer("more", torch.ones(1))
    elif fault == "shape":
        net.shift = net.shift[:1]
    elif fault == "scheduler":
        options = dict(scheduler=dict(type="WarmupLR", params={}))
    return deepspeed.initialize(model=net, optimizer=optimizer, config=engine_config(stage, **options))[0]


class Wrapper:

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class TestFailedLoads(DistributedTest):

    @pytest.mark.parametrize("stage, zero, name", [
        (0, {}, "mp_rank_00_model_states"),
        (2, {}, "mp_rank_00_model_states"),
        (2, {}, "zero_pp_rank_1_mp_rank_00_optim_states"),
        (3, {}, "zero_pp_rank_1_mp_rank_00_optim_states"),
        (3, {}, "zero_pp_rank_0_mp_rank_00_model_states"),
        (3, {}, "progress_rank_1"),
        (3, dict(pipeline_loading_checkpoint=True), "zero_pp_rank_1_mp_rank_00_optim_states"),
    ])
    def test_one_flipped_bit(self, tmp_path, stage, zero, name):
        train(engine_of(Net(1), stage, zero=zero), 3).save_checkpoint(tmp_path, "last")
        on_rank_0(flip_a_byte, tmp_path / "last" / f"{name}.pt")
        engine = train(engine_of(Net(), stage, zero=zero))
        with pytest.raises(Exception, match=f"{name}.pt is damaged"):
            engine.load_checkpoint(tmp_path)
        assert engine.global_steps == 1
        assert_state(train(engine), plain(2))

    def test_another_precision_at_stage_0(self, tmp_path):
        engine_of(Net(1), 0).save_checkpoint(tmp_path)
        before = whole_weights((engine := engine_of(Net(), 0, **BF16)).module)
        with pytest.raises(Exception, match="another kind or precision"):
            engine.load_checkpoint(tmp_path)
        assert_same(whole_weights(engine.module), before)

    def test_a_scheduler_that_wraps_another_is_no_fault(self, tmp_path):
        engines = [engine_of(Net(), scheduler=dict(type="WarmupLR", params={})) for _ in range(2)]
        train(engines[0], 2).save_checkpoint(tmp_path)
        engines[1].lr_scheduler = Wrapper(engines[1].lr_scheduler)
        engines[1].load_checkpoint(tmp_path)
        assert engines[1].lr_scheduler.last_batch_iteration == 1

    def test_one_flipped_bit_in_a_universal_checkpoint(self, tmp_path):
        train(engine_of(Net(1))).save_checkpoint(tmp_path, "last")
        on_rank_0(convert, tmp_path / "last", tmp_path / "universal")
        on_rank_0(flip_a_byte, tmp_path / "universal" / "zero" / "b.weight" / "exp_avg.pt")
        with pytest.raises(Exception, match="exp_avg.pt is damaged"):
            (engine := train(engine_of(Net(), **UNIVERSAL))).load_checkpoint(tmp_path)
        assert_state(train(engine), plain(2))

    @pytest.mark.parametrize("stage", [0, 2, 3])
    @pytest.mark.parametrize("fault, complaint", [("key", "Unexpected key.*more"),
                                                  ("shape", "size mismatch for shift"),
                                                  ("optimizer", "AdamW cannot take"),
                                                  ("scheduler", "last_epoch|LambdaLR|lr_lambdas"),
                                                  ("none", "no state for the learning-rate scheduler")])
    def test_a_checkpoint_that_does_not_fit(self, tmp_path, stage, fault, complaint):
        train(other_engine(stage, fault), 3).save_checkpoint(tmp_path)
        net = Net()
        optimizer = optimizer_of(net)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1) if fault in ("scheduler",
                                                                                           "none") else None
        engine = train(
            deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=scheduler,
                                 config=engine_config(stage))[0])
        with pytest.raises(Exception, match=complaint):
            engine.load_checkpoint(tmp_path)
        assert engine.global_steps == 1 and (scheduler is None or scheduler.last_epoch == 1)
        assert_state(train(engine), plain(2))
