# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""load_checkpoint restores every parameter, or says how to."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from unit.common import DistributedTest, saved_by
from unit.oracle import (assert_same_step, assert_same_weights, engine_config, engine_step, plain_step, random_batch,
                         sgd_engine, tiny_model)
from unit.ranks import free_port
from unit.runtime.saving.scripts import (UNIVERSAL, Net, assert_state, convert, engine_of, on_rank_0, optimizer_of,
                                         plain, run_python, train)
from unit.util import logged_warnings


class TestRanksApart(DistributedTest):
    """As 0.20.3 allowed wherever a load sends nothing."""

    # A rank that has waited in vain does not wait again.
    reuse_dist_env = False

    @pytest.mark.parametrize("stage", [0, 2, 3])
    def test_in_turn_and_then_at_once(self, tmp_path, stage):
        os.environ["DS_LONE_RANK_TIMEOUT"] = "1"
        train(engine_of(Net(), stage)).save_checkpoint(tmp_path)
        first, second = (engine_of(Net(1), stage) for _ in range(2))
        with logged_warnings() as warnings:
            for turn in range(2):
                if turn == dist.get_rank():
                    first.load_checkpoint(tmp_path)
                dist.barrier()
            second.load_checkpoint(tmp_path)
        assert sum("each loads by itself" in text for text in warnings) == 1
        for engine in (first, second):
            assert_state(train(engine), plain(2))

    def test_a_late_node_that_lacks_the_latest_tag_does_not_go_on_without_its_shards(self, tmp_path):
        os.environ["DS_LONE_RANK_TIMEOUT"] = "0.2"
        folder = tmp_path / f"node{dist.get_rank()}"
        (engine := train(engine_of(Net()))).save_checkpoint(folder)
        if dist.get_rank() == 1:
            with pytest.raises(FileNotFoundError, match="latest is not on this node.*all ranks at once"):
                engine.load_checkpoint(folder)
        dist.barrier()

    def test_on_one_rank_which_gets_its_own_error(self, tmp_path):
        os.environ["DS_LONE_RANK_TIMEOUT"] = "1"
        train(engine_of(Net(), 0)).save_checkpoint(tmp_path)
        engine = engine_of(Net(1), 0)
        if dist.get_rank() == 1:
            with pytest.raises(FileNotFoundError, match="no checkpoint with the tag"):
                engine.load_checkpoint(tmp_path, "other")
            engine.load_checkpoint(tmp_path)
            assert_state(engine, plain(1))
        dist.barrier()


