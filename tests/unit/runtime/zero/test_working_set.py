# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Code inside zero.Init uses sharded parameters as it would in plain PyTorch."""

import copy
import weakref

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

from deepspeed import comm as dist
from deepspeed import zero
from unit.common import DistributedTest
from unit.oracle import (assert_loaded, assert_same_step, assert_same_weights, assert_sharded, device, engine_config,
                         engine_step, plain_step, random_batch, saved, sgd_engine, tiny_config, tiny_model,
                         whole_weights)


def init(**options):
    return zero.Init(config_dict_or_path=engine_config(), **options)


class Parent(nn.Module):

    def __init__(self, edit):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(5, 5, device=device()) for _ in range(3))
        self.rest = nn.Sequential(*(nn.Linear(5, 5, device=device()) for _ in range(3)))
        edit(self)

    def forward(self, x):
        return self.rest(self.c(self.b(self.a(x).tanh()))).square().mean()


def init_functions(net):
    nn.init.xavier_uniform_(net.a.weight)
    nn.init.orthogonal_(net.b.weight)
    nn.init.trunc_normal_(net.c.weight, std=0.3)
    nn.init.eye_(net.rest[0].weight)
    nn.init.zeros_(net.a.bias)


def data_writes(net):
    net.a.weight.data.mul_(3)
    net.b.weight.data[1, 2:] = 7
    net.c.weight.data = net.a.weight.data.t()[[1, 0, 2, 3, 4]]
    net.c.bias.data = net.b.bias


def shapes(net):
    weight = net.a.weight
    net.scale = nn.Parameter(torch.full(weight.shape, weight.numel() / weight.size(1) + len(weight) + weight.dim()))
    net.b.bias.data.fill_(net.c.bias.sum().item() + (net.a.bias * net.b.bias).sum().item())


def views_that_are_held(net):
    views = [param.data[1:] for param in net.parameters()]
    net.other = nn.Linear(2, 2, device=device())
    for view in views:
        view.mul_(2)


def new_sizes(net):
    net.a.weight.data = torch.cat([net.a.weight.data, torch.ones(2, 5, device=device())])
    net.a.bias = nn.Parameter(torch.cat([net.a.bias, net.b.bias[:2]]))
    net.b.weight.data = net.a.weight.data.t() * 0.5


def ties(net):
    net.b.weight = net.a.weight
    net.b.weight.data.add_(1)
    net.c.weight = nn.Parameter(net.rest[0].weight)


def weight_norm(net):
    parametrizations.weight_norm(net.a)
    nn.utils.weight_norm(net.b)


def apply(net):
    assert net.apply(lambda module: [param.data.add_(0.1) for param in module.parameters(False)]) is net


def state_dicts(net):
    net.b.load_state_dict(net.a.state_dict())
    for tensor in net.state_dict().values():
        tensor.mul_(0.5)


def copies(net):
    net.a.weight.data.add_(1)
    net.rest = nn.Sequential(*(copy.deepcopy(net.a) for _ in range(2)))
    net.rest[1].weight.data.mul_(0.1)


def a_forward(net):
    net.c.bias.data.copy_(net.b(net.a(torch.ones(5))))


def gathered_parameters(net):
    net.a.weight.data.add_(1)
    with zero.GatheredParameters(net.a.weight, modifier_rank=1):
        net.a.weight.data.mul_(net.b.weight)


def on_rank_0_only(net):
    if dist.get_rank() == 0:
        init_functions(net)
        data_writes(net)


EDITS = [
    init_functions, data_writes, shapes, views_that_are_held, new_sizes, ties, weight_norm, apply, state_dicts, copies,
    a_forward, gathered_parameters
]


def build(edit):
    torch.manual_seed(0)
    with device():
        return Parent(edit)


def assert_trains_alike(net, reference):
    inputs = [torch.randn(4, 5, generator=torch.Generator().manual_seed(1)).to(device())]
    assert_same_step(engine_step(sgd_engine(net, engine_config()), inputs, nn.Module.__call__),
                     plain_step(reference, inputs, nn.Module.__call__))


STEPS = st.lists(st.tuples(st.sampled_from(["add", "copy", "view", "write_views", "build"]), st.integers(0, 11),
                           st.integers(0, 5)),
                 max_size=12)


