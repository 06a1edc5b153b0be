# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The commits of the upstream pull request, in order. rules.py explains the fields, and docs/upstream.md the use.

Imports and __init__.py files need no rule. A topic that matches nothing gives no commit.
"""

from .rules import In, Topic

ENGINE = "runtime/engine.py"
CONFIG = "runtime/config.py"
INITIALIZE = "deepspeed/__init__.py"
ZERO_INIT = "zero/partition_parameters.py"
ULYSSES = "ulysses_sp.py"
SUPPORT = "sequence_parallel/engine_support.py"
BUILDING = f"{ZERO_INIT} zero/{{block,meta_parameters,sharded_module}}.py"
ZERO_TESTS = "runtime/zero/test_*.py"
SP_TESTS = "sequence_parallel/{scripts,test_*}.py"
TEST_HELPERS = "unit/{oracle,util}.py verify/oracle.py"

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
            load_state_dict writes into the shards. The first forward names any tensor that never got values.
            Also, tensor constructors inside the block no longer round positions and constants to 16 bits, ZeRO-3's
            initialize shards a model without first moving and broadcasting all of it, and a write to a shard reaches
            the optimizer's fp32 copy. deepspeed.verify.oracle, which the tests use, compares a step with
            PyTorch's.""",
        files="""zero/{block,constructors,meta_parameters,placement,sharded_module,shards,unfilled_guard}.py
            zero/exact_ranges.py saving/unread_state.py
            test_{meta_parameters,shard_at_initialize}.py """ + TEST_HELPERS,
        hunks=[
            In(ZERO_INIT, """wrapped_fn InsertPost*.{__init__,__enter__,__exit__} hook_for_skip_init
                partition_after.wrapper remember_init_dtype {shutdown,restore}_init_context _zero_init_param
                _convert_to_{zero_parameters,deepspeed_param} _post_init_method _partition _partition_param{,_sec}"""),
            In(ZERO_INIT, using="meta_parameters|sharded_module"),
            In("keep_in_fp32.py"),
            In(ENGINE, "_configure_distributed_model"),
            In(ENGINE, using="_unfilled_guard|placeholders_are_meant"),
        ],
        parts=[
            In("zero/empty_saves.py", "_meant placeholders_are_meant are_placeholders_meant"),
            In("zero/working_set.py", "broadcast_from_rank_0"),
        ]),
    Topic(
        "batch-sizes", "Check batch sizes against the real number of replicas",
        symptom="""A valid config fails with "16 != 8 * 1 * 1" in zero.Init, when torch made the process group or
            there is none yet. Under sequence parallelism the batch sizes become floats.""",
        cause="""DeepSpeedConfig takes any failure to find deepspeed.comm's group for a world of one, divides with /,
            and checks sizes in zero.Init before the mpu that splits the world is known.""",
        fix="""Count replicas from torch's group or the launcher, in integers. zero.Init refuses only sizes that no
            split of the world would fit. The error says where each number came from and which values would do.""",
        files="comm/world.py runtime/config_batch.py test_config_batch.py " + TEST_HELPERS,
        hunks=[
            In(CONFIG, "DeepSpeedConfig.{__init__,_batch_assertion,_configure_train_batch_size}"),
            In(CONFIG, using="class DeepSpeedConfigError"),
            In(f"{ZERO_INIT} activation_checkpointing/checkpointing.py", using="provisional"),
            In(INITIALIZE, using="count_replicas|is not divisible"),
        ],
        parts=[In("runtime/config_input.py", "DeepSpeedConfigError is_count")]),
    Topic(
        "loss", "Count a loss once under sequence parallelism",
        symptom="""A loss that is put together with a differentiable all_gather or all_reduce trains with SP times its
            gradient. The printed loss is right, and Adam hides most of the error.""",
        cause="""The collective's backward sums the gradients of all ranks, which each hold the whole loss, and the
            engine then sums over the sequence-parallel group again.""",
        fix="""Add deepspeed.sequence_parallel_loss, whose gradient stays on its rank. engine.backward finds such
            collectives in a loss's graph and divides what passes through them. A script's own division by the SP
            size is recognised, and sequence_parallel_loss_correction settles a doubtful one. At stage 0, a second
            backward before the step no longer sums the first one's gradient over the group again.""",
        files="""sequence_parallel/{engine_support,loss,loss_division,loss_graph}.py comm/votes.py
            sequence_parallel/{scripts,test_loss,test_loss_graph}.py """ + TEST_HELPERS,
        hunks=[
            In(f"{CONFIG} runtime/constants.py", using="SEQ_PARALLEL_LOSS_CORRECTION"),
            In(ENGINE, using="EngineSupport|after_forward|count_loss_once|summed_at_step"),
        ]),
    Topic(
        "config", "Read configs as people write them",
        symptom="""A number written as text raises a TypeError, "false" turns a feature on, and an "auto" that nothing
            filled in gives stage 0 or no offload. A misspelt key is ignored, and a file with a BOM does not load.""",
        cause="Values are used as they were parsed, in two readers, and unknown keys are never looked at.",
        fix="""One reader turns text into numbers and flags, refuses an "auto" that has no safe default, names the line
            that does not parse, and warns about likely slips.""",
        needs=["batch-sizes"],
        files="runtime/config_{input,spelling}.py test_config_{input,spelling}.py docs/config.md",
        hunks=[In("tensor_parallel/init_utils.py"), In(CONFIG, using="read_config")],
        parts=[
            In(INITIALIZE, using="unused|optimizer is None and|lr_scheduler is not None"),
            In("test_config_batch.py", "test_a_mesh_under_zero_3"),
        ]),
    Topic(
        "sharded-model", "Let ordinary PyTorch code work on a sharded model",
        symptom="""In zero.Init, a parent's constructor reads a child's parameter as empty, and its writes are lost.
            deepcopy and resize_token_embeddings lose the values. A parameter with no elements fails an assertion.""",
        cause="A parameter is a placeholder once its own module is built, and only Module.apply gathers it.",
        fix="""Inside the block, gather a parameter when it is touched and shard it again afterwards, in place of the
            patch of Module.apply. Copies and resizes work on the shards, or raise on every rank.""",
        needs=["meta"],
        files="""zero/{copies,discarded_writes,torch_calls,working_set}.py comm/{roll_call,votes,waiting,world}.py
            hf_internals/{loading,names}.py test_{empty_parameters,sharded_module,working_set}.py docs/zero-init.md""",
        hunks=[In(f"{ZERO_INIT} partitioned_param_coordinator.py"), In(ZERO_INIT, using="self.patched:")],
        parts=[
            In(BUILDING, using=r"working_set(?!\.broadcast_from)|roll_call|RollCall|_latest_load|copies\."),
            In(BUILDING, using="_guard_resizing|watch_forward"),
            In(BUILDING, using=r"_explain_failure|_trained|_refuse_uneven_loads|ds_loads|\b_depth|first_id|_linear\b"),
            In(BUILDING, "Block.{replace,put_back} _NO_ENGINE _resize_token_embeddings"),
            In("zero/block.py", using="_replaced"),
            In("zero/constructors.py", "new_tensor"),
            In("zero/shards.py", "own_source is_in_memory"),
        ]),
    Topic(
        "from-pretrained", "Load only each rank's shard in from_pretrained",
        symptom="""Loading a model under ZeRO-3 takes several times a shard's memory. A zero.Init without a config
            rounds the weights to 16 bits, and unexpected or mismatched keys go unreported.""",
        cause="""transformers reads whole tensors, and its ZeRO-3 route gathers every parameter to write it.""",
        fix="""zero.Init has transformers build the model without weights and run its ordinary loader on tensors that
            are read lazily. Each rank reads its own range of each. transformers stays optional.""",
        needs=["sharded-model", "config"],
        files="""zero/*.py hf_internals/*.py comm/together.py runtime/zero/test_*.py unit/versions.py
            docs/{loading,versions}.md""",
        hunks=[In(ZERO_INIT, using=r"read_precision|loader\.detach|deferred\."), In(ENGINE, using="_open_shards")],
        parts=[
            In(BUILDING, using=r"\.loader\b"),
            In("zero/block.py", "switched _switch"),
            In("zero/sharded_module.py", "let_run_without_an_engine _gather_for_good"),
            In("zero/placement.py", "cast_open_shards match_open_shards _cast"),
            In("runtime/config_input.py", "precision_is_auto"),
            In("test_{empty_parameters,sharded_module,working_set}.py", using="from_pretrained"),
        ]),
    Topic(
        "attention", "Make Ulysses attention exact, and keep it to the registered model",
        symptom="""Packed documents, padding and sliding windows are ignored under sequence parallelism, positions
            restart on each rank, and every other model in the process becomes sequence-parallel too.""",
        cause="""The wrapper replaces transformers' attention for the whole process, drops the mask, and knows only its
            own slice.""",
        fix="""The registered model learns the whole sequence's layout before its first layer, and each kernel gets
            that pattern. Any head counts work. A model that mixes tokens outside attention is refused by name.""",
        needs=["loss", "from-pretrained"],
        files="""deepspeed/runtime/sequence_parallel/*.py zero/as_one.py hf_internals/{attention,models}.py
            comm/meeting.py docs/{models,own-loops}.md
            sequence_parallel/test_{kernels,sliced_inputs,attention,scope}.py""",
        hunks=[In(ULYSSES), In(ENGINE, using=r"_sequence_parallel\.remove")],
        parts=[
            In(SUPPORT, using=r"_attached|has_mpu|registration|_param_dict$|sequence_parallel_size alone|config\.get"),
            In(SUPPORT, "ensure_groups _EXAMPLE"),
            In("sequence_parallel/config.py", "KEY Memory"),
            In("sequence_parallel/loss.py", "LOSS_WEIGHT weighted _Weighted"),
            In("sequence_parallel/loss_graph.py", "mark_beside _StandIn"),
            In("sequence_parallel/loss_graph.py", using="stand_in"),
            In("sequence_parallel/test_loss*.py", "TestModelLossFunction.*"),
            In("sequence_parallel/test_loss*.py", using="hand_sliced"),
            # Its batch leaves one slice without labels, for which a model's own loss is NaN until here.
            In("test_loss_graph.py", "check"),
        ]),
    Topic(
        "loader", "Add a sequence_parallel config block, and mend the loader",
        symptom="""Sequence parallelism takes several calls in the right order. The loader hangs on a bad batch, swaps
            tensors whose keys come in another order and loses steps between epochs, and tokens weigh unequally.""",
        cause="The loader gathers tensors by position, keeps its place across epochs, and counts no labels.",
        fix="""The block {"size": N} sets up the groups and the model. engine.shard_loader pads and slices batches,
            and weights each by its share of the accumulation window's labels. Errors reach every rank.""",
        needs=["attention"],
        files="""runtime/sequence_parallel/{batch,config,loader,loader_facade,rounds,source,windows}.py
            hf_internals/loaders.py sequence_parallel/test_*.py docs/{data,sequence-parallel,trainer}.md""",
        hunks=[
            In(ULYSSES, "UlyssesSPDataLoaderAdapter"),
            In(INITIALIZE, using="engine_groups.restore"),
            In(ENGINE, "clip_fp32_gradients backward_prologue"),
            In(ENGINE, using=r"shard_loader|shards_data|^ *follow_window\("),
        ],
        parts=[
            In(SUPPORT, using=r"\bblock\b|shard_loader|\b_place\b|_needs_weight"),
            In(SUPPORT, "EngineGroups window_follower _follow_window _check_loader_loss"),
            In(ENGINE, using="window_follower"),
            In("sequence_parallel/loss.py", "has_weight _weights_of_terms _weighted_once"),
            In("sequence_parallel/loss.py", using=r"\btag\b"),
            In("sequence_parallel/loss_graph.py", "is_whole"),
            In(f"runtime/config_batch.py {INITIALIZE}", using="read_block|engine_groups"),
            In(SP_TESTS, using=r"block_engine|through_the_|adapter\(|Adapter\(|shard_loader"),
        ]),
    Topic(
        "tiled-functions", "Run the tiled functions' tiles in the caller's graph",
        symptom="""TiledFusedLogitsLoss ignores the loss's scale in the head's gradient and takes a mean of means. The
            tiled functions go wrong with dropout, autocast, or fewer pieces than shards.""",
        cause="Each runs backward itself, tile by tile, outside the graph and the state that the caller has.",
        fix="Tiles are ordinary nodes of the caller's graph, computed again in backward with the forward's state.",
        needs=["attention"],
        files="sequence_parallel/{tiled_functions,test_tiled_functions}.py",
        hunks=[In(ULYSSES, "sequence_tiled_compute SequenceTiledCompute TiledMLP TiledFusedLogitsLoss")]),
    Topic(
        "memory", "Compute the loss and the MLPs in tiles under the config block",
        symptom="On a long sequence, a slice's logits and MLP activations take most of a rank's memory.",
        cause="They are computed for the whole slice at once, and kept for backward.",
        fix="""The loss is computed in tiles, and logits only if they are read. Keys of the block tile the MLPs and
            offload activation checkpoints. sequence_parallel_log_probs gives per-token values the same way.""",
        needs=["loader"],
        files="""sequence_parallel/{log_probs,offloaded_checkpoints,savings,tiled_mlp}.py hf_internals/checkpointing.py
            sequence_parallel/test_{log_probs,tiled_loss,tiled_mlp,exchange,other_forwards}.py
            runtime/test_import.py docs/{log-probs.md,memory.*}""",
        hunks=[In("parameter_offload.py", using="as_one"), In("sequence/layer.py")],
        parts=[In("sequence_parallel/model.py", using="savings"), In("test_trainer.py", "*_memory_keys")]),
    Topic(
        "experts", "Let ranks choose different experts under ZeRO-3",
        symptom="""A mixture of experts hangs or crashes when its ranks' tokens reach different experts, unless its
            class is listed as a leaf. A leaf fails if its input needs no gradient, or if it runs twice in a step.""",
        cause="""Every module that is called gathers and is traced. A leaf's gradients are reduced by a hook on its
            inputs, which may fire before they exist.""",
        fix="""A module that chooses among experts becomes a leaf. Each call of a leaf puts all its trained
            parameters in the graph, so the ordinary hooks reduce them.""",
        needs=["memory"],
        files="zero/{leaf_gradients,routed_experts,test_routed_experts}.py docs/experts.md",
        hunks=[
            In("parameter_offload.py", using=r"routed_experts\."),
            In("zero/stage3.py", "create_reduce_and_remove_grad_hooks*"),
            In("zero/stage3.py", using="leaf"),
            In(ENGINE, "_flush_coalesced_reduction_zero3"),
        ],
        parts=[In("parameter_offload.py", using=r"leaf_gradients\.|note_hooks\(module, self.backward")]),
    Topic(
        "collectives", "Send less in a ZeRO-3 step",
        symptom="Each small persistent parameter costs a collective after every step, and gloo sends gradients twice.",
        cause="They are gathered one at a time, and gloo's reduce-scatter is an all-reduce.",
        fix="Gather them together, and reduce-scatter with an all-to-all on gloo.",
        needs=["memory"],
        files="zero/persistent.py docs/speed.md",
        hunks=[In("coalesced_collectives.py"), In("zero/stage3.py", using=r"persistent\.")],
        parts=[In("test_exchange.py", "TestPersistentParameters")]),
    Topic(
        "universal", "Convert checkpoints of any optimizer, at any path",
        symptom="""ds_to_universal fails with KeyError: 'exp_avg' for an optimizer other than Adam, and drops frozen
            parameters. All groups get the first one's settings. A path such as run[lr=1] is not found.""",
        cause="Adam's state names are written into the code, and paths are used as glob patterns.",
        fix="Take the states from the checkpoint, carry frozen parameters and group settings, and escape paths.",
        files="checkpoint/universal_states.py",
        hunks=[
            In("checkpoint/*.py utils/zero_to_fp32.py pipe/module.py"),
            In("zero/stage3.py", "load_hp_checkpoint_*"),
            In(ENGINE, "_get_all_ckpt_names"),
        ]),
    Topic(
        "saving", "Make every save whole or absent, and add engine.save_pretrained",
        symptom="""A fault while saving over a tag destroys it or mixes two steps, and an error on one rank hangs the
            others. Parameters outside the optimizer are lost. model.save_pretrained writes empty weights.""",
        cause="""Files are written in place, ranks never compare outcomes, and ZeRO-3 saves only the optimizer's flat
            buffers.""",
        fix="""Write beside the old checkpoint and swap at the end. Raise on every rank, restore the other parameters
            by name, and refuse a checkpoint that would load wrong. engine.save_pretrained streams whole weights.""",
        needs=["universal", "loader"],
        files="""saving/*.py zero/empty_saves.py hf_internals/{adapters,saving}.py test_whole_run.py
            test_{missing_hooks,quantized_loading}.py
            docs/{resuming,saving}.md""",
        hunks=[
            In(ENGINE, "*checkpoint* load_module_state_dict _get_param_fragment_func *_frozen_param_* *16bit*"),
            In(ENGINE, using=r"checkpoints\.|resume\.|export\."),
            In("parameter_offload.py decoupled_checkpoint_engine.py"),
        ],
        parts=[
            In("zero/sharded_module.py", using=r"empty_saves\.guard"),
            In("zero/shards.py", "is_on_nvme read_from_nvme"),
            In(f"{ZERO_TESTS} {SP_TESTS}", using="save_checkpoint|save_16bit|save_steps|engine.save_pretrained"),
        ]),
    Topic(
        "plain-backward", "Divide a plain backward by the accumulation steps once",
        symptom="""With N accumulation steps under ZeRO-1 or 2, loss.backward() on a transformers output trains with
            1/N of the gradient, and with less if the model also returns hidden states.""",
        cause="Each of the engine's outputs divides what passes it, and the loss's gradient passes the logits too.",
        fix="Multiply back what one output passes to another, and hook a tensor that is returned twice only once.",
        files="runtime/output_scaling.py test_plain_backward.py " + TEST_HELPERS,
        hunks=[In(ENGINE, using="scale_once|preprocess_per_tensor_fn")]),
    Topic(
        "build-lock", "Recover from the lock of a killed op build",
        symptom="After a job is killed while it compiles an op, every later start waits forever.",
        cause="torch's build lock is a file that only its maker removes.",
        fix="Hold a lock that ends with its process around the build, and remove torch's file if nobody holds that.",
        files="op_builder/build_lock.py test_build_lock.py",
        hunks=[In("op_builder/builder.py")]),
    Topic(
        "verify", "Add ds_verify, which checks a set-up against plain PyTorch",
        symptom="A wrong gradient shows no error, and can cost days of training.",
        cause="Nothing compares a user's model and config with a run that is known to be right.",
        fix="""ds_verify shrinks the model, and runs load, one step and save under the user's ZeRO and
            sequence-parallel settings beside plain PyTorch.""",
        needs=["saving", "memory"],
        files="verify/*.py bin/ds_verify* hf_internals/small_configs.py docs/{architectures,verify}.md",
        hunks=[In("setup.py")]),
    Topic(
        "differences", "List the results that these fixes change",
        symptom="Some scripts give other numbers with these fixes, or get an error in place of a wrong run.",
        cause="They relied on one of the faults, or made up for it.",
        fix="Add pages that list each change, and what a script must do about it.",
        files="docs/{differences,symptoms}.md"),
]

# What belongs to the fork alone. Nothing else outside the package, tests/unit/ and docs/ is ever shipped.
LEFT_OUT = Topic(
    "left out",
    files="unit/{common,plugin,preload,pristine,ranks}.py docs/{demo,gpu,install,upstream}.md",
    # Tests that use our harness beyond DistributedTest, or files of this repository.
    parts=[In("tests/*", using=r"\b(free_port|gpu_count|BUILD_TIMEOUT|choose_backend)\b|__file__\).*parent")])
# yapf: enable

# For the text of the pull request.
NOTES = """The new modules need Python 3.10 and torch 2.6. The tests need hypothesis, peft and bitsandbytes, and
    were run with torch 2.13.0 and transformers 5.27.1 on CPUs with gloo. The NCCL and CUDA paths have not been run.
    working_set.py, loss_graph.py and some tests name torch.distributed, since they deal with scripts that call it
    directly. The benchmarks, examples and make targets that the pages mention are in the fork, not in this series."""
