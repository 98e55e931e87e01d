"""Which convolutions are chosen to compute in float, by the rules of ONNX Runtime."""

import pytest
import torch
from torch import nn
from torchvision import models

import qatsync
from qatsync.algorithms.speed import for_speed, lost_speed
from tests.export.helpers import Net, assert_lockstep, calibrated, kernels


def _chain(*layers):
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))


def _in_float(model, *shape, **options):
    qatsync.prepare(model.eval(), torch.randn(1, *shape), **options)
    return for_speed(model._qatsync.plan, float_if_faster=True)[1]


def test_thin_groups():
    model = _chain(
        nn.Conv2d(3, 128, 3),
        nn.Conv2d(128, 128, 3),
        nn.Conv2d(128, 128, 3, groups=32),
        nn.Conv2d(128, 128, 3, groups=4),
        nn.Conv2d(128, 128, 3, groups=128),
        nn.Conv2d(128, 128, 1),
    )
    assert _in_float(model, 3, 14, 14) == ["4"]


@pytest.mark.parametrize(
    ("kind", "outputs", "window", "is_slow"),
    [
        (nn.Conv2d, 16, 3, True),
        (nn.Conv2d, 32, 3, False),
        (nn.Conv3d, 32, 3, True),
        (nn.Conv2d, 16, 16, False),
    ],
)
def test_narrow_stems_and_those_of_videos(kind, outputs, window, is_slow):
    model = _chain(kind(3, outputs, window), kind(outputs, 256, 3))
    shape = [window + 4] * (3 if kind is nn.Conv3d else 2)
    assert _in_float(model, 3, *shape) == (["0"] if is_slow else [])


def test_a_slow_layer_between_integer_ones_runs_in_float(ship, path):
    model = _chain(*(nn.Conv2d(64, 64, 3, 1, 1, groups=groups) for groups in (1, 16, 1)))
    x = torch.randn(1, 64, 6, 6)
    recipe, _ = for_speed(qatsync.prepare(model, x)._qatsync.plan, float_if_faster=True)
    ship(calibrated(qatsync.unprepare(model), x, recipe), x)
    assert_lockstep(path, model, x)
    assert (kernels(path)["QLinearConv"], kernels(path)["Conv"]) == (2, 1)


def test_layers_too_thin_to_pay_for_their_conversions():
    thin = _chain(*(nn.Conv2d(inputs, 16, 3, 2, 1) for inputs in (3, 16, 16)))
    assert _in_float(thin, 3, 32, 32) == ["0", "2", "4"]
    deep = _chain(*(nn.Conv2d(inputs, 16, 3, 1, 1) for inputs in (3, 16, 16, 16)))
    assert _in_float(deep, 3, 32, 32) == []


def test_mobile_networks_lose_at_most_their_first_layers():
    assert _in_float(models.mobilenet_v2(), 3, 32, 32) == []
    slow = _in_float(models.mobilenet_v3_large(), 3, 32, 32)
    assert slow == ["features.0.0", "features.1.block.0.0", "features.1.block.1.0"]


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_depthwise_layers_whose_channels_cannot_be_padded(is_concatenated):
    def forward(net, x):
        x = net.wide(x)
        y = net.depthwise(x)
        return net.last(torch.cat([x, y], 1) if is_concatenated else y)

    depthwise, last = nn.Conv2d(36, 36, 7, 1, 3, groups=36), nn.Conv2d(36 << is_concatenated, 64, 3)
    model = Net(forward, wide=nn.Conv2d(64, 36, 3), depthwise=depthwise, last=last)
    assert _in_float(model, 64, 12, 12) == ["depthwise"] * is_concatenated


@pytest.mark.parametrize("options", [{"target": "tensorrt"}, {"recipe": "int4-weight-only"}])
def test_the_rules_are_for_onnx_runtimes_integer_kernels(options):
    assert _in_float(_chain(nn.Conv2d(3, 8, 3)), 3, 8, 8, **options) == []


def _thin_cnn():
    return _chain(*(nn.Conv2d(inputs, 16, 3, 2, 1) for inputs in (3, 16, 16)))


@pytest.mark.filterwarnings("error:.*no faster than float")
def test_export_warns_of_a_slow_file_until_it_is_tuned(ship):
    images = torch.rand(5, 3, 256, 256).split(1)
    model = calibrated(_thin_cnn(), images[0])
    ship(model, images[0], warns=["faster with float activations: 0, 2, 4."])
    qatsync.benchmark(model, images[0], seconds=0.01)
    with qatsync.disabled(model):
        ship(model, images[0])
    qatsync.tune(model, images, float_if_faster=False)
    assert lost_speed(model) == []


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (_thin_cnn, 32),
        (models.mobilenet_v3_large, 224),
        (lambda: nn.Sequential(_thin_cnn(), nn.Linear(32, 4096)), 256),
    ],
)
def test_no_warning_if_the_loss_is_tiny_or_other_layers_make_up_for_it(build, size):
    assert lost_speed(qatsync.prepare(build().eval(), torch.rand(1, 3, size, size))) == []
