# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""GRPO with TRL, on sequences that are split over the ranks. Only ds_config.json says so.

    deepspeed --num_gpus 2 examples/grpo.py --output_dir out [--entries 2000] [any training argument]
"""

import datasets
import trl

from lookup_task import parse


def right_digits(completions: list[str], chosen: list[str], **_: object) -> list[float]:
    pairs = zip(completions, chosen, strict=True)
    return [float(sum(a == b for a, b in zip(got.strip(), want.strip(), strict=False))) for got, want in pairs]


def make_trainer(argv: list[str] | None = None) -> trl.GRPOTrainer:
    task, config = parse(trl.GRPOConfig,
                         argv,
                         per_device_train_batch_size=4,
                         num_generations=4,
                         max_completion_length=4)
    data = datasets.Dataset.from_list(task.rows())
    return trl.GRPOTrainer(task.model, args=config, train_dataset=data, reward_funcs=right_digits)


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.train()
    trainer.save_model()
