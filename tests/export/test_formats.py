"""Every recipe and number format."""

import itertools

import onnx
import onnxruntime
import pytest
import torch
from packaging.version import Version
from torch import nn

import qatsync
from qatsync import Activations, Recipe, Weights
from tests import models
from tests.export.helpers import (
    Net,
    assert_lockstep,
    assert_same,
    calibrated,
    call,
    kernels,
    plain_session,
    stored,
    with_live_statistics,
)

INT4, INT8 = onnx.TensorProto.INT4, onnx.TensorProto.INT8


def _side_by_side(recipes, build, x, **options):
    """One layer for each recipe, on the same input, so that one export checks them all."""
    layers = nn.ModuleList(build() for _ in recipes)
    model = Net(lambda net, x: [layer(x) for layer in net.layers], layers=layers)
    overrides = {f"layers.{place}": recipe for place, recipe in enumerate(recipes)}
    calibrated(with_live_statistics(model, x), x, Recipe(overrides=overrides), **options)
    if hasattr(model, "qatsync_clips"):
        model.qatsync_clips.uniform_(0.4, 1.0)
    return model


def _conv():
    return nn.Sequential(nn.Conv2d(8, 6, 3), nn.BatchNorm2d(6), nn.ReLU())


_LAYERS = {
    "rows": (lambda: nn.Linear(64, 6), (9, 64)),
    "tokens": (lambda: nn.Linear(64, 6), (3, 5, 64)),
    "conv": (_conv, (3, 8, 6, 6)),
}


@pytest.mark.parametrize(
    "activations", [Activations(), pytest.param(None, marks=pytest.mark.long)], ids=["a8", "float"]
)
@pytest.mark.parametrize("layer", _LAYERS)
def test_weight_formats(layer, activations, ship, path):
    build, shape = _LAYERS[layer]
    grains = ("tensor", "channel") if layer == "conv" else ("tensor", "channel", "group")
    formats = zip(itertools.product(range(2, 9), grains), itertools.cycle([0, 0, 1, 1]))
    recipes = [Recipe(Weights(b, per, 16, bool(on)), activations) for (b, per), on in formats]
    x = torch.randn(shape)
    model = _side_by_side(recipes, build, x)
    ship(model, x, dynamic_axes={})
    assert_lockstep(path, model, x, 2e-3 if activations else 1e-5)


@pytest.mark.parametrize("layer", ["tokens", "conv"])
def test_static_activation_formats(layer, ship, path):
    build, shape = _LAYERS[layer]
    formats = itertools.product((4, 8), (4, 8, 16))
    recipes = [Recipe(Weights(w), Activations(a, learned=w == 4)) for w, a in formats]
    x = torch.randn(shape)
    model = _side_by_side(recipes, build, x)
    ship(model, x, dynamic_axes={})
    assert_lockstep(path, model, 2 * x)


@pytest.mark.parametrize(
    ("layer", "target"), [("tokens", "onnxruntime"), ("conv", "onnxruntime"), ("rows", "tensorrt")]
)
def test_dynamic_activations_take_their_ranges_from_the_input(layer, target, ship):
    build, shape = _LAYERS[layer]
    recipes = [Recipe(Weights(4, "group"), Activations(a, dynamic=True)) for a in (4, 8, 16)]
    model = _side_by_side(recipes, build, torch.randn(shape), target=target)
    file = ship(model, torch.randn(shape))
    x = torch.randn(4, *shape[1:])
    x[0], x[1], x[2] = 0, 100 * x[1], x[2].abs()
    for row in (x, x[:1], x[2:]):
        assert_same(file, model, row, tolerance=1e-5)


@pytest.mark.parametrize(("recipe", "on_integers"), [("w4a8", 2), ("w4a4", 1)])
def test_four_bit_recipes_store_int4(recipe, on_integers, ship, path):
    x = torch.randn(4, 3, 8, 8)
    model = calibrated(with_live_statistics(models.Residual(16), x), x, recipe)
    for _ in range(3):
        models.step(model.train(), x)
    ship(model.eval(), x)
    assert_lockstep(path, model, x)
    assert stored(path, INT4) >= model.conv.weight.numel() > stored(path, INT8)
    found = kernels(path)
    assert (found["QLinearConv"], found["QGemm"]) == (on_integers, 1)


def test_a_llama_runs_as_packed_int4(ship, path):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    tokens = torch.randint(96, (2, 7))
    model = calibrated(transformers.LlamaForCausalLM(config), tokens, "int4-weight-only")
    file = ship(model, tokens)
    assert_same(file, model, torch.randint(96, (3, 12)), tolerance=1e-4)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    assert kernels(path)["MatMulNBits"] == len(layers)
    packed = [each for each in onnx.load(path).graph.initializer if each.data_type == INT4]
    assert sum(len(each.raw_data) for each in packed) == sum(m.weight.numel() for m in layers) / 2


