# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""save_checkpoint leaves the old checkpoint or the new one, and its errors reach every rank."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch

import deepspeed
from deepspeed import comm as dist
from deepspeed.runtime.saving import files
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from unit.common import DistributedTest
from unit.oracle import assert_same_weights, engine_config, sgd_engine, tiny_model
from unit.runtime.saving.scripts import Net, assert_state, engine_of, flip_a_byte, full_disk, on_rank_0, plain, train


def names(folder):
    return sorted(map(str, files.files_under(folder)))


@contextlib.contextmanager
def snapshots(root, into):
    """Copies `root` before each of this rank's changes to the disk: what a kill at that moment would leave."""
    counter, busy = itertools.count(), []

    def watched(function):

        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                with contextlib.suppress(shutil.Error, FileNotFoundError):
                    shutil.copytree(root, into / "partial", dirs_exist_ok=True)
                    os.rename(into / "partial", into / str(next(counter)))
                shutil.rmtree(into / "partial", ignore_errors=True)
                busy.pop()
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as undo:
        for name in ("link", "unlink", "replace", "rmdir", "fsync"):
            undo.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        yield


class TestFaults(DistributedTest):

    @pytest.mark.parametrize("stage", [0, 2, 3])
    @pytest.mark.parametrize("tag", ["last", "new"])
    def test_a_full_disk_on_one_rank(self, tmp_path, stage, tag):
        engine = train(engine_of(Net(), stage))
        engine.save_checkpoint(tmp_path, "last")
        before = names(tmp_path)
        with full_disk(rank=min(stage, 1)), pytest.raises(Exception, match=f"{tmp_path}.*states.pt"):
            train(engine).save_checkpoint(tmp_path, tag)
        assert names(tmp_path) == before
        train(engine).load_checkpoint(tmp_path)
        assert_state(engine, plain(1))
        train(engine).save_checkpoint(tmp_path, tag)
        train(engine).load_checkpoint(tmp_path)
        assert_state(engine, plain(2))

    @pytest.mark.slow
    def test_every_moment_of_a_save_on_two_nodes(self, tmp_path):
        """Each rank is a node with its own disk. Between two collectives, any pair of their moments can occur."""
        mine, moments = tmp_path / f"node{dist.get_rank()}", tmp_path / f"moments{dist.get_rank()}"
        engine = train(engine_of(Net(), checkpoint=dict(use_node_local_storage=True)))
        engine.local_rank, phases, gather = 0, [], dist.comm.all_gather_object
        engine.save_checkpoint(mine, "last")

        def next_phase(*args, **kwargs):
            shutil.copytree(mine, moments / f"end{len(phases)}")
            phases.append([path.name for path in moments.iterdir() if path.name not in itertools.chain(*phases)])
            return gather(*args, **kwargs)

        with snapshots(mine, moments), mock.patch.object(dist.comm, "all_gather_object", next_phase):
            train(engine).save_checkpoint(mine, "last")
        of_ranks, steps = [None, None], []
        dist.all_gather_object(of_ranks, phases)
        for phase in zip(*of_ranks, strict=True):
            for pair in itertools.product(*phase):
                engine.load_checkpoint(moments / pair[dist.get_rank()])
                steps.append(engine.global_steps)
                assert_state(engine, plain(engine.global_steps))
        assert set(steps) == {1, 2} and len(steps) > 50

    def test_a_save_after_one_that_was_cut_short(self, tmp_path):
        engine = train(engine_of(Net()))
        engine.save_checkpoint(tmp_path, "last")
        before = names(tmp_path)
        with mock.patch("os.link", side_effect=OSError), mock.patch("shutil.copyfile", side_effect=OSError("gone")):
            with pytest.raises(Exception, match="gone"):
                train(engine).save_checkpoint(tmp_path, "last")
        with full_disk(rank=0), pytest.raises(Exception, match="states.pt"):
            train(engine).save_checkpoint(tmp_path, "last")
        engine.load_checkpoint(tmp_path)
        assert_state(engine, plain(2))
        with mock.patch("os.link", side_effect=OSError("This file system has no links.")):
            train(engine).save_checkpoint(tmp_path, "last")
        assert names(tmp_path) == before
        torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(tmp_path), plain(3))

    def test_saving_again_keeps_other_files_and_drops_those_of_more_ranks(self, tmp_path):
        engine = engine_of(Net())
        engine.save_checkpoint(tmp_path, "last")
        on_rank_0((tmp_path / "last" / "ema_model_states.pt").touch)
        before = names(tmp_path)
        on_rank_0((tmp_path / "last" / "zero_pp_rank_2_mp_rank_00_optim_states.pt").touch)
        engine.save_checkpoint(tmp_path, "last")
        assert names(tmp_path) == before

    def test_a_folder_that_cannot_be_made(self, tmp_path):
        on_rank_0((tmp_path / "file").touch)
        with pytest.raises(Exception, match="file/run"):
            engine_of(Net()).save_checkpoint(tmp_path / "file" / "run")

    @pytest.mark.parametrize("save", ["save_checkpoint", "save_16bit_model", "save_pretrained"])
    def test_on_rank_0_alone(self, tmp_path, save):
        engine = engine_of(Net(), zero=dict(stage3_gather_16bit_weights_on_model_save=True))
        if dist.get_rank() == 0:
            with mock.patch.dict(os.environ, DS_LONE_RANK_TIMEOUT="0.2"):
                with pytest.raises(RuntimeError, match=rf"ranks \[1\]. Call {save} on every rank"):
                    getattr(engine, save)(tmp_path)
        dist.barrier()
        getattr(engine, save)(tmp_path)
        assert names(tmp_path)

    @pytest.mark.parametrize("kind", ["model", "optim"])
    @pytest.mark.parametrize("damage", ["truncated", "empty", "missing"])
    def test_a_bad_file_on_one_rank(self, tmp_path, kind, damage):
        engine = train(engine_of(Net(), zero=dict(stage3_param_persistence_threshold=10)))
        engine.save_checkpoint(tmp_path, "last")
        path = tmp_path / "last" / f"zero_pp_rank_1_mp_rank_00_{kind}_states.pt"
        on_rank_0(path.unlink if damage == "missing" else lambda: os.truncate(path, 500 * (damage == "truncated")))
        with pytest.raises(Exception, match=str(path)):
            train(engine).load_checkpoint(tmp_path)
        assert engine.global_steps == 2
        assert_state(train(engine), plain(3))

    def test_a_read_error_while_ranks_load_in_turns(self, tmp_path):
        engine = engine_of(Net(), zero=dict(pipeline_loading_checkpoint=True))
        engine.save_checkpoint(tmp_path, "last")
        path = tmp_path / "last" / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
        on_rank_0(path.write_bytes, b"nonsense")
        with pytest.raises(Exception, match=str(path)):
            engine.load_checkpoint(tmp_path)

    def test_files_of_different_steps(self, tmp_path):
        engine = engine_of(Net())
        for tag in ("old", "new"):
            train(engine).save_checkpoint(tmp_path, tag)
        for path in (tmp_path / "old").glob("*rank_1_*"):
            on_rank_0(shutil.copy, path, tmp_path / "new")
        with pytest.raises(Exception, match=r"different steps, \[1, 2\]"):
            engine.load_checkpoint(tmp_path)