class TestSameRanks(DistributedTest):

    @pytest.mark.parametrize("stage, zero", [(0, {}), (1, {}), (2, {}), (3, {}), (3, dict(zero_hpz_partition_size=2))])
    def test_everything_round_trips(self, tmp_path, stage, zero):
        folder = tmp_path / "run[lr=1]"
        train(engine_of(Net(), stage, zero=zero)).save_checkpoint(folder, "a*")
        resumed = train(engine_of(Net(1), stage, zero=zero))
        resumed.load_checkpoint(folder)
        assert_state(train(resumed), plain(2))
        if stage:
            torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(folder), plain(1))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_without_the_frozen_parameters(self, tmp_path, stage):
        train(engine_of(Net(), stage)).save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        net = Net(1)
        net.frozen = Net().frozen
        resumed = engine_of(net, stage)
        resumed.load_checkpoint(tmp_path, load_module_strict=False)
        assert_state(resumed, plain(1))
        assert plain(1).keys() - get_fp32_state_dict_from_zero_checkpoint(tmp_path).keys() == {
            "frozen.weight", "frozen.bias"
        }

    @pytest.mark.parametrize("bf16", [False, True])
    def test_another_order_at_stage_0(self, tmp_path, bf16):
        engine_of(Net(), 0, bf16=dict(enabled=bf16)).save_checkpoint(tmp_path)
        engine_of(Net(1), 0, bf16=dict(enabled=bf16)).load_checkpoint(tmp_path)
        with pytest.raises(Exception, match="same order: it has b.weight"):
            engine_of(Net(1), 0, swapped=True, bf16=dict(enabled=bf16)).load_checkpoint(tmp_path)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("change, words", [("swap", "a.bias was in parameter group 1"),
                                               ("add", "(unheld.bias was not|only the optimizer has unheld.bias)")])
    @pytest.mark.parametrize("config", [{}, UNIVERSAL], ids=["direct", "universal"])
    def test_other_groups(self, tmp_path, stage, change, words, config):
        train(engine_of(Net(), stage)).save_checkpoint(tmp_path, "last")
        on_rank_0(convert, tmp_path / "last", tmp_path / "universal")
        net = Net(1)
        optimizer = optimizer_of(net)
        optimizer.param_groups.reverse() if change == "swap" else optimizer.param_groups[1]["params"].append(
            net.unheld.bias)
        engine = deepspeed.initialize(model=net, optimizer=optimizer, config=engine_config(stage, **config))[0]
        with pytest.raises(Exception, match=f"{words}.*load_module_only=True"):
            engine.load_checkpoint(tmp_path)
        assert_state(engine, Net(1).state_dict())
        engine.load_checkpoint(tmp_path, load_module_only=True)
        assert_state(engine, plain(1))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_another_order(self, tmp_path, stage):
        train(engine_of(Net(), stage)).save_checkpoint(tmp_path)
        resumed = engine_of(Net(1), stage, swapped=True)
        resumed.load_checkpoint(tmp_path)
        assert_state(train(resumed), plain(2))
        resumed.load_checkpoint(tmp_path, load_module_only=True)
        assert_state(resumed, plain(1))
        resumed.save_checkpoint(tmp_path)
        torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(tmp_path), plain(1))

    def test_other_names_in_the_same_order(self, tmp_path):
        layers = [nn.Linear(3, 3), nn.Linear(3, 3)]
        want = {f"0.{name}": tensor.clone() for name, tensor in layers[0].state_dict().items()}
        broadcast = [want]
        dist.broadcast_object_list(broadcast, 0)
        sgd_engine(layers[0], engine_config()).save_checkpoint(tmp_path)
        resumed = sgd_engine(nn.Sequential(layers[1]), engine_config())
        resumed.load_checkpoint(tmp_path, load_module_strict=False)
        assert_state(resumed, broadcast[0])

    def test_another_shape_of_the_same_size(self, tmp_path):
        sgd_engine(nn.Linear(2, 6, bias=False), engine_config()).save_checkpoint(tmp_path)
        with pytest.raises(Exception, match=r"size mismatch for weight.*\(6, 2\).*\(2, 6\)"):
            sgd_engine(nn.Linear(6, 2, bias=False), engine_config()).load_checkpoint(tmp_path)

    @pytest.mark.parametrize("stage", [0, 3])
    @pytest.mark.parametrize("bf16", [False, True])
    def test_an_engine_with_no_optimizer(self, tmp_path, stage, bf16):
        options = dict(stage=stage, bf16=dict(enabled=bf16))
        dtype = torch.bfloat16 if bf16 else torch.float32
        want = {name: tensor.to(dtype) if name != "shift" else tensor for name, tensor in plain(0).items()}
        for number, (saver, loader) in enumerate([(None, None), ("adam", None), (None, "adam")]):
            engine_of(Net(), optimizer=saver, **options).save_checkpoint(tmp_path, number)
            resumed = engine_of(Net(1), optimizer=loader, **options)
            resumed.load_checkpoint(tmp_path, load_module_only=bool(loader))
            assert_state(resumed, want)
            if stage:
                saved = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
                torch.testing.assert_close(saved, want, check_dtype=False, rtol=0, atol=0)

    def test_folders_without_the_checkpoint(self, tmp_path):
        engine = engine_of(Net())
        assert engine.load_checkpoint(tmp_path) == engine.load_checkpoint(tmp_path / "new") == (None, None)
        engine.save_checkpoint(tmp_path, "best", save_latest=False)
        with logged_warnings() as warnings:
            assert engine.load_checkpoint(tmp_path) == (None, None)
        assert "The tags there are: best" in warnings[0]
        with pytest.raises(FileNotFoundError, match="tag 'bset'.*The tags there are: best"):
            engine.load_checkpoint(tmp_path, "bset")
        for tag in (None, "best"):
            with pytest.raises(FileNotFoundError, match=re.escape(f"load_checkpoint('{tmp_path}', tag='best')")):
                engine.load_checkpoint(tmp_path / "best", tag)
        with pytest.raises(FileNotFoundError, match="saved at ZeRO stage 3"):
            engine_of(Net(), 2).load_checkpoint(tmp_path, "best")
        on_rank_0((tmp_path / "latest").write_bytes, b"\xef\xbb\xbfbest\r\n")
        assert engine.load_checkpoint(tmp_path)[0]


