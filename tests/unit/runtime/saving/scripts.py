# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A small training job that tests of saving share. It also runs on the pristine release."""

import argparse
import contextlib
import importlib
import resource
import signal
import subprocess
import sys
import zipfile
from unittest import mock

import torch
from torch import nn

import deepspeed
from deepspeed import comm as dist
from deepspeed.checkpoint import ds_to_universal
from unit.oracle import device, engine_config

UNIVERSAL = dict(checkpoint=dict(load_universal=True))


class Net(nn.Module):

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.a, self.b, self.frozen, self.unheld = (nn.Linear(7, 7) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x):
        return (self.b(self.unheld(self.frozen(self.a(x).tanh()))) + self.shift).square().mean()


def optimizer_of(net, kind="adam", swapped=False):
    layers = [net.b, net.a] if swapped else [net.a, net.b]
    groups = [dict(params=[layer.weight for layer in layers], weight_decay=0.5), dict(params=[net.a.bias, net.b.bias])]
    if kind == "adam":
        return torch.optim.AdamW(groups, lr=0.1, weight_decay=0.0)
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9 if kind == "momentum" else 0.0)


def engine_of(net, stage=3, optimizer="adam", swapped=False, zero=None, **extra):
    return deepspeed.initialize(model=net,
                                optimizer=optimizer and optimizer_of(net, optimizer, swapped),
                                config=engine_config(stage, zero, **extra))[0]


def inputs():
    return torch.randn(3, 7, generator=torch.Generator().manual_seed(1)).to(device())


def train(engine, steps=1):
    for _ in range(steps):
        engine.backward(engine(inputs()))
        engine.step()
    return engine


def plain(steps, optimizer="adam"):
    """What `steps` steps of plain PyTorch make of Net()."""
    net = Net().to(device())
    stepper = optimizer_of(net, optimizer)
    for _ in range(steps):
        net.zero_grad()
        net(inputs()).backward()
        stepper.step()
    return {name: tensor.cpu() for name, tensor in net.state_dict().items()}


def assert_state(engine, want):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        got = {name: tensor.to("cpu", copy=True) for name, tensor in engine.module.state_dict().items()}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)


@contextlib.contextmanager
def full_disk(rank):
    """The limit holds only while a file is written, since the ranks' store is a file too."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def limited(function):

        def call(*args, **kwargs):
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            if dist.get_rank() == rank:
                resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
            try:
                return function(*args, **kwargs)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        return call

    file = importlib.import_module("deepspeed.runtime.saving.safetensors_file").SafetensorsFile
    with mock.patch("torch.save", limited(torch.save)), mock.patch.object(file, "write", limited(file.write)):
        yield


def on_rank_0(function, *args):
    dist.barrier()
    result = function(*args) if dist.get_rank() == 0 else None
    dist.barrier()
    return result


def run_python(*arguments, **options):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, **options)


def flip_a_byte(path, record=None):
    """In the middle of that record of a file of torch's, or of its largest storage."""
    reader = torch._C.PyTorchFileReader(str(path))
    sizes = {item.filename.partition("/")[2]: item.file_size for item in zipfile.ZipFile(path).infolist()}
    record = record or max((name for name in sizes if name.startswith("data/")), key=sizes.get)
    data = bytearray(path.read_bytes())
    data[reader.get_record_offset(record) + sizes[record] // 2] ^= 1
    path.write_bytes(data)


def convert(folder, output):
    ds_to_universal.main(
        argparse.Namespace(input_folder=folder,
                           output_folder=output,
                           num_extract_workers=1,
                           num_merge_workers=1,
                           keep_temp_folder=False,
                           strict=True,
                           inject_missing_state=False))
