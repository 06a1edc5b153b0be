# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The commits of the upstream pull request, in order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Topic(NamedTuple):
    """One commit: whole files and whole hunks.

    Attributes:
        needs: the earlier topics that it cannot work without.
        files: the starts of paths, apart by spaces. A file, or a file's hunks, go to the topic that names the longest.
            If several name it alike, it comes with the first of them that is sent.
        hunks: exceptions to `files`: for a file of the release, a regular expression for a hunk's old and new lines,
            which follow the line "@@ Class.function". The first topic that matches takes the hunk.
    """
    name: str
    subject: str
    symptom: str
    cause: str
    fix: str
    needs: Sequence[str] = ()
    files: str = ""
    hunks: Mapping[str, str] = {}


R, T = "deepspeed/runtime", "tests/unit/runtime"
SP, HF = f"{R}/sequence_parallel", f"{R}/hf_internals"
INITIALIZE, CONFIG, ENGINE = "deepspeed/__init__.py", f"{R}/config.py", f"{R}/engine.py"
ZERO_INIT = f"{R}/zero/partition_parameters.py"

# The first three are the core fixes. Each must work on the release by itself, and stay small.
# yapf: disable
TOPICS = [
    Topic(
        "meta", "Make zero.Init safe for parameters on the meta device",
        symptom="""A model that is built in zero.Init by from_pretrained, or under torch.device("meta"),
            init_empty_weights or skip_init, fails with "Cannot copy out of meta tensor", a size mismatch or a
            TypeError, or trains on uninitialised memory.""",
        cause="""zero.Init copies each parameter to the device as its module is built, which a meta tensor does not
            allow. It recognises only a device="meta" keyword, and nothing checks that the storage was filled.""",
        fix="""Meta modules stay as they are until the block ends, and then get shards that are marked as unfilled.
            The first forward names any tensor that never got values.""",
        files=f"{R}/zero/meta/ {R}/keep_in_fp32.py {T}/zero/test_meta_parameters.py",
        hunks={ZERO_INIT: r"meta_parameters|meta_modules|is_meta|init_on_meta|skip_init|_ds_zero_init_dtype|ExitStack"
                          r"|_on_exit.__exit__",
               ENGINE: r"(?i)unfilled_?guard"}),
    Topic(
        "batch-sizes", "Check batch sizes against the real number of replicas",
        symptom="""A valid config fails with "16 != 8 * 1 * 1" in zero.Init, when torch made the process group or
            there is none yet. Under sequence parallelism the batch sizes become floats.""",
        cause="""DeepSpeedConfig takes any failure to find deepspeed.comm's group for a world of one, divides with /,
            and checks sizes in zero.Init before the mpu that splits the world is known.""",
        fix="""Count replicas from torch's group or the launcher, in integers. zero.Init refuses only sizes that no
            split of the world would fit. The error says where each number came from and which values would do.""",
        files=f"""deepspeed/comm/world.py {R}/config_batch.py {R}/config_values.py {R}/activation_checkpointing/
            {T}/test_config_batch.py""",
        hunks={CONFIG: r"_batch|config_values|class DeepSpeedConfigError|find_world|provisional=False",
               INITIALIZE: r"count_replicas|is not divisible",
               ZERO_INIT: r"provisional=True"}),
    Topic(
        "loss", "Count a loss once under sequence parallelism",
        symptom="""A loss that is put together with a differentiable all_gather or all_reduce trains with SP times its
            gradient. The printed loss is right, and Adam hides most of the error.""",
        cause="""The collective's backward sums the gradients of all ranks, which each hold the whole loss, and the
            engine then sums over the sequence-parallel group again.""",
        fix="""engine.backward finds such collectives between the model's outputs and the loss, and divides what
            passes through them. A script that compensates must stop, or set sequence_parallel_loss_correction to
            false.""",
        files=f"""{SP}/compat/loss_correction.py {SP}/loss/all_reduce.py {SP}/loss/graph.py {R}/constants.py
            {T}/sequence_parallel/test_loss_correction.py""",
        hunks={CONFIG: r"LOSS_CORRECTION", ENGINE: r"LossCorrection|mark_activations|_loss_correction(\(|.summed)"}),
    # Saving is no topic of its own: the guards against empty weights must come with the checkpoints that pass them.
    Topic(
        "zero", "Load, edit, train and save any model under ZeRO-3",
        symptom="""from_pretrained takes several times a shard's memory. A parent's constructor reads a child's
            parameter as empty, and deepcopy and resize_token_embeddings lose the values. A mixture of experts hangs
            when ranks choose different experts. A fault while saving over a tag destroys it, and an error on one rank
            hangs the others. A checkpoint loads only on as many ranks, and lacks the random state. SIGTERM leaves the
            ranks running. In a config, "false" turns a feature on. Under ZeRO-1 or 2, loss.backward() on a
            transformers output is divided by the accumulation steps twice. zero_grad and clip_grad_norm_ do nothing,
            a layer that is unfrozen later never trains, and Adafactor steps flat shards.""",
        cause="""A parameter is a placeholder once its own module is built, and transformers reads whole tensors.
            Every module that is called gathers. Files are written in place, and ranks never compare outcomes. Config
            values are used as they were parsed. Each of the engine's outputs divides the gradient that passes it.
            A gradient looks like None, and the optimizer has flat buffers in place of its parameters.""",
        fix="""Inside zero.Init, gather a parameter when it is touched, and have each rank read only its own range of
            a checkpoint. A module that chooses among experts becomes a leaf. A save is written beside the old one and
            swapped in, and raises on every rank. It can run in the background, or follow a SIGTERM. A load reads and
            checks a rank's own ranges before it changes anything. engine.save_pretrained streams whole weights. One
            reader checks every config, and a gradient is divided once. A released parameter gathers itself when it is
            used, .grad stands for the sharded gradient, and the optimizer keeps its groups. transformers stays
            optional.""",
        needs=["meta", "batch-sizes"],
        files="deepspeed/ csrc/ tests/ docs/loading.md docs/saving.md docs/resuming.md docs/pytorch-habits.md"),
    Topic(
        "sequence-parallel", "Make sequence parallelism exact, and set it up from the config",
        symptom="""Packed documents, padding and sliding windows are ignored, positions restart on each rank, and every
            other model in the process becomes sequence-parallel too. The loader hangs on a bad batch, tokens weigh
            unequally, and the tiled functions lose the loss's scale.""",
        cause="""The wrapper replaces transformers' attention for the whole process, drops the mask, and knows only its
            own slice. The loader counts no labels, and tiles run backward outside the caller's graph.""",
        fix="""A SequenceContext tells each layer of one model about the whole sequence. An AttentionStrategy exchanges
            the tokens, and LayerAdapters make other layers exact, such as convolutions, scans and indexers.
            Any other mixer runs on whole documents. A model that cannot be exact is refused by name.
            The config block {"size": N} sets it up, and engine.shard_loader slices and weights the batches.
            Trainer, TRL and accelerate give whole batches, and get results that stand for the whole sequence.
            Layers run in tiles, attention runs in groups of heads, and queries are split where heads run out.""",
        needs=["loss", "zero"],
        files=f"""{SP}/ deepspeed/sequence/ {HF}/attention.py {HF}/checkpointing.py {HF}/loaders.py {HF}/models.py
            {HF}/callers.py {HF}/code.py {HF}/flops.py {HF}/media.py {HF}/mixers.py docs/trainer.md
            deepspeed/verify/documents.py
            deepspeed/utils/method_patching.py deepspeed/utils/moved.py tests/unit/utils/test_moved.py
            docs/architecture.md docs/long-sequences.md docs/memory. docs/models.md
            docs/performance.md {T}/sequence_parallel/
            {T}/saving/test_export.py {T}/saving/test_qlora.py {T}/saving/test_waiting.py
            {T}/saving/test_other_ranks.py
            {T}/zero/test_missing_hooks.py {T}/zero/test_routed_experts.py""",
        hunks={INITIALIZE: r"sequence_parallel|rolls_back|select_mpu|keep_old_paths|watch_for_accelerate",
               ENGINE: r"sequence_parallel|shard_loader|DivisionDetector|follow_accumulation|clip_fp32"}),
    Topic(
        "tools", "Add ds_verify and ds_plan, and recover from a killed op build",
        symptom="""A wrong gradient shows no error, and can cost days of training. After a job is killed while it
            compiles an op, every later start waits forever.""",
        cause="""Nothing compares a user's model and config with a run that is known to be right. torch's build lock
            is a file that only its maker removes.""",
        fix="""ds_verify shrinks the model, and runs load, one step and save under the user's settings beside plain
            PyTorch. ds_plan predicts a job's memory from the engine's own step, on tensors without data.
            A builder keeps touching its lock, and a lock that nobody holds is broken. The remaining pages
            list the API, the figures and the results that this series changes.""",
        needs=["sequence-parallel"],
        files=f"""deepspeed/verify/ deepspeed/plan/ {HF}/small_configs.py bin/ setup.py tests/unit/verify/
            tests/unit/plan/ op_builder/ tests/unit/ops/
            docs/"""),
]
# yapf: enable

# Those that are no test_*.py need no topic: each comes with the first commit that imports it.
TEST_HELPERS = ("tests/", "deepspeed/verify/oracle.py")
# What belongs to the fork alone. Nothing outside the package, tests/unit/ and docs/ is ever sent.
LEFT_OUT = (*(f"tests/unit/{name}.py" for name in ("common", "leftovers", "plugin", "preload", "pristine", "ranks")),
            "docs/quickstart.md", "docs/upstream.md")

# For the text of the pull request.
NOTES = """Each commit can be taken with only those that it needs. Sizes are in lines, and the tests are in
    tests/unit/longseq/. The new modules need Python 3.10 and torch 2.6. The tests need hypothesis, peft, TRL
    and bitsandbytes, and were run with torch 2.13.0 and transformers 5.27.1 on CPUs with gloo. The NCCL and CUDA paths
    have not been run. Code that deals with scripts that call torch.distributed directly names it. The benchmarks,
    examples and make targets that the pages mention are in the fork, not in this series."""
