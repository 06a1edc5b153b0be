# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""DPO with TRL, on sequences that are split over the ranks. Only ds_config.json says so.

    deepspeed --num_gpus 2 examples/dpo.py --output_dir out [--entries 2000] [any training argument]
"""

import datasets
import trl

from lookup_task import parse


def make_trainer(argv: list[str] | None = None) -> trl.DPOTrainer:
    task, config = parse(trl.DPOConfig, argv, per_device_train_batch_size=1, max_length=None)
    # TRL loads the reference model itself. It is sharded and sliced too.
    return trl.DPOTrainer(task.model, args=config, train_dataset=datasets.Dataset.from_list(task.rows()))


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.train()
    trainer.save_model()
