"""Where each target's quantizers go, and what recipes change about that."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync import Activations, Recipe, Weights
from tests.model.helpers import Net, assert_same, calibrated, conv, images, sites
from tests.models import Residual

pytestmark = pytest.mark.filterwarnings("error:qatsync")

# The sites between `a` and `b`, for ONNX Runtime and for TensorRT.
BETWEEN = {
    "nothing": (lambda y, x: y, "a:conv.out", "b:conv.in"),
    "relu": (lambda y, x: F.relu(y), ":relu.out", ":relu.out"),
    "relu6": (lambda y, x: F.relu6(y), ":hardtanh.out", ":hardtanh.out"),
    "clamp without 0": (lambda y, x: F.hardtanh(y, 1, 2), "a:conv.out b:conv.in", "b:conv.in"),
    "max pool": (lambda y, x: F.max_pool2d(y, 2), "a:conv.out", "b:conv.in"),
    "dropout": (lambda y, x: F.dropout(y, training=False), "a:conv.out", "b:conv.in"),
    "zero padding": (lambda y, x: F.pad(y, (1, 1)), "a:conv.out", "b:conv.in"),
    "other padding": (lambda y, x: F.pad(y, (1, 1), value=9), "a:conv.out b:conv.in", "b:conv.in"),
    "gelu": (lambda y, x: F.gelu(y), "a:conv.out b:conv.in", "b:conv.in"),
    "hardswish": (lambda y, x: F.hardswish(y), "a:conv.out b:conv.in", "b:conv.in"),
    "silu": (lambda y, x: F.silu(y), "a:conv.out :silu.gate :silu.out", "b:conv.in"),
    "residual": (lambda y, x: y + x, "a:conv.out :add.out", "b:conv.in"),
    "gate": (lambda y, x: x * y.sigmoid(), "a:conv.out :sigmoid.out :mul.out", "b:conv.in"),
    "cat": (lambda y, x: torch.cat([x, y]), "a:conv.out :cat.out", "b:conv.in"),
    "add of a float": (lambda y, x: y + x.tanh(), "a:conv.out b:conv.in", "b:conv.in"),
}


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-vnni", "tensorrt"])
@pytest.mark.parametrize("name", BETWEEN)
def test_sites_between_two_convolutions(name, target):
    between, both_sides, inputs_only = BETWEEN[name]
    model = Net(lambda m, x: m.b(between(m.a(x), x)), a=conv(), b=conv())
    expected = inputs_only if target == "tensorrt" else f"{both_sides} b:conv.out"
    qatsync.prepare(model, images(), target=target)
    assert sites(model) == ["a:conv.in", *expected.split()]


def test_tensorrt_quantizes_the_skip_and_not_the_main_path():
    seen = {}

    def forward(m, x):
        main, skip = m.b(m.a(x)), m.shortcut(x)
        seen.update(main=main, skip=skip, total=skip + main)
        return seen["total"]

    model = calibrated(
        Net(forward, a=conv(), b=conv(), shortcut=conv()), images(), target="tensorrt"
    )
    assert sites(model) == ["a:conv.in", "b:conv.in", ":add.in"]
    model(images())
    steps = (seen["total"] - seen["main"]) / max(map(abs, qatsync.ranges(model)[":add.in"])) * 127
    torch.testing.assert_close(steps, steps.round(), rtol=0, atol=1e-3)


def test_a_residual_stream_around_layer_norms_stays_in_float():
    model = qatsync.prepare(
        nn.TransformerEncoderLayer(8, 2, 16, norm_first=True), torch.ones(3, 2, 8)
    )
    expected = ["self_attn:linear.in", "self_attn:linear#1.in", "linear1:linear.in", ":relu.out"]
    assert sites(model) == expected


def test_layers_that_read_one_tensor_share_its_site():
    model = Net(lambda m, x: m.q(x) - m.k(x.view(-1, 4)), q=nn.Linear(4, 4), k=nn.Linear(4, 4))
    assert sites(qatsync.prepare(model, torch.randn(2, 4))) == ["q:linear.in"]


def test_a_range_stops_where_the_next_op_goes_flat():
    model = calibrated(nn.Sequential(conv(), nn.Sigmoid(), conv()), 1000 * images())
    assert qatsync.ranges(model)["0:conv.out"] == (-7, 7)


def test_logits_for_a_last_sigmoid_keep_their_range_and_gradient():
    model, x = nn.Sequential(conv(1, 1, bias=False), nn.Sigmoid()), torch.full((1, 1, 1, 1), -12.0)
    nn.init.ones_(model[0].weight)
    F.binary_cross_entropy(calibrated(model, x)(x), torch.ones_like(x)).backward()
    assert model[0].weight.grad.item() == pytest.approx(12, rel=0.01)


def codes(recipe="int8", target="onnxruntime"):
    """How many values a weight and an activation can take."""
    ramp = torch.linspace(-1, 1, 2001)[:, None]
    wide, narrow = nn.Linear(2001, 1, bias=False), nn.Linear(1, 1, bias=False)
    wide.weight.data = ramp.T.clone()
    weights = calibrated(wide, torch.ones(1, 2001), recipe=recipe, target=target)(torch.eye(2001))
    activations = calibrated(narrow, ramp, recipe=recipe, target=target)(3 * ramp)
    return len(weights.unique()), len(activations.unique())


@pytest.mark.parametrize(
    ("recipe", "target", "expected"),
    [
        ("int8", "onnxruntime", (129, 256)),
        ("int8", "onnxruntime-vnni", (255, 256)),
        ("int8", "tensorrt", (255, 256)),
        (Recipe(Weights(3), Activations(4)), "onnxruntime", (7, 16)),
        (Recipe(activations=None), "onnxruntime", (129, 2001)),
    ],
)
def test_formats(recipe, target, expected):
    assert codes(recipe, target) == expected


def test_an_override_of_none_keeps_a_module_exactly_in_float():
    original = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4)))
    model, x = copy.deepcopy(original), torch.randn(8, 4)
    qatsync.prepare(model, x, Recipe(overrides={"1": None}))
    assert_same(model(x), original[1](model[0](x)))
    assert sites(model) == ["0:linear.in"]
    assert qatsync.summary(model).left_in_float == {"1.1:linear": "the recipe keeps it in float"}


def test_the_last_matching_override_wins():
    def float_layers(overrides):
        model = qatsync.prepare(Residual(), images(), Recipe(overrides=overrides))
        return list(qatsync.summary(model).left_in_float)

    assert float_layers({"*": None, "stem": "int8"}) == ["conv:conv", "head:linear"]
    assert float_layers({"stem.0": "int8", "s*": None}) == ["stem.0:conv"]


def test_layers_with_other_formats_each_get_their_own():
    recipe = Recipe(overrides={"1": Recipe(activations=Activations(4))})
    ramp = torch.linspace(-1, 1, 1000).view(1, 1, 1, -1)
    model = calibrated(nn.Sequential(conv(1, 1, bias=False), conv(1, 1)), ramp, recipe=recipe)
    assert sites(model) == ["0:conv.in", "0:conv.out", "1:conv.in"]
    assert len(model[0](ramp).unique()) > 250
    assert len(model(ramp).unique()) in (15, 16)


def test_momentum():
    model = calibrated(nn.Linear(1, 1), torch.ones(1, 1), recipe=Recipe(momentum=0.5))
    model(torch.full((1, 1), 3.0))
    qatsync.update_ranges(model)
    assert qatsync.ranges(model)[":linear.in"] == (2, 2)
