"""4-bit activations run on ONNX Runtime's 8-bit kernels, with the model's values."""

import itertools

import pytest
import torch
from torch import nn

from qatsync import Activations, Recipe, Weights
from tests.export.helpers import (
    FLOAT_LAYERS,
    Net,
    assert_lockstep,
    assert_same,
    calibrated,
    kernels,
    with_live_statistics,
)

ALL_LAYERS = Recipe(Weights(4), Activations(4))


def _conv(*args, **options):
    return nn.Sequential(nn.Conv2d(8, 8, *args, **options), nn.BatchNorm2d(8))


def test_every_layer_of_a_residual_network_is_on_integers(ship, path):
    def forward(net, x):
        x = net.pooled(x)
        x = (net.main(x) + net.skip(x)).relu()
        return net.head(x.mean((2, 3)))

    model = Net(
        forward,
        pooled=nn.Sequential(_conv(3), nn.ReLU(), nn.MaxPool2d(2)),
        main=nn.Sequential(_conv(3, 1, 1, groups=8), nn.ReLU6(), _conv(1), _conv(3, 2, 1)),
        skip=_conv(1, 2),
        head=nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)),
    )
    x = torch.randn(4, 8, 12, 12)
    ship(calibrated(with_live_statistics(model, x), x, ALL_LAYERS), x)
    assert_lockstep(path, model, x, tolerance=1e-5)
    found = kernels(path)
    assert (found["QLinearConv"], found["MatMulIntegerToFloat"], found["QGemm"]) == (3, 2, 2)
    assert found.keys().isdisjoint({*FLOAT_LAYERS, "MatMul"})


@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_convolution_with_a_float_output_is_exact(is_dynamic, ship, path):
    layers = nn.ModuleList(
        [
            nn.Conv1d(3, 4, 3, stride=2, padding=2, dilation=2),
            nn.Conv2d(3, 4, (2, 3), stride=(1, 2), padding=(0, 1), bias=False),
            nn.Conv2d(3, 4, 2, padding="same"),
            nn.Conv2d(3, 4, 1, stride=3, padding=1),
            nn.Conv3d(3, 4, (1, 2, 3), padding=1, dilation=(1, 2, 1)),
        ]
    )

    def forward(net, x):
        inputs = x[..., 0], x, x, x, x[:, :, None]
        return [layer(each) for layer, each in zip(net.layers, inputs, strict=True)]

    x = torch.randn(2, 3, 9, 10)
    model = calibrated(Net(forward, layers=layers), x, ALL_LAYERS)
    file = ship(model, x, dynamic_axes={"input_0": [2, 3]} if is_dynamic else {})
    assert_same(file, model, torch.randn(2, 3, 14, 7) if is_dynamic else -x, tolerance=1e-5)
    assert kernels(path)["MatMulIntegerToFloat"] == len(layers)


@pytest.mark.parametrize("zero_point", [0, 6])
def test_the_kernel_gives_every_sum_the_code_of_the_float_bias(zero_point, ship):
    """The image has every combination of three codes, so each channel meets all of its sums."""
    torch.manual_seed(zero_point)
    first, last = nn.Conv2d(3, 2000, 1), nn.Conv2d(2000, 1, 1)
    first.weight.data *= torch.logspace(-1.5, 0, 2000).view(-1, 1, 1, 1)
    between = nn.Identity() if zero_point else nn.ReLU()
    x = torch.cartesian_prod(*[torch.arange(16.0) / 15] * 3).T.reshape(1, 3, 64, 64)
    model = nn.Sequential(first, between, last)
    file = ship(calibrated(model, x, ALL_LAYERS), x, dynamic_axes={})
    # Of 30,000 thresholds, one or two are within float32's own noise of a sum.
    assert ((file(x) - model(x)).abs() > 1e-6).float().mean() < 0.01


def test_a_deep_untrained_network_has_the_same_values(ship, path):
    """It amplifies one wrong code until the outputs have nothing in common."""
    blocks = [(_conv(3, 1, 1, groups=8), nn.ReLU6(), _conv(1)) for _ in range(6)]
    model, x = nn.Sequential(*itertools.chain(*blocks)), torch.randn(8, 8, 16, 16)
    model[0][0].weight.data[0], model[2][0].weight.data[1] = 0, 1e-12
    calibrated(with_live_statistics(model, x), x, ALL_LAYERS)
    file = ship(model, x, dynamic_axes={}, may_be_slow=True)
    assert_same(file, model, x, tolerance=1e-5)
    assert kernels(path)["QLinearConv"] == 11
