# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A checkpoint loads on any number of ranks, and each reads only its own ranges."""

import contextlib
import functools
import importlib.util
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.saving import torch_file
from unit.common import DistributedTest, saved_by
from unit.oracle import assert_same_weights, engine_config, sgd_engine, tiny_model, whole_weights
from unit.runtime.saving.scripts import Net, assert_state, engine_of, flip_a_byte, on_rank_0, plain, train
from unit.runtime.zero.habits import OFFLOAD, SETUPS, Run, adamw, assert_as_in_pytorch, sgd
from unit.util import fp16_on_any_cpu

MUON = dict(optimizer=dict(type="Muon", params=dict(lr=0.02, torch_adam=True)))
CPU_ADAM = dict(optimizer=dict(type="AdamW", params=dict(lr=0.05, eps=0.01)))
CASES = {
    name: (setup, "adamw", 1)
    for name, setup in SETUPS.items()
} | {
    "2 aligned": (dict(stage=2, zero=dict(parameter_alignment=True)), "adamw", 1),
    "3 sgd": (SETUPS["3"], "sgd", 1),
    **{
        f"{stage} {kind}": (SETUPS[stage], kind, 1)
        for stage in "23"
        for kind in ("adafactor", "late layer")
    },
    **{
        f"{name} in a window": (SETUPS[name], "adamw", 3)
        for name in ("1", "1 bf16", "2", "2 offload", "3")
    },
    "0 in a window": (dict(stage=0), "adamw", 3),
}
# With the config's optimizer, which plain PyTorch lacks.
OWN_OPTIMIZERS = {
    "2 muon":
    dict(stage=2, **MUON),
    "3 muon":
    dict(stage=3, zero=dict(reduce_scatter=False), **MUON),
    "2 cpu adam":
    dict(stage=2, zero=OFFLOAD, **CPU_ADAM),
    "3 cpu adam":
    dict(stage=3, zero=OFFLOAD, **CPU_ADAM),
    "2 elastic":
    dict(stage=2, zero=dict(elastic_checkpoint=True), optimizer=dict(type="AdamW", params=dict(torch_adam=True))),
}
HAS_8_BITS = bool(importlib.util.find_spec("bitsandbytes"))


def engine_for(run, kind, accumulation):
    model = run.model()
    model[1].bias.requires_grad_(False)
    groups = [
        dict(params=[param for param in model.parameters() if param.ndim == 2]),
        dict(params=[param for param in model.parameters() if param.ndim == 1 and param.requires_grad], lr=0.02)
    ]
    optimizer = torch.optim.Adafactor(groups) if kind == "adafactor" else sgd(groups) if kind == "sgd" else adamw(
        groups)
    return run.engine(model, optimizer, accumulation, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))


def first_part(run, engine, kind):
    if kind == "late layer":
        engine.backward(run.loss(engine, 9))
        engine.module[3].weight.grad = None
        engine.step()
    run.train(engine, range(4))
    return engine


def sized(setup):
    """The ranks share out 12 rows."""
    return dict(setup, train_micro_batch_size_per_gpu=12 // dist.get_world_size())


def run_of(setup):
    return Run(sized(setup),
               torch.bfloat16 if "bf16" in setup else torch.float16 if "fp16" in setup else torch.float32)


def own_optimizer(name):
    run = Run(OWN_OPTIMIZERS[name])
    model = run.model()
    return run, deepspeed.initialize(model=model, model_parameters=model.parameters(), config=run.config())[0]


def wide_engine(stage):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(301, 301) for _ in range(3)))
    model[1].requires_grad_(stage < 3)
    return deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=engine_config(stage))[0]


def lora_engine(stage, size, scale):
    import peft
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.data *= scale
    return model if stage is None else sgd_engine(model, engine_config(stage, sequence_parallel=dict(size=size)))


def eight_bits():
    import bitsandbytes
    net = Net()
    return deepspeed.initialize(model=net,
                                optimizer=bitsandbytes.optim.AdamW8bit(net.parameters(), min_8bit_size=1),
                                config=engine_config())[0]


# The config's Muon would compile its kernel.
EAGER = functools.partial(torch.compiler.set_stance, "force_eager")


def save_all(folder):
    for name, (setup, kind, accumulation) in CASES.items():
        with fp16_on_any_cpu():
            run = run_of(setup)
            first_part(run, engine_for(run, kind, accumulation), kind).save_checkpoint(folder / name)
    for name in OWN_OPTIMIZERS:
        run, engine = own_optimizer(name)
        with EAGER():
            run.train(engine, range(2))
            engine.save_checkpoint(folder / name)
            run.train(engine, range(2, 4))
        on_rank_0(torch.save, whole_weights(engine.module), folder / name / "want")
    for stage in (2, 3):
        train(engine_of(Net(), stage)).save_checkpoint(folder / f"net{stage}",
                                                       "last",
                                                       client_state=dict(mine=torch.ones(2)))
        lora_engine(stage, dist.get_world_size(), 1).save_checkpoint(folder / f"lora{stage}",
                                                                     exclude_frozen_parameters=True)
        train(engine_of(Net(), stage)).save_checkpoint(folder / f"version1_{stage}",
                                                       "last",
                                                       exclude_frozen_parameters=True)
        (folder / f"version1_{stage}" / "last" / f"progress_rank_{dist.get_rank()}.pt").unlink()
        engine = wide_engine(stage)
        engine.backward(engine(torch.ones(301, device=engine.device)).sum())
        engine.step()
        engine.save_checkpoint(folder / f"wide{stage}", "last")
    if HAS_8_BITS:
        train(eight_bits()).save_checkpoint(folder / "8 bits")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saved_by(tmp_path_factory, 3, save_all)


