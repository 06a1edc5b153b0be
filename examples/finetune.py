# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Fine-tunes a Hugging Face model on a text file with zero.Init, ZeRO-3 and Ulysses sequence parallelism.

    deepspeed --num_gpus 2 examples/finetune.py [--data FILE]

Two blank lines end a document. Documents are packed into sequences, and all ranks work on one sequence at a time. On
GPUs it uses NCCL, bf16 and, if that is installed, flash attention. On CPUs it uses gloo and fp32.
"""

import argparse
import importlib.util
import math
import resource
import sys
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import deepspeed
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

BETWEEN_DOCUMENTS = "\n\n\n"
Batch = dict[str, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, help="a UTF-8 file (default: the documentation that ships with Python)")
    parser.add_argument("--length", type=positive, default=3072, help="tokens in a sequence (default: %(default)s)")
    parser.add_argument("--sequences", type=positive, default=1, help="drawn from the text (default: %(default)s)")
    parser.add_argument("--epochs", type=positive, default=2, help="passes over them (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=3e-5, help="learning rate (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("build/demo"), help="the folder for the tuned model")
    parser.add_argument("--no-compare",
                        action="store_true",
                        help="skip the comparison and the reload, for which rank 0 loads the whole model")
    parser.add_argument("--local_rank", type=int, help="set by the launcher")
    return parser.parse_args()


def positive(text: str) -> int:
    """An argument that is a whole number of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def read_text(path: Path | None) -> str:
    """The file's text, or without one the documentation that ships with Python."""
    return path.read_text(encoding="utf-8-sig") if path else BETWEEN_DOCUMENTS.join(dict.fromkeys(topics.values()))


