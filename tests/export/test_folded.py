"""Norms of any spelling fold into their layer, and hardswish runs on integers."""

import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import qatsync
from qatsync import Recipe
from tests.export.helpers import (
    FLOAT_LAYERS,
    Net,
    assert_lockstep,
    assert_same,
    calibrated,
    call,
    kernels,
    with_live_statistics,
)
from tests.models import relative_error

NEWER = Recipe(placement=2)
X = torch.randn(4, 8, 6, 6, generator=torch.Generator().manual_seed(0))


def _statistics(norm):
    norm.weight.uniform_(-1.5, 1.5)
    norm.bias.normal_(std=0.3)
    norm.running_mean.normal_(std=0.3)
    norm.running_var.uniform_(0.3, 2)
    return norm


class Functional(FrozenBatchNorm2d):
    def forward(self, x):
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias
        )


class Affine(nn.Module):
    """Learned, and with the constants on the left."""

    def __init__(self):
        super().__init__()
        self.factor, self.shift = (nn.Parameter(torch.randn(8, 1, 1)) for _ in range(2))

    def forward(self, x):
        return self.shift + self.factor * x


def _residual(*norms):
    def forward(net, x):
        x = net.a(x).relu()
        return net.head((net.b(x) + net.c(x)).relu())

    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), norm) for norm in norms]
    return Net(forward, **dict(zip("abc", blocks, strict=True)), head=nn.Conv2d(8, 2, 1))


def _frozen():
    return _residual(_statistics(FrozenBatchNorm2d(8)), _statistics(Functional(8)), Affine())


def test_frozen_norms_leave_nothing_in_float(ship, path):
    model = _frozen()
    expected = call(model, X)
    file = ship(calibrated(model, X, NEWER), X, dynamic_axes={})
    assert_lockstep(path, model, X)
    assert relative_error(file(X), expected) < 0.05
    assert kernels(path) == {
        "QuantizeLinear": 1,
        "QLinearConv": 4,
        "QLinearAdd": 1,
        "DequantizeLinear": 1,
    }


def test_a_frozen_norm_computes_as_a_batch_norm_does():
    frozen = _residual(*(_statistics(FrozenBatchNorm2d(8)) for _ in range(3))).double()
    plain = _residual(*(nn.BatchNorm2d(8) for _ in range(3))).double()
    plain.load_state_dict(frozen.state_dict(), strict=False)
    x = X.double()
    torch.testing.assert_close(*(call(calibrated(m, x, NEWER), x) for m in (frozen, plain)))


def test_the_released_recipe_keeps_its_sites():
    sites = qatsync.ranges(calibrated(_frozen(), X)).keys()
    assert {"a.0:conv.out", "c.0:conv.out"} <= sites
    assert not [name for name in sites if ":add" in name]


@pytest.mark.parametrize("how", ["hook", "compiled"])
def test_folding_changes_no_gradient(how):
    """A hook reads the layer's output, so nothing is folded."""
    model, x = calibrated(_frozen().double(), X.double(), NEWER).train(), X.double()
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    if how == "hook":
        for block in model.a, model.b, model.c:
            block[0].register_forward_hook(lambda _, __, y: y + 0)
    run = torch.compile(model, backend="eager", fullgraph=True) if how == "compiled" else model
    actual = torch.autograd.grad(run(x).square().sum(), list(model.parameters()))
    torch.testing.assert_close(actual, expected)


def test_other_readers_of_half_a_norm_get_its_value():
    def forward(net, x):
        scaled = net.conv(x) * net.affine.factor
        return net.norm(scaled) if net.detour else scaled + net.affine.shift

    layers = {"conv": nn.Conv2d(8, 8, 1), "affine": Affine(), "norm": _statistics(Functional(8))}
    model = Net(forward, **layers, detour=False)
    calibrated(model, X, Recipe(activations=None, placement=2))
    expected = model.norm(call(model, X) - model.affine.shift)
    model.detour = True
    torch.testing.assert_close(call(model, X), expected)


def test_a_factor_may_be_overwritten_before_the_shift():
    def forward(net, x):
        factor = net.affine.factor.exp()
        return net.conv(x) * factor + factor.mul_(-3)

    model = Net(forward, conv=nn.Conv2d(8, 8, 1), affine=Affine())
    expected = call(model, X)
    assert relative_error(call(calibrated(model, X, NEWER), X), expected) < 0.02


def test_a_factor_that_the_input_picks_is_no_norm(ship, path):
    def forward(net, x, label):
        picked = net.table[label]
        return net.conv(x) * (1 + picked).view(-1, 8, 1, 1) + picked[..., None, None]

    model = Net(forward, conv=nn.Conv2d(8, 8, 1), table=nn.Parameter(torch.randn(3, 8)))
    example = X[:1], torch.tensor([2])
    file = ship(calibrated(model, example, NEWER), example)
    assert_same(file, model, (X, torch.tensor([0, 1, 2, 1])), tolerance=0.02)
    assert kernels(path)["QLinearConv"] == 1


def test_batch_norm_after_a_transposed_convolution(ship, path):
    def block(**options):
        return nn.ConvTranspose2d(8, 8, 2, 2, **options), nn.BatchNorm2d(8), nn.ReLU()

    model = nn.Sequential(*block(), *block(groups=2), *block(bias=False))
    file = ship(calibrated(with_live_statistics(model, X), X), X, dynamic_axes={})
    assert_same(file, model, X, tolerance=1e-5)
    # With groups, one of the weight's scales serves several channels of the output.
    assert [node.op_type for node in onnx.load(path).graph.node].count("BatchNormalization") == 1
    assert kernels(path)["DequantizeLinear"] == 0  # the weights are expanded once, on loading


@pytest.mark.parametrize("spread", [0.5, pytest.param(8.0, marks=pytest.mark.slow)])
def test_hardswish_and_hardsigmoid_stay_on_integers(spread, ship, path):
    def forward(net, x):
        y = net.swish(net.first(x))
        return net.last(y * net.gate(net.excite(y)))

    layers = {name: nn.Conv2d(8, 8, 1) for name in ("first", "excite", "last")}
    model = Net(forward, **layers, swish=nn.Hardswish(inplace=True), gate=nn.Hardsigmoid())
    x = 4 * spread * X
    expected = call(model, x)
    file = ship(calibrated(model, x, NEWER), x, dynamic_axes={})
    assert_lockstep(path, model, 1.5 * x)
    assert relative_error(file(x), expected) < 0.05
    found = kernels(path)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 1)
    assert found.keys().isdisjoint({*FLOAT_LAYERS, "HardSigmoid", "Mul", "Add"})