@contextlib.contextmanager
def bytes_read():
    counts, read = [], torch_file._Reader.read

    def counting(reader, record, start, out, *args):
        counts.append(len(out))
        return read(reader, record, start, out, *args)

    with mock.patch.object(torch_file._Reader, "read", counting):
        yield counts


class TestOtherRanks(DistributedTest):
    world_size = [2, 4]

    @pytest.mark.world_size([1, 2, 4])
    @pytest.mark.parametrize("case", CASES)
    def test_training_goes_on_as_in_pytorch(self, saved, case):
        setup, kind, accumulation = CASES[case]

        def script(run):
            engine = engine_for(run, kind, accumulation)
            if run.is_sharded:
                engine.load_checkpoint(saved / case)
            else:
                first_part(run, engine, kind)
            run.train(engine, range(4, 9))
            return engine.module

        assert_as_in_pytorch(script, sized(setup))

    @pytest.mark.parametrize("name", OWN_OPTIMIZERS)
    def test_the_configs_optimizers(self, saved, name):
        run, engine = own_optimizer(name)
        engine.load_checkpoint(saved / name)
        with EAGER():
            run.train(engine, range(2, 4))
        # Muon orthogonalizes in 16 bits.
        torch.testing.assert_close(whole_weights(engine.module),
                                   torch.load(saved / name / "want"),
                                   rtol=0,
                                   atol=1e-3 if "muon" in name else 1e-5)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("options", [{}, dict(load_module_only=True), dict(load_optimizer_states=False)], ids=str)
    def test_frozen_parameters_buffers_and_client_state(self, saved, stage, options):
        engine = engine_of(Net(1), stage)
        assert engine.load_checkpoint(saved / f"net{stage}", **options)[1]["mine"].tolist() == [1, 1]
        assert_state(engine, plain(1))
        if stage == 3:
            (for_inference := engine_of(Net(1), optimizer=None)).load_checkpoint(saved / "net3", **options)
            assert_state(for_inference, plain(1))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_without_frozen_parameters_or_progress(self, saved, stage):
        net = Net(1)
        net.frozen = Net().frozen
        (engine := engine_of(net, stage)).load_checkpoint(saved / f"version1_{stage}", load_module_strict=False)
        assert_state(train(engine), plain(2))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_an_adapter_at_another_sequence_parallel_size(self, saved, stage):
        (engine := lora_engine(stage, 2, 0)).load_checkpoint(saved / f"lora{stage}", load_module_strict=False)
        assert_same_weights(engine.module, lora_engine(None, 1, 1))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_rank_reads_its_share(self, saved, stage):
        engine = wide_engine(stage)
        with bytes_read() as counts:
            engine.load_checkpoint(saved / f"wide{stage}")
        share = 4 * 301 * 302 * (9 if stage == 2 else 7) / dist.get_world_size()
        assert share * 0.99 < sum(counts) < share * 1.1

    @pytest.mark.parametrize("stage, kind", [(2, "optim"), (3, "optim"), (3, "model")])
    @pytest.mark.parametrize("damage", ["is damaged", "is missing"])
    def test_a_bad_file_that_several_ranks_read(self, saved, tmp_path, stage, kind, damage):
        folder = tmp_path / str(dist.get_world_size())
        on_rank_0(shutil.copytree, saved / f"wide{stage}", folder)
        path = folder / "last" / f"zero_pp_rank_1_mp_rank_00_{kind}_states.pt"
        on_rank_0(path.unlink if "missing" in damage else lambda: flip_a_byte(path))
        before = whole_weights((engine := wide_engine(stage)).module)
        with pytest.raises(Exception, match=f"{path.name} {damage}"):
            engine.load_checkpoint(folder)
        torch.testing.assert_close(whole_weights(engine.module), before, rtol=0, atol=0)

    @pytest.mark.parametrize("rows, complaint", [(1, "its train_batch_size was 36"), (9, "it had 12 samples")])
    def test_a_window_that_cannot_be_finished(self, saved, rows, complaint):
        run = Run(dict(stage=3, train_micro_batch_size_per_gpu=rows))
        engine = engine_for(run, "adamw", 36 // 9 // dist.get_world_size())
        with pytest.raises(Exception, match=f"middle of an accumulation window.*{complaint}.*delete progress_rank_"):
            engine.load_checkpoint(saved / "3 in a window")

    @pytest.mark.skipif(not HAS_8_BITS, reason="bitsandbytes is not installed")
    def test_state_that_is_quantized_in_blocks_is_refused(self, saved):
        with pytest.raises(Exception, match="only as it was saved: on 3 ranks.*load_optimizer_states=False"):
            (engine := eight_bits()).load_checkpoint(saved / "8 bits")
        engine.load_checkpoint(saved / "8 bits", load_optimizer_states=False)
        assert engine.global_steps == 1
