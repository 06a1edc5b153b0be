# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A job for test_stopping.py, which it tells through files when to send its signal.

    stopped_job.py FOLDER plain|step|save|background|exit|failing exit
"""

import os
import sys
import time
from pathlib import Path

import torch

import deepspeed

folder, moment = Path(sys.argv[-2]), sys.argv[-1]
rank, save = int(os.environ["RANK"]), torch.save


def wait_for_the_signal():
    (folder / f"ready{rank}").touch()
    while not (engine._saving._request and engine._saving._request.has_come):
        time.sleep(0.01)


def slow_save(*args, **kwargs):
    if moment in ("save", "background"):
        wait_for_the_signal()
    elif moment.endswith("exit"):
        time.sleep(0.5 * rank)
        if moment == "failing exit" and rank == 1:
            raise OSError(28, "No space left on device")
    save(*args, **kwargs)


torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
engine = deepspeed.initialize(model=model,
                              config=dict(train_micro_batch_size_per_gpu=1,
                                          gradient_accumulation_steps=2,
                                          optimizer=dict(type="AdamW", params=dict(torch_adam=True)),
                                          zero_optimization=dict(stage=3, reduce_bucket_size=100),
                                          checkpoint=dict(sigterm_dir=None if moment == "plain" else str(folder /
                                                                                                         "run"))))[0]
# Before the load, since it draws a seed.
batches = iter(torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1))
torch.save = slow_save
path, _ = engine.load_checkpoint(folder / "run")
print(f"rank {rank} starts at step {engine.global_steps}")
while engine.global_steps < 4:
    loss = engine(next(batches).to(engine.device)).sum()
    if path is None and engine.micro_steps == 2:
        if moment in ("plain", "step"):
            wait_for_the_signal()
    engine.backward(loss)
    engine.step()
    if path is None and engine.micro_steps == 2 and moment in ("save", "background"):
        engine.save_checkpoint(folder / "run", async_save=moment == "background")
        while moment == "background" and not (folder / "sent").exists():
            time.sleep(0.01)
save([flat.detach().cpu() for flat in engine.optimizer.fp32_partitioned_groups_flat], folder / f"weights{rank}")
if moment == "exit":
    # The others wait for rank 0 in the store, which their saves need too.
    engine.save_checkpoint(folder / "run", "earlier", async_save=True)
    if rank == 0:
        engine.wait_for_checkpoint()
    torch.distributed.new_group()
if moment.endswith("exit"):
    engine.save_checkpoint(folder / "run", async_save=True)
    deepspeed.comm.destroy_process_group()
