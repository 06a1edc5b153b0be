# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""sdpa on a GPU: one flash call for all documents, no cuDNN for changing shapes, and never the quadratic kernel.

On CPUs a stand-in takes the place of torch's operator, so that its arguments are checked.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from deepspeed.runtime.hf_internals.attention import Pattern
from deepspeed.runtime.sequence_parallel.attention import sdpa_backends
from deepspeed.runtime.sequence_parallel.attention.patterns import key_ranges
from deepspeed.runtime.sequence_parallel.attention.ranges import KeyRanges
from deepspeed.runtime.sequence_parallel.attention.varlen import VarlenAttention
from deepspeed.runtime.sequence_parallel.data.documents import make_context
from deepspeed.verify.oracle import relative_errors
from unit.common import DistributedTest, gpu_count
from unit.oracle import (assert_same_step, device, engine_step, packed_batch, padded_batch, plain_step, random_batch,
                         tiny_model)
from unit.util import TensorsMade

from . import scripts
from .test_kernels import aligned_at_the_end, dense_attention, random_case

BATCHES = {
    "packed": lambda: packed_batch(0, [11, 1, 11], [3, 16, 4]),
    "padded": lambda: padded_batch(0, "." * 13 + "x" * 11, "x" * 7 + "." * 17),
}
FLASH = torch.ops.aten._flash_attention_forward.default


def flash_operator(*args, **kwargs):
    """Takes what the real one's schema takes, and holds to the kernel's demands."""
    given = dict(zip((argument.name for argument in FLASH._schema.arguments), args, strict=False), **kwargs)
    assert given.keys() <= {argument.name for argument in FLASH._schema.arguments}
    qkv, borders = [given[key] for key in ("query", "key", "value")], [given["cum_seq_q"], given["cum_seq_k"]]
    assert all(tensor.ndim == 3 and tensor.stride(2) == 1 and tensor.dtype == qkv[0].dtype for tensor in qkv)
    for own, tensor, longest in zip(borders, qkv, (given["max_q"], given["max_k"]), strict=False):
        assert own.dtype == torch.int32 and own[0] == 0 and own[-1] == len(tensor) and longest == own.diff().max()
    is_same_document, distance = aligned_at_the_end(*borders)
    left, right = given["window_size_left"], 0 if given["is_causal"] else given["window_size_right"]
    seen = is_same_document & (distance <= (len(qkv[1]) if left is None else left))
    seen &= -distance <= (len(qkv[1]) if right is None else right)
    return dense_attention(*(tensor.transpose(0, 1) for tensor in qkv), seen, given["scale"]).transpose(0, 1), None


@contextlib.contextmanager
def flash_on_the_cpu():
    with (mock.patch.object(torch.ops.aten, "_flash_attention_forward", side_effect=flash_operator) as
          operator, mock.patch.multiple(sdpa_backends, may_have_flash=lambda _: True, has_flash=lambda *_: True)):
        yield operator


def assert_like_dense(seed, width, dtype, tolerance):
    """Returns whether the kernel could take the case."""
    context, pattern, seen = random_case(seed)
    if (varlen := VarlenAttention.of(KeyRanges.whole(*key_ranges(context, pattern), context.attention_mask),
                                     device())) is None:
        return False
    torch.manual_seed(seed)
    qkv = [
        torch.randn(2, heads, context.layout.seq_length, width).to(device(), dtype).requires_grad_()
        for heads in (4, 2, 2)
    ]
    seen = (seen & context.attention_mask[:, None, :, None]).to(device())
    outputs = varlen(qkv, 0.0, 0.3).float(), dense_attention(*(t.float() for t in qkv), seen, 0.3).transpose(1, 2)
    got, want = ([out, *torch.autograd.grad(out.sin().sum(), qkv)] for out in outputs)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.float() - theirs.float()).norm() <= tolerance * (1 + theirs.float().norm()), seed
    return True


