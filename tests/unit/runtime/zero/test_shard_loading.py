# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""from_pretrained reads each rank's own part of a checkpoint, inside zero.Init and with an HfDeepSpeedConfig."""

import contextlib
import gc
import re
import shutil
import zipfile
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.integrations import HfDeepSpeedConfig

from deepspeed import comm as dist
from deepspeed import zero
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.loading import stored_tensors
from unit.common import DistributedTest
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, engine_config, engine_step, plain_step,
                         random_batch, saved, sgd_engine, tiny_config, tiny_model, whole_weights)
from unit.util import logged_warnings
from unit.versions import before, in_dtype, since

each_route = pytest.mark.parametrize("route", ["block", "hf_config"])


def load(route, folder, cls=AutoModelForCausalLM, config=None, **options):
    config = config or engine_config()
    if route == "block":
        with zero.Init(config_dict_or_path=config):
            return cls.from_pretrained(folder, **options)
    alive = HfDeepSpeedConfig(config)
    try:
        return cls.from_pretrained(folder, **options)
    finally:
        transformers.integrations.unset_hf_deepspeed_config()
        del alive


@contextlib.contextmanager
def on_rank_0():
    """Yields whether this is rank 0, which the others wait for."""
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


def rewrite(folder, change):
    with on_rank_0() as writes:
        if writes:
            weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
            safetensors.torch.save_file(change(weights), folder / "model.safetensors")


@contextlib.contextmanager
def counted_traffic():
    """The bytes that this rank reads from the checkpoint, and those of the tensors that it gives to collectives."""
    counts = dict(read=0, sent=0)

    def counting(function, kind, position):

        def count(*args, **kwargs):
            counts[kind] += (args[position] if args else next(filter(torch.is_tensor, kwargs.values()))).nbytes
            return function(*args, **kwargs)

        return count

    with contextlib.ExitStack() as undo:
        stored = stored_tensors.StoredTensor
        undo.enter_context(mock.patch.object(stored, "_read", counting(stored._read, "read", 2)))
        for name in ("broadcast", "all_gather_into_tensor", "all_reduce"):
            undo.enter_context(mock.patch.object(dist, name, counting(getattr(dist, name), "sent", 0)))
        yield counts


