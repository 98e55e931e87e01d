import subprocess
import sys

import pytest
import torch
from torch import nn

import qatsync
from tests.parallel.data_parallel.helpers import Net, as_unwrapped, close, pair

CPUS = ["cpu", "cpu"]


@pytest.mark.parametrize("child", ["layer", "module"])
def test_checkpoints_load_with_or_without_the_prefix(child):
    def make():
        return Net(None, **{child: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))})

    saved = make()
    prefixed = nn.DataParallel(saved).state_dict()
    for state in (saved.state_dict(), prefixed):
        wrapper = qatsync.DataParallel(make(), CPUS)
        wrapper.load_state_dict(state)
        close(wrapper.state_dict(), prefixed)
    with pytest.raises(RuntimeError, match="Missing key"):
        wrapper.load_state_dict(dict([*saved.state_dict().items()][1:]))


@pytest.mark.parametrize("device_ids", [None, ["cpu"], [torch.device("cpu"), "cpu:0"]])
def test_device_lists(device_ids):
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    expected, wrapper = model(x), qatsync.DataParallel(model, device_ids)
    assert wrapper.module is model
    close(wrapper(x), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("device_ids", [[0], [0, 0], ["cuda", "cpu"]])
def test_output_device(device_ids):
    wrapper = qatsync.DataParallel(nn.Linear(2, 2), device_ids, "cpu").cuda()
    assert wrapper.device_ids[0] == 0
    assert wrapper(torch.ones(3, 2)).device.type == "cpu"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"device_ids": [99]}, "no device 99"),
        ({"device_ids": "cpu"}, "a list of one or more"),
        ({"device_ids": []}, "a list of one or more"),
        ({"in_dims": (0, "mean")}, "in_dims holds 'mean'"),
        ({"out_dims": {"loss": "avg"}}, "out_dims holds 'avg'"),
        ({"merge": {"*": "median"}}, "merge holds 'median'"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        qatsync.DataParallel(nn.Linear(2, 2), **{"device_ids": CPUS, **options})


def test_a_misplaced_buffer_is_named():
    model = nn.Sequential(nn.BatchNorm1d(2))
    wrapper = qatsync.DataParallel(model, CPUS)
    model[0].running_var = model[0].running_var.to("meta")
    with pytest.raises(RuntimeError, match=r"0\.running_var is on meta"):
        wrapper(torch.ones(3, 2))


def test_wrapping_twice_is_refused():
    inner = qatsync.DataParallel(nn.Linear(2, 2), CPUS)
    with pytest.raises(TypeError, match="only once"):
        qatsync.DataParallel(inner, CPUS)(torch.ones(3, 2))


@pytest.mark.parametrize("where", ["outside", "inside", "in place"])
def test_with_torch_compile(where):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    wrapper, reference = pair(model, CPUS)
    if where == "inside":
        wrapper.module = torch.compile(model, backend="eager")
    else:
        (wrapper if where == "outside" else model).compile(backend="eager")
    for _ in range(2):
        x = torch.randn(5, 3)
        for each in (wrapper, reference):
            each(x).sin().sum().backward()
    close(model.state_dict(), reference.state_dict())
    close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_a_stock_resnet_block_stack(devices):
    from torchvision.models.resnet import BasicBlock

    model = nn.Sequential(nn.Conv2d(3, 4, 3), BasicBlock(4, 4), BasicBlock(4, 4))
    wrapper, reference = pair(model.to(memory_format=torch.channels_last), devices)
    as_unwrapped(wrapper, reference, torch.randn(5, 3, 6, 6))


@pytest.mark.slow
def test_the_benchmark_runs(pytestconfig):
    command = [sys.executable, "benchmarks/data_parallel.py", "--smoke"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "| LSTM, weights stepped |" in done.stdout, done.stderr