@pytest.mark.slow
class TestOtherWriters(DistributedTest):
    # They start and kill processes of their own.
    reuse_dist_env = False

    @pytest.mark.parametrize("stage", [0, 2, 3])
    def test_the_fast_engine_under_sequence_parallelism(self, tmp_path, stage):
        config = engine_config(stage, sequence_parallel=dict(size=2), checkpoint=dict(writer=dict(type="python")))
        for in_background in (False, True):
            sgd_engine(tiny_model(), config).save_checkpoint(tmp_path, async_save=in_background)
            (resumed := sgd_engine(tiny_model(initializer_range=0.1), config)).load_checkpoint(tmp_path)
            assert_same_weights(resumed.module, tiny_model())

    @pytest.mark.parametrize("decoupled", [False, True])
    def test_the_fast_and_decoupled_engines(self, tmp_path, decoupled):
        os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")
        engine = train(engine_of(Net(), checkpoint=dict(writer=dict(type="python", decoupled=decoupled))))
        for _ in range(2):
            engine.save_checkpoint(tmp_path, "last")
            train(engine)
        assert (tmp_path / "latest").read_text() == "last"
        torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(tmp_path), plain(2))
        engine.save_checkpoint(tmp_path, "last")
        engine.destroy()
        dist.barrier()
        torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(tmp_path), plain(3))

    def test_a_decoupled_writer_that_dies(self, tmp_path):
        os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")
        engine = engine_of(Net(), checkpoint=dict(writer=dict(type="python", decoupled=True)))
        if dist.get_rank() == 1:
            engine.checkpoint_engine.ckpt_process.kill()
            engine.checkpoint_engine.ckpt_process.join()
        engine.save_checkpoint(tmp_path, "last")
        with pytest.raises(RuntimeError, match="checkpoint process is not running"):
            train(engine)
        assert not (tmp_path / "latest").exists()
        engine.destroy()

    def test_a_pipeline(self, tmp_path):

        def pipeline(seed):
            torch.manual_seed(seed)
            module = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(2)], num_stages=2)
            optimizer = torch.optim.SGD(module.parameters(), lr=1)
            return deepspeed.initialize(model=module, optimizer=optimizer, config=dict(train_batch_size=1))[0]

        engine, folder = pipeline(0), str(tmp_path / "run[1]")
        for _ in range(2):
            engine.save_checkpoint(folder, "last")
        with full_disk(rank=1), pytest.raises(Exception, match="layer_01"):
            engine.save_checkpoint(folder, "last")
        engine.save_checkpoint(folder, "in the background", async_save=True)
        for tag in ("last", None):
            (resumed := pipeline(1)).load_checkpoint(folder, tag)
            torch.testing.assert_close(list(resumed.parameters()), list(engine.parameters()), rtol=0, atol=0)
        on_rank_0(flip_a_byte, next((tmp_path / "run[1]" / "last").glob("layer_01*")))
        with pytest.raises(Exception, match="layer_01.* is damaged"):
            (resumed := pipeline(1)).load_checkpoint(folder, "last")
        torch.testing.assert_close(list(resumed.parameters()), list(pipeline(1).parameters()), rtol=0, atol=0)
