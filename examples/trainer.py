# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Fine-tunes a Hugging Face model with Trainer, ZeRO-3 and Ulysses sequence parallelism.

    deepspeed --num_gpus 2 examples/trainer.py --data FILE --output FOLDER [--lora] [--resume]

The paragraphs of the file are the documents. Those of one batch are packed into one sequence, but kept apart.
"""

import argparse
import json
import os
from pathlib import Path

import torch
import transformers


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--output", required=True, help="the folder for checkpoints and the trained model")
    parser.add_argument("--attention", default="sdpa", help="or a flash attention (default: %(default)s)")
    parser.add_argument("--documents", type=int, default=8, help="in one sequence (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=1, help="passes over the file (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=3e-5, help="learning rate (default: %(default)s)")
    parser.add_argument("--lora", action="store_true", help="train a LoRA adapter; needs peft")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    parser.add_argument("--local_rank", type=int, help="set by the launcher")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> transformers.Trainer:
    """Train and save, with `argv` in place of the process's arguments if it is given."""
    arguments = parse_arguments(argv)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    config = json.loads(Path(__file__).with_name("ds_config.json").read_text(encoding="utf-8"))
    config["sequence_parallel"]["size"] = ranks
    # Made before the model, so that from_pretrained loads it in shards.
    training = transformers.TrainingArguments(output_dir=arguments.output,
                                              per_device_train_batch_size=arguments.documents,
                                              num_train_epochs=arguments.epochs,
                                              learning_rate=arguments.lr,
                                              bf16=bf16,
                                              gradient_checkpointing=True,
                                              logging_steps=1,
                                              save_steps=100,
                                              use_cpu=not torch.cuda.is_available(),
                                              deepspeed=config)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation=arguments.attention)
    if arguments.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.data.read_text(encoding="utf-8-sig")
    documents = [dict(input_ids=tokenizer(part).input_ids) for part in text.split("\n\n") if part.strip()]
    trainer = transformers.Trainer(model=model,
                                   args=training,
                                   train_dataset=documents,
                                   data_collator=transformers.DataCollatorWithFlattening())
    trainer.train(resume_from_checkpoint=arguments.resume)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
