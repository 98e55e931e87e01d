"""torch.func and forward-mode autograd over a prepared model, against ordinary autograd."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import qatsync
from qatsync import Activations, Recipe
from qatsync.formats.recipe import RECIPES

ALL_RECIPES = {
    **{name: name for name in RECIPES if "fp4" not in name},
    "dynamic": Recipe(activations=Activations(dynamic=True)),
}


def prepared(recipe, training, device="cpu", dtype=torch.float64, frozen=True):
    """Calibrated on smaller inputs than it gets, so that some values are clipped."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.Conv2d(4, 8, 1), nn.SiLU(), nn.Flatten(), nn.Linear(32, 32), nn.Tanh()),
        nn.Linear(32, 3),
    ).to(device, dtype)
    x = torch.randn(4, 2, 2, 2).to(device, dtype)
    qatsync.prepare(model, 0.7 * x, recipe)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    return model.train(training), x


def gradients(model, x):
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(model(x).square().sum(), parameters, materialize_grads=True)
    return dict(zip(names, found, strict=True))


def loss_of(model):
    return lambda state, x: func.functional_call(model, state, x).square().sum()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_every_transform_gives_what_autograd_does(recipe, training):
    model, x = prepared(ALL_RECIPES[recipe], training)
    parameters, row = dict(model.named_parameters()), x[:1]
    assert_close(func.vmap(model)(x[:, None])[:, 0], model(x))
    assert_close(func.grad(loss_of(model))(parameters, x), gradients(model, x))

    each = func.vmap(func.grad(loss_of(model)), (None, 0))(parameters, x[:, None])
    assert_close({name: grad[2] for name, grad in each.items()}, gradients(model, x[2:3]))

    jacobian = torch.autograd.functional.jacobian(model, row)
    assert jacobian.any()
    assert_close(func.jacrev(model)(row), jacobian)
    assert_close(func.jacfwd(model)(row), jacobian)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(row, row))).tangent
    assert_close(tangent, jacobian.flatten(2) @ row.flatten())

    def loss(x):
        return model(x).square().sum()

    assert_close(func.hessian(loss)(row), torch.autograd.functional.hessian(loss, row))


@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
def test_ranges_follow_the_whole_batch_of_per_sample_gradients(recipe):
    model, x = prepared(recipe, True)
    twin, before = copy.deepcopy(model), model.qatsync_ranges.clone()
    func.vmap(func.grad(loss_of(model)), (None, 0))(dict(model.named_parameters()), x[:, None])
    twin(x)
    for each in (model, twin):
        qatsync.update_ranges(each)
    assert not torch.equal(model.qatsync_ranges, before)
    assert_close(model.qatsync_ranges, twin.qatsync_ranges)


def test_a_live_batch_norm_moves_the_buffers_that_it_is_given():
    model, x = prepared("int8", True, frozen=False)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def loss(parameters, buffers):
        return loss_of(model)((parameters, buffers), x)

    assert_close(func.grad(loss)(dict(model.named_parameters()), buffers), gradients(model, x))
    assert_close(buffers["1.running_var"], model[1].running_var)


def test_an_ensemble_keeps_each_members_ranges():
    (one, x), (other, _) = prepared("w4a8", False), prepared("w4a8", False)
    states = func.stack_module_state([one, other])
    outputs = func.vmap(lambda state: func.functional_call(one, state, x))(states)
    assert_close(outputs, torch.stack([one(x), other(x)]))


@pytest.mark.runs("activation._forward")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
def test_kernels_stand_aside(device, paths, by_reference):
    model, x = prepared("int8", True, device, torch.float32)
    paths.clear()
    found = func.grad(loss_of(model))(dict(model.named_parameters()), x)
    assert paths == []
    assert_close(found, by_reference(gradients, model, x))
    model(x)