class TestSequenceParallelSize(DistributedTest):

    def test_another_one_in_the_same_world_loads_directly(self, tmp_path):
        sp_engine(2).save_checkpoint(tmp_path)
        resumed = sp_engine(1)
        resumed.load_checkpoint(tmp_path)
        assert_same_weights(resumed.module, tiny_model())


def experts(value, ep_size=2):
    layer = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=ep_size)
    weight = layer.deepspeed_moe.experts.deepspeed_experts[0].weight.requires_grad_(False).fill_(value)
    groups = split_params_into_different_moe_groups_for_optimizer(
        dict(params=[param for param in layer.parameters() if param.requires_grad], name="all"))
    return weight, deepspeed.initialize(model=nn.Sequential(layer),
                                        optimizer=torch.optim.SGD(groups),
                                        config=engine_config(2))[0]


class TestExperts(DistributedTest):

    def test_frozen_ones_stay_with_their_rank(self, tmp_path):
        experts(dist.get_rank())[1].save_checkpoint(tmp_path)
        weight, resumed = experts(9)
        resumed.load_checkpoint(tmp_path)
        assert (weight == dist.get_rank()).all()


CASES = [(3, "adam"), (3, "momentum"), (3, "sgd"), (2, "adam"), (2, "momentum")]


def sp_engine(size, **extra):
    model = tiny_model(initializer_range=0.2 if size == 2 else 0.1)
    model.model.embed_tokens.requires_grad_(False)
    return sgd_engine(model, engine_config(sequence_parallel=dict(size=size), **extra))


def save_all(folder):
    for stage, optimizer in CASES:
        train(engine_of(Net(), stage, optimizer), 2).save_checkpoint(folder / f"{stage}{optimizer}", "last")
    sp_engine(2).save_checkpoint(folder / "sp", "last")
    experts(0, 1)[1].save_checkpoint(folder / "experts")


@pytest.fixture(scope="module")
def saved_on_2_ranks(tmp_path_factory):
    return saved_by(tmp_path_factory, 2, save_all)


