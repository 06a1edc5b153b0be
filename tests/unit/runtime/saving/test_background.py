# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A background save holds the state of the moment of the call, and keeps the guarantees of a blocking one."""

import contextlib
import itertools
import os
import threading
import time
from unittest import mock

import pytest
import torch

from deepspeed import comm as dist
from deepspeed.comm.store import get_state
from deepspeed.runtime.config_spelling import find_typos
from deepspeed.runtime.saving import files
from deepspeed.runtime.saving.config import read_saving_config
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from unit.common import DistributedTest
from unit.runtime.saving.scripts import Net, assert_state, engine_of, on_rank_0, plain, train

ASYNC = dict(checkpoint=dict(async_save=True))


@contextlib.contextmanager
def slow_disk(fails_on=None):
    """No background save writes until the event that this yields is set."""
    gate, save = threading.Event(), torch.save

    def held(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            assert gate.wait(60)
            if fails_on == dist.get_rank():
                raise OSError(28, "No space left on device")
        return save(*args, **kwargs)

    with mock.patch("torch.save", held):
        try:
            yield gate
        finally:
            gate.set()


class TestBackground(DistributedTest):

    @pytest.mark.parametrize("stage", [0, 2, 3])
    @pytest.mark.parametrize("tag", ["last", "new"])
    def test_training_goes_on_and_does_not_reach_the_files(self, tmp_path, stage, tag):
        engine, log = train(engine_of(Net(), stage, **ASYNC)), [1]
        engine.save_checkpoint(tmp_path, "last", async_save=False)
        with slow_disk() as gate, mock.patch("deepspeed.runtime.saving.host_copy._HUGE_PAGE", 64):
            for steps in (2, 4):
                train(engine).save_checkpoint(tmp_path, tag, client_state=dict(log=log))
                log.append(steps)
                train(engine)
                assert engine._saving.pending is not None
                assert (tmp_path / "latest").read_text() == ("last" if steps == 2 else tag)
                dist.barrier()
                gate.set()
                resumed = engine_of(Net(1), stage)
                assert resumed.load_checkpoint(tmp_path)[1]["log"] == log[:-1]
                assert_state(train(resumed), plain(steps + 1))
                gate.clear()
        assert_state(engine, plain(5))

    def test_it_commits_without_any_further_call(self, tmp_path):
        (engine := train(engine_of(Net()))).save_checkpoint(tmp_path / "blocking", "last")
        os.chdir(tmp_path)
        with slow_disk() as gate:
            engine.save_checkpoint("background", "last", async_save=True)
            os.chdir("/")
            gate.set()
            deadline = time.monotonic() + 30
            while not (tmp_path / "background" / "latest").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(tmp_path / "background"), plain(1))
        assert files.files_under(tmp_path / "background") == files.files_under(tmp_path / "blocking")

    @pytest.mark.parametrize(
        "call, tag, has_waited",
        [("wait", "new", False), *itertools.product(["step", "save", "load"], ["last"], [False, True]),
         ("step", "new", False)])
    def test_an_error_on_one_rank_reaches_all_once(self, tmp_path, call, tag, has_waited):
        (engine := train(engine_of(Net()))).save_checkpoint(tmp_path, "last")
        before = files.files_under(tmp_path)
        calls = dict(step=lambda: train(engine),
                     save=lambda: engine.save_checkpoint(tmp_path, "other"),
                     load=lambda: engine.load_checkpoint(tmp_path),
                     wait=engine.wait_for_checkpoint)
        with slow_disk(fails_on=1) as gate:
            engine.save_checkpoint(tmp_path, tag, async_save=True)
            gate.set()
            # Only one rank need know of it yet.
            if dist.get_rank() == 0 or has_waited:
                engine._saving.pending.join()
            if dist.get_rank() == 0 and has_waited:
                with pytest.raises(RuntimeError, match="failed on rank 1"):
                    engine.wait_for_checkpoint()
            with pytest.raises(Exception, match=f"No space left.*{tmp_path}.*states.pt"):
                calls[call]()
        assert files.files_under(tmp_path) == before
        train(engine).load_checkpoint(tmp_path)
        assert_state(train(engine), plain(2))
        assert engine._saving.pending is None

    def test_what_cannot_be_pickled_raises_at_once(self, tmp_path):
        engine = engine_of(Net(), **ASYNC)
        with pytest.raises(Exception, match="pickle"):
            engine.save_checkpoint(tmp_path, client_state=dict(lock=threading.Lock() if dist.get_rank() else None))
        assert not [*tmp_path.rglob("*.pt"), *tmp_path.glob("latest")]

    def test_a_store_that_has_outlived_a_restart(self, tmp_path):
        engine = engine_of(Net(), **ASYNC)
        counts = dict(get_state().calls)
        with slow_disk(fails_on=1) as gate, pytest.raises(Exception, match="No space left"):
            gate.set()
            engine.save_checkpoint(tmp_path)
            engine.wait_for_checkpoint()
        # A new process would count afresh. Barriers are followed by collectives, and so take no harm from that.
        for name in get_state().calls.keys() - {"barrier", "deepspeed/save_checkpoint"}:
            get_state().calls[name] = counts.get(name, 0)
        engine.save_checkpoint(tmp_path)
        engine.wait_for_checkpoint()
        assert (tmp_path / "latest").exists()

    def test_ranks_that_disagree(self, tmp_path):
        with pytest.raises(ValueError, match="async_save must be the same on all ranks"):
            engine_of(Net()).save_checkpoint(tmp_path, async_save=dist.get_rank() == 0)

    def test_a_folder_for_sigterm_that_cannot_be_made(self, tmp_path):
        on_rank_0((tmp_path / "file").touch)
        with pytest.raises(Exception, match="sigterm_dir is .*file is no folder"):
            engine_of(Net(), checkpoint=dict(sigterm_dir=str(tmp_path / "file" / "run")))


@pytest.mark.parametrize("key, value", [("async_save", "yes"), ("async_save", 2), ("sigterm_dir", True),
                                        ("sigterm_dir", " ")])
def test_a_value_of_the_wrong_kind(key, value):
    with pytest.raises(Exception, match=f"checkpoint.{key} is .*It must be"):
        read_saving_config(dict(checkpoint={key: value}))


def test_keys_that_are_misspelt_or_misplaced():
    sound = dict(async_save=True, sigterm_dir="run", tag_validation="Warn", load_universal=False, writer={})
    assert not list(find_typos(dict(checkpoint=sound)))
    first, second = find_typos(dict(checkpoint=dict(async_saving=True), sigterm_dir="run"))
    assert 'Did you mean "async_save"' in first and '"sigterm_dir" belongs inside "checkpoint"' in second