@pytest.mark.parametrize("shape", [(4, 32), (2, 4, 32)])
@pytest.mark.parametrize(("others", "packed"), [(Activations(), 0), (None, 2)])
def test_an_8_bit_layer_with_a_float_input_stays_packed_only_among_its_like(
    others, packed, shape, ship, path
):
    x = torch.randn(shape)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
    recipe = Recipe(activations=others, overrides={"2": Recipe(activations=None)})
    assert_same(ship(calibrated(model, x, recipe), x), model, x)
    assert kernels(path)["MatMulNBits"] == packed
    assert stored(path, INT8) >= 2 * 32 * 32


def test_a_layer_that_runs_twice_is_stored_once(ship, path):
    x = torch.randn(4, 32)
    model = Net(lambda net, x: net.layer(net.layer(x).tanh()), layer=nn.Linear(32, 32))
    ship(calibrated(model, x), x)
    assert_lockstep(path, model, x)
    assert stored(path, INT8) == 32 * 32 + 2 * 32  # and a zero point for each channel and use
    assert kernels(path)["QGemm"] == 2


def test_a_layer_kept_in_float_is_not_rounded_by_the_runtime(ship, path):
    x = torch.randn(4, 3, 8, 8)
    layers = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3)))
    model = calibrated(layers, x, Recipe(overrides={"1": None}))
    ship(model, x)
    assert_lockstep(path, model, x)
    found = kernels(path)
    assert (found["QLinearConv"], found["Conv"]) == (2, 1)


def test_computed_weights_are_stored_as_integers(ship, path):
    x = torch.randn(4, 3, 8)
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 32, 3))
    model = calibrated(nn.Sequential(conv, nn.ReLU(), nn.ConvTranspose1d(32, 4, 3, groups=2)), x)
    ship(model, x)
    assert_lockstep(path, model, torch.randn(2, 3, 13))
    assert stored(path, INT8) >= 32 * 3 * 3 + 32 * 2 * 3


def test_several_prepared_models_in_one(ship):
    x = torch.randn(4, 8)
    first = calibrated(nn.Linear(8, 8), x)
    model = nn.Sequential(first, nn.Tanh(), calibrated(nn.Linear(8, 4), call(first, x), "w4a8"))
    file = ship(model, x)
    assert_same(file, model, x)
    with qatsync.disabled(model):
        assert models.relative_error(file(x), model(x)) > 0.01


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_groups_fold_a_batch_norm_with_negative_weights(target, ship, path):
    x = torch.randn(9, 64)
    model = with_live_statistics(nn.Sequential(nn.Linear(64, 6), nn.BatchNorm1d(6)), x)
    model[1].weight.data = torch.tensor([-2.0, -1.0, 0.0, 0.5, 1.0, -0.1])
    file = ship(calibrated(model, x, "int4-weight-only", target=target), x)
    assert_same(file, model, x, tolerance=1e-5)
    (scales,) = [each for each in onnx.load(path).graph.initializer if "weight_scale" in each.name]
    assert (onnx.numpy_helper.to_array(scales).min() > 0) == (target == "tensorrt")


@pytest.mark.parametrize(
    "target", ["onnxruntime", "tensorrt", pytest.param("onnxruntime-vnni", marks=pytest.mark.slow)]
)
@pytest.mark.skipif(
    Version(onnxruntime.__version__) < Version("1.32"), reason="it fuses FP8 into QLinearConv"
)
def test_fp8_ships_as_q_and_dq(target, ship, path):
    convs = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1)]
    model = nn.Sequential(*convs, nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.randn(4, 3, 8, 8)
    ship(calibrated(with_live_statistics(model, x), x, "fp8", target=target), x, dynamic_axes={})
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    makers = {node.output[0]: node.op_type for node in graph.node}
    layers = [node for node in graph.node if node.op_type in ("Conv", "MatMul")]
    assert [makers[name] for node in layers for name in node.input[:2]] == ["DequantizeLinear"] * 8
    assert stored(path, onnx.TensorProto.FLOAT8E4M3FN) >= 108 + 16 + 24 + 16
    assert_lockstep(path, model, 1.5 * x)
    (plain,) = plain_session(path).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(plain), qatsync.load(path)(x))


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_embeddings_stay_integers_until_they_are_read(target, ship, path):
    formats = {
        "rows": Weights(),
        "whole": Weights(8, "tensor"),
        "groups": Weights(4, "group", 16),
        "fp8": Weights(format="fp8_e4m3"),
    }
    tables = {name: nn.Embedding(50, 32) for name in formats}
    model = Net(lambda net, ids: [getattr(net, name)(ids) for name in formats], **tables)
    overrides = {name: Recipe(embeddings=each) for name, each in formats.items()}
    qatsync.prepare(
        model.eval(), torch.randint(50, (2, 5)), Recipe(overrides=overrides), target=target
    )
    file, ids = ship(model, torch.randint(50, (2, 5))), torch.randint(50, (3, 20))
    assert all(map(torch.equal, file(ids), model(ids)))
    assert stored(path, onnx.TensorProto.FLOAT) < 50 * 32
    if target == "onnxruntime":  # FP8, which Gather does not take, is expanded on loading
        assert kernels(path)["Gather"] >= 4
        assert stored(path.with_name("optimised.onnx"), onnx.TensorProto.FLOAT) < 2 * 50 * 32
