"""Every op of the table, with every option, computes in ONNX Runtime what it did in the model."""

import warnings

import pytest
import torch
from torch import nn

import qatsync
from qatsync import Recipe, Weights
from tests.export.drawings import DRAWINGS, KINDS, side_by_side
from tests.export.helpers import Net, assert_lockstep, assert_same, calibrated, kernels

SETTINGS = [
    (Recipe(embeddings=Weights()), "onnxruntime"),
    *[("int8", "onnxruntime")] * 3,
    ("int8", "onnxruntime-vnni"),
    ("int8", "tensorrt"),
    ("w4a8", "onnxruntime"),
    ("w4a4", "onnxruntime"),
    (Recipe(Weights(4, "group"), None, embeddings=Weights(4, "group")), "onnxruntime"),
    ("fp8", "onnxruntime"),
    ("fp8", "tensorrt"),
]


def test_every_kind_has_a_drawing():
    assert not set(KINDS) - DRAWINGS.keys(), "add these to tests/export/drawings.py"


def check(kinds, seed, path):
    model, example = side_by_side(kinds, seed)
    recipe, target = SETTINGS[seed % len(SETTINGS)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        calibrated(model, example, recipe, target=target)
        qatsync.export(model, example, path, dynamic_axes={})
    assert not [str(each.message) for each in caught if "disagrees" in str(each.message)]
    assert_lockstep(path, model, tuple(2 * torch.randn_like(x) for x in example))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 1)) for seed in range(33)]
)
def test_drawn_options(seed, path):
    check(KINDS, seed, path)


def test_pools_whose_last_window_or_divisor_is_unusual(ship, path):
    pools = nn.ModuleList(
        [
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
            nn.AvgPool2d((3, 2), 2, 1, ceil_mode=True, divisor_override=2),
            nn.AvgPool2d(2, 3, 1, ceil_mode=True),
            nn.MaxPool2d(2, 4, 1, ceil_mode=True),
        ]
    )

    def forward(net, x):
        y = net.first(x).relu()
        return [last(pool(y)) for pool, last in zip(net.pools, net.lasts, strict=True)]

    lasts = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in pools)
    x = torch.randn(2, 4, 6, 6)
    model = calibrated(Net(forward, first=nn.Conv2d(4, 4, 1), pools=pools, lasts=lasts), x)
    assert_same(ship(model, x, dynamic_axes={}), model, x, tolerance=0.02)
    assert_lockstep(path, model, x)
    assert kernels(path)["QLinearAveragePool"] == 4


def test_conv3d_without_a_bias(ship, path):
    x = torch.randn(2, 2, 3, 4, 5)
    model = calibrated(nn.Conv3d(2, 4, 2, bias=False), x)
    ship(model, x, dynamic_axes={})
    assert_lockstep(path, model, x)


@pytest.mark.parametrize("recipe", ["int8", "w4a8"])
def test_sums_that_could_overflow_int32_run_in_float(recipe, ship, path):
    """The narrow layer's bias alone takes half of an int32."""
    layers = {
        "wide": nn.Linear(3 * 224 * 224, 2),
        "conv": nn.Conv2d(3, 2, 224),
        "biased": nn.Linear(3 * 224 * 112, 2),
        "fits": nn.Linear(3 * 224 * 112, 2),
    }
    for layer in layers.values():
        nn.init.uniform_(layer.weight, -1e-4, -0.98e-4)
    nn.init.constant_(layers["biased"].bias, -6.0)

    def forward(net, x):
        half = x[..., ::2].flatten(1)
        return net.wide(x.flatten(1)), net.conv(x), net.biased(half), net.fits(half)

    full = torch.full((1, 3, 224, 224), 0.99)
    x = torch.cat([torch.rand_like(full), full])
    model = calibrated(Net(forward, **layers), x, recipe)
    names = "biased:linear, conv:conv, wide:linear" if recipe == "int8" else "wide:linear"
    file = ship(
        model, x, dynamic_axes={}, warns=[f"{names} add up so many products"], may_be_slow=True
    )
    assert_same(file, model, x, tolerance=0.01)
    assert kernels(path)["QGemm"] >= 1
