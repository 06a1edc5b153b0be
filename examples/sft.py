# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Supervised fine-tuning with TRL, on sequences that are split over the ranks. Only ds_config.json says so.

    deepspeed --num_gpus 2 examples/sft.py --output_dir out [--entries 2000] [any training argument]
"""

import datasets
import trl

from lookup_task import parse


def make_trainer(argv: list[str] | None = None) -> trl.SFTTrainer:
    task, config = parse(trl.SFTConfig, argv, per_device_train_batch_size=1, max_length=None)
    rows = [dict(prompt=row["prompt"], completion=row["chosen"]) for row in task.rows()]
    return trl.SFTTrainer(task.model, args=config, train_dataset=datasets.Dataset.from_list(rows))


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.train()
    trainer.save_model()