def play(steps, net):
    params, views = list(net.parameters()), []
    for number, (kind, index, other) in enumerate(steps):
        param = params[index]
        if kind == "add":
            param.data.add_(number)
        elif kind == "copy":
            param.data.copy_(params[index % 2 + 2 * other] * 2)
        elif kind == "view":
            views.append(param.detach()[other % 5])
        elif kind == "build":
            net.rest.append(nn.Linear(1, 1))
        while kind == "write_views" and views:
            views.pop().sub_(1)


class TestLikePlainPyTorch(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("edit", EDITS)
    def test_in_a_parents_constructor(self, edit):
        with init():
            net = build(edit)
        assert_sharded(net)
        assert_same_weights(net, build(edit))
        if edit is not ties and edit is not data_writes:
            assert_trains_alike(net, build(edit))

    @pytest.mark.parametrize("edit", EDITS)
    def test_after_the_constructor(self, edit):
        with init(remote_device="cpu"), device():
            net = build(lambda _: None)
            edit(net)
        assert_sharded(net)
        assert_same_weights(net, build(edit))

    def test_any_sequence_of_edits(self):

        @settings(max_examples=25, derandomize=True, deadline=None, database=None)
        @given(STEPS)
        def check(steps):
            with init():
                net = build(lambda net: play(steps, net))
            assert_same_weights(net, build(lambda net: play(steps, net)))

        check()

    def test_ranks_that_do_different_things(self):
        with init():
            net = build(on_rank_0_only)
            dist.barrier()
        assert_same_weights(net, build(lambda net: (init_functions(net), data_writes(net))))

    def test_ranks_with_different_seeds_get_rank_0s_model(self):
        torch.manual_seed(dist.get_rank())
        with init():
            net = Parent(init_functions)
        assert_same_weights(net, build(init_functions))

    def test_ranks_that_resize_differently(self):
        with pytest.raises(RuntimeError, match="different sizes"), init():
            build(lambda net: setattr(net.a.bias, "data", torch.ones(1 + dist.get_rank())))

    @pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
    def test_a_transformers_constructor(self, kind):
        config = tiny_config(kind, tie_word_embeddings=kind == "gpt2", pad_token_id=1)
        cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        torch.manual_seed(0)
        with init():
            model = cls(config)
        torch.manual_seed(0)
        with device():
            assert_loaded(model, cls(config))

    def test_torchs_transformer(self):
        models = []
        for context in (init(), device()):
            torch.manual_seed(0)
            with context:
                models.append(nn.Transformer(8, 2, 2, 2, 16, batch_first=True))
        assert_loaded(*models)

    @pytest.mark.parametrize("dora", [False, True])
    def test_peft_inside_the_block(self, tmp_path, dora):
        folder, models = saved(tiny_model(), tmp_path), []
        lora = peft.LoraConfig(target_modules=["q_proj"], use_dora=dora, modules_to_save=["lm_head"])
        for enabled in (True, False):
            with init(enabled=enabled):
                base = transformers.AutoModelForCausalLM.from_pretrained(folder)
                torch.manual_seed(0)
                with device():
                    models.append(peft.get_peft_model(base.to(device()), copy.deepcopy(lora)))
        assert_sharded(models[0])
        assert_same_weights(*models)
        batches = [random_batch(0)]
        assert_same_step(engine_step(sgd_engine(models[0], engine_config()), batches), plain_step(models[1], batches))

    def test_the_block_keeps_its_dtype(self):
        with zero.Init(dtype=torch.bfloat16):
            net = build(lambda net: setattr(net.a.bias, "data", torch.ones(5, dtype=torch.float64)))
        assert net.a.bias.ds_tensor.dtype == torch.bfloat16 and (whole_weights(net)["a.bias"] == 1).all()

    def test_initialize_inside_the_block(self):
        references = [build(init_functions), build(apply)]
        with init():
            nets = [build(lambda _: None)]
            init_functions(nets[0])
            sgd_engine(nets[0], engine_config())
            nets.append(build(lambda _: None))
            sgd_engine(nets[1], engine_config())
            apply(nets[1])
            nets.append(build(lambda _: None))
            data_writes(nets[2])
        for net, reference in zip(nets, [*references, build(data_writes)], strict=True):
            assert_same_weights(net, reference)

    @pytest.mark.parametrize("then", ["barrier", "from_pretrained"])
    def test_rank_0_reads_while_the_others_go_on(self, tmp_path, then):
        folder, want = saved(tiny_model(), tmp_path), build(init_functions).a.weight
        with init():
            net = build(init_functions)
            if dist.get_rank() == 0:
                assert torch.equal(net.a.weight, want)
            dist.barrier() if then == "barrier" else transformers.AutoModelForCausalLM.from_pretrained(folder)

    def test_addresses_tell_parameters_apart(self):
        with init():
            net = build(ties)
            assert len({param.data_ptr() for _, param in net.named_parameters(remove_duplicate=False)}) == 11


class TestMemory(DistributedTest):

    @pytest.mark.parametrize("edit", ["init", "state_dict", "replace", "copy"])
    def test_few_parameters_are_whole_at_a_time(self, edit):
        seen, peak = weakref.WeakSet(), []

        def note(*tensors):
            seen.update(tensor.untyped_storage() for tensor in tensors)
            peak.append(sum(storage.nbytes() >= 16 * 16 * 4 for storage in seen))

        class Deep(nn.Module):

            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(20))
                weights = self.state_dict()
                for number, layer in enumerate(self.layers):
                    if edit == "replace":
                        layer.weight = nn.Parameter(layer.weight * 2)
                    elif edit == "copy":
                        layer = self.layers[number] = copy.deepcopy(layer)
                    note((weights[f"layers.{number}.weight"] if edit == "state_dict" else layer.weight.data).mul_(2))

        with init():
            deep = Deep()
        assert_sharded(deep)
        assert 1 <= max(peak) <= 3


