import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from tests.model.helpers import (
    Net,
    assert_same,
    calibrated,
    conv,
    count_ops,
    gradients,
    images,
    in_float,
    sites,
    trained_norm,
)
from tests.models import relative_error, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")
WEIGHTS_ONLY = qatsync.Recipe(activations=None)


def with_rounded_weights(model):
    """What folding must equal: the float model, with each layer's weight rounded."""
    rounded = copy.deepcopy(model)
    for layer in rounded.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.ConvTranspose2d):
            weight = layer.weight.data
            weight = weight.transpose(0, 1) if isinstance(layer, nn.ConvTranspose2d) else weight
            scale = weight.abs().amax(list(range(1, weight.dim())), keepdim=True) / 64
            weight.copy_((weight / scale).round() * scale)
    return rounded


def pair(forward=lambda m, x: m.norm(m.conv(x)), **parts):
    return Net(forward, **{"conv": conv(), "norm": trained_norm(), **parts})


def overwritten_input(m, x):
    x = x.clone()
    y = m.conv(x)
    x.zero_()
    return m.norm(y)


def without_gradients(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return m.norm(y)


def stored(m, x):
    m.features = m.conv(x)
    return m.norm(m.features)


def aliased():
    model = pair(lambda m, x: m.both(x))
    model.both = nn.Sequential(model.conv, model.norm)
    return model


def timm_pair():
    from timm.layers import BatchNormAct2d

    return pair(norm=trained_norm(kind=BatchNormAct2d))


# Each with the number of batch norms that are left when they are frozen.
CASES = {
    "plain": (pair, 0),
    "no bias, no affine": (lambda: pair(conv=conv(bias=False), norm=trained_norm(affine=False)), 0),
    "depthwise": (lambda: pair(conv=nn.Conv2d(3, 3, 3, groups=3)), 0),
    "its own eps": (lambda: pair(norm=trained_norm(eps=0.5, momentum=0.7)), 0),
    "cumulative": (lambda: pair(norm=trained_norm(momentum=None)), 0),
    "SyncBatchNorm": (lambda: pair(norm=trained_norm(kind=nn.SyncBatchNorm)), 0),
    "timm's": (timm_pair, 0),
    "under two names": (aliased, 0),
    "nested": (lambda: pair(conv=nn.Sequential(conv()), norm=nn.Sequential(trained_norm())), 0),
    "two norms": (
        lambda: pair(lambda m, x: m.norm(m.conv(x)) * m.other(m.conv(-x)), other=trained_norm()),
        0,
    ),
    "linear": (
        lambda: pair(
            lambda m, x: m.norm(m.conv(x.flatten(1))),
            conv=nn.Linear(108, 3),
            norm=trained_norm(kind=nn.BatchNorm1d),
        ),
        0,
    ),
    "linear on another axis": (lambda: pair(conv=nn.Linear(6, 6)), 1),
    "also added": (lambda: pair(lambda m, x: m.norm(y := m.conv(x)) + y), 1),
    "also read by another op": (lambda: pair(lambda m, x: m.norm(y := m.conv(x)) - y.tanh()), 1),
    "norm first": (lambda: pair(lambda m, x: m.conv(m.norm(x))), 1),
    "relu between": (lambda: pair(lambda m, x: m.norm(m.conv(x).relu_())), 1),
    "channels flipped": (lambda: pair(lambda m, x: m.norm(m.conv(x).flip(1))), 1),
    "transposed": (lambda: pair(conv=nn.ConvTranspose2d(3, 3, 2)), 1),
    "batch statistics": (lambda: pair(norm=nn.BatchNorm2d(3, track_running_stats=False)), 1),
    "stored": (lambda: pair(stored), 1),
    "without gradients": (lambda: pair(without_gradients), 1),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_statistics_are_exact(name, frozen):
    build, norms_left = CASES[name]
    model, x = build().double(), images(dtype=torch.float64)
    expected = with_rounded_weights(model).train(not frozen)
    qatsync.prepare(model, x, WEIGHTS_ONLY)
    qatsync.freeze(model, batch_norm=frozen)
    outputs = [model(x), expected(x)]
    torch.testing.assert_close(*outputs, rtol=1e-12, atol=1e-12)
    for output in outputs:
        output.sin().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(expected), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.norm.state_dict(), expected.norm.state_dict())
    if frozen:
        assert count_ops("batch_norm", model, x) == norms_left


@pytest.mark.parametrize("frozen", [False, True])
def test_a_gamma_of_zero_or_below(frozen):
    model, x = pair(), images()
    model.norm.weight.data = torch.tensor([0.0, -2.0, 1.0])
    qatsync.freeze(qatsync.prepare(model, x), ranges=False, batch_norm=frozen)
    twin = copy.deepcopy(model)
    assert step(model, x) == pytest.approx(step_in_float(twin, x), rel=0.02)
    torch.testing.assert_close(model.norm.weight.grad, twin.norm.weight.grad, rtol=0.05, atol=0.02)
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


def step_in_float(model, x):
    with qatsync.disabled(model):
        return step(model, x)


def test_an_input_that_is_overwritten_before_the_norm_runs():
    model, x = pair(overwritten_input).eval(), images()
    expected = with_rounded_weights(model)(x)
    torch.testing.assert_close(qatsync.prepare(model, x, WEIGHTS_ONLY)(x), expected)


@pytest.mark.parametrize(
    "read", [lambda y: y, lambda y: torch.cat([y, y]), lambda y: F.relu(input=y), torch.tanh]
)
def test_an_unforeseen_reader_gets_the_layer_output(read):
    def forward(m, x, also=False):
        y = m.conv(x)
        return (read(y) if also else None), m.norm(y)

    model, x = pair(forward).eval(), images()
    expected = with_rounded_weights(model)(x, True)
    torch.testing.assert_close(qatsync.prepare(model, x, WEIGHTS_ONLY)(x, True), expected)


def test_a_norm_that_leaves_autocast():
    def forward(m, x):
        y = m.conv(x)
        with torch.autocast("cpu", enabled=False):
            return m.norm(y.float())

    model, x = calibrated(pair(forward), images()).eval(), images().bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(model(x), in_float(model, x)) < 0.1


def test_converting_to_sync_batch_norm_afterwards_keeps_sites_and_freezing():
    model, x = calibrated(pair(), images()), images()
    qatsync.freeze(model)
    expected, names = model(x), sites(model)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).train()
    assert isinstance(model.norm, nn.SyncBatchNorm)
    assert sites(model) == names
    assert_same(model(x), expected)


def test_a_functional_batch_norm_freezes_too():
    def forward(m, x):
        norm = m.norm
        return F.batch_norm(m.conv(x), norm.running_mean, norm.running_var, training=m.training)

    model, x = calibrated(pair(forward), images()), images()
    qatsync.freeze(model)
    mean = model.norm.running_mean.clone()
    assert_same(model.train()(x), model.eval()(x))
    assert_same(model.norm.running_mean, mean)