def save_bin(model, folder, kind):
    weights = dict(model.state_dict())
    weights["model.layers.0.mlp.up_proj.weight"] = weights["model.layers.0.mlp.up_proj.weight"].t().contiguous().t()
    weights["model.norm.weight"] = torch.cat([torch.zeros(3), weights["model.norm.weight"]])[3:]
    path = folder / "pytorch_model.bin"
    model.config.save_pretrained(folder)
    torch.save(weights, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "rezipped":
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name in sorted(entries, reverse=True):
                archive.writestr(name, entries[name])


class Scored(transformers.Qwen2ForCausalLM):
    """A user's subclass, with parameters that no checkpoint has."""

    def __init__(self, config, blank=False):
        super().__init__(config)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.prompt = nn.Parameter(torch.empty(3, 5))
        if not blank:
            self.prompt.data.fill_(2.0)
        self.register_buffer("noise", torch.rand(4))
        self.rotation = nn.Parameter(torch.linalg.qr(torch.randn(6, 6, device=self.device))[0])
        self.gate = nn.ParameterList([torch.empty(4)])
        if dist.get_rank() == 0:
            self.gate[0].data.fill_(3.0)
        self.later = nn.Linear(2, 2)
        self.later.bias.data.zero_()


class Counter(nn.Module):

    def __init__(self):
        super().__init__()
        self.counts = [0]

    def get_extra_state(self):
        return torch.tensor(self.counts)

    def set_extra_state(self, state):
        self.counts = state.tolist()


class Counting(transformers.Qwen2ForCausalLM):

    def __init__(self, config):
        super().__init__(config)
        self.counter = Counter()


@each_route
class TestLoad(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("tied", [False, True])
    def test_each_rank_reads_its_share_and_sends_nothing(self, tmp_path, route, tied):
        reference = tiny_model(tie_word_embeddings=tied, hidden_size=128, intermediate_size=256)
        folder = saved(reference, tmp_path, max_shard_size="300KB")
        size = sum(param.nbytes for param in reference.parameters())
        with counted_traffic() as traffic:
            model = load(route, folder)
        assert size / 3 * 0.99 < traffic["read"] < size / 3 * 1.02
        assert 0 < traffic["sent"] < size * 0.001
        assert_loaded(model, reference)
        assert gc.isenabled()

    @pytest.mark.parametrize("kind", ["zip", "legacy", "rezipped"])
    def test_bin_files(self, tmp_path, route, kind):
        reference = tiny_model(tie_word_embeddings=True)
        with on_rank_0() as writes:
            if writes:
                save_bin(reference, tmp_path, kind)
        with mock.patch("torch.load", side_effect=AssertionError("It reads or maps the whole file.")):
            model = load(route, tmp_path, **in_dtype(torch.float32))
        # From 5.0 to 5.3 transformers does not tie a pair that is stored twice.
        is_tied = before("5") or not before("5.4")
        assert_loaded(model, reference if is_tied else AutoModelForCausalLM.from_pretrained(tmp_path))
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied

    def test_a_new_vocabulary_for_a_tied_pair_that_is_stored_twice(self, tmp_path, route):
        with on_rank_0() as writes:
            if writes:
                save_bin(tiny_model(tie_word_embeddings=True), tmp_path, "zip")
        model = load(route, tmp_path, vocab_size=70, ignore_mismatched_sizes=True)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (before("5") or not before("5.4"))
        assert whole_weights(model)["model.embed_tokens.weight"].std().item() == pytest.approx(0.2, rel=0.2)

    def test_fused_experts_in_another_dtype_with_offload(self, tmp_path, route):
        folder = saved(tiny_model("mixtral", num_local_experts=3), tmp_path)
        config = engine_config(zero=dict(offload_param=dict(device="cpu", pin_memory=True)), bf16=dict(enabled=True))
        with mock.patch.object(stored_tensors, "CHUNK_BYTES", 52):
            model = load(route, folder, config=config, **in_dtype(torch.bfloat16))
        assert_loaded(model, AutoModelForCausalLM.from_pretrained(folder, **in_dtype(torch.bfloat16)))
        assert {param.ds_tensor.device.type for param in model.parameters()} == {"cpu"}

    @pytest.mark.parametrize("precision", [pytest.param("bf16", marks=since("4.53", "a list for bf16")), "fp16"])
    def test_modules_that_are_kept_in_fp32(self, tmp_path, route, precision):

        class Careful(transformers.Qwen2ForCausalLM):
            _keep_in_fp32_modules = ["o_proj", "input_layernorm"] if precision == "fp16" else None
            _keep_in_fp32_modules_strict = ["o_proj", "input_layernorm" if before("5") else "norm"]

        folder, dtype = saved(tiny_model(), tmp_path), dict(bf16=torch.bfloat16, fp16=torch.float16)[precision]
        with mock.patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
            model = load(route, folder, Careful, engine_config(**{precision: dict(enabled=True)}), **in_dtype(dtype))
        assert_loaded(model, Careful.from_pretrained(folder, **in_dtype(dtype)))
        assert model.model.layers[0].self_attn.o_proj.weight.ds_tensor.dtype == torch.float32

    def test_prefixes_and_renames(self, tmp_path, route):
        reference = tiny_model(tie_word_embeddings=True)
        assert_loaded(load(route, saved(reference, tmp_path / "whole"), transformers.AutoModel), reference.model)
        folder = saved(reference.model, tmp_path / "body")
        rewrite(folder, lambda weights: {key.replace("mlp", "ffn"): value for key, value in weights.items()})
        assert_loaded(load(route, folder, key_mapping={"ffn": "mlp"}), reference)

    def test_only_the_head_of_a_tied_pair_is_stored(self, tmp_path, route):
        reference = tiny_model(tie_word_embeddings=True)
        folder = saved(reference, tmp_path)
        rewrite(folder, lambda old: {key.replace("model.embed_tokens", "lm_head"): old[key] for key in old})
        assert_loaded(load(route, folder), reference)

    def test_a_reparametrised_model_with_buffers(self, tmp_path, route):
        torch.manual_seed(0)
        config = transformers.Wav2Vec2ConformerConfig(hidden_size=16,
                                                      num_hidden_layers=1,
                                                      num_attention_heads=2,
                                                      intermediate_size=16,
                                                      conv_dim=(8, ) * 7,
                                                      num_conv_pos_embedding_groups=2)
        reference = transformers.AutoModel.from_config(config)
        for tensor in reference.state_dict().values():
            tensor.add_(3)
        assert_loaded(load(route, saved(reference, tmp_path), transformers.AutoModel), reference)

    def test_missing_unexpected_and_mismatched_keys(self, tmp_path, route):
        torch.manual_seed(0)
        reference = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=2))
        folder = saved(reference, tmp_path)
        gone = "model.layers.1.mlp.up_proj.weight"
        rewrite(folder, lambda old: {key.replace(gone, "stray"): old[key] for key in old})
        options = dict(num_labels=16, ignore_mismatched_sizes=True, output_loading_info=True)
        torch.manual_seed(dist.get_rank())
        model, info = load(route, folder, AutoModelForSequenceClassification, **options)
        assert info == AutoModelForSequenceClassification.from_pretrained(folder, **options)[1]
        assert (set(info["missing_keys"]), set(info["unexpected_keys"])) == ({gone}, {"stray"})
        got, want = whole_weights(model), whole_weights(reference)
        for name in (gone, "score.weight"):
            assert got.pop(name).std().item() == pytest.approx(0.2, rel=0.2)
            del want[name]
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    def test_a_missing_bias_leaves_its_weight_and_gathers_no_other(self, tmp_path, route):
        reference = tiny_model(hidden_size=128, intermediate_size=1024)
        folder = saved(reference, tmp_path)
        rewrite(folder, lambda old: {key: old[key] for key in old if "0.self_attn.k_proj.bias" not in key})
        with counted_traffic() as traffic:
            model = load(route, folder, ignore_mismatched_sizes=True)
        assert_loaded(model, reference)
        assert traffic["sent"] < reference.model.layers[0].mlp.up_proj.weight.nbytes

    @pytest.mark.skipif(not before("5"), reason="transformers 5 initialises after it has loaded")
    def test_an_initialisation_that_replaces_a_stored_weight(self, tmp_path, route):

        class Replacing(transformers.Qwen2ForCausalLM):

            def _init_weights(self, module):
                super()._init_weights(module)
                if module is self:
                    self.model.norm.weight = nn.Parameter(torch.zeros(32))

        folder = saved(tiny_model(), tmp_path)
        rewrite(folder, lambda old: {key: old[key] for key in old if "lm_head" not in key})
        assert_same_weights(load(route, folder, Replacing).model, tiny_model().model)

    @pytest.mark.skipif(not before("5"), reason="transformers 5 has dropped this option")
    def test_torchscript_copies_a_tied_weight(self, tmp_path, route):
        folder = saved(tiny_model(tie_word_embeddings=True), tmp_path)
        assert_loaded(load(route, folder, torchscript=True),
                      AutoModelForCausalLM.from_pretrained(folder, torchscript=True))

    @pytest.mark.skipif(not before("5"), reason="transformers 5 has dropped this option")
    def test_a_converter_from_tensorflow_sees_whole_weights(self, tmp_path, route):
        reference = tiny_model(tie_word_embeddings=True)

        class Converted(transformers.Qwen2ForCausalLM):

            def load_tf_weights(self, _config, _path):
                for param, stored in zip(self.parameters(), reference.parameters(), strict=True):
                    assert param.shape == stored.shape
                    param.data = stored.data.clone()
                return self

        (saved(reference.config, tmp_path) / "model.ckpt.index").touch()
        assert_loaded(load(route, tmp_path, Converted, from_tf=True), reference)

    @since("4.53", "a loader for extra state")
    @pytest.mark.parametrize("counts", [[7], [1, 2, 3]], ids=str)
    def test_extra_state(self, tmp_path, route, counts):
        model = Counting(tiny_config())
        model.counter.counts = counts
        assert load(route, saved(model, tmp_path), Counting).counter.counts == counts

    def test_a_resized_tied_table_is_initialised_as_in_transformers(self, tmp_path, route):
        cls, options = transformers.BertForMaskedLM, dict(vocab_size=50, ignore_mismatched_sizes=True)
        folder, name = saved(cls(tiny_config("bert")), tmp_path), "bert.embeddings.word_embeddings.weight"
        want = cls.from_pretrained(folder, **options).state_dict()[name]
        # The padding's row is the only one that is not random.
        assert torch.equal(whole_weights(load(route, folder, cls, **options))[name].any(1).cpu(), want.any(1))

    def test_a_tied_head_with_a_bias(self, tmp_path, route):
        reference = tiny_model("phi", tie_word_embeddings=True, pad_token_id=None)
        reference.lm_head.bias.data.normal_()
        assert_loaded(load(route, saved(reference, tmp_path)), reference)

    def test_a_missing_table_that_the_model_computes(self, tmp_path, route):
        config = transformers.DistilBertConfig(vocab_size=9,
                                               dim=12,
                                               n_layers=1,
                                               hidden_dim=4,
                                               sinusoidal_pos_embds=True)
        torch.manual_seed(0)
        reference = transformers.DistilBertModel(config)
        folder = saved(reference, tmp_path)
        rewrite(folder, lambda old: {key: old[key] for key in old if "position" not in key})
        assert_loaded(load(route, folder, transformers.AutoModel), reference)

    def test_what_a_subclass_adds_keeps_its_constructors_values(self, tmp_path, route):
        folder = saved(tiny_model(), tmp_path)
        torch.manual_seed(dist.get_rank())
        model = load(route, folder, Scored)
        weights, noises = whole_weights(model), [None] * 3
        assert weights["temperature"] == 0.5 and (weights["prompt"] == 2).all()
        assert (weights["gate.0"] == 3).all()
        torch.testing.assert_close(weights["rotation"] @ weights["rotation"].T, torch.eye(6))
        dist.all_gather_object(noises, model.noise.tolist())
        assert noises[0] == noises[1] == noises[2]

    def test_a_parameter_that_nothing_initialises_stops_the_run(self, tmp_path, route):
        model = load(route, saved(tiny_model(), tmp_path), Scored, blank=True)
        engine = sgd_engine(model, engine_config())
        with pytest.raises(RuntimeError, match="^prompt: .*never given values"):
            engine(**random_batch(0))
        # In some versions all models share the module that applies RoPE, and with it this engine's hooks.
        engine.destroy()

    def test_a_constructor_that_loads_a_part(self, tmp_path, route):
        tower = tiny_model(hidden_size=16)
        tower_folder, folder = saved(tower, tmp_path / "tower"), saved(tiny_model(), tmp_path / "main")

        class WithTower(transformers.Qwen2ForCausalLM):

            def __init__(self, config):
                super().__init__(config)
                self.tower = AutoModelForCausalLM.from_pretrained(tower_folder).to(self.device)

        model = load(route, folder, WithTower)
        assert_loaded(model.tower, tower)
        assert_loaded(model.model, tiny_model().model)

    def test_a_state_dict_that_only_rank_0_fills(self, route):
        reference = tiny_model("mixtral", num_local_experts=2)
        weights = {
            key: value.to("meta" if dist.get_rank() else "cpu")
            for key, value in reference.state_dict().items()
        }
        model = load(route, None, FromConfig(reference), state_dict=weights)
        assert_loaded(model, reference)

    def test_a_secondary_partition_and_a_step(self, tmp_path, route):
        reference, config = tiny_model(), engine_config(zero=dict(zero_hpz_partition_size=3))
        model = load(route, saved(reference, tmp_path), config=config)
        batches = [random_batch(0)]
        assert_same_step(engine_step(sgd_engine(model, config), batches), plain_step(reference, batches))