class TestTorchItself(DistributedTest):

    def test_exact_constants_mix_with_the_blocks_dtype(self):

        class Normalised(nn.Linear):

            def __init__(self):
                super().__init__(3, 3)
                self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3))
                self.register_buffer("positions", torch.tensor([1025.0, 1027.0]))

        with zero.Init(dtype=torch.bfloat16):
            net = Normalised()
            assert (torch.arange(4.0)[None] @ torch.ones(4, 1)).item() == 6
            table = torch.zeros(2)
            table[torch.tensor([1])] = torch.tensor([0.1])
        assert table[1].item() == pytest.approx(0.1, rel=1e-2)
        assert net.mean.dtype == torch.bfloat16 and net.positions.tolist() == [1025, 1027]

    def test_a_table_from_a_range_stays_exact_and_its_model_runs_in_16_bits(self):

        class Positions(nn.Module):

            def __init__(self):
                super().__init__()
                self.register_buffer("table", torch.arange(1000.0, 1008.0)[:, None].sin())

            def forward(self, hidden):
                return hidden + self.table

        def build():
            return nn.Sequential(nn.Linear(4, 4), Positions(), nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))

        with zero.Init(dtype=torch.bfloat16):
            net = build()
        plain = build()
        assert torch.equal(net[1].table.cpu(), plain[1].table)
        plain.load_state_dict(whole_weights(net), strict=False)
        engine, x = sgd_engine(net, engine_config(bf16=dict(enabled=True))), torch.ones(8, 4)
        got = engine(x.to(device(), torch.bfloat16))
        torch.testing.assert_close(got.cpu(), plain(x).bfloat16(), rtol=0.05, atol=0.05)
        engine.backward(got[0, 0])

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_constructors_keep_their_values(self, dtype):

        class Subclass(torch.Tensor):
            pass

        def make():
            return [
                torch.Tensor([3, 5]),
                torch.Tensor((3, 5)),
                torch.Tensor([[0.1], [4097]]),
                torch.Tensor(range(3)),
                torch.Tensor(torch.ones(2, dtype=torch.float32, device="cpu")),
                torch.Tensor(),
                torch.Tensor(torch.Size([2, 3])).zero_(),
                torch.Tensor(2, 3).zero_(),
                Subclass([1, 2]),
                torch.arange(4099.0),
                1 / 1e4**(torch.arange(0, 8, 2.0) / 8),
                torch.tensor(1e-12),
                torch.full((2, ), 70001.0),
            ]

        with zero.Init(dtype=dtype):
            got = make()
            cast = [torch.empty(1), torch.zeros(1), torch.randn(1), torch.Tensor(1), torch.tensor([0.5])]
        for tensors in (got, make()):
            assert [(type(tensor), tensor.tolist()) for tensor in tensors] == [(type(tensor), tensor.tolist())
                                                                               for tensor in make()]
        assert {(tensor.dtype, tensor.device.type) for tensor in cast} == {(dtype, device().type)}
