"""4-bit activations run on ONNX Runtime's 8-bit kernels, with the model's values."""

import numpy as np
import pytest
import torch
from torch import nn

from qatsync import Activations, Recipe, Weights
from qatsync.exporters.codes import Codes
from qatsync.exporters.markers import ActivationMark
from qatsync.exporters.onnx.four_bits import fit_bias
from qatsync.targets import TARGETS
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
def test_a_fitted_bias_gives_the_codes_of_the_float_one(zero_point):
    rng, gain, channels = np.random.default_rng(0), 8, 500
    target = TARGETS["onnxruntime"]
    output = ActivationMark(
        "", target, target.activation_format(Activations(4), 1), 0.5, zero_point, None
    )
    weight = Codes(
        np.ones((channels, 1), np.int8), rng.uniform(0.02, 0.5, (channels, 1)).astype("f")
    )
    bias, sums = rng.normal(size=channels).astype("f"), np.arange(-600, 600)[:, None]

    def codes(weight, bias):
        values = (sums * 0.3 * weight.scale.ravel().astype("d") + bias) / output.scale
        return (np.rint(values) + zero_point).clip(0, 15)

    def exact_channels(new_weight, new_bias):
        step = 0.3 * new_weight.scale.ravel().astype("d") / gain
        return (codes(new_weight, np.rint(new_bias / step) * step) == codes(weight, bias)).all(0)

    plain = exact_channels(weight, bias)
    fitted = exact_channels(*fit_bias(weight, bias, 0.3, output, gain))
    assert plain.mean() < 0.7 < 0.85 < fitted.mean()
    assert fitted[plain].all()