class TestArguments(DistributedTest):
    backend = "gloo"

    def test_any_pattern(self):
        with flash_on_the_cpu():
            assert sum(assert_like_dense(seed, 4, torch.float32, 1e-5) for seed in range(150)) > 100

    def test_a_window_across_a_hole_is_left_to_the_tiles(self):
        index = torch.arange(9)[None]
        context = make_context(None, index, index, index != 4, index < 0, gaps_split=False)
        ranges = key_ranges(context, Pattern("and", [Pattern("causal"), Pattern("behind", 4)]))
        assert VarlenAttention.of(KeyRanges.whole(*ranges, context.attention_mask), device()) is None

    @pytest.mark.parametrize("data", BATCHES)
    @pytest.mark.parametrize("window", [None, 5])
    def test_one_call_a_layer(self, data, window):
        batches = [BATCHES[data]()]
        want = plain_step(tiny_model("mistral", sliding_window=window), batches)
        engine = scripts.block_engine(tiny_model("mistral", sliding_window=window))
        with flash_on_the_cpu() as operator:
            assert_same_step(engine_step(engine, batches, scripts.through_the_block), want)
        assert operator.call_count == 2


def test_cudnn_gets_only_a_few_whole_shapes(monkeypatch):
    monkeypatch.setattr(sdpa_backends, "_cudnn_shapes", set())

    def has_cudnn(shape):
        with sdpa_backends.Backends(torch.device("cuda"), shape).chosen():
            assert torch.backends.cuda.mem_efficient_sdp_enabled() != torch.backends.cuda.cudnn_sdp_enabled() or shape
            return torch.backends.cuda.cudnn_sdp_enabled()

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert not has_cudnn(None)
        assert [has_cudnn((1, length)) for length in (1, 2, 3, 4, 5, 1)] == [True] * 4 + [False, True]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert has_cudnn(None)


class TestNoQuadraticKernel(DistributedTest):

    def largest_square(self, model, want=None):
        """The most scores for one head in any tensor."""
        batches = [random_batch(0, length=400)]
        with TensorsMade() as seen:
            got = engine_step(scripts.block_engine(model, 0), batches, scripts.through_the_block)
        if want is not None:
            assert_same_step(got, plain_step(want, batches))
        return max(shape[-1] * shape[-2] for _, shape in seen.made if len(shape) > 1)

    def test_grouped_keys_in_fp32(self):
        assert self.largest_square(tiny_model(), tiny_model()) < 400 * 400

    def test_a_kernel_without_grouped_keys(self):
        sdpa, heads = torch.nn.functional.scaled_dot_product_attention, []

        def choice(query, key, *_, **__):
            return int(SDPBackend.MATH if query.shape[1] != key.shape[1] else SDPBackend.EFFICIENT_ATTENTION)

        def noting(query, key, *args, **kwargs):
            heads.append((query.shape[1:3], key.shape[1:3]))
            return sdpa(query, key, *args, **kwargs)

        with (mock.patch.object(torch, "_fused_sdp_choice",
                                choice), mock.patch.object(torch.nn.functional, "scaled_dot_product_attention",
                                                           noting)):
            self.largest_square(tiny_model())
        assert heads == [((2, 400), (2, 400))] * 2

    def test_where_only_the_math_kernel_fits(self):
        with sdpa_kernel(SDPBackend.MATH):
            assert self.largest_square(tiny_model(), tiny_model()) <= 128 * 400

    def test_dropout(self):
        assert self.largest_square(tiny_model(attention_dropout=0.1).train()) < 400 * 400


@pytest.mark.skipif(not gpu_count(), reason="the real kernel needs a GPU")
class TestRealKernel(DistributedTest):

    def test_any_pattern(self):
        assert sum(assert_like_dense(seed, 32, torch.bfloat16, 2e-2) for seed in range(40)) > 25

    @pytest.mark.parametrize("data", BATCHES)
    @pytest.mark.parametrize("window", [None, 5])
    def test_a_bf16_step_is_as_close_as_an_unsharded_one(self, data, window):

        def model():
            return tiny_model("mistral", hidden_size=128, sliding_window=window, initializer_range=0.1).bfloat16()

        batches = [BATCHES[data]()]
        want, plain = (plain_step(model().to(dtype), batches, lr=64.0) for dtype in (torch.float32, torch.bfloat16))
        engine = scripts.block_engine(model(), lr=64.0, bf16=dict(enabled=True))
        with TensorsMade() as seen:
            got = engine_step(engine, batches, scripts.through_the_block)
        operators = {name for name, _ in seen.made}
        assert "aten::_flash_attention_forward" in operators and not any("cudnn" in name for name in operators)
        ours, theirs = (max(relative_errors(step.update, want.update).values()) for step in (got, plain))
        assert ours < 2 * theirs
