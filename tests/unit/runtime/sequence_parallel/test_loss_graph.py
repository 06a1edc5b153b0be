# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The update is the gradient of the value passed to backward, however the script put that value together."""

import pytest
import torch
import torch.distributed.nn.functional as differentiable
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
from deepspeed.runtime.sequence_parallel.loss_graph import count_loss_once
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_same_update, device, engine_config, engine_step, model_loss,
                         plain_step, random_batch, sgd_engine, tiny_model)
from unit.util import logged_warnings

from . import scripts
from .test_loss import RecordOps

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


class GatheringAttention(nn.Module):
    """Sequence parallelism by gathering the keys: the collective is the model's, and the loss is a share."""

    def __init__(self, gather):
        super().__init__()
        torch.manual_seed(0)
        self.gather, self.query, self.key = gather, nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        hidden = self.query(x)
        keys = self.gather(self.key(hidden))
        return (hidden + (hidden @ keys.T).softmax(-1) @ keys).square().sum() / 50


class TestEngine(DistributedTest):

    @pytest.mark.parametrize("pooled", [False, True])
    def test_a_collective_inside_the_model_is_left_alone(self, pooled):
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(1)).to(device())
        plain = GatheringAttention(lambda keys: keys.sum(0, keepdim=True) if pooled else keys)
        want = plain_step(plain, [x], lambda model, x: model(x))
        mpu.initialize_sequence_parallel(2)
        model = GatheringAttention(lambda keys: differentiable.all_reduce(keys.sum(0, keepdim=True))
                                   if pooled else torch.cat(differentiable.all_gather(keys)))
        engine = sgd_engine(model, engine_config(2), mpu=mpu)
        assert_same_update(engine_step(engine, [x.chunk(2)[dist.get_rank()]], lambda engine, x: engine(x)), want)

    def test_without_an_mpu_the_average_over_ranks_is_right_already(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        model = tiny_model()
        scripts.register(model)
        assert_same_step(engine_step(sgd_engine(model, engine_config(3)), batches, scripts.all_gather), want)

    def test_scale_then_backward(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(2))
        got = engine_step(engine, batches, scripts.all_gather, lambda loss: engine.scale(loss).backward())
        assert_same_step(got, want)

    def test_says_so_once_and_returns_the_loss_unchanged(self):
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3))
        with logged_warnings() as warnings:
            for seed in range(2):
                loss = scripts.all_gather(engine, random_batch(seed))
                assert engine.backward(loss) == loss
                engine.step()
        assert sum("sequence_parallel_loss_correction" in text for text in warnings) == (dist.get_rank() == 0)

    def test_the_config_key_turns_it_off(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches, lr=2.0)
        engine = scripts.ulysses_engine(tiny_model(), engine_config(3, sequence_parallel_loss_correction=False))
        assert_same_step(engine_step(engine, batches, scripts.all_gather), want)

    def test_the_config_key_leaves_the_public_function_right(self):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        model = tiny_model()
        scripts.register(model)
        engine = sgd_engine(model, engine_config(3, sequence_parallel_loss_correction=False))
        assert_same_step(engine_step(engine, batches, scripts.public_function), want)

    def test_no_communication_and_no_compounding_on_a_retained_graph(self):
        weight = torch.ones((), device=device(), requires_grad=True)
        local = weight * 3
        loss = differentiable.all_reduce(local) + local
        for _ in range(2):
            with RecordOps() as ops:
                corrected = count_loss_once(loss, dist.get_world_group())
            assert not [name for name in ops.names if "c10d" in name or "scalar_dense" in name]
            assert torch.autograd.grad(corrected, weight, retain_graph=True)[0] == 6
