import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import qatsync
from tests.model.helpers import Net, conv, gradients, images, sites
from tests.models import KINDS, Residual, step

pytestmark = pytest.mark.filterwarnings("error:qatsync", "ignore:None of the inputs")


def module(m, x, run):
    return run(m.block, m.first(x))


def closure(m, x, run):
    y = m.first(x) + x
    y = run(lambda y: m.second(F.relu(10 * y + y)) + y, y)
    return m.block(y + x)


def functional_layer(m, x, run):
    y = F.conv2d(x, m.first.weight, m.first.bias)
    return m.block(run(lambda y: F.conv2d(100 * y, m.second.weight), y))


def nested(m, x, run):
    return m.block(run(lambda y: run(lambda z: m.second(z + z), y + y) + y, m.first(x)))


def shared_module(m, x, run):
    return m.block(run(m.second, 100 * run(m.second, m.first(x))))


def shared_activation(m, x, run):
    y = m.second(run(m.relu, m.first(x)))
    return m.block(run(m.relu, 100 * y))


def norm_outside(m, x, run):
    return m.block(m.norm(run(m.second, m.first(x))))


def norm_inside(m, x, run):
    return m.block(run(m.norm, m.first(x)))


FORWARDS = [
    module,
    closure,
    functional_layer,
    nested,
    shared_module,
    shared_activation,
    norm_outside,
    norm_inside,
]


def build(forward):
    parts = {"first": conv(), "second": conv(), "norm": nn.BatchNorm2d(3, momentum=None)}
    return Net(
        lambda m, x: forward(m, x, m.run), block=Residual(), relu=nn.ReLU(), **parts
    ).double()


def assert_same_training(model, twin, call=step):
    for size in 1, 2:
        x = size * images(dtype=torch.float64)
        assert call(model, x) == pytest.approx(step(twin, x), rel=1e-9)
        torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("turned_on", ["before prepare", "after prepare"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward", FORWARDS)
def test_same_gradients_and_statistics_as_without(forward, reentrant, frozen, turned_on):
    twin, x = build(forward), images(dtype=torch.float64)
    twin.run = lambda function, x: function(x)
    model, checkpointed = copy.deepcopy(twin), partial(checkpoint, use_reentrant=reentrant)
    if turned_on == "before prepare":
        model.run = checkpointed
    for each in model, twin:
        qatsync.freeze(qatsync.prepare(each, x), ranges=False, batch_norm=frozen)
    model.run = checkpointed
    assert sites(model) == sites(twin)
    if forward is norm_inside and reentrant and frozen and turned_on == "after prepare":
        with pytest.raises(RuntimeError, match="first:conv went into a reentrant checkpoint"):
            model(x)
    else:
        assert_same_training(model, twin)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("segments", [0, 3])
def test_checkpoints_opened_outside_the_model(segments, reentrant, frozen):
    layers = conv(), nn.BatchNorm2d(3), nn.ReLU(), conv(), nn.BatchNorm2d(3), Residual()
    twin = qatsync.prepare(nn.Sequential(*layers).double(), images(dtype=torch.float64))
    qatsync.freeze(twin, ranges=False, batch_norm=frozen)

    def forward(m, x):
        x = x.clone().requires_grad_()
        if segments:
            return checkpoint_sequential(m.net, segments, x, use_reentrant=reentrant)
        return checkpoint(m.net, x, use_reentrant=reentrant)

    assert_same_training(copy.deepcopy(twin), twin, lambda net, x: step(Net(forward, net=net), x))


def test_prepare_is_silent_about_its_own_run_without_gradients(recwarn):
    model = build(module)
    model.run = partial(checkpoint, use_reentrant=True)
    warnings.simplefilter("always")
    qatsync.prepare(model, images(dtype=torch.float64))
    assert not [w for w in recwarn if "requires_grad" in str(w.message)]


def test_timm_switch():
    twin = KINDS["vit"].build().double()
    x = KINDS["vit"].example()[0].double()
    model = copy.deepcopy(qatsync.prepare(twin, x))
    model.set_grad_checkpointing()
    assert step(model, x) == step(twin, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_hugging_face_switch(reentrant):
    example = KINDS["bert"].example()
    twin = qatsync.prepare(KINDS["bert"].build().double(), example)
    model = copy.deepcopy(twin)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in model, twin:
        torch.manual_seed(0)
        step(each, **example)
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("forward", [module, closure, shared_activation])
def test_torch_checkpoint_wrapper_added_afterwards(forward):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    twin = build(forward)
    twin.run = lambda function, x: function(x)
    model = copy.deepcopy(qatsync.prepare(twin, images(dtype=torch.float64)))
    model.block = checkpoint_wrapper(model.block)
    x = images(dtype=torch.float64)
    assert step(model, x) == step(twin, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
