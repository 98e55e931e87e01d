"""Values at the edge of what integers hold."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from tests.export.helpers import (
    Net,
    assert_lockstep,
    assert_same,
    calibrated,
    call,
    kernels,
    plain_session,
    with_live_statistics,
)


@pytest.mark.parametrize("recipe", ["int8", "w4a8", qatsync.Recipe(qatsync.Weights(per="tensor"))])
def test_a_bias_of_3_survives_a_weight_scale_of_1e_minus_9(recipe, ship, path):
    layers = {"linear": nn.Linear(4, 2), "conv": nn.Conv1d(4, 2, 1)}
    for layer in layers.values():
        nn.init.constant_(layer.weight, 64e-9)
        nn.init.constant_(layer.bias, 3.0)
    x = torch.rand(5, 4)
    model = Net(lambda net, x: (net.linear(x), net.conv(x[..., None])), **layers)
    ship(calibrated(model, x, recipe), x)
    for output in plain_session(path).run(None, {"input_0": x.numpy()}):
        np.testing.assert_allclose(output, 3, rtol=1e-5)
    assert kernels(path).keys() >= {"QGemm", "QLinearConv"}


def test_a_bias_that_is_added_after_a_product_survives_too(ship, path):
    def forward(net, x):
        return net.after(net.tiny(x)), net.after(x[0] @ net.tiny.weight + net.tiny.bias)

    model = Net(forward, tiny=nn.Linear(4, 4), after=nn.Linear(4, 4))
    model.tiny.weight.data *= 1e-7
    nn.init.constant_(model.tiny.bias, 3.0)
    x = torch.rand(2, 5, 4)
    assert_same(ship(calibrated(model, x), x, dynamic_axes={}), model, x)
    found = kernels(path)
    assert found["QGemm"] + found["MatMulIntegerToFloat"] == 4


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_inputs_beyond_the_range_are_clamped_as_in_training(target, ship, path):
    x = torch.randn(4, 3, 6, 6)
    clamps = [nn.ReLU6(), nn.Hardtanh(-0.3, 0.2), nn.ReLU()]
    model = nn.Sequential(*(m for clamp in clamps for m in (nn.Conv2d(3, 3, 1), clamp)))
    model[0].weight.data *= 10
    file = ship(calibrated(model, x, target=target), x)
    assert_lockstep(path, model, 3 * x)
    top = x.abs().max()
    assert torch.equal(file(3 * top * x.sign()), file(30 * top * x.sign()))


@pytest.mark.parametrize("recipe", ["int8", "w4a8", "int4-weight-only"])
def test_batch_norms_with_zero_negative_and_tiny_gammas(recipe, ship, path):
    x = torch.randn(4, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6, eps=0.1), nn.Conv2d(6, 3, 1))
    model[0].weight.data[5] = 0
    with_live_statistics(model, x)
    model[1].weight.data = torch.tensor([0, -2, 1e-12, -1e-38, 1, 1])
    model[1].bias.data = torch.tensor([1, 0.5, -2, 1, 0, 3])
    ship(calibrated(model, x, recipe), x)
    assert_lockstep(path, model, x)
    assert "BatchNormalization" not in kernels(path)


def test_batch_norms_that_cannot_be_folded(ship, path):
    def forward(net, x):
        y = net.conv(net.before(x))
        return net.last(net.after(y) + y)

    model = Net(
        forward,
        before=nn.BatchNorm2d(3),
        conv=nn.Conv2d(3, 4, 3),
        after=nn.BatchNorm2d(4),
        last=nn.Sequential(nn.Conv2d(4, 4, 1), nn.SyncBatchNorm(4, affine=False)),
    )
    x = torch.randn(4, 3, 6, 6)
    ship(calibrated(with_live_statistics(model, x), x), x)
    assert_lockstep(path, model, x)
    found = kernels(path)
    assert (found["QLinearConv"], found["BatchNormalization"]) == (2, 2)


def test_a_dead_tensor_stays_in_float_with_a_warning(ship):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    nn.init.constant_(model[0].bias, -100)
    x = torch.randn(5, 4)
    file = ship(calibrated(model, x), x, warns=["1:relu.out saw only zeros"])
    assert_same(file, model, x)
    assert file(x[:0]).shape == (0, 2)


def test_masks_set_no_range_and_keep_their_infinities(ship, path):
    def forward(net, x, mask):
        scores = net.query(x) @ x.mT + mask
        return net.out(scores.softmax(-1) @ x), scores

    model = Net(forward, query=nn.Linear(4, 4), out=nn.Linear(4, 4))
    mask = torch.tensor([0, 0, -torch.inf, -1e4, torch.finfo().min]).expand(2, 1, 5)
    example = torch.randn(2, 5, 4), mask
    file = ship(calibrated(model, example), example)
    torch.testing.assert_close(call(file, example), call(model, example), atol=1e-3, rtol=1e-5)


def test_tiny_constants_are_kept(ship):
    model = Net(lambda net, x: net.layer(x) / (x.abs().sum() + 1e-9), layer=nn.Linear(4, 2))
    x = torch.randn(3, 4)
    assert_same(ship(calibrated(model, x), x), model, 0 * x)


def test_a_bias_that_is_computed_from_the_input(ship, path):
    def forward(net, x):
        return F.conv2d(x, net.conv.weight, x.mean((0, 2, 3)))

    x = torch.randn(2, 3, 6, 6) + 1
    model = calibrated(Net(forward, conv=nn.Conv2d(3, 3, 3, bias=False)), x)
    ship(model, x)
    assert_lockstep(path, model, x.flip(1))


@pytest.mark.parametrize("recipe", ["int8", "w4a8"])
def test_eval_mode_computes_with_the_bias_of_the_file(recipe, ship):
    """One weight for each output makes the steps of the bias coarse, so that they show."""
    layers = [nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8), nn.Flatten()]
    model, x = nn.Sequential(*layers, nn.Linear(8, 16)), torch.randn(512, 1, 1, 1)
    nn.init.ones_(model[0].weight)
    calibrated(with_live_statistics(model, x), x, recipe)
    file = ship(model, x)
    assert ((file(x) - model(x)).abs() > 1e-5).float().mean() < 0.01
    model(x).sum().backward()
    assert (model[-1].bias.grad == len(x)).all()