class FromConfig:
    """Passes a model's config to its from_pretrained."""

    def __init__(self, model):
        self.from_pretrained = lambda name, **options: type(model).from_pretrained(
            name, config=model.config, **options)


def opens_a_lone_file_first(route):
    """Whether transformers checks a model.safetensors before any of DeepSpeed's code has run."""
    return before("5") and route == "hf_config"


@each_route
class TestBadFiles(DistributedTest):

    def assert_refused(self, route, folder, *words):
        hooks = dict(vars(transformers.PreTrainedModel))
        with pytest.raises(RuntimeError, match=".*".join(re.escape(str(word)) for word in words)):
            load(route, folder, **in_dtype(torch.float32))
        assert vars(transformers.PreTrainedModel) == hooks and gc.isenabled()

    @pytest.mark.parametrize("ranks", [[0, 1], [1]])
    def test_a_truncated_file(self, tmp_path, route, ranks):
        shard_size = "40KB" if opens_a_lone_file_first(route) else "1GB"
        folder = tmp_path / str(dist.get_rank())
        shutil.copytree(saved(tiny_model(), tmp_path / "good", max_shard_size=shard_size), folder)
        path = max(folder.glob("*.safetensors"))
        last = max(stored_tensors.index(str(path)).values(), key=lambda tensor: tensor.offset).key
        if dist.get_rank() in ranks:
            path.write_bytes(path.read_bytes()[:-1])
        self.assert_refused(route, folder, f"{path.name} is truncated", last)

    @pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
    @pytest.mark.parametrize("content", [b"", b"PK\x03\x04", b"version https://git-lfs.github.com/spec/v1\n"])
    def test_a_file_that_is_no_checkpoint(self, tmp_path, route, name, content):
        with on_rank_0() as writes:
            if writes:
                tiny_config().save_pretrained(tmp_path)
                (tmp_path / name).write_bytes(content)
        if opens_a_lone_file_first(route) and name == "model.safetensors":
            with pytest.raises(safetensors.SafetensorError):
                load(route, tmp_path)
        else:
            self.assert_refused(route, tmp_path, tmp_path / name)

    def test_a_wrong_shape(self, tmp_path, route):
        folder = saved(tiny_model(), tmp_path)
        rewrite(folder, lambda weights: {**weights, "lm_head.weight": weights["lm_head.weight"].t().contiguous()})
        self.assert_refused(route, folder, "size mismatch for lm_head.weight", folder / "model.safetensors", (32, 96))

    @since("5", "fused experts")
    def test_a_missing_expert(self, tmp_path, route):
        folder = saved(tiny_model("mixtral", num_local_experts=3), tmp_path)
        rewrite(folder, lambda old: {key: old[key] for key in old if "0.block_sparse_moe.experts.1.w2" not in key})
        self.assert_refused(route, folder, "layers.0.mlp.experts.down_proj", folder / "model.safetensors")

    def test_a_read_error_on_one_rank(self, tmp_path, route):
        folder, read = saved(tiny_model(), tmp_path), stored_tensors.StoredTensor._read

        def fail(tensor, file, out):
            if dist.get_rank() == 1 and len(out) > 1000:
                raise OSError("Input/output error")
            read(tensor, file, out)

        with mock.patch.object(stored_tensors.StoredTensor, "_read", fail):
            self.assert_refused(route, folder, "rank 1", ".weight cannot be read", "model.safetensors",
                                "Input/output error")

    @pytest.mark.parametrize("rank_1_has", ["the_files", "no_files", "other_weights"])
    def test_nodes_that_see_different_files(self, tmp_path, route, rank_1_has):
        reference, folder = tiny_model(), tmp_path / str(dist.get_rank())
        shutil.copytree(saved(reference, tmp_path / "good", max_shard_size="40KB"), folder)
        if dist.get_rank() == (rank_1_has != "the_files"):
            for path in folder.glob("*.safetensors"):
                others = {key: value + 1 for key, value in safetensors.torch.load(path.read_bytes()).items()}
                safetensors.torch.save_file(others, path) if rank_1_has == "other_weights" else path.unlink()
        with logged_warnings() as warnings:
            assert_loaded(load(route, folder), reference)
        assert any("reads the weights and sends" in text
                   for text in warnings) == (dist.get_rank() == (rank_1_has == "the_files"))


