"""Each kind of file for TensorRT goes through NVIDIA's own parser and builder."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.targets.tensorrt import TensorRT
from tests.export.engines import build
from tests.export.helpers import Net, assert_lockstep, assert_same, calibrated, with_live_statistics

FP8 = Weights(format="fp8_e4m3")


def _convs():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 4, 1))


def _recurrent(kind, **options):
    return Net(lambda net, x: net.layer(x[:, 0])[0], layer=kind(32, 32, **options))


def _embedding():
    return Net(lambda net, x: net.table((x[:, 0, 0] > 0).long()), table=nn.Embedding(4, 32))


def _kinds():
    """Each takes an image of four channels that is 32 wide."""
    return {
        "int8": (_convs(), "int8"),
        "fp8": (_convs(), "fp8"),
        "six_bits": (_convs(), Recipe(Weights(6, "tensor"))),
        "weight_only": (_convs(), Recipe(activations=None)),
        "int4_only": (_convs(), "int4-weight-only"),
        "transposed": (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), "int8"),
        "linear": (nn.Linear(32, 8), "int8"),
        "w4a8": (nn.Linear(32, 8), "w4a8"),
        "int4_groups": (nn.Linear(32, 8), Recipe(Weights(4, "group", 16), None)),
        "dynamic": (nn.Linear(32, 8), Recipe(activations=Activations(dynamic=True))),
        "lstm": (_recurrent(nn.LSTM, bidirectional=True), "int8"),
        "gru": (_recurrent(nn.GRU), "int4-weight-only"),
        "rnn": (_recurrent(nn.RNN), "fp8"),
        "table": (_embedding(), Recipe(embeddings=Weights())),
    }


def _makers(graph):
    return {output: node.op_type for node in graph.node for output in node.output}


@pytest.mark.parametrize("float16", [pytest.param(False, marks=pytest.mark.slow), True])
def test_every_kind_of_layer_builds(float16, ship, path):
    kinds, x = _kinds(), torch.randn(2, 4, 5, 32)
    layers = nn.ModuleDict({name: layer for name, (layer, _) in kinds.items()})
    model = Net(lambda net, x: [layer(x) for layer in net.layers.values()], layers=layers)
    with_live_statistics(model, x)
    layers["int8"][1].weight.data[0] = 0  # a dead channel, whose scale float16 cannot hold
    overrides = {f"layers.{name}": recipe for name, (_, recipe) in kinds.items()}
    calibrated(model, x, Recipe(overrides=overrides), target="tensorrt")
    assert_same(ship(model, x, dynamic_axes={}, float16=float16), model, x, tolerance=0.1)
    onnx.checker.check_model(path, full_check=True)
    assert build(path, [x])
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {
        each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)
    }
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "MatMul"):
            assert _makers(graph)[node.input[1]] == "DequantizeLinear"
            assert (types[node.output[0]] == onnx.TensorProto.FLOAT16) == float16
    scales = (each for each in graph.initializer if "scale" in each.name)
    assert all(onnx.numpy_helper.to_array(each).min() > 0 for each in scales)


def _wide(net, x, mask):
    y = 1000 * net.first(x)
    y = y * (y.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
    fill = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    return net.last((y + fill).softmax(-1)).tanh()


def test_float16_leaves_what_it_cannot_hold_in_float32(ship, path):
    x, mask = torch.randn(3, 8), torch.ones(3, 8, dtype=torch.bool)
    model = Net(_wide, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    calibrated(model, (x, mask), target="tensorrt")
    file = ship(model, (x, mask), float16=True)
    assert build(path, [x, mask])
    assert_same(file, model, (x, torch.rand(3, 8) < 0.6), tolerance=0.02)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    in_half = {n.op_type for n in graph.node if types.get(n.output[0]) == onnx.TensorProto.FLOAT16}
    assert in_half >= {"Gemm", "Tanh"}
    assert in_half.isdisjoint({"Pow", "ReduceMean", "Where", "Add", "Softmax"})


def test_float16_is_refused_for_a_cpu(path):
    x = torch.randn(2, 4)
    with pytest.raises(ValueError, match="float16 is for a GPU"):
        qatsync.export(calibrated(nn.Linear(4, 4), x), x, path, float16=True)


def _linears(width=64):
    return nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 3))


REFUSED = [
    (_convs, "w4a8", "convolutions with weights of 4 bits"),
    (_convs, Recipe(Weights(4), Activations(4)), "4-bit activations"),
    (_convs, Recipe(activations=Activations(16)), "16-bit activations"),
    (_convs, Recipe(FP8), "layers that mix integers and FP8"),
    (_linears, Recipe(activations=Activations(format="fp8_e4m3")), "layers that mix"),
    (_linears, Recipe(overrides={"2": Recipe(Weights(4, "group"))}), "weights in groups"),
    (_linears, Recipe(Weights(4, "tensor")), "4-bit weights with one scale"),
    (lambda: _linears(7), "w4a8", "4-bit weights with an odd number"),
]


@pytest.mark.parametrize(("model", "recipe", "reason"), REFUSED)
def test_prepare_warns_of_what_export_refuses(model, recipe, reason, path):
    x = torch.randn(2, 4, 5, 32)
    with pytest.warns(UserWarning, match=f"export will refuse.*{reason}"):
        model = calibrated(model(), x, recipe, target="tensorrt")
    fix = r"as in (\d):.*Recipe\(overrides=\{'\1': 'int8'\}\)"
    with pytest.raises(ValueError, match=f"TensorRT has no {reason}.*{fix}"):
        qatsync.export(model, x, path)
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "recipe", "reason"), REFUSED)
def test_the_builder_would_refuse_those_too(model, recipe, reason, path, monkeypatch):
    monkeypatch.setattr(TensorRT, "cannot_ship", lambda *args: "")
    x = torch.randn(2, 4, 5, 32)
    qatsync.export(calibrated(model(), x, recipe, target="tensorrt"), x, path, dynamic_axes={})
    with pytest.raises(ValueError, match="TensorRT cannot"):
        build(path, [x])


def _bottleneck(placement):
    def forward(net, x):
        x = F.silu(net.stem(x))
        return x + F.silu(net.main(x))

    torch.manual_seed(0)
    main = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    model, x = Net(forward, stem=nn.Conv2d(4, 4, 1), main=main), torch.randn(2, 4, 5, 5)
    return calibrated(model, x, Recipe(placement=placement), target="tensorrt"), x


def test_the_skip_around_a_silu_is_quantized_if_the_recipe_asks(ship, path):
    (old, _), (model, x) = map(_bottleneck, (1, 2))
    ship(model, x)
    assert_lockstep(path, model, x)
    assert build(path, [x])
    graph = onnx.load(path).graph
    (add,) = [node for node in graph.node if node.op_type == "Add"]
    assert _makers(graph)[add.input[0]] == "DequantizeLinear"
    assert not torch.equal(old(x), model(x))
    with pytest.warns(UserWarning, match="trained with another recipe"):
        old.load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("function", "warning"),
    [
        (lambda y: y[y > 0], "NonZero"),
        (lambda y: F.interpolate(y, (3, 3), mode="bilinear", antialias=True), "antialiased"),
    ],
)
def test_export_warns_of_ops_that_the_parser_refuses(function, warning, path):
    model, x = (
        Net(lambda net, x: function(net.conv(x)), conv=nn.Conv2d(2, 2, 1)),
        torch.randn(1, 2, 6, 6),
    )
    with pytest.warns(UserWarning, match=warning):
        qatsync.export(calibrated(model, x, target="tensorrt"), x, path, dynamic_axes={})
    with pytest.raises(ValueError, match="TensorRT cannot"):
        build(path, [x])
