"""Padded channels and other detours give ONNX Runtime's fast kernels, and change no value."""

import onnx
import onnx.inliner
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from qatsync import Activations, Recipe, Weights
from qatsync.exporters.onnx import alignment
from qatsync.exporters.onnx.timing import Timed
from tests.export import on_openvino
from tests.export.helpers import (
    FLOAT_LAYERS,
    Net,
    assert_lockstep,
    assert_same,
    calibrated,
    kernels,
    stored,
)

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
NEWER = Recipe(placement=2)


def _weight_shapes(path):
    """Outputs and inputs of each integer convolution, as ONNX Runtime has it."""
    kernels(path)
    graph = onnx.load(path.with_name("optimised.onnx")).graph
    shapes = {tensor.name: tuple(tensor.dims[:2]) for tensor in graph.initializer}
    return sorted(shapes[node.input[3]] for node in graph.node if node.op_type == "QLinearConv")


def _mobile_block():
    def forward(net, x):
        x = net.depthwise(F.hardswish(net.stem(x)))
        gate = F.hardsigmoid(net.excite(net.squeeze(F.adaptive_avg_pool2d(x, 1)).relu()))
        return net.project(x * gate)

    return Net(
        forward,
        stem=nn.Conv2d(3, 24, 3, padding=1),
        depthwise=nn.Conv2d(24, 24, 3, padding=1, groups=24, bias=False),
        squeeze=nn.Conv2d(24, 6, 1),
        excite=nn.Conv2d(6, 24, 1),
        project=nn.Conv2d(24, 5, 1),
    )


@pytest.mark.parametrize("weights", [Weights(8), Weights(4), Weights(8, "tensor")])
def test_padding_changes_no_bit_and_stores_no_more_codes(weights, ship, path, monkeypatch):
    model = calibrated(_mobile_block(), X, Recipe(weights, placement=2))
    padded, codes = ship(model, X)(X[:1]), stored(path, onnx.TensorProto.INT8)
    assert _weight_shapes(path) == [(5, 32), (16, 32), (32, 1), (32, 4), (32, 16)]
    monkeypatch.setattr(alignment, "pad_channels", lambda model: None)
    assert torch.equal(padded, ship(model, X)(X[:1]))
    assert _weight_shapes(path) == [(5, 24), (6, 24), (24, 1), (24, 3), (24, 6)]
    assert codes == stored(path, onnx.TensorProto.INT8)


@pytest.mark.parametrize(
    "other_reader",
    [
        lambda net, x: x,
        lambda net, x: net.last(x.softmax(1)),
        lambda net, x: net.last(x * net.gate(x).sigmoid()),
        lambda net, x: net.last(x * net.gate.weight),
        lambda net, x: net.last(x) * x.shape[1],
    ],
)
def test_channels_that_something_else_would_notice_keep_their_values(other_reader, ship):
    def forward(net, x):
        x = net.first(x)
        return net.last(x), other_reader(net, x), net.gate(x)

    layers = {"first": nn.Conv2d(3, 6, 1), "last": nn.Conv2d(6, 2, 1), "gate": nn.Conv2d(6, 1, 1)}
    model = calibrated(Net(forward, **layers), X)
    assert_same(ship(model, X), model, X, tolerance=0.02)


def _between(function):
    layers = {"first": nn.Conv2d(3, 16, 1), "last": nn.Conv2d(16, 4, 1)}
    return Net(lambda net, x: net.last(function(net.first(x))), **layers)


def test_a_silu_is_one_kernel_that_other_runtimes_can_read(ship, path):
    model = calibrated(_between(F.silu), X, NEWER)
    file = ship(model, X)
    assert_lockstep(path, model, X)
    found = kernels(path)
    assert (found["QuickGelu"], found["DequantizeLinear"], found["QLinearConv"]) == (1, 2, 2)
    assert not any(each.on_integers for each in Timed(path, X, 1).kernels() if "Gelu" in each.name)
    plain = onnx.inliner.inline_local_functions(onnx.load(path))
    assert {node.domain for node in plain.graph.node} == {""}
    expected, step = file(X), 0.02 * file(X).abs().max()
    onnx.save(plain, inlined := path.with_name("inlined.onnx"))
    for each in (inlined, path):
        assert (torch.from_numpy(on_openvino.run(each, X)[0]) - expected).abs().max() < step


@pytest.mark.parametrize(("factors", "resizes"), [((2, 4), 0), ((3, 1.5), 1)])
def test_upsampling_by_repeating_codes(factors, resizes, ship, path):
    model = calibrated(_between(lambda x: F.interpolate(x, scale_factor=factors)), X)
    file = ship(model, X, dynamic_axes={"input_0": [0, 2, 3]})
    assert_same(file, model, X[:1, :, 2:, :4], tolerance=0.01)
    assert kernels(path)["Resize"] == resizes
    assert kernels(path).keys().isdisjoint(FLOAT_LAYERS)


def test_pooling_after_a_float_layer_stays_in_float(ship, path):
    recipe = Recipe(Weights(), Activations(), overrides={"first": None})
    model = calibrated(_between(nn.MaxPool2d(2)), X, recipe)
    assert_same(ship(model, X), model, X, tolerance=0.01)
    kernels(path)
    order = [node.op_type for node in onnx.load(path.with_name("optimised.onnx")).graph.node]
    assert order.index("MaxPool") < order.index("QuantizeLinear")


def test_a_softmax_over_channels_takes_large_and_masked_logits(ship, path):
    mask = torch.tensor([0, -torch.inf, 0]).view(3, 1, 1)
    model = calibrated(
        Net(lambda net, x: (net.conv(x), (x * 100 + mask).softmax(-3)), conv=nn.Conv2d(3, 2, 1)), X
    )
    torch.testing.assert_close(ship(model, X)(X)[1], model(X)[1])
    assert "Softmax" not in kernels(path)
