# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A deepspeed.initialize that fails leaves the process and the model as they were."""

from unittest import mock

import pytest
import torch

import deepspeed
from deepspeed.runtime.hf_internals import attention
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils import groups
from unit.common import DistributedTest
from unit.oracle import (assert_same_step, assert_sharded, engine_config, engine_step, plain_step, random_batch,
                         sgd_engine, tiny_model)

from .scripts import block_engine, hand_sliced, through_the_block, ulysses_engine

BLOCK = dict(sequence_parallel=dict(size=2))


def fail_to_initialize(model, mpu=None, **keys):
    """The optimizer is built after the groups were chosen and the model was attached."""

    def no_optimizer(_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        deepspeed.initialize(model=model,
                             model_parameters=model.parameters(),
                             optimizer=no_optimizer,
                             mpu=mpu,
                             config=engine_config(1, **keys))


def state_of(model):
    return (groups.mpu, parallel_state_sp._SEQUENCE_PARALLEL_GROUP, dict(attention.registry()),
            [vars(model).get(name) for name in ("forward", "generate", "_loss_function")])


class TestFailedInitialize(DistributedTest):
    world_size = 2

    def test_the_model_then_trains_without_sequence_parallelism(self):
        batches, model = [random_batch(0)], tiny_model()
        before = state_of(model)
        fail_to_initialize(model, **BLOCK)
        assert state_of(model) == before
        assert_same_step(engine_step(sgd_engine(model, engine_config(1)), batches), plain_step(tiny_model(), batches))

    @pytest.mark.parametrize("stage", [0, 2, 3])
    def test_a_second_try_with_the_same_optimizer(self, stage):
        batches, model = [random_batch(0)], tiny_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        arguments = dict(model=model, optimizer=optimizer, config=engine_config(stage, **BLOCK))
        with pytest.raises(ZeroDivisionError):
            deepspeed.initialize(**arguments, lr_scheduler=lambda _: 1 / 0)
        engine = deepspeed.initialize(**arguments)[0]
        assert_same_step(engine_step(engine, batches, through_the_block), plain_step(tiny_model(), batches))

    @pytest.mark.parametrize("keys", [{}, dict(sequence_parallel=dict(size=1))], ids=["no block", "size 1"])
    def test_an_earlier_engine_keeps_its_groups(self, keys):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        engine = block_engine(tiny_model())
        fail_to_initialize(tiny_model(), **keys)
        assert groups.mpu is parallel_state_sp
        assert_same_step(engine_step(engine, batches, through_the_block), want)

    def test_a_failure_inside_zero_3_leaves_none_of_its_hooks(self):
        model = tiny_model()
        no_memory = mock.patch.object(DeepSpeedZeroOptimizer_Stage3,
                                      "initialize_optimizer_states",
                                      side_effect=MemoryError)
        with no_memory, pytest.raises(MemoryError):
            block_engine(model)
        hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
        assert not [hook for hook in hooks if hook.__module__ == parameter_offload.__name__]

    @pytest.mark.parametrize("keys", [{}, BLOCK], ids=["no block", "block"])
    def test_a_model_that_was_attached_stays_as_it_was(self, keys):
        batches = [random_batch(0)]
        want = plain_step(tiny_model(), batches)
        engine = ulysses_engine(tiny_model(), engine_config(0))
        fail_to_initialize(engine.module, parallel_state_sp, **keys)
        assert_same_step(engine_step(engine, batches, hand_sliced), want)

    def test_an_open_zero_init_goes_on_sharding(self):
        model = tiny_model()
        with deepspeed.zero.Init(config_dict_or_path=engine_config(3)):
            with pytest.raises(deepspeed.DeepSpeedConfigError, match="sequence_parallel.size"):
                block_engine(model, keys=dict(size=0))
            layer = torch.nn.Linear(4, 4)
        assert_sharded(layer)
