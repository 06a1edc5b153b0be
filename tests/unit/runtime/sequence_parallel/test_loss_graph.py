# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The update is the gradient of the value passed to backward, however the script put that value together."""

import functools

import pytest
import torch
import torch.distributed.nn.functional as differentiable
from torch import nn

import deepspeed
from deepspeed import comm as dist
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_update, engine_config, engine_step, model_loss, plain_step,
                         random_batch, sgd_engine, tiny_model)
from unit.util import logged_warnings

from . import scripts

OVERCOUNTING = [
    scripts.all_gather, scripts.all_reduce, scripts.functional_all_reduce, scripts.functional_all_gather,
    scripts.gathered_logits, scripts.gathered_token_losses
]


def check(script, oracle=model_loss, stage=2):
    batches = [random_batch(0, prompt=14)]
    want = plain_step(tiny_model(), batches, oracle)
    engine = scripts.ulysses_engine(tiny_model(), engine_config(stage))
    assert_same_step(engine_step(engine, batches, script), want)


def penalty(model):
    return 0.01 * sum(param.square().sum() for param in model.parameters())


class TestForms(DistributedTest):

    @pytest.mark.parametrize("script", OVERCOUNTING)
    def test_differentiable_collectives(self, script):
        check(script, stage=3)

    @pytest.mark.parametrize("stage", [0, 3])
    def test_a_share_is_left_alone(self, stage):
        with logged_warnings() as warnings:
            check(scripts.own_share, stage=stage)
        assert not [text for text in warnings if "sequence_parallel_loss_correction" in text]

    def test_any_function_of_the_gathered_loss(self):
        check(lambda *args: scripts.all_gather(*args).log() * 3, lambda *args: model_loss(*args).log() * 3)

    @pytest.mark.parametrize("script", [scripts.all_gather, scripts.public_function])
    def test_a_penalty_on_the_weights_counts_once(self, script):
        check(lambda engine, batch: script(engine, batch) + penalty(engine),
              lambda model, batch: model_loss(model, batch) + penalty(model),
              stage=0)

    def test_a_gathered_loss_plus_the_public_function(self):

        def script(engine, batch):
            loss, labels = scripts.local_loss(engine, batch)
            gathered = differentiable.all_reduce(loss * (labels != -100).sum()) / (batch["labels"] != -100).sum()
            return gathered + 2 * deepspeed.sequence_parallel_loss(loss, labels)

        check(script, lambda *args: 3 * model_loss(*args))

    def test_a_gathered_loss_plus_a_share(self):

        def script(engine, batch):
            total, count = scripts.local_sum(engine, batch)
            gathered = differentiable.all_reduce(total)
            return (gathered + 2 * (total - total.detach() + gathered.detach())) / count

        check(script, lambda *args: 3 * model_loss(*args))

    def test_a_whole_loss_averaged_again_with_all_gather(self):
        check(lambda *args: torch.stack(differentiable.all_gather(scripts.hand_sliced(*args))).mean())

    def test_a_whole_loss_passed_to_the_public_function_again(self):
        check(lambda engine, batch: deepspeed.sequence_parallel_loss(scripts.hand_sliced(engine, batch),
                                                                     scripts.my_slice(batch["labels"])))

    def test_a_whole_loss_averaged_again_and_dropped_where_no_label_is(self):

        def script(engine, batch):
            labels = scripts.my_slice(batch["labels"])
            output, count = engine(scripts.my_slice(batch["input_ids"]), labels=labels), (labels != -100).sum()
            loss = output.loss if count else output.logits.sum() * 0
            return differentiable.all_reduce(loss * count) / (batch["labels"] != -100).sum()

        check(script, stage=3)

    def test_gathered_token_losses_of_several_rows_plus_a_share(self):

        def script(engine, batch):
            shard = scripts.shard(batch)
            losses = nn.functional.cross_entropy(engine(**shard).logits.mT, shard["shift_labels"], reduction="none")
            return (torch.cat(differentiable.all_gather(losses)).sum() + losses.sum()) / (2 * 23)

        batches = [random_batch(0, rows=2)]
        want = plain_step(tiny_model(), batches, lambda *args: 2 * model_loss(*args))
        assert_same_update(
            engine_step(scripts.ulysses_engine(tiny_model(), engine_config(0), rows=2), batches, script), want)

    def test_a_share_from_a_second_forward_is_no_penalty(self):
        check(lambda *args: scripts.all_gather(*args) + scripts.own_share(*args),
              lambda *args: 2 * model_loss(*args),
              stage=0)

    @pytest.mark.world_size(4)
    def test_a_loss_averaged_over_all_replicas(self):
        batches = [random_batch(seed) for seed in range(2)]
        want = plain_step(tiny_model(), batches)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3), sp_size=2)

        def script(engine, batch):
            total, count = scripts.local_sum(engine, batch)
            return differentiable.all_reduce(total) / (2 * count)

        assert_same_update(engine_step(engine, [batches[dist.get_rank() // 2]], script), want)

    @pytest.mark.world_size(4)
    def test_a_collective_across_replicas_only_is_not_one(self):
        batches = [random_batch(seed) for seed in range(2)]
        want = plain_step(tiny_model(), batches)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3), sp_size=2)
        across = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]

        def script(engine, batch):
            total, count = scripts.local_sum(engine, batch)
            return differentiable.all_reduce(total / count, group=across) / 2

        assert_same_update(engine_step(engine, [batches[dist.get_rank() // 2]], script), want)


class TestEngine(DistributedTest):

    def test_without_an_mpu_the_average_over_ranks_is_right_already(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        model = tiny_model()
        scripts.register(model)
        assert_same_step(engine_step(sgd_engine(model, engine_config(3)), batches, scripts.all_gather), want)

    def test_the_config_key_leaves_the_public_function_right(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        model = tiny_model()
        scripts.register(model)
        engine = sgd_engine(model, engine_config(3, sequence_parallel_loss_correction=False))
        assert_same_step(engine_step(engine, batches, scripts.public_function), want)


def weighted_by_tokens(engine, batch):
    """The loop of 0.20.3's tutorial."""
    loss, labels = scripts.local_loss(engine, batch)
    losses, counts = differentiable.all_gather(loss), differentiable.all_gather((labels != -100).sum())
    return sum(each * count for each, count in zip(losses, counts, strict=True)) / sum(counts)


def mean_of_ranks(engine, batch):
    """Right where the slices have as many labels."""
    return differentiable.all_reduce(scripts.local_loss(engine, batch)[0]) / 2


def shares_summed(engine, batch):
    total, count = scripts.local_sum(engine, batch)
    # One rank's graph does not show the weighting.
    return differentiable.all_reduce(total / count if dist.get_rank() else total.sum())


class TestDividedLoss(DistributedTest):

    def check(self, script, factor=1, steps=1, prompt=4, scale_wrt_gas=True, **config):
        batches = [random_batch(seed, prompt=prompt) for seed in range(steps)]
        if prompt == 1:
            batches[0]["labels"][:, 1] = -100
        want = plain_step(tiny_model(), batches, lr=factor)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(2, gradient_accumulation_steps=steps, **config))
        got = engine_step(engine, batches, script, lambda loss: engine.backward(loss, scale_wrt_gas=scale_wrt_gas))
        assert_same_update(got, want)

    @pytest.mark.parametrize("script", [weighted_by_tokens, *OVERCOUNTING])
    def test_it_makes_up_for_the_overcount(self, script):
        self.check(lambda *args: script(*args) / 2)

    def test_in_each_term_and_behind_a_coefficient(self):
        self.check(lambda *args: 3 * (weighted_by_tokens(*args) / 2.0) + scripts.all_reduce(*args) / 2, factor=4)

    def test_with_other_accumulation_steps(self):
        self.check(lambda *args: weighted_by_tokens(*args) / 2, steps=3)

    @pytest.mark.parametrize("divisors", [(2, ), (2, 2), (4, )])
    def test_a_script_that_divides_by_the_steps_itself_as_trainer_does(self, divisors):
        self.check(lambda *args: functools.reduce(torch.div, divisors, weighted_by_tokens(*args)),
                   steps=2,
                   scale_wrt_gas=False)

    @pytest.mark.parametrize("divisors", [(3, 2), (2, 3)])
    def test_by_the_steps_and_the_size_in_any_order(self, divisors):
        self.check(lambda *args: functools.reduce(torch.div, divisors, weighted_by_tokens(*args)),
                   steps=3,
                   scale_wrt_gas=False)

    def test_a_later_window_or_count_that_equals_the_size_changes_nothing(self):
        batches, divisors = [random_batch(seed) for seed in range(3)], iter((3, 2, 2))
        want = plain_step(tiny_model(), batches, lr=4 / 3, weights=[2, 3, 3])
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3, gradient_accumulation_steps=3))
        got = engine_step(engine, batches, lambda *args: weighted_by_tokens(*args) / next(divisors),
                          functools.partial(engine.backward, scale_wrt_gas=False))
        assert_same_update(got, want)

    def test_a_first_window_that_may_be_short(self):
        with pytest.raises(ValueError, match="divided by 2.*accumulation steps"):
            self.check(lambda *args: weighted_by_tokens(*args) / 2, steps=3, scale_wrt_gas=False)

    def test_a_division_before_the_collective(self):

        def script(engine, batch):
            total, count = scripts.local_sum(engine, batch)
            return differentiable.all_reduce(total / 2) / count

        with pytest.raises(ValueError, match="divided by 2.*mean"):
            self.check(script)
        self.check(lambda *args: differentiable.all_reduce(scripts.local_loss(*args)[0] / 2), prompt=1)

    def test_a_mean_of_the_ranks_is_no_such_division(self):
        self.check(mean_of_ranks, prompt=1)

    def test_nor_is_a_count_of_two_labels(self):
        self.check(weighted_by_tokens, prompt=22)

    @pytest.mark.parametrize("explicit, factor", [(False, 1), (True, 0.5)])
    def test_the_key_settles_it(self, explicit, factor):
        self.check(lambda *args: weighted_by_tokens(*args) / 2,
                   factor,
                   steps=2,
                   sequence_parallel_loss_correction=explicit)

    @pytest.mark.parametrize("doubt",
                             ["accumulation steps", "coefficient", "two terms", "shares", "one term", "a length"])
    def test_a_division_that_could_be_something_else(self, doubt):
        script, words = {
            "accumulation steps": (lambda *args: weighted_by_tokens(*args) / 2, "accumulation steps"),
            "coefficient": (lambda *args: 0.5 * weighted_by_tokens(*args), "coefficient"),
            "two terms": (lambda *args: (weighted_by_tokens(*args) + scripts.all_reduce(*args)) / 2, "mean"),
            "shares": (lambda *args: shares_summed(*args) / 2, "mean"),
            "a length": (lambda *args: differentiable.all_reduce(scripts.local_sum(*args)[0]) / 12 / 2, "mean"),
            "one term": (lambda *args: weighted_by_tokens(*args) / 2 + scripts.all_reduce(*args), "coefficient"),
        }[doubt]
        with pytest.raises(ValueError, match=f'divided by 2.*{words}.*"sequence_parallel_loss_correction": false'):
            self.check(script, steps=1 + (doubt == "accumulation steps"))
