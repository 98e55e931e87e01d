"""Every promised kind of model, from one training step to ONNX Runtime."""

import onnx
import pytest
import torch
from torch import nn

import qatsync
from qatsync._examples import as_call
from tests import models
from tests.export.helpers import (
    FLOAT_LAYERS,
    assert_lockstep,
    assert_same,
    calibrated,
    call,
    kernels,
    stored,
    with_live_statistics,
)
from tests.models import KINDS


def _trained(kind, model):
    example = kind.example(4)
    calibrated(with_live_statistics(model, example), example)
    args, kwargs = as_call(example)
    models.step(model.train(), *args, lr=1e-4, **kwargs)
    return model.eval()


def _short_efficientnet():
    model = KINDS["tf_efficientnet"].build()
    model.blocks = model.blocks[:2]
    model.conv_head = nn.Conv2d(24, model.conv_head.out_channels, 1, bias=False)
    return model


def _short_mobilenet_v3():
    model = KINDS["mobilenet_v3"].build()
    model.features = model.features[:6]
    model.classifier[0] = nn.Linear(model.features[-1].out_channels, 512)
    return model


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("mobilenet_v2", None),
        _slow("mobilenet_v3", _short_mobilenet_v3),
        ("tf_efficientnet", _short_efficientnet),
        ("vit", None),
        _slow("mobilenet_v3", None),
        _slow("tf_efficientnet", None),
    ],
)
def test_image_models(name, build, ship, path):
    kind = KINDS[name]
    model = _trained(kind, (build or kind.build)())
    file = ship(model, kind.example(1))
    assert file.session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    assert_lockstep(path, model, kind.example(3))
    found = kernels(path)
    assert found["QLinearConv"] == sum(isinstance(m, nn.Conv2d) for m in model.modules())
    assert not found.keys() & {*FLOAT_LAYERS, "BatchNormalization"}


@pytest.mark.parametrize(
    ("name", "layers"), [("bert", 14), ("gpt2", 9), ("encoder_layer", 4), ("attention", 2)]
)
def test_transformers(name, layers, ship, path):
    kind = KINDS[name]
    model = _trained(kind, kind.build())
    ship(model, kind.example(1), warns=["which the file leaves out"] * (name == "gpt2"))
    for batch, size in ((3, 2), (1, 1)):
        assert_lockstep(path, model, kind.example(batch, size))
    found = kernels(path)
    assert found["MatMulIntegerToFloat"] + found["QGemm"] + found["QLinearMatMul"] == layers


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_packed_sequences(name, ship, path):
    kind = KINDS[name]
    model = _trained(kind, kind.build())
    ship(model, kind.example(2))
    assert_lockstep(path, model, kind.example(5, 3))
    assert_lockstep(path, model, (torch.randn(3, 9, 6), torch.tensor([2, 7, 1])))
    assert kernels(path)[name.upper()] == 2
    weights = sum(p.numel() for p in model.parameters() if p.dim() == 2)
    assert stored(path, onnx.TensorProto.INT8) >= weights
    assert stored(path, onnx.TensorProto.FLOAT) < weights / 5


def test_a_dynamic_network_keeps_both_branches(ship, path):
    x = torch.randn(4, 2, 8) + 2
    model = calibrated(models.Dynamic(), x, more_examples=[-x])
    file = ship(model, x[:1, :1])
    for example in (x, -x, -x[:3, :1]):
        assert_same(file, model, example)
    assert kernels(path)["MatMulIntegerToFloat"] == 4  # each branch, and the head after each


@pytest.mark.slow
def test_generating_with_the_file_gives_the_models_tokens(ship):
    kind = KINDS["gpt2"]
    model = calibrated(kind.build(), kind.example(4), "int4-weight-only")
    tokens = torch.randint(1, 100, (2, 3))
    expected = model.generate(tokens, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    file = ship(model, {"input_ids": tokens, "use_cache": False})
    for _ in range(6):
        following = 1 + file(tokens).logits[:, -1:, 1:].argmax(-1)  # token 0 ends the text
        tokens = torch.cat([tokens, following], dim=1)
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("name", ["encoder_layer", _slow("mobilenet_v2"), _slow("lstm")])
def test_disabled_exports_the_float_model(name, ship, path):
    kind = KINDS[name]
    model = _trained(kind, kind.build())
    with qatsync.disabled(model):
        file = ship(model, kind.example(2))
        assert_same(file, model, kind.example(3), tolerance=1e-4)
    assert stored(path, onnx.TensorProto.INT8) == 0
    example = kind.example(3)
    assert models.relative_error(call(file, example), call(model, example)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4"])
@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("torchvision", name) for name in ("resnet18", "mobilenet_v2", "efficientnet_b0")),
        *(("timm", name) for name in ("resnet18", "mobilenetv2_100", "efficientnet_b0")),
    ],
)
def test_full_size_networks(library, name, recipe, ship, path):
    x = torch.randn(8, 3, 32, 32)
    model = with_live_statistics(getattr(models, f"_{library}")(name), x)
    ship(calibrated(model, x, recipe), x[:1])
    assert_lockstep(path, model, x)
    layers = sum(isinstance(m, nn.Conv2d) for m in model.modules())
    found = kernels(path)
    # With 4 bits, a depthwise convolution before a SiLU has a float output, and so a float kernel.
    in_float = 16 if (recipe, name) == ("w4a4", "efficientnet_b0") else 0
    assert found["QLinearConv"] + found["MatMulIntegerToFloat"] == layers - in_float