class TestGroups(DistributedTest):

    def test_a_node_without_the_folder(self, tmp_path):
        folder = saved(tiny_model(), tmp_path) / ("nowhere" if dist.get_rank() else "")
        with pytest.raises(Exception, match="nowhere" if dist.get_rank() else "(?s)rank 1 .*nowhere.*shared storage"):
            load("block", folder)
        assert_loaded(load("block", tmp_path), tiny_model())

    @pytest.mark.world_size(4)
    def test_groups_smaller_than_the_world(self, tmp_path):
        folder = saved(tiny_model(), tmp_path)
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
        with zero.Init(data_parallel_group=group):
            model = AutoModelForCausalLM.from_pretrained(folder)
        assert_loaded(model, tiny_model())

    def test_an_adapter_folder(self, tmp_path):
        import peft
        base = saved(tiny_model(), tmp_path / "base")
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        folder = saved(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora), tmp_path / "adapter")
        assert_same_weights(load("block", folder), AutoModelForCausalLM.from_pretrained(folder))


DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 5), max_size=3), DTYPES, DTYPES, st.sampled_from([".safetensors", ".bin"]), st.data())
def test_any_range_of_any_tensor(tmp_path_factory, shape, stored_dtype, dtype, suffix, data):
    tensor = (9 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(stored_dtype)
    path = str(tmp_path_factory.mktemp("range") / f"weights{suffix}")
    (torch.save if suffix == ".bin" else safetensors.torch.save_file)(dict(a=torch.ones(3), b=tensor), path)
    stored = stored_tensors.index(path)["b"]
    assert torch.equal(stored.full_tensor(), tensor)
    start = data.draw(st.integers(0, tensor.numel()))
    out = torch.empty(data.draw(st.integers(0, tensor.numel() - start)), dtype=dtype)
    with mock.patch.object(stored_tensors, "CHUNK_BYTES", 16):
        stored.reader()(out, start)
    assert torch.equal(out, tensor.flatten()[start:start + len(out)].to(dtype))
