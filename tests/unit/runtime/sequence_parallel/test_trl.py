# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""TRL's trainers under sequence parallelism, against the same trainer in one plain process."""

from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version

from deepspeed.runtime.sequence_parallel.hf.trainers.trl import without_logit_kernels
from deepspeed.runtime.sequence_parallel.whole.tensor import WholeTensor
from unit.common import DistributedTest
from unit.oracle import VOCABULARY, saved, tiny_config, tiny_model
from unit.util import TensorsMade

from .trainers import ROUTES, arguments, check, model_folder, token_lists, tokenizer, with_lora

# A machine for the GPU check may lack them.
datasets, trl, utils = map(pytest.importorskip, ("datasets", "trl", "trl.trainer.utils"))


def texts(count, seed, **options):
    return [" " + " ".join(f"w{token}" for token in ids) for ids in token_lists(count, seed, **options)]


def columns(name, count):
    prompts, good, bad = (texts(count, seed, longest=longest) for seed, longest in enumerate((7, 14, 14)))
    return dict(SFT=dict(prompt=prompts, completion=good),
                KTO=dict(prompt=prompts, completion=good, label=[bool(n % 3) for n in range(count)]),
                GRPO=dict(prompt=prompts),
                RLOO=dict(prompt=prompts)).get(name, dict(prompt=prompts, chosen=good, rejected=bad))


def maker(name, folder, count=7, change=lambda model: model, reference=None, stream=False, settings=None, **more):
    """The arguments are made first, so that the models load in shards."""

    def make(values):
        args = getattr(trl, f"{name}Config")(**values | (settings or {}))
        kind = getattr(transformers, f"AutoModelFor{'SequenceClassification' if name == 'Reward' else 'CausalLM'}")
        own = dict(more)
        if reference:
            own["ref_model"] = kind.from_pretrained(reference)
        data = datasets.Dataset.from_dict(columns(name, count))
        return getattr(trl, f"{name}Trainer")(model=change(kind.from_pretrained(folder)),
                                              args=args,
                                              processing_class=tokenizer(),
                                              train_dataset=data.to_iterable_dataset(2) if stream else data,
                                              eval_dataset=datasets.Dataset.from_dict(columns(name, 3)),
                                              **own)

    return make


def other_model(tmp_path):
    return saved(tiny_model(initializer_range=0.15), tmp_path / "reference")


def reward_model(tmp_path):
    torch.manual_seed(1)
    config = tiny_config(pad_token_id=0, eos_token_id=2, num_labels=1)
    return str(saved(transformers.AutoModelForSequenceClassification.from_config(config), tmp_path / "reward"))


