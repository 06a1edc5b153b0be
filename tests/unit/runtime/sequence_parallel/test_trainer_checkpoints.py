# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Trainer with the config's async_save and sigterm_dir."""

import os
import signal
import threading

import accelerate
import pytest
import torch
import transformers

from deepspeed import comm as dist
from unit.common import DistributedTest
from unit.oracle import engine_config, whole_weights
from unit.runtime.saving.scripts import on_rank_0
from unit.runtime.saving.test_background import ASYNC, slow_disk
from unit.runtime.sequence_parallel.test_trainer import maker, samples
from unit.runtime.sequence_parallel.trainers import arguments, forget_accelerate, model_folder
from unit.util import let_accelerate_see_the_ranks


class Each(transformers.TrainerCallback):

    def __init__(self, act):
        self.act = act

    def on_step_begin(self, args, state, control, **_):
        self.act(state.global_step)


def trainer_of(tmp_path, size, act=lambda step: None, **options):
    forget_accelerate()
    make = maker(model_folder(tmp_path, attention_dropout=0.1), samples(20), callbacks=[Each(act)])
    return make(arguments(tmp_path, "block" if size > 1 else "no block", max_steps=6, optim="adamw_torch", **options))


def weights(trainer, **options):
    trainer.train(**options)
    return whole_weights(trainer.model)


def steps_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


class TestAccelerate(DistributedTest):

    def test_a_total_limit_does_not_delete_what_is_being_written(self, tmp_path):
        let_accelerate_see_the_ranks()
        project = accelerate.utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
        accelerator = accelerate.Accelerator(
            deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=engine_config(**ASYNC)), project_config=project)
        model = torch.nn.Linear(4, 4)
        engine, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        with slow_disk() as gate:
            accelerator.save_state()
            threading.Timer(0.5, gate.set).start()
            accelerator.save_state()
            engine.wait_for_checkpoint()
        assert [path.parent.name for path in tmp_path.rglob("latest")] == ["checkpoint_1"]


@pytest.mark.parametrize("size", [1, 2])
class TestCheckpoints(DistributedTest):

    def test_the_old_one_stays_until_the_new_one_is_whole(self, tmp_path, size):
        run, seen = tmp_path / "run", {}

        def act(step):
            if step == 3:
                gate.set()
                trainer.deepspeed.wait_for_checkpoint()
                gate.clear()
            dist.barrier()
            seen[step] = steps_in(run), sorted(path.parent.name for path in run.glob("*/latest"))
            dist.barrier()
            if step == 5:
                gate.set()

        with slow_disk() as gate:
            trainer = trainer_of(tmp_path,
                                 size,
                                 act,
                                 config=ASYNC,
                                 save_strategy="steps",
                                 save_steps=2,
                                 save_total_limit=1)
            trainer.train()
        assert seen[2] == ([2], []) and seen[4] == seen[5] == ([2, 4], ["checkpoint-2"])
        assert not any(thread.name == "deepspeed-save" for thread in threading.enumerate())
        dist.barrier()
        assert steps_in(run) == [6] and (run / "checkpoint-6" / "latest").exists()

    def test_a_callback_that_reads_them_and_a_train_of_ones_own(self, tmp_path, size):

        class Uploads(transformers.TrainerCallback):

            def on_save(self, args, state, control, **_):
                found.append((tmp_path / "run" / f"checkpoint-{state.global_step}" / "latest").exists())

        class Own(transformers.Trainer):

            def train(self):
                super().train()

        found = []
        forget_accelerate()
        make = maker(model_folder(tmp_path), samples(20), Own, callbacks=[Uploads()])
        with slow_disk() as gate:
            trainer = make(
                arguments(tmp_path,
                          "block" if size > 1 else "no block",
                          max_steps=2,
                          config=ASYNC,
                          save_strategy="steps",
                          save_steps=1))
            threading.Timer(2, gate.set).start()
            trainer.train()
        assert found == [True, True]

    @pytest.mark.parametrize("names_it", [False, True])
    def test_a_resume_passes_over_one_that_was_cut_short(self, tmp_path, size, names_it):
        want = weights(trainer_of(tmp_path, size, config=ASYNC, save_strategy="steps", save_steps=3))
        last, begun = tmp_path / "run" / "checkpoint-6", []
        on_rank_0((last / ("latest" if names_it else "trainer_state.json")).unlink)
        resumed = trainer_of(tmp_path,
                             size,
                             begun.append,
                             config=ASYNC if names_it else dict(checkpoint=dict(sigterm_dir=str(tmp_path))))
        torch.testing.assert_close(weights(resumed, resume_from_checkpoint=str(last) if names_it else True),
                                   want,
                                   rtol=0,
                                   atol=0)
        resumed.deepspeed.destroy()
        assert begun == [3, 4, 5]

    @pytest.mark.parametrize("folder, options", [("run", dict(save_strategy="steps", save_steps=1)),
                                                 ("elsewhere", dict(save_only_model=True))])
    def test_sigterm_on_one_rank(self, tmp_path, size, folder, options):
        want = weights(trainer_of(tmp_path, size))
        config = dict(checkpoint=dict(sigterm_dir=str(tmp_path / folder), async_save=folder == "run"))
        trainer = trainer_of(tmp_path,
                             size,
                             lambda step: step == 1 and dist.get_rank() == 1 and os.kill(os.getpid(), signal.SIGTERM),
                             config=config,
                             **options)
        with pytest.raises(SystemExit, match="143"):
            trainer.train()
        trainer.deepspeed.destroy()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and steps_in(tmp_path / folder)[-1] == 2
        resumed = weights(trainer_of(tmp_path, size), resume_from_checkpoint=str(tmp_path / folder / "checkpoint-2"))
        torch.testing.assert_close(resumed, want, rtol=0, atol=0)
