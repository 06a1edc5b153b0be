# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the TRL examples share: their options, and a task of any length, to find one entry in a long list."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers


@dataclass
class Task:
    model: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata=dict(help="a hub name or a folder"))
    entries: int = field(default=20, metadata=dict(help="in each prompt's list, of about 12 tokens each"))
    samples: int = field(default=16, metadata=dict(help="in the data set"))

    def rows(self) -> list[dict[str, str]]:
        """Each has a prompt, its right answer and a wrong one."""
        draw, rows = random.Random(0), []
        for _ in range(self.samples):
            codes = [f"{draw.randrange(1000):03d}" for _ in range(self.entries)]
            asked = draw.randrange(self.entries)
            listing = " ".join(f"Locker {number} has code {code} ." for number, code in enumerate(codes))
            rows.append(
                dict(prompt=f"{listing} Locker {asked} has code",
                     chosen=f" {codes[asked]}",
                     rejected=f" {codes[asked - 1]}"))
        return rows


def parse(config_class: type, argv: list[str] | None, **defaults: object) -> tuple[Task, Any]:
    """Every training argument is an option. They must exist before the model, so that it loads in shards."""
    parser = transformers.HfArgumentParser([Task, config_class])
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(deepspeed=str(Path(__file__).with_name("ds_config.json")),
                        use_cpu=not has_gpu,
                        bf16=has_gpu,
                        num_train_epochs=1,
                        logging_steps=1,
                        **defaults)
    task, config = parser.parse_args_into_dataclasses(argv)
    config.model_init_kwargs = dict(dtype="bfloat16" if config.bf16 else "float32")
    return task, config