class TestOtherRanks(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("stage, optimizer", [pytest.param(*CASES[0], marks=pytest.mark.slow), *CASES[1:]])
    def test_through_the_universal_format(self, saved_on_2_ranks, stage, optimizer):
        folder = saved_on_2_ranks / f"{stage}{optimizer}"
        # The release imports this file.
        from deepspeed.runtime.saving.resume import convert_command
        command = shlex.split(convert_command(folder / "last").splitlines()[1])
        if (stage, optimizer) == CASES[0]:
            on_rank_0(run_python, *command[1:])
        else:
            on_rank_0(convert, command[4], command[6])
        resumed = engine_of(Net(1), stage, optimizer, swapped=True, **UNIVERSAL)
        resumed.load_checkpoint(folder)
        assert_state(train(resumed, 2), plain(4, optimizer))
        if stage == 3:
            for_inference = engine_of(Net(1), optimizer=None, **UNIVERSAL)
            for_inference.load_checkpoint(folder)
            assert_state(for_inference, plain(2, optimizer))

    def test_expert_parallelism_needs_the_conversion(self, saved_on_2_ranks):
        with pytest.raises(Exception, match="(?s)world size of 2, and this job's is 3. With expert.*ds_to_universal"):
            experts(0, 1)[1].load_checkpoint(saved_on_2_ranks / "experts")

    def test_another_sequence_parallel_size(self, saved_on_2_ranks):
        reference, batch = tiny_model(), random_batch(0)
        reference.model.embed_tokens.requires_grad_(False)
        want = plain_step(reference, [batch])
        on_rank_0(convert, saved_on_2_ranks / "sp" / "last", saved_on_2_ranks / "sp" / "universal")
        engine = sp_engine(3, **UNIVERSAL)
        engine.load_checkpoint(saved_on_2_ranks / "sp")
        assert_same_step(engine_step(engine, engine.shard_loader([batch] if dist.get_rank() == 0 else [])), want)


RELEASE = Path(deepspeed.__file__).resolve().parents[2] / "upstream"
ON_THE_RELEASE = """
import importlib, sys, deepspeed, torch
# The release lacks the oracle's package, which the helpers import.
deepspeed.__path__.append(sys.argv.pop())
from pathlib import Path
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from unit.runtime.saving.scripts import *
assert "+longseq" not in deepspeed.__version__
# Compiling the release's op would take minutes of this test's time. As an attribute, the name is torch's.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
deepspeed.init_distributed()
folder = Path(sys.argv[1])
for stage in (1, 2, 3):
    net = Net(1)
    net.unheld = Net().unheld
    engine = engine_of(net, stage)
    engine.load_checkpoint(folder / f"ours{stage}")
    # At stage 1 it takes only what the optimizer held.
    want = {name: value for name, value in plain(1).items() if stage > 1 or name[:6] not in ("frozen", "unheld")}
    torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(folder / f"ours{stage}"), want)
    assert_state(train(engine), plain(2))
    engine.save_checkpoint(folder / f"theirs{stage}", "last")
on_rank_0(convert, str(folder / "theirs3" / "last"), str(folder / "theirs3" / "universal"))
"""


def through_the_release(folder):
    """It loads our checkpoints, trains, and saves its own. It would take the folder's own name for a pattern."""
    folder = folder.parent
    for stage in (1, 2, 3):
        engine = engine_of(Net(), stage)
        engine.save_checkpoint(folder / f"ours{stage}", "last")
        train(engine).save_checkpoint(folder / f"ours{stage}", "last", async_save=stage == 3)
    engine.wait_for_checkpoint()
    port = [free_port()]
    dist.broadcast_object_list(port, 0)
    paths = os.pathsep.join(map(str, [RELEASE, Path(__file__).parents[3]]))
    environment = dict(os.environ,
                       PYTHONPATH=paths,
                       MASTER_PORT=str(port[0]),
                       TORCH_EXTENSIONS_DIR=str(folder / "ops"))
    run_python("-c", ON_THE_RELEASE, folder, Path(deepspeed.__file__).parent, cwd=folder, env=environment)
    dist.barrier()
    assert not list(folder.glob("ops/**/*.so"))


@pytest.fixture(scope="module")
def saved_by_the_release(tmp_path_factory):
    return saved_by(tmp_path_factory, 2, through_the_release, timeout=400).parent


@pytest.mark.slow
class TestWithTheRelease(DistributedTest):
    world_size = [2, 3]

    def test_both_directions(self, saved_by_the_release):
        for stage, extra in [(1, {}), (2, {}), (3, {}), (3, UNIVERSAL)]:
            net = Net(1)
            if stage == 3:
                net.unheld = Net().unheld
            engine = engine_of(net, stage, **extra)
            with logged_warnings() as warnings:
                engine.load_checkpoint(saved_by_the_release / f"theirs{stage}")
            assert any("no values for 2 parameters" in warning for warning in warnings) == (stage == 3)
            assert_state(train(engine), plain(3))