def length(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def since_trl(version, feature):
    return pytest.mark.skipif(Version(trl.__version__) < Version(version), reason=f"TRL has {feature} since {version}")


# Older releases average each process's own mean, so that theirs depends on the number of replicas.
UNWEIGHTED = ["entropy"] * (Version(trl.__version__) < Version("1.10"))
ONLINE = dict(num_generations=2, max_completion_length=6)


class TestSupervised(DistributedTest):

    @pytest.mark.parametrize("route", ROUTES)
    def test_an_epoch_with_evaluation(self, tmp_path, route):
        check(tmp_path, maker("SFT", model_folder(tmp_path)), route, eval_strategy="epoch")

    @pytest.mark.parametrize("settings", [
        dict(packing=True, max_length=32),
        dict(padding_free=True, max_length=None),
        dict(loss_type="dft"),
    ],
                             ids=lambda settings: next(iter(settings)))
    def test_settings(self, tmp_path, settings):
        check(tmp_path, maker("SFT", model_folder(tmp_path), count=12, settings=settings), eval_strategy="epoch")

    @pytest.mark.parametrize("route", ROUTES)
    def test_label_smoothing(self, tmp_path, route):
        check(tmp_path,
              maker("SFT", model_folder(tmp_path), settings=dict(loss_type="nll")),
              route,
              label_smoothing_factor=0.2)

    @since_trl("1.20", "a fused head")
    def test_the_fused_head_on_labelled_tokens_only_as_on_gpus(self, tmp_path):
        with mock.patch.object(utils, "_use_triton", return_value=True):
            check(tmp_path, maker("SFT", model_folder(tmp_path)), max_steps=1)

    def test_a_stream(self, tmp_path):
        check(tmp_path, maker("SFT", model_folder(tmp_path), stream=True), max_steps=3)

    def test_a_mixture_of_experts(self, tmp_path):
        folder = model_folder(tmp_path,
                              "qwen3_moe",
                              output_router_logits=True,
                              router_aux_loss_coef=0.5,
                              num_experts=4,
                              num_experts_per_tok=2,
                              moe_intermediate_size=16,
                              head_dim=8)
        check(tmp_path, maker("SFT", folder), max_steps=1)

    def test_each_rank_scores_only_its_own_tokens(self, tmp_path):
        trainer = maker("SFT", model_folder(tmp_path))(arguments(tmp_path, "block", max_steps=1))
        trainer.train()
        batch = trainer.data_collator([dict(input_ids=list(range(3, 83)))])
        with TensorsMade() as seen:
            trainer.training_step(trainer.model_wrapped, batch, torch.tensor(79, device=trainer.args.device))
        assert seen.most_logits() <= 40 and seen.most_rows(48) == 40

    @pytest.mark.world_size(4)
    def test_two_replicas_and_a_short_last_batch(self, tmp_path):
        check(tmp_path, maker("SFT", model_folder(tmp_path), count=9), ignored=UNWEIGHTED)


class TestPreferences(DistributedTest):

    @pytest.mark.parametrize("route", ROUTES)
    @pytest.mark.parametrize("name", ["DPO", pytest.param("KTO", marks=since_trl("1.10", "a stable KTO"))])
    def test_with_a_reference_model(self, tmp_path, name, route):
        make = maker(name, model_folder(tmp_path), count=8, reference=other_model(tmp_path))
        check(tmp_path, make, route, eval_strategy="epoch")

    @pytest.mark.parametrize("stage", [2, 3])
    def test_lora_with_the_adapter_turned_off(self, tmp_path, stage):
        check(tmp_path, maker("DPO", model_folder(tmp_path), change=with_lora), stage=stage)

    @pytest.mark.parametrize("settings", [dict(loss_type=["sigmoid", "sft"]), dict(use_weighting=True)])
    def test_other_losses(self, tmp_path, settings):
        check(tmp_path, maker("DPO", model_folder(tmp_path), reference=other_model(tmp_path), settings=settings))

    @since_trl("1.20", "this under ZeRO-3")
    def test_precomputed_reference_log_probs(self, tmp_path):
        make = maker("DPO",
                     model_folder(tmp_path),
                     reference=other_model(tmp_path),
                     settings=dict(precompute_ref_log_probs=True))

        def on_disk(values):
            # TRL passes them between ranks through the data set's cache.
            folder = values["output_dir"] + "-data"
            if "deepspeed" not in values or torch.distributed.get_rank() == 0:
                datasets.Dataset.from_dict(columns("DPO", 7)).save_to_disk(folder)
            if "deepspeed" in values:
                torch.distributed.barrier()
            with mock.patch.object(datasets.Dataset, "from_dict", lambda _: datasets.load_from_disk(folder)):
                return make(values)

        check(tmp_path, on_disk)

    @pytest.mark.parametrize("route", ROUTES)
    def test_a_reward_model(self, tmp_path, route):
        check(tmp_path, maker("Reward", reward_model(tmp_path)), route, eval_strategy="epoch")

    @pytest.mark.world_size(4)
    def test_two_replicas_and_a_short_last_batch(self, tmp_path):
        check(tmp_path,
              maker("DPO", model_folder(tmp_path), count=11, reference=other_model(tmp_path)),
              ignored=UNWEIGHTED)


class TestOnline(DistributedTest):
    """Completions are sampled. The group draws the numbers that one process draws."""

    def test_grpo_with_a_reference_and_a_reward_model(self, tmp_path):
        make = maker("GRPO",
                     model_folder(tmp_path),
                     count=6,
                     settings=dict(ONLINE, beta=0.1, temperature=0.8),
                     reward_funcs=[length, reward_model(tmp_path)],
                     reward_processing_classes=[None, tokenizer()])
        check(tmp_path, make, eval_strategy="epoch")

    def test_grpo_with_lora_and_old_policies(self, tmp_path):
        settings = dict(ONLINE, beta=0.1, num_iterations=2, generation_batch_size=8, ds3_gather_for_generation=False)
        check(tmp_path, maker("GRPO", model_folder(tmp_path), 4, with_lora, settings=settings, reward_funcs=length))

    def test_generation_from_shards_with_completions_that_end_early(self, tmp_path):
        settings = dict(num_generations=3,
                        max_completion_length=8,
                        ds3_gather_for_generation=False,
                        generation_kwargs=dict(eos_token_id=list(range(2, 30))))
        make = maker("GRPO", model_folder(tmp_path), 3, settings=settings, reward_funcs=length)
        check(tmp_path, make, per_device_train_batch_size=3, gradient_accumulation_steps=1)

    def test_rloo(self, tmp_path):
        check(tmp_path, maker("RLOO", model_folder(tmp_path), count=4, settings=ONLINE, reward_funcs=length), stage=2)

    def test_ranks_that_generate_differently_train_on_the_leaders_completions(self, tmp_path):

        def rollout(prompts, trainer):
            seed = trainer.args.process_index
            return dict(prompt_ids=tokenizer()(prompts).input_ids,
                        completion_ids=token_lists(len(prompts), seed),
                        logprobs=None)

        check(tmp_path,
              maker("GRPO", model_folder(tmp_path), 4, settings=ONLINE, reward_funcs=length, rollout_func=rollout))

    @pytest.mark.world_size(4)
    def test_groups_of_generations_that_span_replicas(self, tmp_path):

        def rollout(prompts, trainer):
            ids, first = tokenizer()(prompts).input_ids, trainer.accelerator.process_index * len(prompts)
            return dict(prompt_ids=ids, completion_ids=token_lists(4)[first:first + len(prompts)], logprobs=None)

        make = maker("GRPO",
                     model_folder(tmp_path),
                     2,
                     settings=dict(num_generations=4),
                     reward_funcs=length,
                     rollout_func=rollout)
        check(tmp_path, make, gradient_accumulation_steps=1, ignored=UNWEIGHTED)

    def test_too_few_samples_for_a_group_of_generations(self, tmp_path):
        make = maker("GRPO", model_folder(tmp_path), settings=dict(num_generations=8), reward_funcs=length)
        with pytest.raises(ValueError, match=r"GRPOTrainer needs per_device_train_batch_size.*num_generations \(8\)"):
            make(arguments(tmp_path, "block"))


def test_the_triton_kernel_is_kept_from_whole_tensors():
    whole = torch.Tensor._make_wrapper_subclass(WholeTensor, (2, VOCABULARY))
    with mock.patch.object(utils, "_supports_trl_loss_kernel", lambda *_: True, create=True), without_logit_kernels():
        assert utils._supports_trl_loss_kernel(torch.zeros(2, VOCABULARY))
        assert not utils._supports_trl_loss_kernel(whole)
