"""What each runtime makes of the file."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from tests import models
from tests.export import on_openvino
from tests.export.helpers import (
    Net,
    assert_lockstep,
    calibrated,
    call,
    kernels,
    plain_session,
    with_live_statistics,
)


def _block(net, x):
    """An EfficientNet block, and a concatenation."""
    x = nn.functional.max_pool2d(net.stem(x), 2)
    y = net.depthwise(x)
    y = y * net.excite(nn.functional.adaptive_avg_pool2d(y, 1)).sigmoid()
    y = torch.cat([x + net.project(y), x], dim=1)
    return net.head(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))


def _cnn(target):
    model = Net(
        _block,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6()),
        depthwise=nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU()),
        excite=nn.Conv2d(8, 8, 1),
        project=nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
        head=nn.Linear(16, 10),
    )
    x = torch.randn(8, 3, 10, 10)
    return calibrated(with_live_statistics(model, x), x, target=target), x


def _weight_codes(path):
    tensors = onnx.load(path).graph.initializer
    return [numpy_helper.to_array(each) for each in tensors if "weight_codes" in each.name]


@pytest.mark.parametrize(("target", "top"), [("onnxruntime", 64), ("onnxruntime-vnni", 127)])
def test_onnx_runtime_stays_on_integers_from_end_to_end(target, top, ship, path):
    model, x = _cnn(target)
    ship(model, x)
    assert_lockstep(path, model, x)
    found = kernels(path)
    assert {op: count for op, count in found.items() if op.startswith("Q")} == {
        "QuantizeLinear": 1,
        "QLinearConv": 4,
        "QLinearSigmoid": 2,
        "QLinearMul": 2,
        "QLinearAdd": 1,
        "QLinearConcat": 1,
        "QLinearGlobalAveragePool": 2,
        "QGemm": 1,
    }
    assert "DequantizeLinear" not in found
    assert {np.abs(codes).max() for codes in _weight_codes(path)} == {top}


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-vnni"])
def test_the_top_codes_do_not_saturate(target, ship, path):
    layers = {"linear": nn.Linear(8, 4, bias=False), "conv": nn.Conv1d(8, 4, 1, bias=False)}
    model = Net(lambda net, x: (net.linear(x), net.conv(x[..., None])), **layers)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    x = torch.ones(2, 8)
    file = ship(calibrated(model, x, target=target), x)
    # Full 8-bit weights need VNNI or load's session options. The default target needs neither.
    session = plain_session(path) if target == "onnxruntime" else file.session
    for output in session.run(None, {"input_0": x.numpy()}):
        np.testing.assert_allclose(output, 8, rtol=1e-5)
    assert kernels(path).keys() >= {"QGemm", "QLinearConv"}


def test_openvino_runs_the_default_target_on_integers(ship, path):
    model, x = _cnn("onnxruntime")
    ship(model, x)
    output, ops = on_openvino.run(path, x)
    assert models.relative_error(torch.from_numpy(output), call(model, x)) < 0.01
    layers = [precision for kind, precision in ops if kind in ("Convolution", "FullyConnected")]
    assert len(layers) >= 4
    assert set(layers) <= {"u8", "i8"}


def test_the_tensorrt_graph_follows_its_rules(ship, path):
    x = torch.randn(4, 3, 8, 8)
    model = calibrated(with_live_statistics(models.Residual(), x), x, target="tensorrt")
    ship(model, x)
    assert_lockstep(path, model, x)
    graph = onnx.load(path).graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    makers = {output: node.op_type for node in graph.node for output in node.output}
    made_by = {}
    for node in graph.node:
        assert node.domain == ""
        made_by.setdefault(node.op_type, []).append([makers.get(name) for name in node.input])
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert zero_point.dtype == np.int8
            assert not zero_point.any()
            assert (scale > 0).all()
            assert scale.ndim == (node.input[0] in constants)  # only weights are per channel
        if node.op_type in ("Conv", "Gemm"):
            assert constants[node.input[2]].dtype == np.float32
    assert made_by["Conv"] + made_by["Gemm"] == [["DequantizeLinear"] * 2 + [None]] * 3
    assert made_by["Add"] == [["Conv", "DequantizeLinear"]]