def packed_sequences(text: str, tokenizer: transformers.PreTrainedTokenizerBase, length: int) -> list[Batch]:
    """[1, length] batches in random order. Positions restart with each document, which keeps documents apart."""
    documents = [part.strip() for part in text.split(BETWEEN_DOCUMENTS) if part.strip()]
    tokens = [tokenizer(document, verbose=False).input_ids for document in documents]
    ids = torch.tensor([token for document in tokens for token in document])
    positions = torch.tensor([position for document in tokens for position in range(len(document))])
    if len(ids) < length:
        sys.exit(f"The text has {len(ids)} tokens, too few for a sequence of {length}. Give more or lower --length.")
    batches = []
    for start in length * torch.randperm(len(ids) // length, generator=torch.Generator().manual_seed(0)):
        ids_BS = ids[None, start:start + length]
        # The rest of a document that was cut counts from 0 again.
        positions_BS = positions[None, start:start + length].minimum(torch.arange(length))
        labels_BS = ids_BS.masked_fill(positions_BS == 0, -100)
        batches.append(dict(input_ids=ids_BS, position_ids=positions_BS, labels=labels_BS))
    return batches


def split_documents(batch: Batch) -> tuple[torch.Tensor, ...]:
    """The [1, length] tokens of each document of a packed batch."""
    return batch["input_ids"].tensor_split((batch["position_ids"][0] == 0).nonzero()[1:, 0], dim=1)


@torch.no_grad()
def plain_loss(name: str, dtype: torch.dtype, batch: Batch) -> float:
    """The loss of an unsharded model on each document alone, with every label weighing the same."""
    device = get_accelerator().current_device_name()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    documents = [ids_BS.to(device) for ids_BS in split_documents(batch) if ids_BS.numel() > 1]
    total = sum(model(ids_BS, labels=ids_BS).loss.item() * (ids_BS.numel() - 1) for ids_BS in documents)
    return total / int((batch["labels"] != -100).sum())


def compare(loss: float, expected: float, dtype: torch.dtype) -> None:
    """Exit unless the sharded loss is plain PyTorch's, to within the dtype's rounding."""
    print_rank_0(f"first loss {loss:.5f}, plain PyTorch {expected:.5f}")
    if not math.isclose(loss, expected, rel_tol=1e-4 if dtype == torch.float32 else 2e-2):
        sys.exit("The sharded loss differs from plain PyTorch's. If the model has dropout, pass --no-compare.")


def reload_and_generate(folder: Path, tokenizer: transformers.PreTrainedTokenizerBase,
                        prompt_BS: torch.Tensor) -> None:
    """Show that plain transformers opens the saved folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(prompt_BS.device)
    ids_BS = model.generate(prompt_BS, attention_mask=torch.ones_like(prompt_BS), max_new_tokens=24, do_sample=False)
    print_rank_0(f"reloaded with plain transformers, it writes: {tokenizer.decode(ids_BS[0])!r}")


def show_shard_sizes(model: transformers.PreTrainedModel) -> None:
    """Print how many of the weights each rank holds. Collective."""
    held = [0] * dist.get_world_size()
    dist.all_gather_object(held, sum(param.numel() + param.ds_tensor.numel() for param in model.parameters()))
    total = sum(param.ds_numel for param in model.parameters())
    for rank, count in enumerate(held):
        print_rank_0(f"rank {rank} holds {count:,} of {total:,} weights ({count / total:.1%})")


def show_peak_memory(on_gpu: bool) -> None:
    """Print the peak of the worst rank. Collective."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, get_accelerator().max_memory_allocated() if on_gpu else resident)
    print_rank_0(f"peak memory of a rank: {max(peaks) / 2**30:.2f} GiB {'on its GPU' if on_gpu else 'resident'}")


def print_rank_0(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.data)
    # torch warns about the names of collectives that DeepSpeed calls.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    transformers.logging.disable_progress_bar()
    deepspeed.init_distributed()
    get_accelerator().set_device(dist.get_local_rank())
    ranks, on_gpu = dist.get_world_size(), get_accelerator().device_name() != "cpu"
    dtype = torch.bfloat16 if on_gpu and get_accelerator().is_bf16_supported() else torch.float32
    flash = dtype == torch.bfloat16 and importlib.util.find_spec("flash_attn")
    attention = "flash_attention_2" if flash else "sdpa"
    print_rank_0(
        f"{arguments.model}: {ranks} ranks, {get_accelerator().communication_backend_name()}, {dtype}, {attention}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    sequences = packed_sequences(text, tokenizer, arguments.length)[:arguments.sequences]
    print_rank_0(f"{sum(len(split_documents(batch)) for batch in sequences)} documents, packed into "
                 f"{len(sequences)} x {arguments.length:,} tokens")

    config = {
        "train_micro_batch_size_per_gpu": 1,
        # With activation checkpoints, a rank keeps the activations of one layer at a time.
        "sequence_parallel": dict(size=ranks, offload_checkpoints=True),
        "bf16": dict(enabled=dtype == torch.bfloat16),
        "zero_optimization": dict(stage=3, reduce_bucket_size=50_000_000),
        "optimizer": dict(type="AdamW", params=dict(lr=arguments.lr, torch_adam=True)),
        "gradient_clipping": 1.0,
    }
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation=attention)
    show_shard_sizes(model)
    expected = None
    if dist.get_rank() == 0 and not arguments.no_compare:
        expected = plain_loss(arguments.model, dtype, sequences[0])
        get_accelerator().reset_peak_memory_stats()
    engine, *_ = deepspeed.initialize(model=model, config=config)
    engine.train()

    # Each rank loads its own sequences, and gets a slice of everyone's.
    loader = sequences[dist.get_rank()::ranks]
    seconds = []
    for epoch in range(1, arguments.epochs + 1):
        losses = []
        for step, batch in enumerate(engine.shard_loader(loader), 1):
            start = time.perf_counter()
            loss = engine(**batch).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
            get_accelerator().synchronize()
            seconds.append(time.perf_counter() - start)
            if expected is not None and epoch == step == 1:
                compare(losses[0], expected, dtype)
            print_rank_0(f"  step {step}/{len(sequences)}: loss {losses[-1]:.5f} ({seconds[-1]:.1f} s)")
        print_rank_0(f"epoch {epoch}/{arguments.epochs}: mean loss {sum(losses) / len(losses):.5f}")
    print_rank_0(f"speed: {arguments.length * len(seconds) / sum(seconds):,.0f} tokens a second")
    show_peak_memory(on_gpu)

    engine.save_pretrained(arguments.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(arguments.output)
        print_rank_0(f"saved to {arguments.output}")
        if not arguments.no_compare:
            reload_and_generate(arguments.output, tokenizer,
                                max(split_documents(sequences[0]), key=torch.numel)[:, :8].to(engine.device))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
