"""What a benchmark says of each layer. How long anything takes is not for a test."""

import pytest
import torch
from torch import nn

import qatsync
from qatsync import Recipe
from qatsync.reporting.speed import Benchmark, LayerSpeed
from tests.export.helpers import Net, calibrated, call


def test_each_layer_has_its_kernel_and_both_times():
    def forward(net, x):
        y = net.kept(net.twice(net.twice(net.stem(x)).relu())).flatten(2).transpose(1, 2)
        return net.head(net.attention(y, y, y)[0])

    model = Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        twice=nn.Conv2d(32, 32, 3),
        kept=nn.Conv2d(32, 32, 1),
        attention=nn.MultiheadAttention(32, 2, batch_first=True),
        head=nn.Linear(32, 64),
    )
    x = torch.randn(1, 3, 16, 16)
    calibrated(model, x, Recipe(overrides={"kept": None, "head": Recipe(activations=None)}))
    before = call(model, x)
    result = qatsync.benchmark(model, x, seconds=0, dynamic_axes={})
    assert torch.equal(call(model, x), before)
    assert [(row.name, row.on_integers) for row in result.rows] == [
        ("stem.0:conv", True),
        ("twice:conv", True),
        ("kept:conv", False),
        ("attention:linear", True),
        ("attention:linear#1", True),
        ("head:linear", False),
    ]
    assert (result.rows[0].kernel, result.rows[-1].kernel) == ("QLinearConv", "Gemm")
    assert all(row.float_ms > 0 and row.quantized_ms > 0 for row in result.rows)
    assert {row.name for row in result.rest if not row.float_ms} >= {"QuantizeLinear"}
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert weights < result.float_bytes < 1.3 * weights
    assert result.quantized_bytes < 0.7 * weights
    assert "4 of 6 layers ran on integer kernels" in str(result)


def test_the_table_leads_with_what_is_slower():
    rows = LayerSpeed("big", "QGemm", True, 9, 5), LayerSpeed("stem", "QLinearConv", True, 1, 3)
    result = Benchmark("onnxruntime", 1, 10, 12.5, 4, 1, rows, ())
    assert result.speed_up == 0.8
    table = result.table(rows=1)
    assert "stem" in table
    assert "big" not in table
    assert "slower than the float one. qatsync.tune" in table


def test_what_cannot_be_benchmarked():
    x = torch.randn(2, 4)
    with pytest.raises(ValueError, match="this model is for tensorrt"):
        qatsync.benchmark(calibrated(nn.Linear(4, 2), x, target="tensorrt"), x)
    model = calibrated(nn.Linear(4, 2), x)
    with pytest.raises(ValueError, match="threads must be"):
        qatsync.benchmark(model, x, threads=0)
    with qatsync.disabled(model), pytest.raises(RuntimeError, match="both files are float"):
        qatsync.benchmark(model, x)
