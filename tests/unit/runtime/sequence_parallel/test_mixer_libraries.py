# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The calls that reach fla, mamba-ssm and causal-conv1d, through transformers' own wrapper.

The stand-ins have the parameters of fla-core 0.6.2, mamba-ssm 2.3.2 and causal-conv1d 1.7.0, and the conditions that
those put on the arguments for packed documents.
"""

import inspect
import sys
import types
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from transformers.integrations import hub_kernels

from deepspeed.verify.documents import each_document_alone
from unit.common import DistributedTest
from unit.oracle import engine_step, packed_batch, plain_step

from . import scripts
from .families import assert_same_gradients, checkpointed, family, only_real_labels


def torch_function(function):
    """What is inside transformers' wrapper, and the wrapper of hub kernels around that."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def by_seq_idx(seq_idx, run, *tensors):
    assert seq_idx.dtype == torch.int32 and seq_idx.shape == tensors[0].shape[:2] and seq_idx.device == tensors[
        0].device
    rows = []
    for row, numbers in enumerate(seq_idx):
        lengths = numbers.unique_consecutive(return_counts=True)[1].tolist()
        documents = zip(*(tensor[row, None].split(lengths, 1) for tensor in tensors), strict=True)
        rows.append(torch.cat([run(*document) for document in documents], 1))
    return torch.cat(rows)


def libraries(file, calls, follows_borders):
    """For each of the file's kernels: its package, its name there, and the stand-in."""
    plain = {name: torch_function(value) for name, value in vars(file).items() if callable(value) and "_" in name}

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False,
                         final_states_out=None, activation=None):  # yapf: disable
        calls.append(("conv", seq_idx is not None))
        if seq_idx is None or not follows_borders:
            return plain["causal_conv1d_fn"](x, weight, bias, activation)
        assert x.stride(1) == 1
        return by_seq_idx(seq_idx, lambda part: plain["causal_conv1d_fn"](part.mT, weight, bias, activation).mT,
                          x.mT).mT

    def delta_rule(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
                   use_qk_l2norm_in_kernel=False, cu_seqlens=None, **kwargs):  # yapf: disable
        calls.append(("scan", cu_seqlens is not None))
        assert beta.shape == v.shape[:3] and v.shape[2] % q.shape[2] == 0 and not kwargs
        rule = plain.get("torch_chunk_gated_delta_rule") or plain["chunk_kimi_delta_attention"]
        assert cu_seqlens is None or (len(q) == 1 and cu_seqlens.dtype == torch.long and cu_seqlens.device == q.device)
        lengths = cu_seqlens.diff().tolist() if cu_seqlens is not None and follows_borders else q.shape[1]
        documents = zip(*(tensor.split(lengths, 1) for tensor in (q, k, v, g, beta)), strict=True)
        return torch.cat([rule(*one, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for one in documents],
                         1), None

    def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None,
                                  seq_idx=None, cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, float("inf")),
                                  return_final_states=False, return_varlen_states=False):  # yapf: disable
        calls.append(("scan", seq_idx is not None))
        assert A.shape == x.shape[2:3] and x.shape[2] % B.shape[2] == 0 and cu_seqlens is None

        def run(x, dt, B, C):
            return plain["mamba2_chunk_scan"](x, dt, A, B, C, chunk_size, D, dt_bias, None, dt_softplus, dt_limit)

        return by_seq_idx(seq_idx, run, x, dt, B, C) if seq_idx is not None and follows_borders else run(x, dt, B, C)

    def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False,
                          return_last_state=False):  # yapf: disable
        calls.append(("scan", False))
        return plain["mamba_selective_scan"](u, delta, A, B, C, D, z, delta_bias, delta_softplus)

    def fused(*_, **__):
        raise AssertionError("A kernel for the whole layer has seen a slice.")

    return plain, {
        "causal_conv1d_fn": causal_conv1d_fn,
        "torch_chunk_gated_delta_rule": delta_rule,
        "chunk_kimi_delta_attention": delta_rule,
        "mamba2_chunk_scan": mamba_chunk_scan_combined,
        "mamba_selective_scan": selective_scan_fn,
        "mamba2_split_conv1d_scan_combined": fused,
        "mamba_inner_fn": fused,
    }


@contextmanager
def installed_libraries(model, follows_borders):
    file, calls = sys.modules[type(model).__module__], []
    plain, stand_ins = libraries(file, calls, follows_borders)
    with ExitStack() as stack:
        for name in stand_ins.keys() & vars(file).keys():
            with mock.patch.dict(sys.modules, library=types.SimpleNamespace(kernel=stand_ins[name])):
                wrapped = hub_kernels.use_kernel_func_from_hub_with_fallback("kernel", "library")(plain[name])
            stack.enter_context(mock.patch.object(file, name, wrapped))
        yield calls


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "nemotron_h", "mamba"])
class TestLibraries(DistributedTest):

    def step(self, kind, follows_borders):
        """The calls of a second forward, after the kernels have been tried."""
        batch = only_real_labels(packed_batch(0, [5, 10, 9], [14, 10]))
        want = plain_step(family(kind), [batch], each_document_alone, lr=64)
        engine = scripts.block_engine(checkpointed(family(kind)), lr=64)
        with installed_libraries(engine.module, follows_borders) as calls:
            assert_same_gradients(engine_step(engine, [batch], scripts.through_the_block), want)
            calls.clear()
            scripts.through_the_block(engine, batch)
        return calls

    def test_all_documents_go_in_one_call(self, kind):
        one_by_one = ([("conv", True)] + [("scan", False)] * 5) * 2
        assert self.step(kind, True) == (one_by_one if kind == "mamba" else [("conv", True), ("scan", True)])

    def test_a_kernel_that_ignores_the_borders_is_not_given_them(self, kind):
        assert set(self.step(kind, False)) == {("conv", False), ("scan", False)}
