# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Damage in a file of torch's is noticed, whether it is read whole or in ranges."""

import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed.runtime.saving import crc, host_copy, torch_file
from unit.runtime.saving.scripts import flip_a_byte


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.binary(max_size=40), st.integers(0, 70000), st.integers(0, 2)), max_size=6))
def test_pieces_that_ranks_have_read_give_the_crc_of_the_whole(parts):
    whole, pieces = b"", [[], [], []]
    for data, padding, rank in parts:
        pieces[rank].append((len(whole) + len(data), crc.extend(crc.extend(0, data[:3]), data[3:])))
        whole += data + bytes(padding)
    terms = [crc.term(own[::-1], len(whole)) for own in pieces]
    assert terms[0] ^ terms[1] ^ terms[2] ^ crc.of_zeros(len(whole)) == zlib.crc32(whole)


@pytest.fixture
def state():
    values = torch.arange(1000.0)
    return dict(view=values[10:500],
                whole=values,
                empty=torch.empty(0),
                small=torch.ones(3, dtype=torch.bfloat16),
                n=7)


READERS = dict(load=torch_file.load, lazy=lambda path: (file := torch_file.LazyFile(path)).copy_of(file.state))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["zip", "legacy", "no checksums"])
def test_a_sound_file(tmp_path, state, reader, kind):
    torch.serialization.set_crc32_options(kind != "no checksums")
    try:
        torch.save(state, tmp_path / "file", _use_new_zipfile_serialization=kind != "legacy")
    finally:
        torch.serialization.set_crc32_options(True)
    torch_file.verify(tmp_path / "file")
    torch.testing.assert_close(read := READERS[reader](tmp_path / "file"), state)
    assert read["view"].data_ptr() == read["whole"][10:].data_ptr()
    file = torch_file.LazyFile(tmp_path / "file")
    for dtype in (torch.float32, torch.float64):
        file.read_into(out := torch.empty(5, dtype=dtype), file.state["view"][20:25])
        assert out.tolist() == [30, 31, 32, 33, 34]


@pytest.mark.parametrize("reader", [*READERS, "verify"])
@pytest.mark.parametrize("record", [None, "data.pkl"])
def test_one_flipped_bit(tmp_path, state, reader, record):
    torch.save(state, path := tmp_path / "file")
    flip_a_byte(path, record)
    with pytest.raises(Exception, match="is damaged"):
        READERS.get(reader, torch_file.verify)(path)


def test_a_copy_stays_as_it_was_and_uses_its_memory_again():
    buffers, values, addresses = host_copy.HostBuffers(), torch.zeros(2**20), set()
    for step in range(3):
        buffers.begin()
        copy = host_copy.capture(state := dict(values=values, tail=values[-3:], log=[step]), buffers.copy)
        buffers.finish()
        values += 1
        state["log"].clear()
        saved = copy()
        assert saved["log"] == [step] and (saved["values"] == step).all()
        assert saved["tail"].data_ptr() == saved["values"][-3:].data_ptr()
        addresses.add(saved["values"].data_ptr())
    assert len(addresses) == 1
