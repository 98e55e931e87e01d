"""Seeded properties: the arithmetic is ONNX's, and any small network ships as it was trained."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from qatsync.formats import reference
from qatsync.formats.specs import Activations, Weights
from qatsync.targets import TARGETS
from tests import models
from tests.export.helpers import assert_lockstep, calibrated, with_live_statistics
from tests.export.networks import random_layers

ONNX_TARGETS = [name for name, target in TARGETS.items() if target.exporter == "onnx"]


def _round_trip(x, scale, zero_point, **attributes):
    """QuantizeLinear and then DequantizeLinear, on ONNX Runtime."""
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], **attributes),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["y"], **attributes),
    ]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)] for name in "xy"]
    constants = map(numpy_helper.from_array, (scale.numpy(), zero_point), ("scale", "zero"))
    graph = helper.make_graph(nodes, "round trip", *ends, list(constants))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_activations_round_exactly_as_quantize_linear(target, bits):
    grid = TARGETS[target].activation_format(Activations(bits), 1)
    dtype = helper.tensor_dtype_to_np_dtype(
        getattr(onnx.TensorProto, f"{'INT' if grid.symmetric else 'UINT'}{bits}")
    )
    for _ in range(40):
        span = (torch.randn(2) * 10 ** torch.empty(()).uniform_(-8, 8)).sort().values
        scale, zero_point, _ = reference.scale_and_zero_point(span, grid)
        ties = (torch.randint(-(2**bits), 2**bits, (200,)) + 0.5) * scale
        near = [torch.nextafter(ties, ties * side) for side in (0, 2)]
        x = torch.cat([ties, *near, span, 3 * span.abs().max() * torch.randn(200), torch.zeros(1)])
        expected = _round_trip(x, scale, np.array(int(zero_point), dtype))
        assert torch.equal(reference.fake_quantize(x, span, grid), expected)


@pytest.mark.parametrize("per", ["tensor", "channel", "group"])
def test_weights_round_exactly_as_quantize_linear(per):
    rng = random.Random(0)
    for _ in range(40):
        axis, target = rng.randrange(2), TARGETS[rng.choice(ONNX_TARGETS)]
        weight = torch.randn(32, 48) * 10 ** rng.uniform(-8, 4)
        grid = target.weight_format(Weights(rng.randint(2, 8), per, 16), axis, weight.shape)
        scale = reference.quantize_weight(weight, grid)[1].squeeze()
        attributes = {"axis": 1 - axis, "block_size": 16} if per == "group" else {"axis": axis}
        expected = _round_trip(weight, scale, np.zeros(scale.shape, np.int8), **attributes)
        assert torch.equal(reference.fake_quantize_weight(weight, grid), expected)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(80)]
)
def test_random_networks(seed, ship, path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(
        *random_layers(rng), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    )
    x = torch.randn(4, 3, 8, 8)
    recipe = rng.choice(["int8", "int8", "int8", "w4a8", "w4a4", "int4-weight-only"])
    target = rng.choice(["onnxruntime", *ONNX_TARGETS])
    recipe = "int8" if target == "tensorrt" else recipe  # it has no 4-bit convolution
    calibrated(with_live_statistics(model, x), x, recipe, target=target)
    models.step(model.train(), x, lr=1e-3)
    ship(model.eval(), x[:2], may_be_slow=True)
    assert_lockstep(path, model, 1.5 * torch.randn(3, 3, 8, 8))
